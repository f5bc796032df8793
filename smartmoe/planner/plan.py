"""One rank's part of the shared choice: what it sends, receives and computes. No devices, clocks or groups."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from smartmoe.planner.choice import Choice
from smartmoe.planner.costs import Costs, lead_time, worth_a_tail
from smartmoe.planner.counts import TokenCounts, per_chunk


class Hop(NamedTuple):
    """Rows to and from each rank on the way out. They come back the same way."""

    sends: list[int]
    receives: list[int]


class Chunk(NamedTuple):
    hops: list[Hop]  # one, or with hierarchical dispatch one between the nodes and one inside them
    counts: list[int]  # slots for each local expert


class Loan(NamedTuple):
    """The shadowed experts, whose weights travel in place of rows."""

    hop: Hop
    lent: list[int]  # local indices, in the order in which they leave
    borrowed: list[int]  # global ids, in the order in which they arrive
    counts: list[int]  # slots for each borrowed expert


@dataclass
class Plan:
    """With no arguments, the plan of a rank that sends nothing."""

    chunks: list[Chunk] = field(default_factory=list)
    next_ranks: list[np.ndarray] = field(default_factory=list)  # for each hop [E]: where a row goes, or W for nowhere
    merged: bool = False  # own tokens go through the one chunk too
    own_counts: list[int] | None = None  # slots of own tokens for each local expert
    lead: int | None = None  # how many of those come before the first chunk; None for all
    loan: Loan | None = None


def make_plan(token_counts: TokenCounts, choice: Choice, costs: Costs, rank: int) -> Plan:
    placement, ranks = token_counts.placement, token_counts.placement.world_size
    ends = np.arange(1, choice.chunks + 1) * token_counts.slices // choice.chunks - 1
    mine = placement.experts_of(rank)
    loan = make_loan(token_counts, choice.kept, rank) if choice.kept.any() else None

    travels = np.ones((ranks, len(mine)), dtype=np.int32)  # whether a sender's slots for a local expert arrive here
    travels[rank] = choice.merged
    if loan:
        travels[np.repeat(np.arange(ranks), loan.hop.sends), loan.lent] = 0
    counts = per_chunk((token_counts.loads[:, :, mine][:, ends] * travels[:, None]).sum(0)[None])[0]

    hops, next_ranks = (hierarchical_hops if choice.hierarchical else direct_hops)(token_counts, choice, ends, rank)
    chunks = [
        Chunk([Hop(sends[c].tolist(), receives[c].tolist()) for sends, receives in hops], counts[c].tolist())
        for c in range(choice.chunks)
    ]
    if choice.merged:
        return Plan(chunks, next_ranks, merged=True)
    own = token_counts.loads[rank, -1, mine].tolist()
    demand = choice.demand._replace(remote=float(counts.sum()), experts=len(mine))
    needed, available = (
        lead_time(costs, demand, choice.chunks),
        costs.overlapped_batch(sum(own), len(mine), demand.lanes),
    )
    lead = round(sum(own) * needed / available) if worth_a_tail(costs, available - needed) else None
    return Plan(chunks, next_ranks, False, own, lead, loan)


Hops = tuple[list[tuple[np.ndarray, np.ndarray]], list[np.ndarray]]  # sends and receives [chunks, W], and next ranks


def direct_hops(token_counts: TokenCounts, choice: Choice, ends: np.ndarray, rank: int) -> Hops:
    """Straight to the ranks that hold the experts. `ends` has each chunk's last slice of the token counts."""
    everyone, me = np.arange(token_counts.placement.world_size), np.array([rank])
    sends = token_counts.to_ranks.left(me, everyone, ends, choice.kept)[0]
    receives = token_counts.to_ranks.left(everyone, me, ends, choice.kept)[:, :, 0].T
    if not choice.merged:
        sends[:, rank] = receives[:, rank] = 0
    return [(sends, receives)], [token_counts.placement.holder]


def hierarchical_hops(token_counts: TokenCounts, choice: Choice, ends: np.ndarray, rank: int) -> Hops:
    """First to one gateway in each node, which is the sender itself in its own; then on to the ranks in that node."""
    nodes, holder, ranks = token_counts.nodes, token_counts.placement.holder, token_counts.placement.world_size
    assert token_counts.to_nodes is not None
    everyone, me, node = np.arange(ranks), np.array([rank]), nodes.of_rank[rank]
    local, gateways = nodes.members[node], nodes.gateway[:, node]
    clients = np.flatnonzero(gateways == rank)  # the senders whose rows enter the node here
    far_sends, far_receives, near_sends, near_receives = np.zeros((4, len(ends), ranks), dtype=np.int64)

    far_sends[:, nodes.gateway[rank]] = token_counts.to_nodes.left(me, np.arange(len(nodes)), ends, choice.kept)[0]
    far_receives[:, clients] = token_counts.to_nodes.left(clients, np.array([node]), ends, choice.kept)[:, :, 0].T
    forwarded = token_counts.to_ranks.left(clients, local, ends, choice.kept) * (clients[:, None, None] != local)
    near_sends[:, local] = forwarded.sum(0)
    arriving = token_counts.to_ranks.left(everyone, me, ends, choice.kept)[:, :, 0] * (everyone != rank)[:, None]
    near_receives[:, local] = arriving.T @ (gateways[:, None] == local)

    next_ranks = [nodes.gateway[rank, nodes.of_rank[holder]], np.where(nodes.of_rank[holder] == node, holder, ranks)]
    return [(far_sends, far_receives), (near_sends, near_receives)], next_ranks


def make_loan(token_counts: TokenCounts, kept: np.ndarray, rank: int) -> Loan:
    """The weights that this rank lends and borrows, where `kept` says which candidates each rank shadows."""
    placement, ranks = token_counts.placement, token_counts.placement.world_size
    borrowed = token_counts.candidates[rank, kept[rank]]
    borrowed = borrowed[np.argsort(placement.holder[borrowed], kind="stable")]
    borrowers, places = np.nonzero(kept & (token_counts.lenders == rank))
    sends, receives = np.bincount(borrowers, minlength=ranks), np.bincount(placement.holder[borrowed], minlength=ranks)
    return Loan(
        Hop(sends.tolist(), receives.tolist()),
        placement.local[token_counts.candidates[borrowers, places]].tolist(),
        borrowed.tolist(),
        token_counts.loads[rank, -1, borrowed].tolist(),
    )
