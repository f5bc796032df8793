"""Stacked MLP experts, with a hand-written backward. `cpu.py` and `gpu.py` compute them.

    pre = x W1' + b1      hidden = activation(pre)      output = score * (hidden W2' + b2)

Only `pre` is kept. The score's gradient needs no output, as it equals <grad W2, hidden> + <grad, b2>.
"""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from smartmoe.experts.activations import Activation
from smartmoe.experts.interface import Experts, Grads, Weights


class Stacked(Experts):
    """The weights are W1 `[n, h or 2h, d]` and W2 `[n, d_out, h]`, then b1 and b2 if there are biases."""

    defers_weight_grad = True

    def __init__(self, parameters: Weights, activation: Activation, dtype: torch.dtype) -> None:
        self.parameters, self.activation, self.dtype = parameters, activation, dtype
        self.count = parameters[0].shape[0]

    def weights(self) -> list[Tensor]:
        return [parameter.to(self.dtype) for parameter in self.parameters]

    def signature(self) -> Hashable:
        return self.activation.name, *(tuple(parameter.shape[1:]) for parameter in self.parameters)

    def output(self, x: Tensor) -> tuple[int, torch.dtype]:
        w1, w2, *_ = self.parameters
        if x.shape[1] != w1.shape[2]:
            raise ValueError(f"the input's width is {x.shape[1]}, but the experts take a width of {w1.shape[2]}")
        if x.device != w1.device:
            raise ValueError(f"the input is on {x.device}, but the experts are on {w1.device}")
        return w2.shape[1], self.dtype

    @staticmethod
    def named(weights: Weights) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        w1, w2, b1, b2, *_ = *weights, None, None
        return w1, w2, b1, b2  # type: ignore[return-value]

    @staticmethod
    def zero_grads(weights: Weights, wanted: Sequence[bool]) -> Grads:
        return [weight.new_zeros(weight.shape) if is_wanted else None for weight, is_wanted in zip(weights, wanted)]

    def stand_in(self, x: Tensor) -> tuple[Experts, Weights]:
        return self, self.weights()

    def interchangeable(self) -> Hashable | None:
        return tuple(parameter.requires_grad for parameter in self.parameters)

    def stack(self, weights: Weights, experts: Sequence[int]) -> list[Tensor]:
        return [torch.stack([weight[e] for e in experts]) if experts else weight[:0] for weight in weights]

    def unstack(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        return list(stacks)

    def add_stacks(self, grads: Grads, experts: Sequence[int], stacks: Sequence[Tensor]) -> None:
        for grad, stack in zip(grads, stacks):
            if grad is not None:
                for expert, part in zip(experts, stack):
                    grad[expert] += part
