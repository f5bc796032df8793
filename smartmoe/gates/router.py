"""The arithmetic of `TopKGate`: logits in at least float32, and from them the routing, on a GPU in one kernel."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from smartmoe.experts import routing
from smartmoe.experts.binding import is_hooked
from smartmoe.experts.kernels import choice
from smartmoe.experts.routing import Routing, Rule
from smartmoe.gates.utils import precise

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum"}
route_logits = choice.accelerated("router")(routing.route_logits)
route_logits_backward = choice.accelerated("router")(routing.route_logits_backward)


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
    narrow = x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    if narrow and x.ndim == 2 and _runs_eagerly_on_a_gpu(x, weight):
        logits = WideProduct.apply(x, weight) if torch.is_grad_enabled() else _wide_product(x, weight.T)
        return logits if bias is None else logits + bias
    x = precise(x)
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _runs_eagerly_on_a_gpu(*tensors: Tensor) -> bool:
    """The compiler fuses plain torch by itself. torch has 16-bit products with float32 results from the A100 on."""
    if tensors[0].is_cpu or torch.compiler.is_compiling():
        return False
    are_plain = all(type(each) in (Tensor, nn.Parameter) for each in tensors)
    return are_plain and choice.capability(tensors[0].device) >= (8, 0)


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out_dtype=torch.float32)


class WideProduct(torch.autograd.Function):
    """`x @ weight.T` in float32, with no float32 copy of `x`. A product of two 16-bit numbers is exact in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _wide_product(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        if x.dtype == torch.float16:  # small gradients lie outside its range
            return grad @ weight.float() if wants_x else None, grad.T @ x.float() if wants_weight else None
        # Two bfloat16 numbers, the gradient and what rounding took from it, hold twice as many digits as the results.
        both = x.new_empty(len(x), 2 * len(weight))
        rounded, rest = both.chunk(2, 1)
        torch.sub(grad, rounded.copy_(grad), out=rest)
        x_grad = both @ torch.cat([weight, weight]) if wants_x else None
        if not wants_weight:
            return x_grad, None
        first, second = _wide_product(both.T, x).chunk(2)
        return x_grad, torch.add(first, second, out=torch.empty_like(weight))


def route(logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule) -> Routing:
    if not _runs_eagerly_on_a_gpu(logits) or choice.unavailable(logits.device):
        return routing.route_logits(logits, bias, padding, rule)
    return (RouteLogits.apply if logits.requires_grad else route_logits)(logits, bias, padding, rule)


class RouteLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule) -> tuple[Any, ...]:
        ids, scores, sums, load = route_logits(logits, bias, padding, rule)
        ctx.save_for_backward(logits, ids, padding)
        ctx.mark_non_differentiable(*[] if load is None else [load])
        ctx.set_materialize_grads(False)
        ctx.rule = rule
        return ids, scores, sums, load

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, score_grads: Tensor | None, sum_grads: Tensor | None, __: None) -> tuple[Any, ...]:
        if score_grads is None and sum_grads is None:
            return None, None, None, None
        logits, ids, padding = ctx.saved_tensors
        return route_logits_backward(logits, ids, padding, score_grads, sum_grads, ctx.rule), None, None, None
