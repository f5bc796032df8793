"""FastMoE's stack of linear layers."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.experts.seeding import draw_seed, expert_seeds
from smartmoe.sharded import edited_whole


class FMoELinear(nn.Module):
    """One linear layer for each of `num_expert` experts: `weight [n, out, in]` and `bias [n, out]`.

    The experts' global ids, which seed their weights, start at `first_expert` or `rank * num_expert`. With
    neither, the layer that is given this module supplies them.
    """

    def __init__(
        self,
        num_expert: int,
        in_feat: int,
        out_feat: int,
        bias: bool = True,
        rank: int = 0,
        *,
        first_expert: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_expert, self.in_feat, self.out_feat, self.rank = num_expert, in_feat, out_feat, rank
        self.first_expert = rank * num_expert if rank and first_expert is None else first_expert
        self.weight = nn.Parameter(torch.empty(num_expert, out_feat, in_feat, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_expert, out_feat, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise each expert's weight as `nn.Linear` does, and its bias to zero."""
        self._drawn = draw_seed(), self.weight.dtype, self.weight.device
        with edited_whole(self.weight) as weight:
            self._fill(weight)
        if self.bias is not None:
            self.bias.zero_()

    def _fill(self, weight: Tensor) -> Tensor:
        bound = 1 / math.sqrt(self.in_feat)
        for local in expert_seeds(self.first_expert or 0, self.num_expert, weight.device, self._drawn[0]):
            weight[local].uniform_(-bound, bound)
        return weight

    @torch.no_grad()
    def number_from(self, first_expert: int) -> None:
        """Learn the experts' global ids, if unknown so far. Weights that nobody changed are drawn again for them."""
        if self.first_expert is not None or not first_expert:
            return
        initial = torch.empty(self.weight.shape, dtype=self._drawn[1], device=self._drawn[2])
        untouched = not initial.is_meta and torch.equal(self._fill(initial).to(self.weight), self.weight)
        self.first_expert = first_expert
        if untouched:
            self.weight.copy_(self._fill(initial))

    def forward(self, inp: Tensor, fwd_expert_count: Tensor | Sequence[int]) -> Tensor:
        """Apply expert i to the i-th run of rows."""
        counts = torch.as_tensor(fwd_expert_count, device="cpu").reshape(-1).tolist()
        if len(counts) != self.num_expert or sum(counts) != len(inp):
            raise ValueError(f"the counts {counts} do not share {len(inp)} rows among {self.num_expert} experts")
        inp = inp.to(self.weight.dtype)
        if not counts:
            return F.linear(inp, self.weight.sum(0))
        biases = [None] * len(counts) if self.bias is None else self.bias.unbind()
        return torch.cat([F.linear(*each) for each in zip(inp.split(counts), self.weight.unbind(), biases)])

    def extra_repr(self) -> str:
        sizes = f"num_expert={self.num_expert}, in_features={self.in_feat}, out_features={self.out_feat}"
        return f"{sizes}, bias={self.bias is not None}"
