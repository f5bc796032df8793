"""Keep a layer's weights equal on the ranks of its `slice_group`.

Those ranks get the same input, so a data-parallel wrapper usually leaves them out of its reduction. But within the
layer each routes other tokens. So the layer's gradients are averaged over them during backward, before a wrapper sees
them: those of the gate and the shared experts over all, and those of the experts over the ones that hold the same.
"""

import weakref
from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from smartmoe.parallel.groups import ranks_of, replicas, slice_group_of
from smartmoe.routed import RoutedExperts, Run
from smartmoe.sharded import is_fsdp_unit, is_sharded, local

_SEEN = WeakIdKeyDictionary()  # parameters
_LEFT_TO_WRAPPER: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_REPLICAS: weakref.WeakKeyDictionary[RoutedExperts, dist.ProcessGroup | None] = weakref.WeakKeyDictionary()


def leave_to_wrapper(layer: RoutedExperts, *, dense: Iterable[int] = (), experts: Iterable[int] = ()) -> None:
    """A wrapper says among which ranks it averages the layer's gradients. If those span the slices, that suffices."""
    if group := slice_group_of(layer):
        for part, ranks in (layer, dense), (layer.experts, experts):
            if set(ranks_of(group)) <= set(ranks):
                _LEFT_TO_WRAPPER.add(part)


def average_over_slices(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """Parameters are looked up at each call, since FSDP2 shows the ones that get gradients only during a call."""
    if torch.is_grad_enabled() and (group := slice_group_of(layer)):
        if layer not in _LEFT_TO_WRAPPER:
            _hook(layer, group, but=layer.experts)
        if layer.experts is not None and layer.experts not in _LEFT_TO_WRAPPER:
            if layer not in _REPLICAS:
                _REPLICAS[layer] = replicas(layer, group)
            if holders := _REPLICAS[layer]:
                _hook(layer.experts, holders)
    return run(x, scores)


def _hook(module: nn.Module, group: dist.ProcessGroup, but: nn.Module | None = None) -> None:
    if is_fsdp_unit(module) and any(map(is_sharded, shards := _unseen(_parameters(module, but)))):
        module.unshard()  # type: ignore[operator]
        if gathered := set(shards) - set(_parameters(module, but)):  # a unit that is not running, such as the gate
            _SEEN.update(dict.fromkeys(gathered))
            _hook(module, group, but)
            module.reshard()  # type: ignore[operator]
            return
    for parameter in _unseen(module.parameters(recurse=False)):
        _SEEN[parameter] = None
        if all(placement.is_replicate() for placement in getattr(parameter, "placements", ())):
            parameter.register_hook(partial(_average, weakref.ref(group)))
    for child in module.children():
        if child is not but:
            _hook(child, group)


def _parameters(module: nn.Module, but: nn.Module | None) -> list[Tensor]:
    skipped = set(() if but is None else but.parameters())
    return [parameter for parameter in module.parameters() if parameter not in skipped]


def _unseen(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad and parameter not in _SEEN]


def _average(group: weakref.ref[dist.ProcessGroup], gradient: Tensor) -> Tensor:
    mean = (gradient / dist.get_world_size(group())).contiguous()
    dist.all_reduce(local(mean), group=group())
    return mean
