"""Experts whose weights have other users: a dense module, the other experts, or a copy such as a moving average."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from smartmoe.experts.mlp import StackedMLP
from smartmoe.groups import GroupRef
from smartmoe.parallel.experts import fingerprint, live_spread_layers, model_of, spread_layers
from smartmoe.parallel.groups import gathered
from smartmoe.routed import RoutedExperts, Run

_TIES: WeakKeyDictionary[RoutedExperts, tuple[tuple[int, int], dict[str, Tensor]]] = WeakKeyDictionary()
_COMMON: WeakKeyDictionary[RoutedExperts, list[str]] = WeakKeyDictionary()  # names within the layer's experts
_SUMMED = WeakIdKeyDictionary()  # parameters
_LAST_SAVED: WeakKeyDictionary[RoutedExperts, dict[str, Any]] = WeakKeyDictionary()  # the metadata of a state_dict


def tied_weights(model: nn.Module, layer: RoutedExperts) -> dict[str, Tensor]:
    """The parameters of the layer's experts that `model` also uses as dense weights, under their dense names."""
    theirs = set(layer.experts.parameters())
    spread_alike = {other.experts for other in spread_layers(model) if other.group is layer.group}

    def dense(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if isinstance(module, RoutedExperts) and module in spread_alike:  # a layer that holds its experts itself
            return
        yield from module.named_parameters(prefix, recurse=False)
        for name, child in module.named_children():
            if not (isinstance(module, RoutedExperts) and module.world_size > 1 and child in spread_alike):
                yield from dense(child, f"{prefix}.{name}".lstrip("."))

    return {name: parameter for name, parameter in dense(model, "") if parameter in theirs}


def settle_shared_weights(model: nn.Module, *, even_if_frozen: bool = False) -> None:
    """A wrapper calls this on all ranks. All raise unless each tied weight is frozen, and tied on every rank."""
    layers = spread_layers(model)
    trains = {name: p.requires_grad for layer in layers for name, p in tied_weights(model, layer).items()}
    for group in dict.fromkeys(layer.group for layer in layers):
        everyones = gathered(trains, group)
        for name in sorted(set().union(*everyones)):
            if even_if_frozen or any(theirs.get(name, True) for theirs in everyones):
                raise _tie_error(name)
        _find_common_weights([layer for layer in layers if layer.group is group], group)


def _find_common_weights(layers: list[RoutedExperts], group: dist.ProcessGroup | None) -> None:
    """A weight that all of a rank's experts use, and that is the same on every rank, is one weight of the layer."""
    mine = [{(name, fingerprint([p])) for name, p in _used_by_all_experts(layer)} for layer in layers]
    for layer, everyones in zip(layers, zip(*gathered(mine, group))):
        holders = [theirs for theirs, size in zip(everyones, layer.placement.sizes) if size]
        _COMMON[layer] = sorted(name for name, _ in set.intersection(*holders))
        if _COMMON[layer] and len(holders) < layer.world_size:
            raise ValueError(
                f"all experts of an MoE layer share {_COMMON[layer][0]!r}, but some ranks hold none of them and could "
                "not help to train it. Give each expert a copy, or use fewer ranks for the layer."
            )


def _used_by_all_experts(layer: RoutedExperts) -> list[tuple[str, Tensor]]:
    experts = layer.experts
    if isinstance(experts, StackedMLP) and isinstance(experts.activation, nn.Module):
        return list(experts.activation.named_parameters("activation"))
    if isinstance(experts, nn.ModuleList) and len(experts) and layer.placement.sizes.max() > 1:
        shared = set.intersection(*(set(expert.parameters()) for expert in experts))
        return [(name, p) for name, p in experts[0].named_parameters("0") if p in shared]
    return []


def common_weights(layer: RoutedExperts) -> list[Tensor]:
    """The weights that the experts of all ranks share. Like dense ones, each rank has a copy."""
    return [layer.experts.get_parameter(name) for name in _COMMON.get(layer, ())]


def sum_common_gradients(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """They are looked up at each call, since FSDP2 shows the parameters that get gradients only during a call."""
    for parameter in common_weights(layer):
        if parameter.requires_grad and parameter not in _SUMMED:
            _SUMMED[parameter] = parameter.register_hook(partial(_sum, GroupRef(layer.group)))
    return run(x, scores)


def _sum(ranks: GroupRef, gradient: Tensor) -> Tensor:
    dist.all_reduce(total := gradient.clone(memory_format=torch.contiguous_format), group=ranks.group)
    return total


def check_ties(layer: RoutedExperts, x: Tensor) -> None:
    """The same at each call, for a model without a wrapper, or a tied weight that was frozen at first."""
    if layer.world_size > 1 and torch.is_grad_enabled() and layer.experts is not None:
        model = model_of(layer)
        searched = id(model), id(layer.experts)
        if layer not in _TIES or _TIES[layer][0] != searched:
            _TIES[layer] = searched, tied_weights(model, layer)
        for name, parameter in _TIES[layer][1].items():
            if parameter.requires_grad:
                layer.refuse(_tie_error(name), x.device)


def _tie_error(name: str) -> ValueError:
    return ValueError(
        f"{name} is both a dense weight, which all ranks share, and part of an expert, which one rank holds. Give the "
        "expert a copy of it, or move it into the layer's shared_experts."
    )


class Origin:
    """Each spread layer has one. That of a copy points to that of the layer which it was copied from."""

    def __init__(self, source: "Origin | None" = None) -> None:
        self.source = source

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return Origin(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, ()


def origin_of(layer: RoutedExperts) -> Origin:
    return vars(layer).setdefault("_origin", Origin())


def note_saved(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    _LAST_SAVED[layer] = metadata


def note_loading(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """`copy.load_state_dict(layer.state_dict())` makes a copy too. torch hands the same metadata object to both."""
    origin = origin_of(layer)
    for source, saved in _LAST_SAVED.items():
        if saved is metadata and origin not in _ancestry(origin_of(source)):
            origin.source = origin_of(source)


def sources_among(layers: list[RoutedExperts]) -> dict[RoutedExperts, RoutedExperts]:
    """Each live copy of one of `layers`, with the nearest of them that it descends from."""
    by_origin, sources = {origin_of(layer): layer for layer in layers}, {}
    for copy in live_spread_layers():
        if ancestors := [by_origin[each] for each in _ancestry(origin_of(copy).source) if each in by_origin]:
            sources[copy] = ancestors[0]
    return sources


def _ancestry(origin: Origin | None) -> Iterator[Origin]:
    while origin is not None:
        yield origin
        origin = origin.source
