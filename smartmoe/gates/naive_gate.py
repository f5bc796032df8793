"""The top k logits, and a softmax over them."""

import torch
from torch import Tensor, nn

from smartmoe.gates.base_gate import BaseGate
from smartmoe.gates.loss import Loss
from smartmoe.gates.utils import check_top_k


class NaiveGate(BaseGate):
    """Drops nothing and balances nothing: its loss is zero."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True) -> None:
        super().__init__(num_expert, world_size)
        self.top_k = check_top_k(top_k, self.tot_expert)
        self.gate = nn.Linear(d_model, self.tot_expert, bias=gate_bias)

    def forward(self, inp: Tensor, return_all_scores: bool = False) -> tuple[Tensor, ...]:
        logits = self.gate(inp)
        best, ids = logits.topk(self.top_k, sorted=False)
        self._set_zero_loss(logits)
        return (ids, best.softmax(-1), logits) if return_all_scores else (ids, best.softmax(-1))

    @torch._disable_dynamo
    def _set_zero_loss(self, like: Tensor) -> None:
        """Decoding would feel the cost of adding one more zero to the sum for each token."""
        if type(self) is not NaiveGate or self.training or torch.is_grad_enabled() or not self._losses.has_fresh_sum:
            self._losses.replace(Loss(like.new_zeros(1).requires_grad_()))
