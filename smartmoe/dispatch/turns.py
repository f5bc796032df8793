"""Micro-batches that take turns. Each has a thread, and only the one whose turn it is runs.

`planner/order.py` has the order. A layer's pass hands over equally often whatever its plan, so the order is the same
even on the ranks of another expert group, with which FSDP2 shares its collectives.

A micro-batch that fails sends the other ranks its error in place of its next handshake, and they raise it in the same
turn. The other micro-batches then finish the passes that they are in, and are cancelled. So the group stays usable.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from smartmoe.dispatch.micro_batch import MicroBatch, Switch
from smartmoe.dispatch.threads import ThreadState, Worker
from smartmoe.planner.order import Order
from smartmoe.trace.ranges import span
from smartmoe.transport.group import ExpertGroup

PATIENCE_SECONDS = 10.0  # for one turn, once a micro-batch has failed


class Cancelled(BaseException):
    """Ends a micro-batch because another has failed. The program's `except Exception` does not catch it."""


class Interleaved(MicroBatch):
    takes_turns = True

    def __init__(self, ring: "Ring", index: int) -> None:
        super().__init__(index, len(ring.items))
        self.ring = ring
        self.baton = threading.Lock()  # free only from the start of its turn until it wakes
        self.baton.acquire()

    @property
    def thread(self) -> int:
        return self.ring.thread

    def before_step(self, group: ExpertGroup) -> None:
        ring = self.ring
        ring.group = group
        if ring.stopping:
            raise Cancelled
        if ring.interrupts and not ring.errors:
            raise ring.interrupts[0]

    def hand_over(self) -> None:
        ring = self.ring
        ring.turns += 1
        if (following := ring.order.hand_over()) is not self:
            with span("paused"):
                saved = [switch.pause() for switch in ring.switches]
                following.baton.release()
                self.baton.acquire()
                for switch, state in zip(ring.switches, saved):
                    switch.resume(state)
        if ring.group.fault:  # what it waits for may never come
            raise Cancelled

    def wait_for_earlier(self) -> None:
        """It begins with a handshake, so that a rank on which this micro-batch has failed can say so."""
        where = f"a wait of micro-batch {self.index} for the earlier ones"
        self.ring.group.handshake(where, (("the micro-batch", self.index),), hand_over=True)
        while any(other.index < self.index for other in self.ring.order.in_flight):
            self.hand_over()
        if self.ring.stopping:
            raise Cancelled

    def run(self, worker: Worker) -> None:
        ring = self.ring
        self.baton.acquire()
        try:
            with ring.thread_state.applied(), span("micro batch", index=self.index), self.running(ring.switches):
                try:
                    ring.results[self.index] = ring.micro_step(ring.items[self.index])
                    self.wait_for_earlier()
                except BaseException as error:
                    ring.tell_other_ranks(error)
                    raise
        except BaseException as error:
            ring.errors.append(error)
            ring.stop()
        worker.release()
        if following := ring.order.end():
            following.baton.release()
        else:
            ring.end()


class Ring:
    """The micro-batches of one step. Only the thread whose turn it is changes anything here, but for `interrupts`."""

    def __init__(
        self,
        micro_step: Callable[[Any], Any],
        items: Sequence[Any],
        most: int,
        switches: Sequence[Switch],
        group: ExpertGroup,
    ) -> None:
        self.micro_step, self.items, self.switches = micro_step, items, switches
        self.thread, self.thread_state = threading.get_ident(), ThreadState()
        self.results: list[Any] = [None] * len(items)
        self.order, self.turns = Order(len(items), most, self._start), 0
        self.group = group  # of the latest step
        self.interrupts: list[BaseException] = []  # what the caller's thread has caught, such as Ctrl-C
        self.errors: list[BaseException] = []  # the first is the cause of the others
        self.stopping = False  # the other ranks know of the error, or cannot be told
        self.ended = threading.Event()

    def run(self) -> list[Any]:
        self.order.next().baton.release()
        self._supervise()
        del self.order.start  # a cycle, which would keep the results and the model until the next collection
        try:
            if self.interrupts or self.errors:
                raise (self.interrupts or self.errors)[0]
        finally:  # their tracebacks hold this ring, and the micro-batches' tensors
            self.interrupts, self.errors = [], []
        return self.results

    def _supervise(self) -> None:
        """Wait for the end. After a failure, give up if the turns stop: the other ranks may wait where we cannot tell
        them, such as in a collective of FSDP2's."""
        stuck_at = None
        while True:
            try:
                if self.ended.wait(PATIENCE_SECONDS / 2):
                    return
                if stuck_at == self.turns:
                    break
                stuck_at = self.turns if self.errors or self.interrupts else None
            except BaseException as error:
                if self.interrupts:  # a second Ctrl-C
                    break
                self.interrupts.append(error)
        self.stop()
        self.group.give_up("a micro-batch failed")

    def end(self) -> None:
        """If only some ranks have started a wrapper's collective, the next step's would be paired up wrongly."""
        if self.errors:
            started = sum(switch.collectives for switch in self.switches)
            try:
                with self.thread_state.applied():
                    self.group.handshake("the end of a failed step", (("the wrappers' collectives", started),))
            except Exception:
                self.group.give_up("a micro-batch failed between two collectives of DDP or FSDP2")
        self.ended.set()

    def stop(self) -> None:
        self.stopping = True
        self.order.waiting.clear()

    def _start(self, index: int) -> Interleaved:
        micro_batch, worker = Interleaved(self, index), Worker.idle_or_new()
        worker.start(partial(self.thread_state.context.copy().run, micro_batch.run, worker))
        return micro_batch

    def tell_other_ranks(self, error: BaseException) -> None:
        """Unless they know."""
        if not self.stopping and not isinstance(error, Cancelled):
            self.errors.append(error)
            with suppress(Cancelled, type(error)):
                self.group.refuse(error)
