"""Activations whose output can be computed again in backward, and so need not be kept."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.experts.sums import strips

Function = Callable[[Tensor], Tensor]
aten = torch.ops.aten


@dataclass(frozen=True)
class Pure:
    """Declares that `function` has no state, no parameters and no randomness, and leaves its input unchanged.

    In gated experts it is applied to the gate's half, unless it takes the `whole` `[rows, 2 * d_hidden]`.
    """

    function: Function
    whole: bool = False

    def __call__(self, pre: Tensor) -> Tensor:
        return self.function(pre)


@dataclass(frozen=True)
class Elementwise:
    name: str
    function: Function
    derivative: Callable[..., Tensor]  # (grad, input, grad_input=out) writes the input's gradient to `out`


KNOWN = {
    known.name: known
    for known in (
        Elementwise("gelu", F.gelu, aten.gelu_backward.grad_input),
        Elementwise(
            "gelu_tanh", partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward.grad_input, approximate="tanh")
        ),
        Elementwise("relu", torch.relu, partial(aten.threshold_backward.grad_input, threshold=0)),
        Elementwise("silu", F.silu, aten.silu_backward.grad_input),
    )
}
NAMES: dict[Any, str] = {
    **{nn.GELU: "gelu", nn.ReLU: "relu", nn.SiLU: "silu"},
    **{F.gelu: "gelu", F.relu: "relu", torch.relu: "relu", F.silu: "silu"},
}
STATELESS = (nn.ELU, nn.Hardswish, nn.Identity, nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.Sigmoid, nn.Softplus, nn.Tanh)


def activate(activation: Function, gated: bool, pre: Tensor) -> Tensor:
    """The hidden rows, from the first layer's output."""
    if not gated or getattr(activation, "whole", False):
        return activation(pre)
    gate, up = pre.chunk(2, dim=-1)
    return activation(gate.clone() if getattr(activation, "inplace", False) else gate) * up


@dataclass(frozen=True)
class Activation:
    """A pure activation, plain or gated, with its backward."""

    function: Function
    gated: bool
    known: Elementwise | None = None

    @staticmethod
    def of(activation: Function, gated: bool) -> "Activation | None":
        """None unless `activation` is certainly pure."""
        if isinstance(activation, Pure):
            return Activation(activation, gated)
        key = type(activation) if isinstance(activation, nn.Module) else activation
        if isinstance(key, Hashable) and (name := NAMES.get(key)):
            known = KNOWN["gelu_tanh" if getattr(activation, "approximate", None) == "tanh" else name]
            return Activation(known.function, gated, known)
        if type(activation) in STATELESS and not getattr(activation, "inplace", False):
            return Activation(activation, gated)
        return None

    @property
    def name(self) -> str:
        return self.known.name if self.known else "custom"

    def __call__(self, pre: Tensor) -> Tensor:
        hidden = activate(self.function, self.gated, pre)
        return hidden if self.known else hidden.to(pre.dtype)  # CUDA's autocast runs pow, exp and softplus in float32

    def backward(self, hidden_grad: Tensor, pre: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of `scores * self(pre)`: the gradient of `pre`, the result itself, and the gradient of the scores.

        It overwrites `hidden_grad`.
        """
        hidden, backward = self._again(pre)
        # A function that we do not know may return its input, or keep its output for its own backward.
        scored, score_grad = hidden if self.known else hidden.clone(), torch.empty_like(scores)
        for grad, rows, its_scores, its_score_grad in strips(hidden_grad, scored, scores[:, None], score_grad):
            wide_grad, wide_rows = grad.to(scores.dtype), rows.to(scores.dtype)
            torch.linalg.vecdot(wide_grad, wide_rows, out=its_score_grad)
            grad.copy_(wide_grad.mul_(its_scores))
            rows.copy_(wide_rows.mul_(its_scores))
        return backward(hidden_grad), scored, score_grad

    def _again(self, pre: Tensor) -> tuple[Tensor, Function]:
        """The hidden rows once more, and the function from their gradient to that of `pre`."""
        known = self.known
        if known is None:
            return self._again_under_autograd(pre)
        if not self.gated:
            return known.function(pre), lambda grad: known.derivative(grad, pre, grad_input=grad)
        gate, up = pre.chunk(2, dim=-1)
        opened = known.function(gate)

        def backward(grad: Tensor) -> Tensor:
            gate_grad, up_grad = (pre_grad := torch.empty_like(pre)).chunk(2, dim=-1)
            torch.mul(grad, opened, out=up_grad)
            known.derivative(grad.mul_(up), gate, grad_input=gate_grad)
            return pre_grad

        return opened * up, backward

    def _again_under_autograd(self, pre: Tensor) -> tuple[Tensor, Function]:
        with torch.enable_grad():
            leaf = pre.detach().requires_grad_()
            hidden = self(leaf)

        def backward(grad: Tensor) -> Tensor:
            with torch.autograd.set_detect_anomaly(False):  # a block's padding may be NaN, and is never summed
                return torch.autograd.grad(hidden, leaf, grad)[0]

        return hidden.detach(), backward
