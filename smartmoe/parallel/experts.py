"""Which tensors are the experts', and which model a layer is part of.

A tensor is an expert's because of the module that owns it, so no copy can lose that. A layer is called spread if its
experts differ from rank to rank.
"""

import sys
import weakref
from collections.abc import Hashable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.dispatch.history import recomputing
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import is_sharded, local

_SPREAD: list[weakref.ref[RoutedExperts]] = []  # not a WeakSet, which torch.compile cannot read
_MODELS: weakref.WeakKeyDictionary[RoutedExperts, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def layers_with_experts(model: nn.Module) -> list[tuple[str, RoutedExperts]]:
    """Each MoE layer, with the prefix of its experts' names."""
    return [
        (f"{name}.{layer.experts_prefix}".lstrip("."), layer)
        for name, layer in routed_layers(model)
        if layer.experts is not None
    ]


def spread_layers(model: nn.Module) -> list[RoutedExperts]:
    return [layer for _, layer in layers_with_experts(model) if layer.world_size > 1]


def owners(model: nn.Module) -> dict[Tensor, RoutedExperts]:
    """The layer of each of the experts' parameters."""
    return {p: layer for _, layer in layers_with_experts(model) for p in layer.experts.parameters()}


def register_spread(layer: RoutedExperts) -> None:
    _SPREAD.append(weakref.ref(layer, _SPREAD.remove))


def live_spread_layers() -> list[RoutedExperts]:
    """All of this process's, for tools that are given tensors and no model."""
    layers = [reference() for reference in list(_SPREAD)]
    return [layer for layer in layers if layer is not None and getattr(layer, "experts", None) is not None]


def spread_parameters() -> dict[Tensor, RoutedExperts]:
    """The parameters of this process's spread experts, each with its layer."""
    return {p: layer for layer in live_spread_layers() for p in layer.experts.parameters()}


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for a tensor and for what its `detach()`, `.data` or `view()` gives."""
    part = local(tensor)
    if is_sharded(tensor) and not part.numel():  # an empty shard has no address
        return tensor.shape, tensor.device_mesh  # type: ignore[attr-defined]
    if part.layout != torch.strided or type(part) not in (Tensor, nn.Parameter) or not part.data_ptr():
        return id(tensor)
    return part.data_ptr(), part.numel(), is_sharded(tensor)


def model_of(layer: RoutedExperts) -> nn.Module:
    """The largest module that the layer is known to be part of."""
    model = _MODELS[layer]() if layer in _MODELS else None
    return layer if model is None else model


def set_model(layer: RoutedExperts, model: nn.Module) -> None:
    known = model_of(layer)
    if model is not known and model not in known.modules() and layer in model.modules():
        _MODELS[layer] = weakref.ref(model)


def note_model(layer: RoutedExperts, _: Tensor) -> None:
    """A module does not know its parents, so the layer's model is the outermost module that is being called."""
    if layer.world_size > 1 and (layer.training or torch.is_grad_enabled()) and not recomputing():
        frame, outermost = sys._getframe(), None
        while frame.f_back:
            frame = frame.f_back
            outermost = frame if frame.f_code is nn.Module.__call__.__code__ else outermost
        if outermost:
            set_model(layer, outermost.f_locals[outermost.f_code.co_varnames[0]])


def with_other_experts(layer: RoutedExperts, ranks: Iterable[int]) -> list[int]:
    """Those of `ranks` that share out the layer's experts with this one; none if it is the only one among them."""
    mixed = set(ranks) & set(dist.get_process_group_ranks(layer.group)) if layer.world_size > 1 else set()
    return sorted(mixed) if len(mixed) > 1 else []


def layers_with_idle_ranks() -> list[RoutedExperts]:
    """Those of which some rank holds no expert. Only the dense tensors of the layer's model tell it to take part."""
    return [layer for layer in live_spread_layers() if not layer.placement.sizes.all()]


@torch.no_grad()
def fingerprint(parameters: Iterable[Tensor]) -> str:
    """Tells weights that were drawn or trained apart."""
    return repr([(p.shape, p.is_meta or local(p).flatten()[:8].tolist()) for p in parameters])


@torch.no_grad()
def copy_from_first_rank(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    for tensor in tensors:
        value = tensor.detach().contiguous()
        dist.broadcast(value, group=group, group_src=0)
        tensor.copy_(value)
