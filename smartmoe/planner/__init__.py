"""Token counts, costs, plans and placements: pure functions, with no device, clock or process group."""
