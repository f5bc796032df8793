"""Where a gate's losses wait until the program collects their sum.

A loss that nobody collects lapses when a new call comes after its backward, or after an optimizer's step. Calls without
gradients, such as a reference model's, are summed apart, and count only while no other loss is waiting.

A loss is *abandoned* once the program has dropped its call's output. It has a *debt* if its call ran inside a reentrant
checkpoint or a compiled graph, which `recompute.py` explains.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from smartmoe.dispatch.history import in_reentrant_forward, recomputing
from smartmoe.dispatch.inner_graph import RUNNING
from smartmoe.gates.recompute import CALLS_IN_FLIGHT, Debt, Debts, awaits_backward, recomputation
from smartmoe.trace.unobserved import unobserved

MOST_ABANDONED = 8  # losses of calls whose output was dropped before any backward. Each keeps a forward's activations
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
    """That of one call."""

    value: Any  # None once it has lapsed
    finish: Callable[[Tensor], Tensor] | None = None  # makes the loss from the value, when the program asks for it
    step: int = 0
    backward_ran: bool = False
    debt: Debt | None = None
    hook: "weakref.ref[BackwardHook] | None" = None  # lives as long as the graph of the call's output

    def finished(self) -> Any:
        return self.finish(self.value) if self.finish else self.value

    @property
    def has_graph(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad

    @property
    def is_stale(self) -> bool:
        return self.value is None or (self.debt or self).backward_ran or self.step != optimizer_steps().taken

    @property
    def is_abandoned(self) -> bool:
        return self.debt is None and (self.hook is None or self.hook() is None)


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


class Pay(torch.autograd.Function):
    """Pass the scores through, and in backward give the recomputed loss what its stand-in received."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, loss: Tensor, debt: Debt, recomputed: list[Loss]) -> Tensor:
        ctx.debt, ctx.recomputed = debt, recomputed
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        owed, ctx.debt.gradient = ctx.debt.gradient, None
        ctx.recomputed.clear()  # their graphs hold the block's input
        return grad, owed, None, None


class RunningCall(threading.local):
    losses: list[Loss] | None = None  # none or one, while this thread is inside the gate


class Losses:
    """Those of one gate. A running call sees only its own loss, and a recomputation leaves the program's alone."""

    def __init__(self) -> None:
        self.running, self.debts = RunningCall(), Debts()
        self.with_graph: list[Loss] = []
        self.without_graph: list[Loss] = []  # the sum of the earlier ones, and the latest
        self.attached: list[Loss] = []  # values only, for the program to log
        self.recomputed: list[Loss] = []
        self.recomputed_in: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Losses, ()  # a loss belongs to one forward pass, and a graph cannot be copied

    def _visible(self) -> list[list[Loss]]:
        if self.running.losses is not None:
            return [self.running.losses]
        return [self.recomputed] if recomputing() else [self.with_graph, self.attached, self.without_graph]

    def waiting(self) -> list[Loss]:
        alive = ([loss for loss in losses if loss.value is not None] for losses in self._visible())
        return next(filter(None, alive), [])

    @property
    def has_fresh_sum(self) -> bool:
        """Whether losses of calls without gradients are waiting, and will outlast the next such call."""
        return bool(self.without_graph) and not self.without_graph[-1].is_stale

    def replace(self, loss: Loss | None) -> None:
        """Put `loss` in the place of what is waiting. Outside a call, it lasts until the next one."""
        for losses in self._visible():
            losses.clear()
        if loss and self.running.losses is not None:
            self.running.losses.append(loss)
        elif loss:
            self._keep(loss, None)
            loss.backward_ran = True

    def begin_call(self) -> None:
        self.running.losses = []

    def end_call(self, scores: Tensor | None) -> Tensor | None:
        """Returns the scores to go on with, through which the loss learns of the call's backward."""
        made, self.running.losses = self.running.losses, None
        if not recomputing():
            self._drop_lapsed()
        return self._keep(made[0], scores) if made else scores

    def end_attached_call(self) -> Loss | None:
        """Returns the call's loss, for the caller to put into the backward pass."""
        made, self.running.losses = self.running.losses, None
        if made and not recomputing():
            self._drop_lapsed()
            made[0].step = optimizer_steps().taken
            self.attached = [*self.attached[-CALLS_IN_FLIGHT:], made[0]]
        return made[0] if made else None

    def cancel_call(self) -> None:
        self.running.losses = None

    def _drop_lapsed(self) -> None:
        if len(self.with_graph) > MOST_ABANDONED:
            evict([loss for loss in self.with_graph if loss.is_abandoned][:-MOST_ABANDONED])
        for losses in self.with_graph, self.attached, self.without_graph:
            if losses and any(loss.is_stale for loss in losses):
                losses[:] = [loss for loss in losses if not loss.is_stale]

    def _keep(self, loss: Loss, scores: Tensor | None) -> Tensor | None:
        loss.step = optimizer_steps().taken
        is_float = isinstance(loss.value, Tensor) and loss.value.is_floating_point()
        trains = is_float and awaits_backward()
        debt = self.debts.claim() if trains else None
        if trains and in_reentrant_forward():
            loss.debt = debt or Debt()
            loss.value = loss.debt.stand_in(loss.value)
            self.debts.add(loss.debt)
        if recomputing():
            return self._keep_recomputed(loss, debt, scores)
        if not (trains and loss.has_graph):
            with unobserved():  # a recomputation does not repeat it
                earlier = [Loss(total(self.without_graph), step=loss.step)] if self.without_graph else []
            self.without_graph = [*earlier, loss]
            return scores
        if RUNNING.graph and not loss.debt:  # in compiled code, whose backward is the only way to the gate
            loss.debt = Debt()
            RUNNING.graph.side_outputs.append((loss.value, loss.debt.pay))
            loss.value = loss.debt.stand_in(loss.value)
        self.with_graph.append(loss)
        self.without_graph = []
        if scores is not None and scores.requires_grad and not loss.debt:
            scores = scores.view_as(scores)  # a node that the loss's own graph does not hold
            scores.register_hook(hook := BackwardHook(loss))
            loss.hook = weakref.ref(hook)
            WATCHED.add(loss)
        return scores

    def _keep_recomputed(self, loss: Loss, debt: Debt | None, scores: Tensor | None) -> Tensor | None:
        if self.recomputed_in != (now := recomputation()):
            self.recomputed, self.recomputed_in = [], now
        self.recomputed.append(loss)
        if loss.debt:  # a nested checkpoint, which will run once more
            return scores
        if debt and loss.has_graph:  # the scores' backward is sure to run
            return None if scores is None else Pay.apply(scores, loss.value, debt, self.recomputed)
        if debt:
            debt.gradient = None
        elif loss.has_graph:  # a non-reentrant recomputation's graph is never walked, and would keep activations alive
            loss.value = loss.value.detach().requires_grad_()
            if scores is not None and scores.requires_grad:  # selective checkpointing expects the first run's operators
                return scores.view_as(scores)
        return scores
