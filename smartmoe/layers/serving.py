"""Lets ranks run different numbers of forward passes."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from smartmoe.dispatch.call import DTYPES, Notes, Payload
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import State


@contextmanager
def serving(model: nn.Module) -> Iterator[None]:
    """On leaving the block, keep serving this rank's experts until all ranks have left it. For inference only.

    The ranks wait for each other's calls for any length of time, so the block may hold a whole server.
    """
    layers, ep_group = layers_and_group(model)
    if ep_group is None:
        yield
        return
    with ep_group.lock:
        by_number = {ep_group.identify(layer, layer.serial)[0]: server(model, name) for name, layer in layers.items()}
        outermost = not ep_group.serving  # only that block may release the idle ranks
        ep_group.serving.append(thread := threading.get_ident())
    try:
        yield
        if outermost and len(ep_group.serving) > 1:
            raise RuntimeError("another thread is still in serving(): open one block round all of the server's threads")
    except Exception as error:
        if outermost:
            ep_group.refuse(error)
        raise
    finally:
        ep_group.serving.remove(thread)
    if outermost:
        with ep_group.lock:
            while serve_once(ep_group, by_number):
                pass


def model_lock(model: nn.Module) -> AbstractContextManager[object]:
    """Keeps this rank's other threads out of the model's layers, so that a request's calls stay together."""
    ep_group = layers_and_group(model)[1]
    return ep_group.lock if ep_group else nullcontext()


def layers_and_group(model: nn.Module) -> tuple[dict[str, RoutedExperts], ExpertGroup | None]:
    named = {name: layer for name, layer in routed_layers(model) if layer.world_size > 1}
    layers = list(named.values())
    if len({layer.group for layer in layers}) > 1:
        raise ValueError("serving() needs all of the model's MoE layers to use one process group")
    device = next((parameter.device for layer in layers for parameter in layer.parameters()), torch.device("cpu"))
    return named, layers[0].ep_group(device) if layers else None


def server(model: nn.Module, name: str) -> Callable[..., object]:
    """What serves the layer of this name. PEFT's wrappers round it are called too, since they supply its adapters."""
    outermost = model.get_submodule(re.sub(r"(\.base_layer)+$", "", name))
    return outermost.serve if isinstance(outermost, RoutedExperts) else outermost


@torch.no_grad()
def serve_once(ep_group: ExpertGroup, layers: dict[int, Callable[..., object]]) -> bool:
    """Join whatever the busy ranks do next. False once there are none."""
    handshake = ep_group.handshake("serving", (), state=State.IDLE)
    if all(handshake.idle):
        return False
    notes = Notes(*handshake.notes[handshake.idle.index(False)])
    if notes.payload == Payload.NOTHING:
        if notes.width:
            raise ValueError("serving() does not go with same_tokens=True: all ranks must call those layers")
        return True  # a gate's counts, to which this rank adds nothing
    if notes.layer not in layers:
        raise ValueError(f"another rank called MoE layer {notes.layer}, which is not in the model given to serving()")
    dtype = DTYPES[notes.dtype]
    x = torch.empty(0, notes.width, dtype=dtype, device=ep_group.device)
    ep_group.overheard = handshake
    autocast = bool(notes.autocast) and dtype.itemsize == 2
    with torch.autocast(ep_group.device.type, dtype if autocast else None, enabled=autocast):
        layers[notes.layer](x, x.new_empty(0, notes.top_k, dtype=torch.int64), x.new_empty(0, notes.top_k))
    if handshake.subject not in (None, ep_group.served_subject):  # the others hear of it at their next handshake
        ep_group.refuse(
            ValueError(f"it served MoE layer {notes.layer} with other adapters or settings than the caller's")
        )
    return True
