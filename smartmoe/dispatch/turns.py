"""Micro-batches that take turns. Each has a thread, and only the one whose turn it is runs.

`planner/order.py` has the order. A layer's pass hands over equally often whatever its plan, so the order is the same
even on the ranks of another expert group, with which FSDP2 shares its collectives.

A micro-batch that fails sends the other ranks its error in place of its next handshake, and they raise it in the same
turn. The other micro-batches then finish the passes that they are in, and are cancelled. So the group stays usable.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch

from smartmoe.dispatch.threads import ThreadState, Worker
from smartmoe.planner.order import Order, Progress
from smartmoe.trace.ranges import span
from smartmoe.transport.caller import THIS_THREAD, Caller
from smartmoe.transport.group import ExpertGroup

PATIENCE_SECONDS = 10.0  # for one turn, once a micro-batch has failed


class Switch:
    """State of which each micro-batch has its own, though the program keeps it in one place."""

    def around_all(self) -> AbstractContextManager[object]:
        """Surrounds all the micro-batches, in the caller's thread."""
        return nullcontext()

    def running(self, micro_batch: "MicroBatch") -> AbstractContextManager[object]:
        """Surrounds one micro-batch, in its thread. The micro-batches leave it in the order of their indices."""
        return nullcontext()

    def paused(self) -> AbstractContextManager[object]:
        """Surrounds the turns of the others. It saves the state, and puts it back."""
        return nullcontext()


class Attributes(Switch):
    """Each micro-batch starts with the values from before the first one. Those of the last one to run stay."""

    def __init__(self, places: Iterable[tuple[object, str]]) -> None:
        self.places = list(places)
        self.initial = self._get()

    def _get(self) -> list[Any]:
        return [getattr(owner, name) for owner, name in self.places]

    def _set(self, values: list[Any]) -> None:
        for (owner, name), value in zip(self.places, values):
            if getattr(owner, name) is not value:
                setattr(owner, name, value)

    @contextmanager
    def running(self, micro_batch: "MicroBatch") -> Iterator[None]:
        self._set(self.initial)
        yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        values = self._get()
        try:
            yield
        finally:
            self._set(values)


class Cancelled(BaseException):
    """Ends a micro-batch because another has failed. The program's `except Exception` does not catch it."""


class MicroBatch(Caller, Progress):
    takes_turns = True

    def __init__(self, ring: "Ring", index: int) -> None:
        self.ring, self.index, self.count = ring, index, len(ring.items)
        self.is_last = index == self.count - 1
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
        if ring.interrupt and not ring.error:
            raise ring.interrupt

    def hand_over(self) -> None:
        ring = self.ring
        ring.turns += 1
        if (following := ring.order.hand_over()) is not self:
            with span("paused"), ExitStack() as stack:
                for switch in ring.switches:
                    stack.enter_context(switch.paused())
                following.baton.release()
                self.baton.acquire()
        if ring.group.fault:  # what it waits for may never come
            raise Cancelled

    def wait_for_earlier(self) -> None:
        """Hand over until all earlier micro-batches have ended. All ranks call it at the same place.

        It begins with a handshake, so that a rank on which this micro-batch has failed can say so.
        """
        where = f"a wait of micro-batch {self.index} for the earlier ones"
        self.ring.group.handshake(where, (("the micro-batch", self.index),), hand_over=True)
        while any(other.index < self.index for other in self.ring.order.in_flight):
            self.hand_over()
        if self.ring.stopping:
            raise Cancelled

    def run(self) -> Any:
        with ExitStack() as stack:
            stack.enter_context(span("micro batch", index=self.index))
            for switch in self.ring.switches:
                stack.enter_context(switch.running(self))
            try:
                result = self.ring.micro_step(self.ring.items[self.index])
                self.wait_for_earlier()
            except BaseException as error:
                self.ring.fail(error)
                raise
            return result


class Alone(MicroBatch):
    """A micro-batch of the plain loop, which runs in the caller's thread."""

    takes_turns = False
    thread, before_step, hand_over = Caller.thread, Caller.before_step, Caller.hand_over

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count, self.is_last = index, count, index == count - 1

    def wait_for_earlier(self) -> None:
        """They have ended."""


def run_in_order(micro_step: Callable[[Any], Any], items: Sequence[Any], switches: Sequence[Switch]) -> list[Any]:
    """The plain loop within `switches`. Backward stays in this thread, where they find the micro-batch."""

    def run(micro_batch: Alone) -> Any:
        with ExitStack() as stack:
            THIS_THREAD.caller = micro_batch
            stack.callback(delattr, THIS_THREAD, "caller")
            for switch in switches:
                stack.enter_context(switch.running(micro_batch))
            return micro_step(items[micro_batch.index])

    with torch.autograd.set_multithreading_enabled(False), ExitStack() as stack:
        for switch in switches:
            stack.enter_context(switch.around_all())
        return [run(Alone(index, len(items))) for index in range(len(items))]


def current() -> MicroBatch | None:
    """The micro-batch that this thread runs."""
    caller = THIS_THREAD.caller
    return caller if isinstance(caller, MicroBatch) else None


class Ring:
    """The micro-batches of one step. Only the thread whose turn it is changes anything here, but for `interrupt`."""

    def __init__(
        self,
        micro_step: Callable[[Any], Any],
        items: Sequence[Any],
        most: int,
        switches: Sequence[Switch],
        group: ExpertGroup,
    ) -> None:
        self.micro_step, self.items, self.most, self.switches = micro_step, items, most, switches
        self.thread, self.thread_state = threading.get_ident(), ThreadState()
        self.results: list[Any] = [None] * len(items)
        self.order, self.turns = Order(len(items), most, self._start), 0
        self.group = group  # of the latest step
        self.interrupt: BaseException | None = None  # what the caller's thread has caught, such as Ctrl-C
        self.error: BaseException | None = None  # the first
        self.stopping = False  # the other ranks know of the error, or cannot be told
        self.ended = threading.Event()

    def run(self) -> list[Any]:
        with ExitStack() as stack:
            for switch in self.switches:
                stack.enter_context(switch.around_all())
            self.order.next().baton.release()
            self._supervise()
            del self.order.start  # a cycle, which would keep the results and the model until the next collection
            error, self.error, self.interrupt = self.interrupt or self.error, None, None
            try:
                if error:
                    raise error
            finally:
                del error  # its traceback holds this frame, and through it the micro-batches' tensors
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
                stuck_at = self.turns if self.error or self.interrupt else None
            except BaseException as error:
                if self.interrupt:  # a second Ctrl-C
                    break
                self.interrupt = error
        self._stop()
        self.group.give_up("a micro-batch failed")

    def _stop(self) -> None:
        self.stopping = True
        self.order.waiting.clear()

    def _start(self, index: int) -> MicroBatch:
        micro_batch, worker = MicroBatch(self, index), Worker.hire()
        worker.start(partial(self.thread_state.context.copy().run, self._work, micro_batch, worker))
        return micro_batch

    def _work(self, micro_batch: MicroBatch, worker: Worker) -> None:
        micro_batch.baton.acquire()
        THIS_THREAD.caller = micro_batch
        try:
            with self.thread_state.applied():
                self.results[micro_batch.index] = micro_batch.run()
        except BaseException as error:
            self.error = self.error or error
            self._stop()
        del THIS_THREAD.caller
        worker.release()
        if following := self.order.end():
            following.baton.release()
        else:
            self.ended.set()

    def fail(self, error: BaseException) -> None:
        """Tell the other ranks, unless they know."""
        if self.stopping or isinstance(error, Cancelled):
            return
        self.error = self.error or error
        with suppress(Cancelled, type(error)):
            self.group.refuse(error)
