"""Moves selection biases once the next optimizer step is over, when no forward awaits its recomputation."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from smartmoe.groups import GroupRef
from smartmoe.trace.unobserved import unobserved

ON_FIRST_USE: list[Callable[[], None]] = []  # where the hooks on optimizers and loss scalers attach


class PendingLoad:
    """The slots that a gate has sent to each expert since its bias last moved.

    It outlives a dropped gate until the next step. The ranks free their gates at different times, and must still agree
    on the sums to take.
    """

    def __init__(self, gate: nn.Module, group: GroupRef) -> None:
        self.gate, self.group = weakref.ref(gate), group
        self.load: Tensor | None = None
        watch_optimizers()

    @unobserved()
    def add(self, load: Tensor, *_: object) -> None:
        """`load [E + 1]` ends with its own sum."""
        slots = load[:-1].long()
        self.load = slots if self.load is None else self.load.to(slots.device) + slots
        WAITING[self] = _job()

    @torch.no_grad()
    def move_bias(self, overflow: Tensor | None = None) -> None:
        load, self.load = self.load, None
        if load is None:
            return
        load, gate = summed_over(self.group.group, load), self.gate()
        if gate is not None and gate.selection_bias is not None:
            direction = (load.sum() - load * len(load)).sign()
            if overflow is not None:
                direction *= overflow.to(load.device).sum() == 0
            bias: Any = gate.selection_bias
            if bias.dtype.itemsize < 4:  # a tool has cast it behind the module's back
                bias = gate.selection_bias = bias.float()
            bias.add_(direction.to(bias.device), alpha=gate.bias_rate or 0)


# Ordered, since collectives must come in one order on all ranks. Each has the default group of its time.
WAITING: dict[PendingLoad, object] = {}


def _job() -> object:
    return None if dist.group.WORLD is None else weakref.ref(dist.group.WORLD)


@cache
def watch_optimizers() -> None:
    for hook in ON_FIRST_USE:
        hook()


@torch._disable_dynamo
def after_step(optimizer: Optimizer, *_: object) -> None:
    overflow = getattr(optimizer, "found_inf", None)  # a fused optimizer is called anyway, and skips on the device
    for pending, job in list(WAITING.items()):
        if job == _job():  # the ranks of a later process group know nothing of an earlier one's, and would not join in
            pending.move_bias(overflow if isinstance(overflow, Tensor) else None)
    forget_loads()


def forget_loads() -> None:
    for pending in WAITING:
        pending.load = None
    WAITING.clear()


def step_with_scaler(original: Callable[..., Any], scaler: object, optimizer: object, *args: Any, **kwargs: Any) -> Any:
    """`GradScaler.step`. A load that still waits after it belongs to a step that was skipped."""
    result = original(scaler, optimizer, *args, **kwargs)
    if isinstance(optimizer, Optimizer):
        forget_loads()
    return result


def summed_over(group: dist.ProcessGroup | None, load: Tensor) -> Tensor:
    """It works in place."""
    if dist.is_initialized() and not load.is_meta:
        dist.all_reduce(load, group=group)
    return load
