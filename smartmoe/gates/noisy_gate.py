"""Noisy top-k gating (Shazeer et al., 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.gates.base_gate import BaseGate
from smartmoe.gates.context import padding_of
from smartmoe.gates.utils import check_top_k, precise, without


class NoisyGate(BaseGate):
    """Training adds noise of a learned size to the logits. The loss evens out the experts' scores and loads."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        self.top_k, self.noise_epsilon = check_top_k(top_k, self.tot_expert), 1e-2
        self.w_gate = nn.Parameter(torch.empty(d_model, self.tot_expert))
        self.w_noise = nn.Parameter(torch.empty(d_model, self.tot_expert))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.w_gate, self.w_noise:
            bound = len(weight) ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        clean = precise(inp @ self.w_gate)
        spread = F.softplus(precise(inp @ self.w_noise)) + self.noise_epsilon
        noisy = clean + spread * torch.randn_like(clean) if self.training else clean
        best, ranked = noisy.topk(min(self.top_k + 1, self.tot_expert))
        ids, scores = ranked[:, : self.top_k].contiguous(), best[:, : self.top_k].softmax(-1)
        importance, padding = torch.zeros_like(clean).scatter(1, ids, scores), padding_of(inp)
        totals = [without(padding, each).sum(0) for each in (importance, self._load(clean, spread, best, ids))]
        self.set_loss(_squared_variation(totals[0]) + _squared_variation(totals[1]))
        return ids, scores.to(inp.dtype)

    def _load(self, clean: Tensor, spread: Tensor, best: Tensor, ids: Tensor) -> Tensor:
        """The chance that a token picks an expert if that one's noise is drawn again: a count that has a gradient."""
        if self.top_k == self.tot_expert:
            return torch.ones_like(clean)
        chosen = torch.zeros_like(clean, dtype=torch.bool).scatter(1, ids, True)
        to_beat = torch.where(chosen, best[:, -1:], best[:, -2:-1])
        return torch.special.ndtr((clean - to_beat) / spread)


def _squared_variation(values: Tensor) -> Tensor:
    return values.var(correction=min(1, len(values) - 1)) / (values.mean() ** 2 + 1e-10)
