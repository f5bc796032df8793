"""Make torch's DistributedDataParallel right for MoE layers.

Left to itself it would overwrite every rank's experts with rank 0's, and then average the gradients of different
experts. So the experts go on its ignore list before it touches them, and are averaged here, over their replicas.
"""

import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from smartmoe.parallel import guard
from smartmoe.parallel.buckets import Averaging
from smartmoe.parallel.drift import DriftWatch
from smartmoe.parallel.experts import copy_from_first_rank, spread_layers
from smartmoe.parallel.groups import ranks_of, replicas
from smartmoe.parallel.reducer import Reducer
from smartmoe.routed import RoutedExperts


class Helpers(NamedTuple):
    reducers: list[Reducer]
    drift: DriftWatch
    dense: list[Tensor]


_HELPERS: weakref.WeakKeyDictionary[DistributedDataParallel, Helpers] = weakref.WeakKeyDictionary()


def take_over_experts(ddp: DistributedDataParallel, model: nn.Module) -> bool:
    """Called from within `ddp`'s constructor. Returns whether the model has any that need it."""
    layers, theirs = spread_layers(model), set()
    for layer in layers:
        _check_group(ddp.process_group, layer)
        tensors = [*layer.experts.parameters(), *layer.experts.buffers()]
        theirs.update(tensors)
        if group := replicas(layer, ddp.process_group):
            copy_from_first_rank(tensors, group)
    if layers:
        if not any(p.requires_grad and p not in theirs for p in model.parameters()):
            raise ValueError("DDP has nothing to do if only experts train: use smartmoe.DistributedGroupedDataParallel")
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        ddp.parameters_to_ignore.update(name for name, tensor in named if tensor in theirs)
        ddp.register_forward_pre_hook(_before_forward)
        _HELPERS[ddp] = _helpers(ddp, model)
    return bool(layers)


def _check_group(group: dist.ProcessGroup, layer: RoutedExperts) -> None:
    if not layer.settings.same_tokens and not set(ranks_of(layer.group)) <= set(ranks_of(group)):
        raise ValueError(
            f"DistributedDataParallel spans ranks {ranks_of(group)}, but an MoE layer takes tokens from ranks "
            f"{ranks_of(layer.group)}, whose dense weights would drift apart. Give it all the data-parallel ranks; "
            "the experts' replicas are found by themselves."
        )


@torch._disable_dynamo
def _before_forward(ddp: DistributedDataParallel, _: object) -> None:
    if not torch.is_grad_enabled():
        return
    if ddp not in _HELPERS:  # a copy, which has this hook but never ran the constructor
        _HELPERS[ddp] = _helpers(ddp, ddp.module)
    if ddp.require_backward_grad_sync:
        _HELPERS[ddp].drift.step(_HELPERS[ddp].dense, ddp.process_group)


def _helpers(ddp: DistributedDataParallel, model: nn.Module) -> Helpers:
    groups = {layer: replicas(layer, ddp.process_group) for layer in spread_layers(model)}
    dense: list[Tensor] = [p for name, p in model.named_parameters() if name not in ddp.parameters_to_ignore]
    return Helpers([_reducer(ddp, layer, group) for layer, group in groups.items() if group], DriftWatch(), dense)


def _reducer(ddp: DistributedDataParallel, layer: RoutedExperts, group: dist.ProcessGroup) -> Reducer:
    """One for each layer: with reentrant checkpointing, each layer's backward is a pass of its own."""
    wrapper, averaging = weakref.ref(ddp), Averaging(weakref.ref(group), 1 / group.size())

    def after_backward(reducer: Reducer) -> None:
        ddp = wrapper()
        # Both flags are off only within no_sync(). Averaging more often than needed would do no harm.
        if ddp and (ddp.require_backward_grad_sync or ddp.require_forward_param_sync):
            trained = [p for p in layer.experts.parameters() if p.requires_grad]
            reducer.finish({averaging: trained} if trained else {})

    reducer = Reducer(after_backward)
    guard.report_exchanges(layer, reducer)
    return reducer
