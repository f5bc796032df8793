"""Clip by the norm of the whole model's gradient, in which every expert and every dense weight counts once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.parallel.experts import (
    layers_with_experts,
    layers_with_idle_ranks,
    live_spread_layers,
    memory_of,
    model_of,
    spread_parameters,
)
from smartmoe.parallel.sharing import common_weights
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_sharded, local
from smartmoe.transport.waiting import waiting_for_ranks

Groups = tuple[dist.ProcessGroup, ...]
# By the group that shares out the experts, or None if dense: each gradient, and the groups that it is sharded over.
Gradients = dict[dist.ProcessGroup | None, list[tuple[Tensor | None, Groups]]]

NO_LIMIT = 1e6  # programs pass a `max_norm` of this much or more in order to measure the norm and clip nothing
_MEASURED_LOCALLY: dict[tuple[Hashable, ...], float] = {}  # the latest part of a model, and the order of its norm


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *,
    pipeline_group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As torch's function, but given the model. Call it on all ranks once the gradients are reduced.

    In a pipeline, `model` holds this rank's stages, and `pipeline_group` has one rank of each stage.
    Returns the norm before clipping, which is the same on every rank.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("pass the model, not its parameters: only the model tells which of them are experts")
    if not isinstance(pipeline_group, dist.ProcessGroup | None):
        raise TypeError(f"pipeline_group must be a process group, such as mesh.get_group('pp'), not {pipeline_group!r}")
    modules = set(model.modules())
    layers = [layer for _, layer in layers_with_experts(model)]
    layers += [layer for layer in live_spread_layers() if layer.experts in modules and layer not in modules]
    common = {p for layer in layers for p in common_weights(layer)}
    layer_of = {p: layer for layer in layers for p in layer.experts.parameters() if p not in common}
    # The collectives follow from the layers and parameters, which the ranks agree on, and never from the gradients.
    gradients: Gradients = {group: [] for group in (None, *(layer.group for layer in layers))}
    for p in model.parameters():
        gradients[layer_of[p].group if p in layer_of else None].append((_placed_like(p), shard_groups(p)))
    like = next(model.parameters(), torch.zeros(()))
    norm = total_norm(gradients, like, norm_type, error_if_nonfinite, pipeline_group)
    scale_down([p.grad for p in model.parameters() if p.grad is not None], max_norm, norm)
    return norm


def _placed_like(parameter: Any) -> Tensor | None:
    """The gradient. Under sequence parallelism a rank holds one term of it, whose norm tells nothing of the sum's."""
    differs = is_sharded(parameter.grad) and parameter.grad.placements != parameter.placements
    return parameter.grad.redistribute(placements=parameter.placements) if differs else parameter.grad


def get_total_norm(
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Takes the place of torch's function. All of a model's gradients give the norm over all ranks.

    A part of them gives this rank's norm, since one rank alone may be logging it. If that norm is then used to
    clip, it is completed first.
    """
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    norm = None if _compiling_without_experts(tensors) else _norm_with_experts(tensors, norm_type, error_if_nonfinite)
    return original(tensors, norm_type, error_if_nonfinite, foreach) if norm is None else norm


def clip_grads_with_norm_(
    original: Callable[..., None],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """Takes the place of torch's function."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [p.grad for p in parameters if p.grad is not None]
    if _compiling_without_experts(gradients) or not _clip_with_experts(gradients, max_norm, total_norm):
        original(parameters, max_norm, total_norm, foreach)


def _compiling_without_experts(gradients: list[Tensor]) -> bool:
    """torch.compile traces this comparison and guards on its outcome, so other models' clipping stays in one graph."""
    if not torch.compiler.is_compiling():
        return False
    theirs = {p.grad for p in spread_parameters() if p.grad is not None}
    return not any(gradient in theirs for gradient in gradients)


@torch._disable_dynamo
def _norm_with_experts(gradients: list[Tensor], order: float, error_if_nonfinite: bool) -> Tensor | None:
    """None if no gradient is a spread expert's."""
    _MEASURED_LOCALLY.clear()
    layers, with_idle_ranks = _layers_of(gradients), _with_idle_ranks(gradients)
    has_experts = any(layer is not None for layer in layers)
    if not (has_experts or with_idle_ranks):
        return None
    if _are_whole_models(gradients, [*layers, *with_idle_ranks]):
        return _norm_over_ranks(gradients, layers, order, error_if_nonfinite)
    _MEASURED_LOCALLY[tuple(map(memory_of, gradients))] = order
    if not has_experts:
        return None
    return total_norm({None: [(gradient, ()) for gradient in gradients]}, gradients[0], order, error_if_nonfinite)


@torch._disable_dynamo
def _clip_with_experts(gradients: list[Tensor], max_norm: float, norm: Tensor) -> bool:
    """False if torch's own function will do."""
    order = _MEASURED_LOCALLY.pop(tuple(map(memory_of, gradients)), None) if _MEASURED_LOCALLY else None
    if order is not None and max_norm < NO_LIMIT:  # this is no logging after all, so it must do what one process would
        layers = _layers_of(gradients)
        if _are_single_experts(gradients, layers) and not _with_idle_ranks(gradients):
            norm.copy_(total_norm({None: [(each, shard_groups(each)) for each in gradients]}, norm, order, False))
        else:
            norm.copy_(_norm_over_ranks(gradients, layers, order, False))
    if is_sharded(norm) or not any(map(is_sharded, gradients)) or all(each is None for each in _layers_of(gradients)):
        return False
    scale_down(gradients, max_norm, norm)
    return True


def _layers_of(gradients: list[Tensor]) -> list[RoutedExperts | None]:
    theirs = [(p.grad, layer) for p, layer in spread_parameters().items() if p.grad is not None]
    for key in id, memory_of:  # the first is quicker, and the second also knows a detached gradient
        layer_of = {key(gradient): layer for gradient, layer in theirs}
        layers = [layer_of.get(key(gradient)) for gradient in gradients]
        if any(layer is not None for layer in layers):
            break
    return layers


def _with_idle_ranks(gradients: list[Tensor]) -> list[RoutedExperts]:
    """The layers in these gradients' models of which some rank holds no expert. That rank's list may be empty."""
    layers = [layer for layer in layers_with_idle_ranks() if not _is_frozen_stack(layer.experts)]
    if not layers or not gradients:
        return [layer for layer in layers if not any(p.numel() for p in layer.experts.parameters())]
    given = set(map(memory_of, gradients))
    return [layer for layer in layers if not given.isdisjoint(_gradient_memory(model_of(layer).parameters()))]


def _is_frozen_stack(experts: nn.Module) -> bool:
    """As under LoRA. Every rank can tell, since an empty stack has parameters too, unlike an empty list."""
    return not isinstance(experts, nn.ModuleList) and not any(p.requires_grad for p in experts.parameters())


def _are_single_experts(gradients: list[Tensor], layers: list[RoutedExperts | None]) -> bool:
    """Whether they are of particular modules in a list of experts, which no other rank has, and not of all experts."""
    lists = {layer for layer in layers if layer is not None and isinstance(layer.experts, nn.ModuleList)}
    if not lists or lists != set(layers):
        return False
    if len(lists) == 1 and 1 in next(iter(lists)).placement.sizes:  # one expert looks like all of them
        return True
    given = set(map(memory_of, gradients))
    by_expert = (_gradient_memory(expert.parameters()) for layer in lists for expert in layer.experts)
    return any(theirs and given.isdisjoint(theirs) for theirs in by_expert)


def _gradient_memory(parameters: Iterable[Tensor]) -> set[Hashable]:
    return {memory_of(p.grad) for p in parameters if p.grad is not None}


def _are_whole_models(gradients: list[Tensor], layers: list[RoutedExperts | None]) -> bool:
    """All of a model's gradients on one device mesh count as whole: accelerate and Trainer ask for a mesh at a time."""
    models, given = {model_of(layer) for layer in set(layers) if layer is not None}, set(map(id, gradients))
    others = [p.grad for model in models for p in model.parameters() if p.grad is not None and id(p.grad) not in given]
    if not others:
        return True
    memory = set(map(memory_of, gradients))
    meshes = {getattr(each, "device_mesh", None) for each in gradients} or {None}
    return all(memory_of(each) in memory for each in others if getattr(each, "device_mesh", None) in meshes)


def _norm_over_ranks(
    tensors: list[Tensor], layers: list[RoutedExperts | None], order: float, error_if_nonfinite: bool
) -> Tensor:
    if _with_idle_ranks(tensors):
        raise ValueError(
            "some ranks hold no expert of an MoE layer, so torch would leave them out: use smartmoe.clip_grad_norm_"
        )
    common = _gradient_memory(p for layer in set(layers) if layer is not None for p in common_weights(layer))
    gradients: Gradients = {None: []}
    for tensor, layer in zip(tensors, layers):
        group = None if layer is None or (common and memory_of(tensor) in common) else layer.group
        gradients.setdefault(group, []).append((tensor, shard_groups(tensor)))
    return total_norm(gradients, tensors[0], order, error_if_nonfinite)


@torch._disable_dynamo  # it would trace the collectives into ones that take no scalars
def total_norm(
    gradients: Gradients, like: Tensor, order: float, error_if_nonfinite: bool, stages: dist.ProcessGroup | None = None
) -> Tensor:
    """On the device of `like`, and in its dtype or float32."""
    if not (order := float(order)) > 0:
        raise ValueError(f"norm_type must be positive, not {order}")
    zero = torch.zeros((), dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
    totals = []
    for group, members in gradients.items():
        by_sharding: dict[Groups, list[Tensor]] = defaultdict(list)
        for gradient, shards in members:
            by_sharding[shards] += [local(gradient)] if gradient is not None and local(gradient).numel() else []
        norms = [_across(shards, _norm(alike, order, zero), order) for shards, alike in by_sharding.items()]
        totals.append(_across([group] if group else [], _combined([zero, *norms], order), order))
    norm = _combined(totals, order)
    if stages is not None:  # whose dtypes may differ
        norm = _across([stages], norm.double(), order).to(zero)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' total norm is {norm.item()}, so they cannot be clipped")
    return norm


@torch.no_grad()
def scale_down(gradients: list[Tensor], max_norm: float, norm: Tensor) -> None:
    if gradients := list(map(local, gradients)):
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1).to(gradients[0].device))


def shard_groups(parameter: Any) -> Groups:
    if not is_sharded(parameter):
        return ()
    mesh = parameter.device_mesh
    split = [dim for dim, placement in enumerate(parameter.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(dim) for dim in split if mesh.size(dim) > 1)


def _norm(gradients: list[Tensor], order: float, zero: Tensor) -> Tensor:
    norms = [zero]
    for dtype in dict.fromkeys(g.dtype for g in gradients):
        wide = torch.promote_types(dtype, torch.float32)
        norms += torch._foreach_norm([g for g in gradients if g.dtype == dtype], order, dtype=wide)
    return _combined([norm.to(zero) for norm in norms], order)


def _combined(norms: list[Tensor], order: float) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(norms), order)


def _across(groups: Any, norm: Tensor, order: float) -> Tensor:
    """Gathered rather than reduced: every rank then gets the same bits, and a NaN survives a maximum."""
    for group in groups:
        norms = [torch.empty_like(norm) for _ in range(group.size())]
        with waiting_for_ranks("the norm of a whole model's gradients"):
            dist.all_gather(norms, norm, group)
        norm = _combined(norms, order)
    return norm
