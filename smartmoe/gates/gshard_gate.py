"""GShard's gate (Lepikhin et al., 2020): two experts a token, up to a capacity."""

import torch
from torch import Tensor

from smartmoe.gates.context import padding_of
from smartmoe.gates.naive_gate import NaiveGate
from smartmoe.gates.utils import (
    at_least_one,
    check_capacity,
    count,
    first_choice_loss,
    keep_first,
    real_tokens,
    require_top_k,
    round_up,
    without,
)


class GShardGate(NaiveGate):
    """Each sender has a fixed share of each expert, so the gate does not communicate."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: tuple[float, float] = (1.2, 2.4),
        random_routing: bool = True,
        gate_bias: bool = True,
    ) -> None:
        super().__init__(d_model, num_expert, world_size, require_top_k(type(self), topk, 2), gate_bias)
        self.capacity, self.random_routing = check_capacity(capacity), random_routing

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits, padding = self.gate(x), padding_of(x)
        best, ids = logits.topk(2, sorted=False)
        scores, swapped = best.softmax(-1), best[:, 1:] > best[:, :1]
        ranked = without(padding, torch.where(swapped, ids.flip(1), ids), -1)
        self.set_loss(first_choice_loss(logits, ranked[:, 0], self.num_expert, padding))
        slots = round_up(self.capacity[0 if self.training else 1] * real_tokens(padding, x))
        ranked = keep_first(ranked, self._quota(count(ranked, self.tot_expert), slots))
        if self.training and self.random_routing:
            unlucky = torch.rand(len(x), device=x.device) >= 2 * scores.detach().amin(-1)
            ranked[:, 1].masked_fill_(unlucky, -1)
        return torch.where(swapped, ranked.flip(1), ranked), scores

    def _quota(self, wanted: Tensor, slots: Tensor | int) -> Tensor:
        """How many of the `wanted` [E] slots this rank gets at each expert."""
        return wanted.clamp(max=at_least_one(slots * 2 // self.tot_expert))
