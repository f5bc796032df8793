"""Switch Transformer's gate (Fedus et al., 2021): one expert a token, up to a capacity."""

import torch
from torch import Tensor

from smartmoe.gates.context import padding_of
from smartmoe.gates.naive_gate import NaiveGate
from smartmoe.gates.utils import (
    check_capacity,
    limit_by_capacity,
    precise,
    real_tokens,
    require_top_k,
    round_up,
    unless_idle,
    without,
)


class SwitchGate(NaiveGate):
    """All senders draw on one capacity at each expert, so the gate communicates."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: tuple[float, float] = (1.2, 2.4),
        gate_bias: bool = True,
    ) -> None:
        super().__init__(d_model, num_expert, world_size, require_top_k(type(self), topk, 1), gate_bias)
        self.switch_eps, self.capacity = switch_eps, check_capacity(capacity)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits, padding = self.gate(inp), padding_of(inp)
        if self.training:
            logits = logits + (torch.rand_like(logits) * 2 * self.switch_eps + 1.0 - self.switch_eps)
        chances = precise(logits).softmax(-1)
        scores, ids = chances.max(-1, keepdim=True)
        slots = round_up(self.capacity[0 if self.training else 1] * real_tokens(padding, inp) / self.num_expert)
        kept, _, ids = limit_by_capacity(ids, self.num_expert, self.world_size, unless_idle(slots))
        mass = without(padding, chances).sum(0)
        self.set_loss(self.tot_expert * (kept * mass).sum() / kept.sum().clamp(min=1) ** 2)
        return ids, scores.to(inp.dtype)
