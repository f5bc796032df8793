"""Make torch's DistributedDataParallel right for MoE layers.

Left to itself it would overwrite every rank's experts with rank 0's, and then average the gradients of different
experts. So the experts go on its ignore list before it touches them, and are averaged here, over their replicas.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from smartmoe.parallel.drift import DriftWatch
from smartmoe.parallel.experts import (
    copy_from_first_rank,
    layers_with_experts,
    set_model,
    spread_layers,
    spread_parameters,
    with_other_experts,
)
from smartmoe.parallel.groups import DATA_PARALLEL, gathered, ranks_of, replicas, slice_group_of
from smartmoe.parallel.reducer import Averaging, Reducer
from smartmoe.parallel.sharing import settle_shared_weights
from smartmoe.parallel.state.model import under_ddp
from smartmoe.parallel.tensor_parallel import leave_to_wrapper
from smartmoe.routed import RoutedExperts


class Helpers(NamedTuple):
    reducers: list[Reducer]
    drift: DriftWatch
    dense: list[Tensor]


_HELPERS: weakref.WeakKeyDictionary[DistributedDataParallel, Helpers] = weakref.WeakKeyDictionary()
_REPLICATED: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules in which a DDP found no spread layer
_CHECKED: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # experts that are in none of those
AWAITING_BACKWARD: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()  # which reduces, even in no_sync()
_MISTAKEN = (
    "an MoE layer's experts are replicated as if every rank held the same ones. Build the model anew, and wrap all of "
    "it in DistributedDataParallel."
)


def on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """DDP's constructor stores the model before it copies rank 0's parameters: the last moment to save the experts."""
    if not isinstance(parent, DistributedDataParallel) or module is None or parent._modules:
        return
    layers = spread_layers(module)
    theirs = {p for layer in layers for p in layer.experts.parameters()}
    if not (spread_parameters().keys() - theirs).isdisjoint(module.parameters()):
        raise ValueError(_MISTAKEN)
    if layers:
        _require_ignore_list(parent)
        settle_shared_weights(module)
        _take_over_experts(parent, module, layers)
    else:
        _REPLICATED.add(module)
        _CHECKED.clear()
    for _, layer in layers_with_experts(module):
        if slice_group_of(layer):
            leave_to_wrapper(layer, dense=ranks_of(parent.process_group), experts=ranks_of(parent.process_group))


def check_layer(layer: RoutedExperts, _: Tensor) -> None:
    """Refuse experts that were put into a model after DDP had wrapped it."""
    if layer.world_size > 1 and layer.experts is not None and layer.experts not in _CHECKED:
        theirs = set(layer.experts.parameters())
        if any(not theirs.isdisjoint(module.parameters()) for module in _REPLICATED):
            raise ValueError(_MISTAKEN)
        _CHECKED.add(layer.experts)


def sync_module_states(
    original: Callable[..., None],
    module: nn.Module,
    process_group: dist.ProcessGroup,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Iterable[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    """The step of DDP's constructor that copies one rank's weights to the others, for programs that call it alone."""
    ignored = set(params_and_buffers_to_ignore)
    if not any(vars(ddp).get("parameters_to_ignore") is params_and_buffers_to_ignore for ddp in _HELPERS):  # not by DDP
        ignored.update(_sync_experts(module, process_group))
    original(module, process_group, broadcast_bucket_size, src, ignored, *args, **kwargs)


def refuse_join(
    original: Callable[..., None],
    join: object,
    joinables: list[Any],
    enable: bool = True,
    throw_on_early_termination: bool = False,
    **options: Any,
) -> None:
    spread = any(isinstance(each, nn.Module) and spread_layers(each) for each in joinables)
    if spread and enable and not throw_on_early_termination:
        raise ValueError(
            "join() lets a rank stop early, but the other ranks' tokens need its experts. Give all ranks the same "
            "number of batches, as DistributedSampler does, or pass throw_on_early_termination=True to stop them all."
        )
    original(join, joinables, enable, throw_on_early_termination, **options)


def refuse_zero_redundancy(optimizer: Any, *_: object) -> None:
    zero: Any = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())  # slow to import
    if not isinstance(optimizer, zero):
        return
    layer_of = spread_parameters()
    for layer in {layer_of[p] for group in optimizer.param_groups for p in group["params"] if p in layer_of}:
        if mixed := with_other_experts(layer, ranks_of(optimizer.join_process_group)):
            raise ValueError(
                f"ranks {mixed} hold different experts, which ZeroRedundancyOptimizer would overwrite with one rank's. "
                "Give it the dense parameters only, and the experts an optimizer of their own."
            )


def _require_ignore_list(ddp: DistributedDataParallel) -> None:
    """The constructor must have made its ignore list by now, and must not have copied any parameter yet."""
    ready = isinstance(getattr(ddp, "parameters_to_ignore", None), set) and hasattr(ddp, "process_group")
    if not ready or hasattr(ddp, "reducer"):
        raise RuntimeError(
            "DistributedDataParallel cannot be used with experts on several ranks, because this version of its "
            "constructor is not what smartmoe expects. Use smartmoe.DistributedGroupedDataParallel."
        )


def _take_over_experts(ddp: DistributedDataParallel, model: nn.Module, layers: list[RoutedExperts]) -> None:
    for layer in layers:
        set_model(layer, model)
        _check_group(ddp.process_group, layer)
    theirs = _sync_experts(model, ddp.process_group)
    if not any(p.requires_grad and name not in theirs for name, p in model.named_parameters()):
        raise ValueError("DDP has nothing to do if only experts train: use smartmoe.DistributedGroupedDataParallel")
    ddp.parameters_to_ignore.update(theirs)
    under_ddp(layers, ddp.process_group)
    ddp.register_forward_pre_hook(_before_forward)
    ddp.register_forward_hook(_after_forward)
    _HELPERS[ddp] = _helpers(ddp, model)


def _sync_experts(model: nn.Module, ranks: dist.ProcessGroup) -> set[str]:
    """Make the replicas of each spread expert equal. Returns all names of the experts' tensors."""
    theirs = set()
    for layer in spread_layers(model):
        tensors = [*layer.experts.parameters(), *layer.experts.buffers()]
        theirs.update(tensors)
        if group := replicas(layer, ranks):
            copy_from_first_rank(tensors, group)
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name for name, tensor in named if tensor in theirs}


def _check_group(group: dist.ProcessGroup, layer: RoutedExperts) -> None:
    reached = set(ranks_of(group))
    if slices := slice_group_of(layer):  # whose ranks have the same dense gradients without DDP
        reached.update(*gathered(ranks_of(slices), group))
    if not layer.settings.same_tokens and not set(ranks_of(layer.group)) <= reached:
        raise ValueError(
            f"DistributedDataParallel spans ranks {ranks_of(group)}, but an MoE layer takes tokens from ranks "
            f"{ranks_of(layer.group)}, whose dense weights would drift apart. Give it all the data-parallel ranks; "
            "the experts' replicas are found by themselves."
        )


@torch._disable_dynamo
def _before_forward(ddp: DistributedDataParallel, _: object) -> None:
    if torch.is_grad_enabled() and ddp not in _HELPERS:  # a copy, which has this hook but never ran the constructor
        _HELPERS[ddp] = _helpers(ddp, ddp.module)


@torch._disable_dynamo
def _after_forward(ddp: DistributedDataParallel, _: object, output: Any) -> None:
    """Not before, since a step's first collective must be the one by which `join()` finds ranks that have ended."""
    if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
        _HELPERS[ddp].drift.step(_HELPERS[ddp].dense, ddp.process_group)
        await_backward(ddp, output)


def await_backward(ddp: DistributedDataParallel, output: Any) -> None:
    """DDP's reducer does not tell whether a forward has prepared it, as one that only evaluates may have."""
    AWAITING_BACKWARD.add(ddp)
    wrapper = weakref.ref(ddp)
    for tensor in _find_tensors(output):
        if tensor.grad_fn:
            tensor.register_hook(lambda _: AWAITING_BACKWARD.difference_update(filter(None, [wrapper()])))


def _helpers(ddp: DistributedDataParallel, model: nn.Module) -> Helpers:
    groups = {layer: replicas(layer, ddp.process_group) for layer in spread_layers(model)}
    DATA_PARALLEL.update({layer: [weakref.ref(ddp.process_group)] for layer in groups})
    dense: list[Tensor] = [p for name, p in model.named_parameters() if name not in ddp.parameters_to_ignore]
    return Helpers([_reducer(ddp, layer, group) for layer, group in groups.items() if group], DriftWatch(), dense)


def average_experts(ddp: DistributedDataParallel) -> None:
    """Do what the end of a backward through the experts does."""
    for reducer in _HELPERS[ddp].reducers if ddp in _HELPERS else ():
        reducer.end_of_backward()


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
    reducer.listen_to(layer)
    return reducer
