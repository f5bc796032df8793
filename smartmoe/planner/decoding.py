"""When a small batch should skip the count exchange and go whole to every rank, and what it then costs."""

from smartmoe.planner.costs import Costs, Demand, merged_time

MOST_TOKENS = 64
MOST_BYTES = 1 << 22  # in all ranks' handshakes together, which the host reads


def suits(costs: Costs, ranks: int, tokens: int, top_k: int) -> bool:
    """Whether the rows that a peer gets without needing them cost less than counting would."""
    size = tokens * costs.row_bytes * (ranks - 1)
    wasted = 2 * size * (1 - 1 / ranks) ** top_k / costs.link.bandwidth
    return tokens <= MOST_TOKENS and size <= MOST_BYTES and wasted <= costs.link.latency + costs.overheads.counting


def step_time(costs: Costs, ranks: int, tokens: int, slots: float, experts: int) -> float:
    """The time of a call in which the busiest rank computes `slots` slots on its `experts` experts."""
    wire = tokens * costs.row_bytes * (ranks - 1) / costs.link.bandwidth
    demand = Demand(wire, other_hop=0, weights=0, own=0, remote=slots, shadowed=0, experts=experts, borrowed=0)
    return merged_time(costs, demand, training=False) + costs.overheads.per_batch  # to pack and unpack the handshake
