"""Runs the real planner for a cluster that is only described. Every figure is a prediction of the cost model."""

from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smartmoe.planner import decoding
from smartmoe.planner.choice import Choice, choose
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.overheads import Overheads
from smartmoe.planner.placement import Placement
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes
from smartmoe.transport.wire import wire_format

SAMPLE = 1024  # tokens routed for each rank


@dataclass(frozen=True)
class Workload:
    tokens: int  # on each rank
    d_model: int
    d_hidden: int
    experts: int  # in all
    top_k: int
    gated: bool = False
    dtype: torch.dtype = torch.bfloat16
    skew: float = 0.0  # added to expert 0's logit; all logits have a standard deviation of 1
    training: bool = True
    wire_bits: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.top_k <= self.experts:
            raise ValueError(f"top-k must be between 1 and the {self.experts} experts, not {self.top_k}")

    @property
    def expert_bytes(self) -> int:
        return (2 + self.gated) * self.d_model * self.d_hidden * self.dtype.itemsize

    def row_bytes(self, bits: int | None) -> int:
        """The mean of both ways: on its way out a token carries 8 bytes for each expert's id and score."""
        return wire_format(((self.d_model,), self.dtype), bits=bits).bytes + 4 * self.top_k

    def route(self, rank: int) -> Tensor:
        """A sample of the rank's keys, which are its tokens' expert ids plus one."""
        logits = torch.randn(min(self.tokens, SAMPLE), self.experts, generator=torch.Generator().manual_seed(rank))
        logits[:, 0] += self.skew
        return logits.topk(self.top_k).indices + 1


class Prediction(NamedTuple):
    """One layer's step, in seconds."""

    smartmoe: float
    blocking: float  # the same kernels and overheads round a plain all-to-all, with nothing overlapped
    experts_alone: float  # with an even load and nothing to send
    counting: float  # the part of smartmoe's time that goes to exchanging the counts and planning
    choice: Choice
    interleaved: Choice  # what it chooses when other micro-batches hide the link
    costs: Costs


def count_table(samples: list[Tensor], tokens: int, placement: Placement, nodes: Nodes) -> tuple[np.ndarray, int]:
    """The table, and its slices, if each rank had `tokens` tokens that are routed like its sample of keys."""
    slices = slices_for(len(samples), None)
    rows = [count_tokens(keys, placement, nodes, rank, slices, tokens / len(keys)) for rank, keys in enumerate(samples)]
    return np.stack(rows), slices


def simulate(
    work: Workload, ranks: int, ranks_per_node: int, link: Link, speed: Speed, overheads: Overheads
) -> Prediction:
    placement, nodes = Placement.contiguous(work.experts, ranks), Nodes(np.arange(ranks) // ranks_per_node)
    table, slices = count_table([work.route(rank) for rank in range(ranks)], work.tokens, placement, nodes)
    token_counts = TokenCounts(table, placement, nodes, slices)
    costs = Costs(link, speed, work.row_bytes(work.wire_bits), work.expert_bytes, overheads=overheads)
    counting = link.latency + table[0].nbytes * (ranks - 1) / link.bandwidth + overheads.planning

    def one_batch(token_counts: TokenCounts, costs: Costs) -> Choice:
        return choose(token_counts, costs, work.training, chunks=None, pipelined=False)

    blocking = one_batch(with_a_row_for_each_slot(token_counts), replace(costs, row_bytes=work.row_bytes(None)))
    alone = costs.batch(work.tokens * work.top_k, int(placement.sizes[0])) * (1 + speed.backward * work.training)
    if not work.training and decoding.suits(costs, ranks, work.tokens, work.top_k):
        choice = one_batch(token_counts, costs)
        seconds = decoding.step_time(costs, ranks, work.tokens, float(choice.work.max()), choice.demand.experts)
        return Prediction(seconds, counting + blocking.seconds, alone, 0.0, choice, choice, costs)
    choice, interleaved = (
        choose(token_counts, each, work.training, chunks=None, pipelined=True)
        for each in (costs, replace(costs, interleaved=True))
    )
    return Prediction(
        counting + choice.seconds, counting + blocking.seconds, alone, counting, choice, interleaved, costs
    )


def with_a_row_for_each_slot(token_counts: TokenCounts) -> TokenCounts:
    """The counts of a plain all-to-all, which sends a token to a rank once for each of its experts there."""
    plain, placement = copy(token_counts), token_counts.placement
    slots = token_counts.loads[:, -1:] @ np.eye(placement.world_size)[placement.holder]
    rows = np.maximum(slots.astype(np.int32), plain.to_ranks.rows[:, -1:])  # scaling a sample rounds each load down
    plain.to_ranks = replace(plain.to_ranks, rows=rows)
    return plain
