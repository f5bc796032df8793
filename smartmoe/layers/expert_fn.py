"""Runs an `expert_fn`, which may take and return nested tensors, through the pipeline, which knows only rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from smartmoe.layers import nested
from smartmoe.layers.nested import Nest
from smartmoe.routed import RoutedExperts


class Form(NamedTuple):
    """What the packed rows of a call stand for."""

    tokens: Nest  # with no rows
    autocast: torch.dtype | None  # for the experts alone, so that nested tensors travel unrounded

    @classmethod
    def of(cls, tokens: Nest, device: torch.device) -> "Form":
        cast = not isinstance(tokens, Tensor) and torch.is_autocast_enabled(device.type)
        return cls(nested.blank(tokens), torch.get_autocast_dtype(device.type) if cast else None)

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
            output = expert_fn(nested.unpack(rows, form.tokens), counts)
        nested.count_rows(output, "the experts' output")
        if not all(part.is_floating_point() for part in nested.leaves(output)):
            raise TypeError("the experts' outputs are weighted and summed, so all of them must be floating point")
        returned = nested.blank(output)
        return nested.pack(output)

    if meanwhile and form.autocast:
        meanwhile = torch.autocast(rows.device.type, form.autocast)(meanwhile)
    if not isinstance(form.tokens, Tensor):
        layer._outputs.clear()  # rows of one width may stand for different nests
    with form.casting(rows.device, False):
        return nested.unpack(layer.route(rows, ids, scores, meanwhile=meanwhile, fused=on_rows), returned)
