"""Correct or refuse those of torch's training tools that take each rank's gradients for a copy of the others'.

Programs import these tools by name, often before smartmoe, and torch offers no hook for them. So the private function
that each calls is wrapped, once a layer with experts on several ranks has run. Calls without such experts pass through.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from smartmoe.parallel import guard
from smartmoe.parallel.clipping import Gradients, scale_down, shard_groups, total_norm
from smartmoe.parallel.groups import ranks_of
from smartmoe.parallel.scaling import unscale_together
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_sharded


@cache
def adapt_torch() -> None:
    _wrap(clip_grad, "_get_total_norm", _norm_of_all_ranks)
    _wrap(clip_grad, "_clip_grads_with_norm_", _scale_shards)
    _wrap(torch.amp.GradScaler, "_unscale_grads_", _overflow_of_all_ranks)
    register_optimizer_step_pre_hook(_refuse_zero)


def _wrap(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    opaque = torch._disable_dynamo(replacement)  # which tensors are experts' must not be baked into a graph
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: opaque(original, *args, **kwargs)))


def _owners() -> dict[Tensor, RoutedExperts]:
    return {parameter: layer for layer in guard.SPREAD for parameter in layer.experts.parameters()}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _require_experts_everywhere(layers: Iterable[RoutedExperts], instead: str) -> None:
    if not all(layer.placement.sizes.all() for layer in layers):
        raise ValueError(f"some ranks hold no expert of an MoE layer, so torch would leave them out: use {instead}")


@torch.no_grad()
def _norm_of_all_ranks(
    original: Callable[..., Tensor],
    tensors: Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    layer_of = {p.grad: layer for p, layer in _owners().items() if p.grad is not None}
    layers = [layer_of[tensor] for tensor in tensors if tensor in layer_of]
    if len(layers) in (0, len(tensors)):  # experts alone may be clipped one by one, and move no dense weight
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    _require_experts_everywhere(set(layers), "smartmoe.clip_grad_norm_")
    gradients: Gradients = {group: [] for group in (None, *(layer.group for layer in layers))}
    for tensor in tensors:
        gradients[layer_of[tensor].group if tensor in layer_of else None].append((tensor, shard_groups(tensor)))
    return total_norm(gradients, tensors[0], norm_type, error_if_nonfinite)


def _scale_shards(
    original: Callable[..., None], parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Under FSDP2 the experts have a device mesh of their own, and torch cannot scale two meshes in one call."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if type(total_norm) is Tensor and any(map(is_sharded, _owners().keys() & parameters)):
        scale_down(parameters, max_norm, total_norm)
    else:
        original(parameters, max_norm, total_norm, foreach)


def _overflow_of_all_ranks(
    original: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: Optimizer, *args: Any
) -> dict[torch.device, Tensor]:
    layer_of, parameters = _owners(), _parameters(optimizer)
    if not (layers := dict.fromkeys(layer_of[p] for p in parameters if p in layer_of)):
        return original(scaler, optimizer, *args)
    _require_experts_everywhere(layers, "smartmoe.GradScaler")
    groups = [*(layer.group for layer in layers), *(group for p in parameters for group in shard_groups(p))]
    return unscale_together(partial(original, scaler), dict.fromkeys(groups), optimizer, *args)


def _refuse_zero(optimizer: Any, *_: object) -> None:
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")  # slow to import
    if zero is None or not isinstance(optimizer, zero.ZeroRedundancyOptimizer):
        return
    layer_of = _owners()
    for layer in {layer_of[p] for p in _parameters(optimizer) if p in layer_of}:
        if mixed := guard.with_other_experts(layer, ranks_of(optimizer.process_group)):
            raise ValueError(
                f"ranks {mixed} hold different experts, which ZeroRedundancyOptimizer would overwrite with one rank's. "
                "Give it the dense parameters only, and the experts an optimizer of their own."
            )
