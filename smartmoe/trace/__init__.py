"""The ranges that a layer shows to profilers, and a recorder for them."""
