"""A low-rank change to the weights of all experts, which each rank applies to its own."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.parallel import rows
from smartmoe.routed import RoutedExperts


class LowRankUpdate(NamedTuple):
    """Adds `left [E, rows, r] @ right [E, r, columns]` to one parameter. Both are equal on all ranks.

    `label` spells the names of the parameter and of the adapter, since a compiled call takes nothing but tensors.
    """

    label: Tensor
    left: Tensor
    right: Tensor

    @staticmethod
    def of(parameter: str, adapter: str, left: Tensor, right: Tensor) -> "LowRankUpdate":
        label = torch.tensor([ord(letter) for letter in f"{parameter} {adapter}"], device="cpu")
        return LowRankUpdate(label, left, right)

    def names(self) -> list[str]:
        return "".join(map(chr, self.label.tolist())).split(" ", 1)

    def added_to(self, stack: Tensor, layer: RoutedExperts) -> Tensor:
        """This rank's `stack` with the change, computed in the stack's dtype as PEFT does it."""
        factors = AsDenseWeights.apply(layer, self.left, self.right)
        left, right = (rows.take(each, layer.placement.experts_of(layer.rank)).to(stack.dtype) for each in factors)
        with torch.autocast(stack.device.type, enabled=False):
            return (stack if stack.ndim == 3 else stack[:, None]).baddbmm(left, right).view_as(stack)


class AsDenseWeights(torch.autograd.Function):
    """Only an expert's rank has a gradient for its part of a factor. This makes it what a dense weight's would be.

    With the same tokens, that is the whole gradient on every rank. Otherwise it is right in the mean over the ranks.
    """

    @staticmethod
    def forward(ctx: Any, layer: RoutedExperts, *factors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks, ctx.group = layer.world_size, layer.group if layer.settings.same_tokens else None
        return tuple(each.view_as(each) for each in factors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.group is None:
            return None, *(grad * ctx.ranks for grad in grads)
        sums = [grad.clone(memory_format=torch.contiguous_format) for grad in grads]
        for total in sums:
            dist.all_reduce(total, group=ctx.group)
        return None, *sums
