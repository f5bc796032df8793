"""Runs the real planner for a cluster that is only described. Every figure is a prediction of the cost model."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smartmoe.planner import decoding
from smartmoe.planner.choice import Choice, choose
from smartmoe.planner.costs import COUNTING_OVERHEAD, Costs, Speed, merged_time
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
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

    def route(self, rank: int) -> Tensor:
        logits = torch.randn(min(self.tokens, SAMPLE), self.experts, generator=torch.Generator().manual_seed(rank))
        logits[:, 0] += self.skew
        return logits.topk(self.top_k).indices + 1


class Prediction(NamedTuple):
    """One layer's step, in seconds."""

    smartmoe: float
    blocking: float  # an all-to-all with one row for each pair of a token and an expert
    experts_alone: float
    choice: Choice


def count_table(samples: list[Tensor], tokens: int, placement: Placement, nodes: Nodes) -> tuple[np.ndarray, int]:
    """The table, and its slices, if each rank had `tokens` tokens that are routed like its sample of keys."""
    slices = slices_for(len(samples), None)
    rows = [count_tokens(keys, placement, nodes, rank, slices, tokens / len(keys)) for rank, keys in enumerate(samples)]
    return np.stack(rows), slices


def simulate(work: Workload, ranks: int, ranks_per_node: int, link: Link, speed: Speed) -> Prediction:
    placement, nodes = Placement.contiguous(work.experts, ranks), Nodes(np.arange(ranks) // ranks_per_node)
    table, slices = count_table([work.route(rank) for rank in range(ranks)], work.tokens, placement, nodes)
    token_counts = TokenCounts(table, placement, nodes, slices)
    row = wire_format(((work.d_model,), work.dtype), bits=work.wire_bits).bytes + 4 * work.top_k
    costs = Costs(link, speed, row, work.expert_bytes)
    choice = choose(token_counts, costs, work.training, None, True)
    counting = COUNTING_OVERHEAD + link.latency + table[0].nbytes * (ranks - 1) / link.bandwidth
    ours, local = choice.seconds + counting, int(placement.sizes[0])
    if not work.training and decoding.suits(costs, ranks, work.tokens, work.top_k):
        ours = decoding.step_time(costs, ranks, work.tokens, work.top_k, local)

    slots = token_counts.loads[:, -1] @ (placement.holder[:, None] == np.arange(ranks))  # [sender, receiver]
    far = slots * (nodes.of_rank[:, None] != nodes.of_rank if nodes.hierarchical else 1 - np.eye(ranks))
    sharers = nodes.membership / nodes.sizes if nodes.hierarchical else np.eye(ranks)
    wire = max((far.sum(axis) @ sharers).max() for axis in (0, 1)) * work.d_model * work.dtype.itemsize
    plain = choice.demand._replace(wire=wire / link.bandwidth, own=0, guests=slots.sum(0).max(), experts=local)
    alone = costs.batch(work.tokens * work.top_k, local) * (1 + speed.backward * work.training)
    return Prediction(ours, merged_time(costs, plain, work.training) + link.latency, alone, choice)
