"""What a gate knows beyond its input: which tokens are padding, and what the other ranks ask of each expert.

Neither is an argument of `forward`, so that both also reach a gate that a user's subclass calls with the tokens alone.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from smartmoe.gates.recompute import Replay, Stamped


class CallingLayer(NamedTuple):
    gather: Callable[[Tensor], tuple[Tensor, int]]  # from this rank's counts [m] to all [senders, m], and its own row
    padding: Tensor | None


class Context(threading.local):
    def __init__(self) -> None:
        self.layer: CallingLayer | None = None  # set by a layer while its gate runs
        self.model_padding = Stamped(None, position=-1, set_in=None)  # set by a model while it runs


CONTEXT = Context()
MODEL_PADDING = Replay()


@torch._disable_dynamo
def padding_of(tokens: Tensor) -> Tensor | None:
    """Which rows of this call's `tokens` are padding, as booleans `[S, 1]`, or None if there is no mask for them."""
    padding = CONTEXT.layer.padding if CONTEXT.layer else MODEL_PADDING.read(CONTEXT.model_padding)
    return padding.to(tokens.device) if padding is not None and len(padding) == len(tokens) else None


@torch._disable_dynamo
def gather_demand(wanted: Tensor, world_size: int, capacity: Tensor | int | None) -> tuple[Tensor, Tensor, int]:
    """Every rank's `wanted` [W, m] and `capacity` [W], and this rank's row.

    A rank with no tokens has no capacity to name, and passes None or -1. Its experts must go on serving, so it gets the
    largest one named.
    """
    stated = wanted.new_zeros(1)  # as an idle rank answers
    if capacity is not None:
        stated += capacity + 1
    row = torch.cat([wanted, stated])
    table, me = CONTEXT.layer.gather(row) if CONTEXT.layer else _gather_on_default_group(row, world_size)
    table = F.pad(table, (0, 0, 0, world_size - len(table)))
    stated = table[:, -1]
    return table[:, :-1], (torch.where(stated > 0, stated, stated.max()) - 1).clamp(min=0), me


def _gather_on_default_group(row: Tensor, world_size: int) -> tuple[Tensor, int]:
    if world_size == 1 or row.is_meta or not dist.is_initialized():
        return row[None], 0
    if world_size != dist.get_world_size():
        raise ValueError(
            f"a gate for {world_size} ranks was called outside its layer, where it talks to the default group, "
            f"which has {dist.get_world_size()}"
        )
    table = row.new_empty(world_size, len(row))
    dist.all_gather(list(table), row)
    return table, dist.get_rank()
