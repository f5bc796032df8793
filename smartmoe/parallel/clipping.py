"""Clip by the norm of the whole model's gradient, in which every expert and every dense weight counts once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.parallel.experts import layers_with_experts, owners
from smartmoe.sharded import is_sharded, local

Groups = tuple[dist.ProcessGroup, ...]
# By the group that shares out the experts, or None if dense: each gradient, and the groups that it is sharded over.
Gradients = dict[dist.ProcessGroup | None, list[tuple[Tensor | None, Groups]]]


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As torch's function, but given the model. Call it on all ranks once the gradients are reduced.

    Returns the norm before clipping, which is the same on every rank.
    """
    if not isinstance(model, nn.Module):
        raise TypeError("pass the model, not its parameters: only the model tells which of them are experts")
    layer_of = owners(model)
    # The collectives follow from the layers and parameters, which the ranks agree on, and never from the gradients.
    gradients: Gradients = {group: [] for group in (None, *(layer.group for _, layer in layers_with_experts(model)))}
    for p in model.parameters():
        gradients[layer_of[p].group if p in layer_of else None].append((p.grad, shard_groups(p)))
    norm = total_norm(gradients, next(model.parameters(), torch.zeros(())), norm_type, error_if_nonfinite)
    scale_down(model.parameters(), max_norm, norm)
    return norm


@torch._disable_dynamo  # it would trace the collectives into ones that take no scalars
def total_norm(gradients: Gradients, like: Tensor, order: float, error_if_nonfinite: bool) -> Tensor:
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
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' total norm is {norm.item()}, so they cannot be clipped")
    return norm


@torch.no_grad()
def scale_down(parameters: Iterable[Tensor], max_norm: float, norm: Tensor) -> None:
    if gradients := [local(p.grad) for p in parameters if p.grad is not None]:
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
        dist.all_gather(norms, norm, group)
        norm = _combined(norms, order)
    return norm
