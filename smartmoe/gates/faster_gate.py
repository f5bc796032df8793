"""FasterMoE's topology-aware gate (He et al., 2022): few tokens leave their node."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from smartmoe.gates.context import padding_of
from smartmoe.gates.naive_gate import NaiveGate
from smartmoe.gates.utils import first_choice_loss, real_tokens, require_top_k, without


class FasterGate(NaiveGate):
    """Top 2. When too many first choices are off the node, only the strongest of them stand."""

    def __init__(self, d_model: int, n_expert: int, world_size: int, node_rank: int, gate_bias: bool = True) -> None:
        super().__init__(d_model, n_expert, world_size, 2, gate_bias)
        self.node_rank, self.ne_per_node = node_rank, _ranks_per_node() * n_expert
        self.ogn_ratio = _setting("FMOE_TOPO_OUTGOING_FRACTION", "0.14", float, 0, 1)
        if not 0 <= node_rank * self.ne_per_node < self.tot_expert:
            raise ValueError(
                f"there is no node {node_rank} among {world_size} ranks at {_ranks_per_node()} a node "
                "(FMOE_TOPO_GPUS_PER_NODE)"
            )

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits, padding = self.gate(inp), padding_of(inp)
        best, free = logits.detach().topk(2)
        self.set_loss(first_choice_loss(logits, free[:, 0], self.num_expert, padding))
        most, allowed = int(len(inp) * self.ogn_ratio), real_tokens(padding, inp) * self.ogn_ratio // 1
        leaving = without(padding, free[:, 0] // self.ne_per_node != self.node_rank)
        strongest = best[:, 0].masked_fill(~leaving, -torch.inf).topk(most).indices
        first, second = self._best_on_node(logits.detach())
        leavers = free[strongest, 0].where(torch.arange(most, device=inp.device) < allowed, second[strongest])
        limited = torch.stack([first, second.scatter(0, strongest, leavers)], 1)
        ids = torch.where(leaving.sum() >= allowed, limited, free)
        return ids, logits.gather(1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf).softmax(-1)

    def _best_on_node(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        start = self.node_rank * self.ne_per_node
        near = logits[:, start : start + self.ne_per_node]
        ids = near.topk(min(2, near.shape[1])).indices + start
        return ids[:, 0], ids[:, 1] if near.shape[1] > 1 else torch.full_like(ids[:, 0], -1)


def gen_faster_gate(rank: int) -> Callable[..., FasterGate]:
    """What to pass as `gate=` on this rank of the experts' group."""
    return partial(_build, rank // _ranks_per_node())


def _build(
    node_rank: int, d_model: int, n_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True
) -> FasterGate:
    require_top_k(FasterGate, top_k, 2)
    return FasterGate(d_model, n_expert, world_size, node_rank, gate_bias)


def _ranks_per_node() -> int:
    return int(_setting("FMOE_TOPO_GPUS_PER_NODE", "8", int, 1, torch.inf))


def _setting(name: str, default: str, parse: type, low: float, high: float) -> float:
    text = os.environ.get(name) or default
    try:
        if low <= (value := parse(text)) <= high:
            return value
    except ValueError:
        pass
    raise ValueError(f"{name}={text!r}: expected {parse.__name__} from {low} to {high}")
