"""Cut and join stacks of experts, which have one row for each expert. Quantised optimizer state stays exact.

A quantised tensor, such as torchao's 8-bit Adam state, is a subclass that wraps its codes and a scale for each block
of values. Where a cut would run through a block, the values are dequantised instead.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from smartmoe.sharded import is_sharded

TABLES = {"qmap"}  # the inner tensors that do not grow with the rows


def by_expert(value: object, count: int, name: str = "") -> bool:
    """Whether a value that `count` stacked experts keep under `name` has a row for each of them."""
    return isinstance(value, Tensor) and value.shape[:1] == (count,) and not name.startswith("activation.")


def is_scalar(value: object) -> bool:
    return not value.dim() if isinstance(value, Tensor) else not isinstance(value, dict | list | tuple)


def is_quantised(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and not is_sharded(tensor)


def dequantised(tensor: Tensor) -> Tensor:
    if not is_quantised(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def runs(ids: Sequence[int], longest: int | None = None) -> Iterator[slice]:
    """The stretches of `ids` that count up by one."""
    start = 0
    for end in range(1, len(ids) + 1):
        if end == len(ids) or ids[end] != ids[end - 1] + 1 or end - start == longest:
            yield slice(start, end)
            start = end


def cut(stack: Tensor, start: int, stop: int) -> Tensor:
    """`stack[start:stop]`, which is a view unless the stack is quantised."""
    if not is_quantised(stack):
        return stack[start:stop]
    rows, inner = len(stack), _inner(stack)
    if start == stop or any(len(part) * edge % rows for part in inner.values() for edge in (start, stop)):
        return dequantised(stack)[start:stop]

    def part(name: str) -> Tensor:
        return inner[name][len(inner[name]) * start // rows : len(inner[name]) * stop // rows].clone()

    return _rebuilt(stack, stop - start, part)


def join(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts)`, which is always a new tensor."""
    if not all(map(is_quantised, parts)):
        return torch.cat([dequantised(part) for part in parts])
    return _rebuilt(parts[0], sum(map(len, parts)), lambda name: torch.cat([getattr(part, name) for part in parts]))


def take(stack: Tensor, ids: Sequence[int]) -> Tensor:
    """`stack[ids]`."""
    return join([cut(stack, ids[run][0], ids[run][-1] + 1) for run in runs(ids)] or [cut(stack, 0, 0)])


def _inner(stack: Any) -> dict[str, Tensor]:
    return {name: getattr(stack, name) for name in stack.__tensor_flatten__()[0] if name not in TABLES}


def _rebuilt(like: Any, rows: int, part: Callable[[str], Tensor]) -> Tensor:
    names, attributes = like.__tensor_flatten__()
    shape = torch.Size((rows, *like.shape[1:]))
    inner = {name: getattr(like, name) if name in TABLES else part(name) for name in names}
    attributes = [shape if isinstance(each, tuple) and each == like.shape else each for each in attributes]
    return type(like).__tensor_unflatten__(inner, attributes, shape, None)
