"""Shows a transfer's start, its flight and the wait for it to profilers."""

import threading
from collections.abc import Callable

from torch import Tensor

from smartmoe.trace import ranges
from smartmoe.trace.labels import IN_FLIGHT, START, WAIT, spell
from smartmoe.transport.interface import Transfer


def profiled(transfer: Transfer, name: str, **facts: int) -> Transfer:
    """The same transfer, with ranges round its start and its wait."""
    return _Profiled(transfer, spell(name, facts)) if ranges.recording() else transfer


class _Profiled(Transfer):
    def __init__(self, transfer: Transfer, label: str) -> None:
        self.transfer, self.label = transfer, label

    def start(self, outgoing: Tensor) -> None:
        with ranges.labelled(f"{START} {self.label}"):
            if not outgoing.is_cuda:  # on a GPU, the NCCL kernel shows the time in flight
                self.transfer = _Timed(self.transfer, f"{IN_FLIGHT} {self.label}")
            self.transfer.start(outgoing)

    def wait(self) -> Tensor:
        with ranges.labelled(f"{WAIT} {self.label}"):
            return self.transfer.wait()

    def read(self) -> Tensor:
        with ranges.labelled(f"{WAIT} {self.label}"):
            return self.transfer.read()


class _Timed(Transfer):
    """Marks the true time in flight. Gloo tells of a send's end only to a thread that waits for it, and only once."""

    def __init__(self, transfer: Transfer, label: str) -> None:
        self.transfer, self.label = transfer, label
        self.outcome: Tensor | BaseException

    def start(self, outgoing: Tensor) -> None:
        self.outgoing = outgoing  # freed on the waiter's thread, it would stay allocated in the profiler's eyes
        self.waiter = threading.Thread(target=self._await_landing, args=(ranges.open_range(self.label),), daemon=True)
        self.transfer.start(outgoing)
        self.waiter.start()

    def _await_landing(self, landed: Callable[[], None]) -> None:
        try:
            self.outcome = self.transfer.wait()
        except BaseException as error:
            self.outcome = error
        landed()

    def wait(self) -> Tensor:
        self.waiter.join()
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        return self.outcome
