"""Gets a gradient to a loss whose graph the program cannot reach.

A reentrant checkpoint builds no graph on its first run, and compiled code hides the one that it builds. The program
then gets a stand-in for the loss. The gradient that reaches the stand-in is kept until the backward of the gate's call,
which hands it on to the real loss.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from smartmoe.dispatch.inner_graph import at_end_of_backward
from smartmoe.gates.recompute import CALLS_IN_FLIGHT, recomputation


class Join(torch.autograd.Function):
    """Pass the scores through, and in backward give the loss what `gradient()` returns."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, loss: Tensor, gradient: Callable[[], Tensor | None]) -> Tensor:
        ctx.gradient = gradient
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return grad, ctx.gradient(), None


class DeferredGradient:
    """That of the loss of one call."""

    def __init__(self) -> None:
        self.gradient: Tensor | None = None
        self.backward_ran = False

    def stand_in(self, loss: Tensor) -> Tensor:
        leaf = loss.detach().requires_grad_()
        leaf.register_hook(self._record)
        return leaf

    def _record(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.gradient = gradient
            at_end_of_backward(self._check_taken)

    def take(self) -> Tensor | None:
        """Hand the gradient over, in the backward of the call."""
        gradient, self.gradient, self.backward_ran = self.gradient, None, True
        return gradient

    def _check_taken(self) -> None:
        if self.gradient is not None:
            self.gradient = None
            raise RuntimeError(
                "a gate's loss from a reentrant checkpoint or from compiled code got a gradient, but the block's "
                "output did not: add the loss to the model's loss and call backward once, under interleave in the same "
                "micro_step. Uncompiled code may also checkpoint with use_reentrant=False"
            )


@dataclass
class Call:
    """Nested checkpoints make several for one loss."""

    deferred: DeferredGradient
    position: int = field(default_factory=torch.autograd._get_sequence_nr)
    recomputed_in: object = None


class CheckpointedCalls:
    """One gate's calls inside reentrant checkpoints."""

    def __init__(self) -> None:
        self.calls: deque[Call] = deque(maxlen=CALLS_IN_FLIGHT)

    def add(self, deferred: DeferredGradient) -> None:
        self.calls.append(Call(deferred))

    def being_recomputed(self) -> DeferredGradient | None:
        """That of the first call since the checkpoint's node that this run has not met."""
        if not (now := recomputation()):
            return None
        run = now[0], torch.is_grad_enabled()
        for call in self.calls:
            if call.position > now[1] and call.recomputed_in != run:
                call.recomputed_in, call.deferred.backward_ran = run, True
                return call.deferred
        return None
