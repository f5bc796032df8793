"""The decisions that all ranks share: how many chunks, which shadows, and whether to dispatch hierarchically.

A pure function of the token counts and the agreed costs, so every rank comes to the same result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from smartmoe.planner.costs import Costs, Demand, merged_time, pipelined_time
from smartmoe.planner.counts import TokenCounts, Traffic

LEVELS = 4  # of shadowing, above level 0, which is none
MARGIN = 0.98  # a more elaborate schedule must promise this share of the time, since the speeds are not exact
LINK_PENALTY = 0.2  # this share of the time on the link counts even if hidden, since other traffic needs the link too

Flows = tuple[np.ndarray, np.ndarray]  # rows sent and rows received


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


def choose(token_counts: TokenCounts, costs: Costs, training: bool, chunks: int | None, pipelined: bool) -> Choice:
    """The fastest schedule by the cost model, with that many `chunks` if given. Unless `pipelined`, one batch."""
    options = Options(token_counts, costs, shadow=pipelined and costs.expert_bytes is not None)
    demands = list(options.demands())

    def price(seconds: float, demand: Demand) -> float:
        penalty = 0 if costs.interleaved else LINK_PENALTY  # then attention leaves the link time to spare
        return seconds + penalty * (2 * demand.wire + demand.weights) * (1 + training)

    _, _, (plain,) = demands[0]
    seconds = merged_time(costs, plain, training) if chunks is None or not pipelined else np.inf
    lowest, best = price(seconds, plain), (seconds, 1, True, False, 0, plain)
    slowest_allowed = np.inf if costs.overheads.spares_link else seconds
    most = min(token_counts.slices, costs.overheads.interleaved_chunks) if costs.interleaved else token_counts.slices
    counts = [chunks] if chunks else [1 << power for power in range(most.bit_length())]
    for level, hierarchical, (demand, *others) in demands if pipelined else ():
        times = {n: max(pipelined_time(costs, each, n, training) for each in (demand, *others)) for n in counts}
        count, seconds = next(each for each in times.items() if MARGIN * each[1] <= min(times.values()))
        if price(seconds, demand) < MARGIN * lowest and seconds <= slowest_allowed:
            lowest, best = price(seconds, demand), (seconds, count, False, hierarchical, level, demand)
    seconds, count, merged, hierarchical, level, demand = best
    return Choice(seconds, count, merged, hierarchical, options.kept(level), demand, options.work[level])


class Options:
    """Each rank's load and traffic at each level of shadowing, as arrays `[LEVELS + 1, W]`.

    Level 1 shadows the candidates with over half the load of the hottest one, level 2 those with over a quarter, and so
    on. The last level shadows all that might pay.
    """

    def __init__(self, token_counts: TokenCounts, costs: Costs, shadow: bool) -> None:
        self.token_counts, self.costs, placement = token_counts, costs, token_counts.placement
        self.ranks = ranks = np.arange(placement.world_size)
        loads, slots = token_counts.loads[:, -1], token_counts.candidate_loads
        self.own = np.bincount(placement.holder, loads[placement.holder, np.arange(loads.shape[1])], len(ranks))
        work = np.bincount(placement.holder, loads.sum(0, dtype=np.int32), len(ranks))

        # A shadow that saves less arithmetic and wire than its own weights cost can never pay.
        saving = slots * (costs.speed.per_slot + 2 * costs.row_bytes / costs.link.bandwidth)
        might_pay = saving > costs.speed.per_visit + (costs.expert_bytes or 0) / costs.link.bandwidth / 2
        # For each shadow that might: who borrows it, its place among their candidates, who lends it, and its level.
        self.borrowers, self.places = np.nonzero(might_pay & shadow)
        self.lenders = token_counts.lenders[self.borrowers, self.places]
        slots = slots[self.borrowers, self.places]
        self.levels = 1 + np.minimum(np.log2(slots.max(initial=1) / slots).astype(int), LEVELS - 1)

        self.shadowed, self.borrowed = self.total(self.borrowers, slots), self.total(self.borrowers)
        self.work = work + self.shadowed - self.total(self.lenders, slots)

    def demands(self) -> Iterator[tuple[int, bool, list[Demand]]]:
        """Each level and whether it is hierarchical, the plainest first, with what that demands of one or two ranks.

        Those are the busiest rank and the one that shadows most.
        """
        direct, between, inside = (times.tolist() for times in self.wire_times())
        most_moved = np.maximum(self.borrowed.max(1), self.total(self.lenders).max(1)).tolist()
        for level in [0, *np.flatnonzero(np.bincount(self.levels)).tolist()]:
            weights = most_moved[level] * (self.costs.expert_bytes or 0) / self.costs.link.bandwidth
            ranks = dict.fromkeys([self.work[level].argmax(), *([self.shadowed[level].argmax()] if level else [])])
            loads = [self.load(level, rank) for rank in ranks]
            yield level, False, [Demand(direct[level], 0.0, weights, *load) for load in loads]
            if self.token_counts.to_nodes:
                faster, slower = sorted([between[level], inside[level]])
                yield level, True, [Demand(slower, faster, weights, *load) for load in loads]

    def load(self, level: int, rank: np.intp) -> tuple[float, float, float, int, int]:
        """The fields of a `Demand` that describe the rank."""
        own, shadowed = float(self.own[rank]), float(self.shadowed[level, rank])
        remote = float(self.work[level, rank]) - own - shadowed
        return own, remote, shadowed, int(self.token_counts.placement.sizes[rank]), int(self.borrowed[level, rank])

    def kept(self, level: int) -> np.ndarray:
        kept = np.zeros(self.token_counts.candidates.shape, dtype=bool)
        kept[self.borrowers, self.places] = self.levels <= level
        return kept

    def wire_times(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each level's time for all rows, one way: sent directly; and hierarchically, between nodes and inside them."""
        to_ranks, to_nodes, nodes = self.token_counts.to_ranks, self.token_counts.to_nodes, self.token_counts.nodes
        link, row_bytes, rows = self.costs.link, self.costs.row_bytes, to_ranks.rows[:, -1]
        sent, received = rows.sum(1, dtype=np.int32), rows.sum(0, dtype=np.int32)
        busier_way = np.maximum(*self.flows(to_ranks, True, sent - rows.diagonal(), received - rows.diagonal()))
        inside = busier_way.max(1) * row_bytes / (link.near_bandwidth if to_nodes else link.bandwidth)
        if to_nodes is None:
            return inside, inside, inside

        def between(sent_by_rank: np.ndarray, received_by_node: np.ndarray) -> np.ndarray:
            """A node's ranks share its link."""
            busier_way = np.maximum(sent_by_rank @ nodes.membership, received_by_node)
            return (busier_way / nodes.sizes).max(1) * row_bytes / link.bandwidth

        is_far = nodes.of_rank[self.borrowers] != nodes.of_rank[self.lenders]
        near_sent, near_received = (np.bincount(ranks, rows[nodes.near_pairs]) for ranks in nodes.near_pairs)
        far_sent, far_received = self.flows(to_ranks, is_far, sent - near_sent, received - near_received)
        direct = np.maximum(between(far_sent, far_received @ nodes.membership), inside / len(nodes))
        rows = to_nodes.rows[:, -1]
        staying = rows[self.ranks, nodes.of_rank]
        crossing = self.flows(to_nodes, is_far, rows.sum(1) - staying, rows.sum(0) - staying @ nodes.membership)
        return direct, between(*crossing), inside

    def flows(self, traffic: Traffic, counted: np.ndarray | bool, sent: np.ndarray, received: np.ndarray) -> Flows:
        """The rows `sent` and `received` without shadows, less those that the `counted` shadows save."""
        saved = traffic.saved[self.borrowers, -1, self.places] * counted
        to = traffic.saved_to[self.borrowers, self.places]
        return sent - self.total(self.borrowers, saved), received - self.total(to, saved, len(received))

    def total(self, index: np.ndarray, amounts: np.ndarray | None = None, size: int = 0) -> np.ndarray:
        """For each level, the sum of its shadows' `amounts`, or their number, at each rank or node in `index`."""
        size = size or len(self.ranks)
        return np.bincount(self.levels * size + index, amounts, (LEVELS + 1) * size).reshape(-1, size).cumsum(0)
