"""Tokens made of several tensors, in lists, tuples and dicts.

The core knows only rows, so they travel as the rows of one matrix, and are unpacked again for `expert_fn`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from textwrap import shorten
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from smartmoe.routed import RoutedExperts

Nest = Any  # a tensor, or containers of them, all with one row for each token


def each(function: Callable[..., Tensor], nest: Nest, *others: Nest) -> Nest:
    return function(nest, *others) if isinstance(nest, Tensor) else pytree.tree_map(function, nest, *others)


def leaves(nest: Nest) -> list[Any]:
    return pytree.tree_leaves(nest)


def first(nest: Nest) -> Tensor:
    return nest if isinstance(nest, Tensor) else leaves(nest)[0]


def describe(nest: Nest) -> str:
    """Each leaf's place, dtype and shape, in order."""
    parts = [
        f"{path} {part.dtype} {list(part.shape)}" if isinstance(part, Tensor) else f"{path} {type(part).__name__}"
        for path, part in _by_path(nest).items()
    ]
    return shorten(", ".join(parts) or "nothing", 1000)


def count_rows(nest: Nest, what: str) -> int:
    parts = leaves(nest)
    if not parts or not all(isinstance(part, Tensor) and part.dim() and not part.is_complex() for part in parts):
        raise TypeError(
            f"{what} must be real tensors with a row for each token, alone or in lists and dicts, not {describe(nest)}"
        )
    if len({part.shape[0] for part in parts}) > 1:
        raise ValueError(f"the tensors of {what} differ in their first dimension: {[len(part) for part in parts]}")
    return len(parts[0])


def blank(nest: Nest) -> Nest:
    """The same nest with no rows: all that `unpack` needs to know."""
    return each(lambda part: torch.empty(0, *part.shape[1:], dtype=part.dtype), nest)


def pack(nest: Nest) -> Tensor:
    """[rows, width], in the widest float type present. Integers go byte by byte, which every float type holds."""
    if isinstance(nest, Tensor) and nest.dim() == 2:
        return nest
    parts = [part for _, part in sorted(_by_path(nest).items())]
    floats = [part.dtype for part in parts if part.is_floating_point()]
    dtype = reduce(torch.promote_types, floats) if floats else torch.float32
    columns = [part if part.is_floating_point() else _bytes(part) for part in parts]
    return torch.cat([column.reshape(len(part), _width(part)).to(dtype) for column, part in zip(columns, parts)], 1)


def unpack(rows: Tensor, like: Nest) -> Nest:
    if isinstance(like, Tensor) and like.dim() == 2:
        return rows
    parts = _by_path(like)
    columns = dict(zip(sorted(parts), rows.split([_width(parts[path]) for path in sorted(parts)], 1)))
    restored = [_restore(columns[path], part) for path, part in parts.items()]
    return pytree.tree_unflatten(restored, pytree.tree_structure(like))


def _by_path(nest: Nest) -> dict[str, Tensor]:
    """Columns are sorted by these names, since ranks may fill a dict in different orders."""
    return {pytree.keystr(path): part for path, part in pytree.tree_leaves_with_path(nest)}


def _bytes(part: Tensor) -> Tensor:
    return part.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _width(part: Tensor) -> int:
    return part.shape[1:].numel() * (1 if part.is_floating_point() else part.itemsize)


def _restore(columns: Tensor, like: Tensor) -> Tensor:
    if like.is_floating_point():
        values = columns.to(like.dtype, copy=True)  # experts may work in place, which split()'s views forbid
    else:
        values = columns.new_empty(len(columns) * like.shape[1:].numel(), dtype=like.dtype)
        values.view(torch.uint8).copy_(columns.detach().flatten())
    return values.reshape(len(columns), *like.shape[1:])


class Form(NamedTuple):
    """What the packed rows of a call stand for."""

    tokens: Nest  # with no rows
    autocast: torch.dtype | None  # for the experts alone, so that nested tensors travel unrounded

    @classmethod
    def of(cls, tokens: Nest, device: torch.device) -> "Form":
        cast = not isinstance(tokens, Tensor) and torch.is_autocast_enabled(device.type)
        return cls(blank(tokens), torch.get_autocast_dtype(device.type) if cast else None)

    def casting(self, device: torch.device, enabled: bool) -> AbstractContextManager[object]:
        return torch.autocast(device.type, self.autocast, enabled) if self.autocast else nullcontext()


def route_fused(
    layer: RoutedExperts,
    expert_fn: Callable[[Nest, Tensor], Nest],
    form: Form,
    rows: Tensor,
    ids: Tensor,
    scores: Tensor,
    meanwhile: Callable[[], None] | None = None,
) -> Nest:
    returned: Nest = torch.empty(0, 0)  # like a plain matrix, until the experts have spoken

    def on_rows(rows: Tensor, counts: Tensor) -> Tensor:
        nonlocal returned
        with form.casting(rows.device, True):
            output = expert_fn(unpack(rows, form.tokens), counts)
        count_rows(output, "the experts' output")
        if not all(part.is_floating_point() for part in leaves(output)):
            raise TypeError("the experts' outputs are weighted and summed, so all of them must be floating point")
        returned = blank(output)
        return pack(output)

    if meanwhile and form.autocast:
        meanwhile = torch.autocast(rows.device.type, form.autocast)(meanwhile)
    if not isinstance(form.tokens, Tensor):
        layer._outputs.clear()  # rows of one width may stand for different nests
    with form.casting(rows.device, False):
        return unpack(layer.route(rows, ids, scores, meanwhile=meanwhile, fused=on_rows), returned)
