"""Lets ranks run different numbers of forward passes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from smartmoe.dispatch.call import DTYPES, Notes, Payload
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import State


@contextmanager
def serving(model: nn.Module) -> Iterator[None]:
    """On leaving the block, keep serving this rank's experts until all ranks have left it. For inference only."""
    layers = [layer for _, layer in routed_layers(model) if layer.world_size > 1]
    if len({layer.group for layer in layers}) > 1:
        raise ValueError("serving() needs all of the model's MoE layers to use one process group")
    device = next((parameter.device for layer in layers for parameter in layer.parameters()), torch.device("cpu"))
    ep_group = layers[0].ep_group(device) if layers else None
    if ep_group is None or ep_group.serving:  # only the outermost block may release the idle ranks
        yield
        return
    by_number = {ep_group.identify(layer, layer.serial)[0]: layer for layer in layers}
    ep_group.serving = True
    try:
        yield
    except Exception as error:
        ep_group.refuse(error)
    finally:
        ep_group.serving = False
    while serve_once(ep_group, by_number):
        pass


@torch.no_grad()
def serve_once(ep_group: ExpertGroup, layers: dict[int, RoutedExperts]) -> bool:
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
        layers[notes.layer].serve(x, x.new_empty(0, notes.top_k, dtype=torch.int64), x.new_empty(0, notes.top_k))
    return True
