"""When a small batch should skip the count exchange, and what it then costs."""

from smartmoe.planner.costs import BATCH_OVERHEAD, Costs

MOST_TOKENS = 64
COUNTING = 3e-3  # seconds that counts, a plan and one more message add on gloo; on a GPU's link the bytes limit first
MOST_BYTES = 1 << 22  # in all ranks' first messages together, which the host reads


def suits(costs: Costs, ranks: int, tokens: int, top_k: int) -> bool:
    """Whether the rows that a peer gets without needing them cost less than counting would."""
    size = tokens * costs.row_bytes * (ranks - 1)
    wasted = 2 * size * (1 - 1 / ranks) ** top_k / costs.link.bandwidth
    return tokens <= MOST_TOKENS and size <= MOST_BYTES and wasted <= costs.link.latency + COUNTING


def step_time(costs: Costs, ranks: int, tokens: int, top_k: int, experts: int) -> float:
    hop = tokens * costs.row_bytes * (ranks - 1) / costs.link.bandwidth + costs.link.latency
    return 2 * (hop + BATCH_OVERHEAD) + costs.batch(tokens * top_k, experts)
