"""A router's logits in at least float32, whatever the dtype of its weights and its input."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from smartmoe.experts.binding import is_hooked
from smartmoe.gates.utils import precise

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}


class PreciseProducts(TorchFunctionMode):
    """Widens the factors of every product, so that a module with 16-bit weights can be called in float32."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in PRODUCTS:
            args, kwargs = tree_map_only(Tensor, lambda t: precise(t) if t.is_floating_point() else t, (args, kwargs))
        return func(*args, **(kwargs or {}))


def precise_logits(router: nn.Module, x: Tensor) -> Tensor:
    casting = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    with torch.autocast(x.device.type, enabled=False) if casting else nullcontext():
        if type(router) is nn.Linear and "forward" not in vars(router) and not is_hooked(router):
            return _linear(x, router.weight, router.bias)
        with PreciseProducts():  # an adapter, a hook or a quantised layer has to be called
            return precise(router(precise(x)))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x = precise(x)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
