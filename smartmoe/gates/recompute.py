"""Keep a gate right under activation checkpointing, which runs it a second time during backward.

That may be long after the program has moved on to other calls and other padding. Autograd numbers its nodes as it makes
them, so the node that sets off a recomputation tells which call is repeated.
"""

import threading
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from smartmoe.dispatch.history import in_reentrant_forward, recomputing
from smartmoe.dispatch.inner_graph import enclosing_nodes

CALLS_IN_FLIGHT = 1024  # calls of one gate that may await their backward


def recomputation() -> tuple[int, int] | None:
    """The numbers of the backward pass and of its node that is running this forward again, if there are any."""
    node = torch._C._current_autograd_node() if recomputing() else None
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())


def awaits_backward() -> bool:
    """Whether this forward builds a graph, or is the first run of a reentrant checkpoint that will."""
    if not in_reentrant_forward():
        return torch.is_grad_enabled()
    # Under no_grad the checkpoint runs just the same. Only its node knows, by having no inputs.
    nodes = list(enclosing_nodes())
    return not nodes or any(node.next_functions for node in nodes)


@dataclass(eq=False)
class Stamped:
    """A value, and when it was set."""

    value: Any
    position: int = field(default_factory=torch.autograd._get_sequence_nr)
    set_in: tuple[int, int] | None = field(default_factory=recomputation)
    thread: int = field(default_factory=threading.get_ident)  # each has its own numbers
    readers: int = 0  # calls that have yet to be recomputed


class Replay:
    """Lets a recomputed call read a changing value as its first run did."""

    def __init__(self) -> None:
        self.log: deque[Stamped] = deque(maxlen=CALLS_IN_FLIGHT)
        self.enclosing: dict[int, tuple[int, Any]] = {}  # by thread: a backward pass in progress, and its latest read
        # What micro-batches read for calls whose backward they left to others. Their nodes' numbers mean nothing here.
        self.left_over: deque[Any] = deque(maxlen=CALLS_IN_FLIGHT)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replay, ()

    def fork(self, is_first: bool) -> "Replay":
        """A micro-batch's own."""
        own = Replay()
        own.log, own.left_over = self.log.copy(), self.left_over.copy()
        return own

    def merge(self, own: "Replay") -> None:
        self.left_over += [each.value for each in own.log if each.readers > 0 and each.thread == threading.get_ident()]

    def read(self, current: Stamped) -> Any:
        thread = threading.get_ident()
        if not (now := recomputation()):
            self._forget(thread)
            self._remember(current)
            self.left_over.clear()
            return current.value
        backward, value = self.enclosing.get(thread, (now[0], None))
        if backward != now[0]:  # nested in a reentrant checkpoint, whose recomputation has made new nodes
            return current.value if current.set_in == now else value
        if current.set_in != now:  # or else the checkpointed function sets it itself
            candidates = [each for each in self.log if each.thread == thread] or list(self.log)
            current = next((each for each in reversed(candidates) if each.position <= now[1]), current)
        if any(value is not current.value for value in self.left_over):
            raise RuntimeError(
                "checkpointing cannot tell which mask a micro-batch had once it has ended: "
                "under interleave, call backward inside the micro_step that ran the forward"
            )
        current.readers -= 1
        self.enclosing[thread] = backward, current.value
        torch.autograd.Variable._execution_engine.queue_callback(partial(self._forget, thread))
        return current.value

    def _forget(self, thread: int) -> None:
        self.enclosing.pop(thread, None)

    def _remember(self, current: Stamped) -> None:
        maybe_checkpointed = in_reentrant_forward() or torch._C._autograd._top_saved_tensors_default_hooks(True)
        if maybe_checkpointed and awaits_backward():
            current.readers = max(current.readers, 0) + 1
            if not self.log or self.log[-1] is not current:
                awaited = (each for each in list(self.log) if each.readers > 0 and each is not current)
                self.log = deque([*awaited, current], maxlen=CALLS_IN_FLIGHT)
