"""Find the ranks that hold the same experts, and give gradients a communicator of their own."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch.distributed as dist

from smartmoe.groups import backend_of, timeout_of
from smartmoe.routed import RoutedExperts
from smartmoe.transport.waiting import waiting_for_ranks

Parts = tuple[tuple[int, ...], ...]
_MADE: WeakKeyDictionary[dist.ProcessGroup, WeakValueDictionary[Parts, dist.ProcessGroup]] = WeakKeyDictionary()
# The ranks among which a wrapper has looked for a layer's replicas. Others may belong to another pipeline stage.
DATA_PARALLEL: WeakKeyDictionary[RoutedExperts, list[ref[dist.ProcessGroup]]] = WeakKeyDictionary()


def replicas(layer: RoutedExperts, among: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The ranks of `among` that hold this rank's share of `layer`, or None if no other does. All of `among` call it."""
    if not dist.is_initialized():
        return None
    shares = gathered((layer.rank, tuple(layer.placement.experts_of(layer.rank))), among)
    if len(set(shares)) != len(dict(shares)):
        raise ValueError(f"the replicas of an MoE layer place its experts differently: {sorted(set(shares))}")
    return None if len(set(shares)) == len(shares) else _split(among, shares)


def replica_groups(layer: RoutedExperts) -> list[dist.ProcessGroup]:
    """Groups that between them reach all of the layer's replicas. All ranks call it."""
    known = [group() for group in DATA_PARALLEL.get(layer, ())]
    if known and (slices := slice_group_of(layer)):
        known.append(slices)
    return [group for among in known or [None] if (group := replicas(layer, among))]


def slice_group_of(layer: RoutedExperts) -> dist.ProcessGroup | None:
    """The ranks that share out one input to this layer, if there are several."""
    return layer.slice_group if vars(layer).get("slice_size", 1) > 1 else None  # type: ignore[return-value]


def duplicate(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """A second group of the same ranks, so that what is sent early cannot meet the program's own collectives."""
    return _split(group, [0] * dist.get_world_size(group))


def alone() -> dist.ProcessGroup:
    """A group of this rank only. All ranks call it."""
    return _split(None, list(range(dist.get_world_size())))


def gathered(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Each rank's `value`."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size(group)
    with waiting_for_ranks("a call that all ranks make together"):
        dist.all_gather_object(values, value, group)
    return values


def ranks_of(group: dist.ProcessGroup | None) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def _split(parent: dist.ProcessGroup | None, colours: list[Hashable]) -> dist.ProcessGroup:
    """The ranks of `parent` that have this rank's colour. Equal splits are made once."""
    parent = parent or dist.distributed_c10d._get_default_group()
    by_colour: dict[Hashable, list[int]] = {}
    for rank, colour in zip(ranks_of(parent), colours):
        by_colour.setdefault(colour, []).append(rank)
    parts = tuple(map(tuple, by_colour.values()))
    made = _MADE.setdefault(parent, WeakValueDictionary())
    if (group := made.get(parts)) is None:
        group = made[parts] = _new_groups(parent, parts)
    return group


def _new_groups(parent: dist.ProcessGroup, parts: Parts) -> dist.ProcessGroup:
    """Make a group of each part, and return this rank's. The ranks outside `parent` are not here to join in."""
    everyone, timeout, ranks = parent.size() == dist.get_world_size(), timeout_of(parent), ranks_of(parent)
    if not everyone and _splits_communicators(parent):
        split: Any = dist.split_group(parent, [[ranks.index(rank) for rank in part] for part in parts], timeout)
        return split
    groups = {
        part: dist.new_group(list(part), timeout, dist.get_backend(parent), use_local_synchronization=not everyone)
        for part in parts
        if everyone or dist.get_rank() in part
    }
    return next(group for part, group in groups.items() if dist.get_rank() in part)


def _splits_communicators(parent: dist.ProcessGroup) -> bool:
    """With a `device_id`, `new_group` splits the default group's NCCL communicator, which takes all of its ranks."""
    return bool(dist.distributed_c10d._get_default_group().bound_device_id) and backend_of(parent, "cuda") == "nccl"
