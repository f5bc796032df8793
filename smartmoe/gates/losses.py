"""Where a gate's losses wait until the program collects their sum.

| A call that           | leaves its loss in | where the program finds it                   |
|-----------------------|--------------------|----------------------------------------------|
| is still running      | `running`          | inside the gate's `forward`                  |
| is a recomputation    | `recomputed`       | inside the same checkpointed function        |
| awaits a backward     | `with_graph`       | anywhere else                                |
| has its loss attached | `attached`         | if there is none in `with_graph`             |
| has no gradients      | `without_graph`    | if there is none in `with_graph` or attached |

So neither a recomputation nor a reference model's call disturbs the losses of a training step.
"""

import threading
from functools import partial

import torch
from torch import Tensor

from smartmoe.dispatch.history import in_reentrant_forward, recomputing
from smartmoe.dispatch.inner_graph import RUNNING
from smartmoe.gates.deferred import CheckpointedCalls, DeferredGradient, Join
from smartmoe.gates.loss import Loss, evict, optimizer_steps, total
from smartmoe.gates.recompute import CALLS_IN_FLIGHT, awaits_backward, recomputation
from smartmoe.trace.unobserved import unobserved

MOST_ABANDONED = 8  # losses of calls whose output was dropped before any backward. Each keeps a forward's activations


class RunningCall(threading.local):
    losses: list[Loss] | None = None  # none or one, while this thread is inside the gate


class Losses:
    """Those of one gate."""

    def __init__(self) -> None:
        self.running, self.checkpointed = RunningCall(), CheckpointedCalls()
        self.with_graph: list[Loss] = []
        self.without_graph: list[Loss] = []  # the sum of the earlier ones, and the latest
        self.attached: list[Loss] = []  # values only, for the program to log
        self.recomputed: list[Loss] = []
        self.recomputed_in: object = None
        self.given_gradient: Tensor | None = None  # what attached losses get in the running backward pass
        self.was_called = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Losses, ()  # a loss belongs to one forward pass, and a graph cannot be copied

    def fork(self, is_first: bool) -> "Losses":
        """A micro-batch's own. The first one takes over what is waiting, as it would in a plain loop."""
        own = Losses()
        if is_first:
            own.with_graph, own.attached, own.without_graph = self.with_graph, self.attached, self.without_graph
            self.with_graph, self.attached, self.without_graph = [], [], []
        return own

    def merge(self, own: "Losses") -> None:
        """Keep what a micro-batch has not collected, as if its calls had come after the others."""
        if own.was_called:
            self._drop_lapsed()
        self.with_graph += own.with_graph
        self.attached = [*self.attached[-CALLS_IN_FLIGHT:], *own.attached]
        for loss in own.without_graph:
            with torch.no_grad():
                self._keep_without_graph(loss)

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

    def keep_until_next_call(self, loss: Loss) -> None:
        """For a call without gradients that has no time to add up its loss."""
        self.without_graph, self.was_called, loss.backward_ran = [loss], True, True

    def begin_call(self) -> None:
        self.running.losses, self.was_called = [], True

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
        trains = isinstance(loss.value, Tensor) and loss.value.is_floating_point() and awaits_backward()
        deferred = self.checkpointed.being_recomputed() if trains else None
        if trains and in_reentrant_forward():
            deferred = deferred or DeferredGradient()
            loss.defer(deferred)
            self.checkpointed.add(deferred)
        if recomputing():
            return self._keep_recomputed(loss, deferred, scores)
        if trains and loss.has_graph:
            return self._keep_with_graph(loss, scores)
        self._keep_without_graph(loss)
        return scores

    def _keep_with_graph(self, loss: Loss, scores: Tensor | None) -> Tensor | None:
        self.with_graph.append(loss)
        self.without_graph = []
        if loss.deferred:
            return scores
        if RUNNING.graph:  # in compiled code, whose backward is the only way to the gate
            deferred = DeferredGradient()
            RUNNING.graph.side_outputs.append((loss.value, deferred.take))
            loss.defer(deferred)
            return scores
        return loss.watch(scores) if scores is not None and scores.requires_grad else scores

    def _keep_without_graph(self, loss: Loss) -> None:
        with unobserved():  # a recomputation does not repeat it
            earlier = [Loss(total(self.without_graph), step=loss.step)] if self.without_graph else []
        self.without_graph = [*earlier, loss]

    def _keep_recomputed(self, loss: Loss, deferred: DeferredGradient | None, scores: Tensor | None) -> Tensor | None:
        if self.recomputed_in != (now := recomputation()):
            self.recomputed, self.recomputed_in = [], now
        self.recomputed.append(loss)
        if loss.deferred:  # a nested checkpoint, which will run once more
            return scores
        if deferred and loss.has_graph:  # the scores' backward is sure to run
            gradient = partial(_take_gradient, deferred, self.recomputed)
            return None if scores is None else Join.apply(scores, loss.value, gradient)
        if deferred:
            deferred.gradient = None
        elif loss.has_graph:  # a non-reentrant recomputation's graph is never walked, and would keep activations alive
            loss.value = loss.value.detach().requires_grad_()
            if scores is not None and scores.requires_grad:  # selective checkpointing expects the first run's operators
                return scores.view_as(scores)
        return scores


def _take_gradient(deferred: DeferredGradient, recomputed: list[Loss]) -> Tensor | None:
    recomputed.clear()  # their graphs hold the block's input
    return deferred.take()
