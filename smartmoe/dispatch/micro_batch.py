"""A micro-batch of `interleave`, and the state of which each has its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from typing import Any

import torch

from smartmoe.planner.order import Progress
from smartmoe.transport.caller import THIS_THREAD, Caller

ABSENT = object()


class MicroBatch(Caller, Progress):
    """One that runs from start to end. Those in `turns.py` pause for each other."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.is_last = index, index == count - 1

    def wait_for_earlier(self) -> None:
        """Return when all earlier micro-batches have ended. All ranks call it at the same place."""

    @contextmanager
    def running(self, switches: Sequence["Switch"]) -> Iterator[None]:
        """Backward stays in this thread. Autograd has one thread for each GPU, in which two could not pause."""
        THIS_THREAD.caller = self
        with ExitStack() as stack:
            stack.callback(delattr, THIS_THREAD, "caller")
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for switch in switches:
                stack.enter_context(switch.running(self))
            yield


def current() -> MicroBatch | None:
    """The micro-batch that this thread runs."""
    caller = THIS_THREAD.caller
    return caller if isinstance(caller, MicroBatch) else None


def run_in_order(micro_step: Callable[[Any], Any], items: Sequence[Any], switches: Sequence["Switch"]) -> list[Any]:
    """The plain loop, as micro-batches."""
    results = []
    for index, item in enumerate(items):
        with MicroBatch(index, len(items)).running(switches):
            results.append(micro_step(item))
    return results


class Switch:
    """State of which each micro-batch has its own, though the program keeps it in one place."""

    collectives = 0  # grows with those that a wrapper may have started. After a failure, the ranks compare it

    def around_all(self) -> AbstractContextManager[object]:
        """Surrounds all the micro-batches, in the caller's thread."""
        return nullcontext()

    def running(self, micro_batch: MicroBatch) -> AbstractContextManager[object]:
        """Surrounds one micro-batch, in its thread. The micro-batches leave it in the order of their indices."""
        return nullcontext()

    def pause(self) -> Any:
        """The others are about to run. Returns what `resume` needs. Both run several times for each layer."""

    def resume(self, saved: Any) -> None:
        """It is this micro-batch's turn again."""


class Variables(Switch):
    """Each micro-batch starts with the values from before the first, with lists and dicts copied. The last one's stay.

    It goes straight to the owners' dictionaries, since assigning to a torch module takes fifty times as long.
    """

    def __init__(self, places: Iterable[tuple[object, str]]) -> None:
        self.entries = [(vars(owner), name) for owner, name in places]
        self.initial = self.pause()

    def running(self, micro_batch: MicroBatch) -> AbstractContextManager[object]:
        self.resume([copy(value) if isinstance(value, list | dict) else value for value in self.initial])
        return nullcontext()

    def pause(self) -> list[Any]:
        return [table.get(name, ABSENT) for table, name in self.entries]

    def resume(self, saved: list[Any]) -> None:
        for (table, name), value in zip(self.entries, saved):
            if value is ABSENT:
                table.pop(name, None)
            else:
                table[name] = value
