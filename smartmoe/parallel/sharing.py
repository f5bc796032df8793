"""Experts whose weights have other users: a dense module that is tied to them, or a copy such as a moving average."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from smartmoe.parallel.experts import live_spread_layers, model_of, spread_layers
from smartmoe.parallel.groups import gathered
from smartmoe.routed import RoutedExperts, Run

_TIES: WeakKeyDictionary[RoutedExperts, tuple[tuple[int, int], dict[str, Tensor]]] = WeakKeyDictionary()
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


def require_untied(model: nn.Module, *, even_if_frozen: bool = False) -> None:
    """All ranks call this, and all raise unless each tied weight is frozen, and tied on every rank."""
    layers = spread_layers(model)
    trains = {name: p.requires_grad for layer in layers for name, p in tied_weights(model, layer).items()}
    for group in dict.fromkeys(layer.group for layer in layers):
        everyones = gathered(trains, group)
        for name in sorted(set().union(*everyones)):
            if even_if_frozen or any(theirs.get(name, True) for theirs in everyones):
                raise _tie_error(name)


def check_ties(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """The same at each call, for a model without a wrapper, or a tied weight that was frozen at first."""
    if layer.world_size > 1 and torch.is_grad_enabled() and layer.experts is not None:
        model = model_of(layer)
        searched = id(model), id(layer.experts)
        if layer not in _TIES or _TIES[layer][0] != searched:
            _TIES[layer] = searched, tied_weights(model, layer)
        for name, parameter in _TIES[layer][1].items():
            if parameter.requires_grad:
                layer.refuse(_tie_error(name), x.device)
    return run(x, scores)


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
