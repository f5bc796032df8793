"""Tell whether the ranks have made the same changes to their weights by hand, which torch does not count.

A program that swaps in a moving average changes the dense weights with the experts. So if a dense weight was equal on
two ranks after the last step and is not now, their experts do not belong together either.
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from smartmoe.parallel.experts import spread_parameters

SAMPLED_VALUES = 256


class Witness(NamedTuple):
    weight: Tensor
    after_step: Tensor  # a sample of it

    @staticmethod
    def of(weight: Tensor) -> "Witness":
        return Witness(weight, _sample(weight).clone())

    def checksums(self, to_host: Callable[[Tensor], Tensor]) -> list[int] | None:
        """Of the sample after the step, and now. There are none for a model that has been cast since."""
        if self.weight.dtype != self.after_step.dtype or self.weight.is_meta:
            return None
        return [zlib.crc32(to_host(each).double().numpy().data) for each in (self.after_step, _sample(self.weight))]


def have_parted(ours: list[int] | None, theirs: list[int] | None) -> bool:
    return ours is not None and theirs is not None and ours[0] == theirs[0] and ours[1] != theirs[1]


def dense_weight_of(model: nn.Module) -> Tensor | None:
    """One that has just been trained, from the middle, since programs often edit only a model's first or last."""
    experts = spread_parameters()
    trained = [p for p in model.parameters() if p.grad is not None and p not in experts]
    plain = [p for p in trained if type(p) is nn.Parameter and p.is_contiguous() and not p.is_complex()]
    return plain[len(plain) // 2] if plain else None


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:SAMPLED_VALUES]
