"""Keep a gate's loss right under activation checkpointing, which runs the gate a second time during backward.

A reentrant checkpoint builds no graph on its first run. The program then gets a stand-in for the loss, and the
gradient that reaches the stand-in is handed on to the real loss when the block is recomputed.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smartmoe.dispatch.history import in_reentrant_forward, recomputing

CALLS_IN_FLIGHT = 1024  # calls of one gate that may await their backward


class Held(NamedTuple):
    value: Tensor
    finish: Callable[[Tensor], Tensor] | None  # makes the loss from the value, when the program asks for it


class Debt:
    """The gradient owed to the loss of one call."""

    def __init__(self) -> None:
        self.gradient: Tensor | None = None

    def stand_in(self, loss: Tensor) -> Tensor:
        leaf = loss.detach().requires_grad_()
        leaf.register_hook(self._record)
        return leaf

    def _record(self, gradient: Tensor) -> None:
        self.gradient = gradient
        torch.autograd.Variable._execution_engine.queue_callback(self._check_paid)

    def _check_paid(self) -> None:
        if self.gradient is not None:
            self.gradient = None
            raise RuntimeError(
                "a gate's loss from a reentrant checkpoint got a gradient, but the block's output did not: "
                "add the loss to the model's loss and call backward once, or checkpoint with use_reentrant=False"
            )


@dataclass
class Call:
    """One call inside a reentrant checkpoint. Nested checkpoints make several for one debt."""

    debt: Debt
    position: int  # among autograd's nodes, which are numbered as they are made
    recomputed_in: object = None


class Pay(torch.autograd.Function):
    """Pass the scores through, and in backward give the recomputed loss what its stand-in received."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, loss: Tensor, debt: Debt, slot: "LossSlot") -> Tensor:
        ctx.debt, ctx.slot = debt, slot
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        owed, ctx.debt.gradient = ctx.debt.gradient, None
        ctx.slot.recomputed = None  # its graph holds the block's input
        return grad, owed, None, None


class LossSlot:
    """A gate's latest loss. A recomputation sees its own loss, and leaves the program's alone."""

    def __init__(self) -> None:
        self.latest: Held | None = None
        self.recomputed: Held | None = None
        self.calls: deque[Call] = deque(maxlen=CALLS_IN_FLIGHT)
        self.due: tuple[Tensor, Debt] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LossSlot, ()  # a loss belongs to one forward pass, and a graph cannot be copied

    def get(self) -> Held | None:
        return self.recomputed if recomputing() else self.latest

    def put(self, loss: Tensor | None, finish: Callable[[Tensor], Tensor] | None = None) -> None:
        again = recomputing()
        if isinstance(loss, Tensor) and loss.is_floating_point():
            self.due = None
            loss = self._track(loss, again)
        held = None if loss is None else Held(loss, finish)
        if again:
            self.recomputed = held
        else:
            self.latest = held

    def _track(self, loss: Tensor, again: bool) -> Tensor:
        debt = self._claim() if again else None
        if in_reentrant_forward():
            debt = debt or Debt()
            self.calls.append(Call(debt, torch.autograd._get_sequence_nr()))
            return debt.stand_in(loss)
        if debt is None:  # a non-reentrant recomputation's graph is never walked, and would keep activations alive
            return loss.detach().requires_grad_(loss.requires_grad) if again else loss
        if loss.requires_grad:
            self.due = loss, debt
        else:
            debt.gradient = None
        return loss

    def _claim(self) -> Debt | None:
        """The debt of the call being recomputed: the first since the checkpoint's node that this run has not met."""
        node, run = torch._C._current_autograd_node(), (torch._C._current_graph_task_id(), torch.is_grad_enabled())
        for call in self.calls if node else ():
            if call.position > node._sequence_nr() and call.recomputed_in != run:
                call.recomputed_in = run
                return call.debt
        return None

    def attach(self, scores: Tensor) -> Tensor:
        """Tie the loss that is `due` to the scores, whose backward is sure to run."""
        due, self.due = self.due, None
        return scores if due is None else Pay.apply(scores, *due, self)
