"""The decisions that all ranks share: how many chunks, which shadows, and whether to relay inside nodes.

A pure function of the count table and the agreed costs, so every rank comes to the same result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from smartmoe.planner.costs import Costs, Demand, merged_time, pipelined_time
from smartmoe.planner.counts import TokenCounts, Traffic

TIERS = 4  # a candidate's load is over a half, a quarter or an eighth of the hottest one's, or lower
MARGIN = 0.98  # a more elaborate schedule must promise this share of the time, since the speeds are not exact
LINK_RENT = 0.2  # even hidden time on the link costs this share of itself: gradients and other layers want it too

Flows = tuple[np.ndarray, np.ndarray]


class Choice(NamedTuple):
    seconds: float  # predicted
    chunks: int
    merged: bool  # own tokens share one batch with all the others
    hierarchical: bool
    kept: np.ndarray  # [W, M] which of its candidates each rank shadows
    demand: Demand
    work: np.ndarray  # [W] slots that each rank computes

    @property
    def imbalance(self) -> float:
        """The busiest rank's load over the mean."""
        return float(self.work.max() / self.work.mean()) if self.work.any() else 1.0


class Options:
    """Totals for each rank under each amount of shadowing: `[options, W]`, where option t shadows t tiers."""

    def __init__(self, token_counts: TokenCounts, costs: Costs, shadow: bool) -> None:
        self.token_counts, self.costs, placement = token_counts, costs, token_counts.placement
        self.ranks = ranks = np.arange(placement.world_size)
        loads, heat = token_counts.loads[:, -1], token_counts.candidate_loads
        self.own = np.bincount(placement.holder, loads[placement.holder, np.arange(loads.shape[1])], len(ranks))
        work = np.bincount(placement.holder, loads.sum(0, dtype=np.int32), len(ranks))
        # A shadow that takes less arithmetic and wire than its own weights cost can never pay.
        worth = heat * (costs.speed.per_slot + 2 * costs.row_bytes / costs.link.bandwidth)
        eligible = worth > costs.speed.per_visit + (costs.expert_bytes or 0) / costs.link.bandwidth / 2
        self.senders, self.places = np.nonzero(eligible & shadow)
        heat = heat[self.senders, self.places]
        self.tiers = np.minimum(np.log2(heat.max(initial=1) / heat).astype(int), TIERS - 1)
        self.lenders = token_counts.lenders[self.senders, self.places]
        self.shadows, self.borrowed = self.total(self.senders, heat), self.total(self.senders)
        self.work = work + self.shadows - self.total(self.lenders, heat)

    def total(self, index: np.ndarray, weights: np.ndarray | None = None, size: int = 0) -> np.ndarray:
        size = size or len(self.ranks)
        return np.bincount((self.tiers + 1) * size + index, weights, (TIERS + 1) * size).reshape(-1, size).cumsum(0)

    def flows(self, traffic: Traffic, counted: np.ndarray | bool, sent: np.ndarray, received: np.ndarray) -> Flows:
        """Rows `sent` and `received` without shadows, less what those shadows save that are `counted`."""
        saved = traffic.saved[self.senders, -1, self.places] * counted
        to = traffic.saved_to[self.senders, self.places]
        return sent - self.total(self.senders, saved), received - self.total(to, saved, len(received))

    def wire_times(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`[options]` one way for all rows: sent directly; and relayed, between nodes and inside them."""
        token_counts, nodes, link, size = (
            self.token_counts,
            self.token_counts.nodes,
            self.costs.link,
            self.costs.row_bytes,
        )
        rows = token_counts.to_ranks.rows[:, -1]
        sent, received = rows.sum(1, dtype=np.int32), rows.sum(0, dtype=np.int32)
        every = np.maximum(*self.flows(token_counts.to_ranks, True, sent - rows.diagonal(), received - rows.diagonal()))
        inside = every.max(1) * size / (link.near_bandwidth if token_counts.to_nodes else link.bandwidth)
        if token_counts.to_nodes is None:
            return inside, inside, inside

        def between(sent_by_rank: np.ndarray, received_by_node: np.ndarray) -> np.ndarray:
            """A node's ranks share its link."""
            busier = np.maximum(sent_by_rank @ nodes.membership, received_by_node)
            return (busier / nodes.sizes).max(1) * size / link.bandwidth

        is_far = nodes.of_rank[self.senders] != nodes.of_rank[self.lenders]
        near_sent, near_received = (np.bincount(ranks, rows[nodes.near_pairs]) for ranks in nodes.near_pairs)
        far_sent, far_received = self.flows(token_counts.to_ranks, is_far, sent - near_sent, received - near_received)
        direct = np.maximum(between(far_sent, far_received @ nodes.membership), inside / len(nodes))
        rows = token_counts.to_nodes.rows[:, -1]
        staying = rows[self.ranks, nodes.of_rank]
        hierarchical = self.flows(
            token_counts.to_nodes, is_far, rows.sum(1) - staying, rows.sum(0) - staying @ nodes.membership
        )
        return direct, between(*hierarchical), inside

    def demands(self) -> Iterator[tuple[int, bool, list[Demand]]]:
        """Each option, direct and relayed, the plainest first, for the busiest rank and the one that borrows most."""
        direct, between, inside = (times.tolist() for times in self.wire_times())
        loans = np.maximum(self.borrowed.max(1), self.total(self.lenders).max(1)).tolist()
        for option in [0, *(np.flatnonzero(np.bincount(self.tiers)) + 1).tolist()]:
            loan = loans[option] * (self.costs.expert_bytes or 0) / self.costs.link.bandwidth
            ranks = dict.fromkeys([self.work[option].argmax(), *([self.shadows[option].argmax()] if option else [])])
            loads = [self.load(option, rank) for rank in ranks]
            yield option, False, [Demand(direct[option], 0.0, loan, *load) for load in loads]
            if self.token_counts.to_nodes:
                faster, slower = sorted([between[option], inside[option]])
                yield option, True, [Demand(slower, faster, loan, *load) for load in loads]

    def load(self, option: int, rank: np.intp) -> tuple[float, float, float, int, int]:
        """The fields of a `Demand` that describe the rank."""
        own, shadows = float(self.own[rank]), float(self.shadows[option, rank])
        guests = float(self.work[option, rank]) - own - shadows
        return own, guests, shadows, int(self.token_counts.placement.sizes[rank]), int(self.borrowed[option, rank])

    def kept(self, option: int) -> np.ndarray:
        kept = np.zeros(self.token_counts.candidates.shape, dtype=bool)
        kept[self.senders, self.places] = self.tiers < option
        return kept


def choose(token_counts: TokenCounts, costs: Costs, training: bool, chunks: int | None, pipelined: bool) -> Choice:
    """The fastest schedule by the cost model, with that many `chunks` if given. Unless `pipelined`, one batch."""
    options = Options(token_counts, costs, shadow=pipelined and costs.expert_bytes is not None)
    demands = list(options.demands())

    def price(seconds: float, demand: Demand) -> float:
        return seconds + LINK_RENT * (2 * demand.wire + demand.loan) * (1 + training)

    plain = demands[0][2][0]
    seconds = merged_time(costs, plain, training) if chunks is None or not pipelined else np.inf
    lowest, best = price(seconds, plain), (seconds, 1, True, False, 0, plain)
    counts = [chunks] if chunks else [1 << power for power in range(token_counts.slices.bit_length())]
    for option, hierarchical, (demand, *others) in demands if pipelined else ():
        times = {n: max(pipelined_time(costs, each, n, training) for each in (demand, *others)) for n in counts}
        count, seconds = next(each for each in times.items() if MARGIN * each[1] <= min(times.values()))
        if price(seconds, demand) < MARGIN * lowest:
            lowest, best = price(seconds, demand), (seconds, count, False, hierarchical, option, demand)
    seconds, count, merged, hierarchical, option, demand = best
    return Choice(seconds, count, merged, hierarchical, options.kept(option), demand, options.work[option])
