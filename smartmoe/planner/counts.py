"""The count table: what each rank would send where, counted on its device and then shared with all.

Counts are cumulative over a few fixed slices of the sender's tokens. A chunk is a run of slices, so the number of
chunks can be chosen afterwards. Each sender also names its M hottest remote experts, the candidates for shadowing,
and counts the rows that it saves by keeping each one home, given that it keeps the hotter ones home too.

One sender's row is `[lowest key, highest key, M candidates]`, and then for each slice:

    slots per expert [E] | rows per rank [W] | rows saved [M] | rows per node | rows saved [M]

The last two are there only if dispatch can be hierarchical, and leave out the sender's own experts.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from smartmoe.experts import ops
from smartmoe.experts.keys import key_table
from smartmoe.planner.placement import Placement
from smartmoe.transport.nodes import Nodes

CANDIDATES = 16


def slices_for(world_size: int, chunks: int | None) -> int:
    return chunks or (8 if world_size <= 64 else 4)  # the table grows with the square of the ranks


def count_tokens(keys: Tensor, placement: Placement, nodes: Nodes, rank: int, slices: int, scale: float = 1) -> Tensor:
    """This rank's row of the table, as int32 on the device, for which it never waits.

    If the keys are only a sample, each of their tokens stands for `scale` tokens.
    """
    holder, most = placement.holder, min(CANDIDATES, placement.num_experts)
    destinations = [(holder, placement.world_size)]
    if nodes.hierarchical:
        destinations.append((np.where(holder != rank, nodes.of_rank[holder], len(nodes)), len(nodes)))
    tables = [(key_table(each, count, keys.device, placement), count) for each, count in destinations]
    row = ops.count_keys(keys, tables, rank, slices, most)
    return row if scale == 1 else torch.cat([row[: 2 + most], (row[2 + most :] * scale).int()])


@dataclass
class Traffic:
    """Rows by destination, which is a rank or a node. Axis 0 is the sender and axis 1 the slice."""

    rows: np.ndarray  # [W, slices, destinations]
    saved: np.ndarray  # [W, slices, M]
    saved_to: np.ndarray  # [W, M] each candidate's destination

    def left(self, senders: np.ndarray, to: np.ndarray, ends: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """`[senders, chunks, to]` rows in the chunks that stop at the slices `ends`, less what `kept` shadows save."""
        rows = self.rows[senders[:, None, None], ends[:, None], to]
        if kept.any():
            concerns = (self.saved_to[senders, :, None] == to) & kept[senders, :, None]
            rows = rows - self.saved[senders[:, None], ends] @ concerns
        return per_chunk(rows)


def per_chunk(cumulative: np.ndarray) -> np.ndarray:
    counts = cumulative.copy()
    counts[:, 1:] -= cumulative[:, :-1]
    return counts


class TokenCounts:
    """All ranks' rows, `[W, row]`, on the host."""

    def __init__(self, table: np.ndarray, placement: Placement, nodes: Nodes, slices: int) -> None:
        self.placement, self.nodes, self.slices = placement, nodes, slices
        ranks, experts = placement.world_size, placement.num_experts
        most = min(CANDIDATES, experts)
        sizes = [experts, ranks, most, len(nodes), most][: 5 if nodes.hierarchical else 3]
        counts = table[:, 2 + most : 2 + most + slices * sum(sizes)].reshape(ranks, slices, -1)
        self.extremes, self.candidates = table[:, :2], table[:, 2 : 2 + most].astype(np.int64)
        self.loads, rows, saved, *by_node = np.split(counts, np.cumsum(sizes[:-1]), axis=2)
        self.lenders = placement.holder[self.candidates]
        self.to_ranks = Traffic(rows, saved, self.lenders)
        self.to_nodes = Traffic(by_node[0], by_node[1], nodes.of_rank[self.lenders]) if by_node else None

    @cached_property
    def candidate_loads(self) -> np.ndarray:
        """`[W, M]`, falling along each row. A sender's own experts count as 0."""
        senders = np.arange(len(self.loads))[:, None]
        return self.loads[senders, -1, self.candidates] * (self.lenders != senders)
