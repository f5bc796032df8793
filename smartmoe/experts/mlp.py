"""The module that holds stacked MLP experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.experts.activations import Activation, Function, activate
from smartmoe.experts.cpu import CpuMLP
from smartmoe.experts.gpu import GpuMLP
from smartmoe.experts.linear import FMoELinear
from smartmoe.experts.stacked import Stacked


class StackedMLP(nn.Module):
    """`num_expert` MLPs, `h4toh(activation(htoh4(x)))`.

    If `gated`, `htoh4` is twice as wide, the gate's rows first, and the hidden rows are `activation(gate) * up`.
    `first_expert` is the global id of the first one, which seeds it; by default the MoE layer supplies it.
    """

    def __init__(
        self,
        num_expert: int,
        d_model: int,
        d_hidden: int,
        activation: Function = F.gelu,
        *,
        gated: bool = False,
        bias: bool = True,
        d_out: int | None = None,
        first_expert: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()

        def linear(in_feat: int, out_feat: int) -> FMoELinear:
            return FMoELinear(
                num_expert, in_feat, out_feat, bias, first_expert=first_expert, device=device, dtype=dtype
            )

        self.num_expert, self.gated = num_expert, gated
        self.htoh4 = linear(d_model, d_hidden * (1 + gated))
        self.h4toh = linear(d_hidden, d_out or d_model)
        self.activation = activation

    def forward(self, inp: Tensor, fwd_expert_count: Tensor | Sequence[int]) -> Tensor:
        """Apply expert i to the i-th run of rows."""
        hidden = activate(self.activation, self.gated, self.htoh4(inp, fwd_expert_count))
        return self.h4toh(hidden, fwd_expert_count)

    def runs_as_written(self) -> bool:
        """Whether nobody has replaced its `forward`, or that of one of its linear layers."""
        parts = (self, StackedMLP), (self.htoh4, FMoELinear), (self.h4toh, FMoELinear)
        return all(getattr(part.forward, "__func__", None) is kind.forward for part, kind in parts)

    def extra_repr(self) -> str:
        return f"gated={self.gated}"


def stacked_mlps(parameters: Sequence[Tensor], activation: Activation, dtype: torch.dtype) -> Stacked:
    """The hand-written forward and backward for these parameters' device."""
    return (CpuMLP if parameters[0].is_cpu else GpuMLP)(parameters, activation, dtype)
