"""The loss of one call of a gate, and when it lapses if nobody collects it.

A loss is *stale* after its call's backward, or after an optimizer's step. The gate forgets it at its next call.
A loss is *abandoned* once the program has dropped its call's output. Only the loss then keeps that call's activations.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from smartmoe.gates.deferred import DeferredGradient

ON_FIRST_USE: list[Callable[[Callable[..., None]], object]] = []  # each is given the hook to run after optimizer steps


@dataclass
class Steps:
    taken: int = 0

    @torch._disable_dynamo
    def count(self, *_: object) -> None:
        self.taken += 1
        # Those that had no backward keep their graphs, and through them perhaps a model that was dropped.
        evict([loss for loss in WATCHED if loss.is_abandoned and not loss.backward_ran])


@cache
def optimizer_steps() -> Steps:
    steps = Steps()
    for register in ON_FIRST_USE:
        register(steps.count)
    return steps


@dataclass(eq=False)
class Loss:
    value: Any  # None once it has lapsed
    finish: Callable[[Tensor], Tensor] | None = None  # makes the loss from the value, when the program asks for it
    step: int = 0  # the optimizer steps taken before its call
    backward_ran: bool = False
    deferred: DeferredGradient | None = None  # if the value is only a stand-in
    hook: "weakref.ref[BackwardHook] | None" = None  # lives as long as the graph of the call's output

    def finished(self) -> Any:
        return self.finish(self.value) if self.finish else self.value

    @property
    def has_graph(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad

    @property
    def is_stale(self) -> bool:
        return self.value is None or (self.deferred or self).backward_ran or self.step != optimizer_steps().taken

    @property
    def is_abandoned(self) -> bool:
        return self.deferred is None and (self.hook is None or self.hook() is None)

    def watch(self, scores: Tensor) -> Tensor:
        """Returns the scores to go on with, through which the loss learns of a backward or of being abandoned."""
        scores = scores.view_as(scores)  # a node that the loss's own graph does not hold
        scores.register_hook(hook := BackwardHook(self))
        self.hook = weakref.ref(hook)
        WATCHED.add(self)
        return scores

    def defer(self, deferred: DeferredGradient) -> None:
        self.deferred, self.value = deferred, deferred.stand_in(self.value)


class BackwardHook:
    def __init__(self, loss: Loss) -> None:
        self.loss = weakref.ref(loss)  # the collector cannot see a cycle through autograd's graph

    def __call__(self, _: Tensor) -> None:
        if loss := self.loss():
            loss.backward_ran = True
            # The rest of the graph is of no use now. Through a checkpoint or FSDP2 it would keep the model alive.
            if loss.has_graph and loss.value.grad_fn and not torch._C._autograd._get_current_graph_task_keep_graph():
                loss.value = loss.value.detach().requires_grad_()
                loss.value.register_hook(_refuse_late_backward)


def _refuse_late_backward(_: Tensor) -> None:
    raise RuntimeError(
        "a gate's loss got a gradient after the backward of its call had freed the graph: "
        "add it to the model's loss before backward, or pass retain_graph=True"
    )


WATCHED: "weakref.WeakSet[Loss]" = weakref.WeakSet()


def evict(losses: list[Loss]) -> None:
    """Drop abandoned losses, and those of the gates in front of them, whose outputs only their graphs kept alive."""
    in_use = [loss for loss in WATCHED if not loss.is_abandoned] if losses else []
    while losses:
        for loss in losses:
            loss.value = None
        losses = [loss for loss in in_use if loss.is_abandoned and loss.value is not None]


def add_losses(first: Any, second: Any) -> Any:
    """A gate of the user's may give a loss for each token, or a plain number."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        first = first.to(second.device)
        return first + second if first.shape == second.shape else first.sum() + second.sum()
    addable = isinstance(first, Tensor | float | int) and isinstance(second, Tensor | float | int)
    return first + second if addable else second


def total(losses: list[Loss]) -> Any:
    return reduce(add_losses, [loss.finished() for loss in losses])
