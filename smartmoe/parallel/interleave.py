"""`interleave`: one micro-batch computes while another's tokens travel. `dispatch/turns.py` runs them."""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from smartmoe.dispatch.micro_batch import Switch, current, run_in_order
from smartmoe.dispatch.node_numbers import NodeNumbers
from smartmoe.dispatch.turns import Ring
from smartmoe.groups import backend_of, is_alive
from smartmoe.layers.interleaved import layer_switches, uncollected_losses
from smartmoe.parallel.experts import live_spread_layers, spread_layers
from smartmoe.parallel.groups import DATA_PARALLEL, gathered, ranks_of
from smartmoe.parallel.interleaved_checks import UnchangedModel
from smartmoe.parallel.interleaved_globals import global_switches
from smartmoe.parallel.patches import wrapper_switches
from smartmoe.planner.order import IN_FLIGHT
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_fsdp_unit
from smartmoe.trace.ranges import warn_if_threads_are_missed
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.together import device_of

Item = TypeVar("Item")
Result = TypeVar("Result")
_OUTLIVED_COLLECTION: WeakSet[RoutedExperts] = WeakSet()
_SWITCHING = threading.Lock()


def interleave(
    micro_step: Callable[[Item], Result],
    micro_batches: Iterable[Item],
    model: nn.Module | None = None,
    *,
    in_flight: int = IN_FLIGHT,
) -> list[Result]:
    """`[micro_step(each) for each in micro_batches]`, with one micro-batch computing while another's tokens travel.

    `micro_step` runs forward and backward, or inference alone. All ranks call this with as many micro-batches. Given
    the wrapped `model`, gradients are reduced once, at the end. At most `in_flight` micro-batches are under way.
    """
    if type(in_flight) is not int or in_flight < 1:
        raise ValueError(f"in_flight must be a positive integer, not {in_flight!r}")
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
    items = list(micro_batches)
    layers = layers_in_use() if model is None else spread_layers(model)
    groups = {layer.group: layer for layer in layers if layer.group and is_alive(layer.group)}
    if current() or any(map(ExpertGroup.is_serving, groups)):
        return [micro_step(item) for item in items]
    ep_groups = [ExpertGroup.of(group, device_in(layer, group)) for group, layer in groups.items()]
    require_equal_counts(len(items), in_flight, ep_groups, layers)
    takes_turns = bool(groups) and in_flight > 1
    if len(items) < 2 or not (takes_turns or is_wrapped(model)) or (wrappers := wrapper_switches(model)) is None:
        return [micro_step(item) for item in items]
    if not takes_turns:
        with around_all(wrappers):
            return run_in_order(micro_step, items, wrappers)  # which still reduces once
    warn_if_threads_are_missed()
    numbers = NodeNumbers(micro_step, uncollected_losses)
    switches = [*wrappers, *global_switches(), *layer_switches(), UnchangedModel(model, layers), numbers]
    with around_all(switches):
        return Ring(numbers.micro_step, items, in_flight, switches, ep_groups[0]).run()


@contextmanager
def around_all(switches: Sequence[Switch]) -> Iterator[None]:
    if not _SWITCHING.acquire(blocking=False):
        raise RuntimeError("another thread is in interleave, and a process can run only one at a time")
    with ExitStack() as stack:
        stack.callback(_SWITCHING.release)
        for switch in switches:
            stack.enter_context(switch.around_all())
        yield


def layers_in_use() -> list[RoutedExperts]:
    """All spread layers but those of dropped models, which each rank's garbage collector frees at another time.

    Only their groups matter, so a program that keeps its layers on one group pays for a single collection.
    """
    several_groups = len({layer.group for layer in live_spread_layers() if is_alive(layer.group)}) > 1
    if several_groups or not _OUTLIVED_COLLECTION.issuperset(live_spread_layers()):
        gc.collect()
        _OUTLIVED_COLLECTION.update(live_spread_layers())
    return live_spread_layers()


def is_wrapped(model: nn.Module | None) -> bool:
    modules = () if model is None else model.modules()
    return any(isinstance(each, nn.parallel.DistributedDataParallel) or is_fsdp_unit(each) for each in modules)


def device_in(layer: RoutedExperts, group: dist.ProcessGroup) -> torch.device:
    """Where the layer's calls will be, unless its weights are offloaded."""
    return next((p.device for p in layer.parameters() if backend_of(group, p.device.type)), device_of(group))


def require_equal_counts(
    count: int, in_flight: int, ep_groups: Sequence[ExpertGroup], layers: Sequence[RoutedExperts]
) -> None:
    """The order of turns follows from these two numbers, on all ranks that share experts or a wrapper."""
    seen = {(count, in_flight)}
    for group in dict.fromkeys(group() for layer in layers for group in DATA_PARALLEL.get(layer, ())):
        if group and is_alive(group) and not set(ranks_of(group)) <= set(ranks_of(ep_groups[0].process_group())):
            seen = seen.union(*gathered(seen, group))
    # A rank whose own replicas agree hears of the others from the ranks that it shares experts with.
    subject = (
        ("the number of micro-batches", count),
        ("in_flight", in_flight),
        ("the replicas' numbers", (*sorted(seen),)),
    )
    for ep_group in ep_groups:
        ep_group.handshake("interleave", subject)
    if len(seen) > 1:
        raise ValueError(f"the ranks disagree in interleave: the number of micro-batches and in_flight are {seen}")
