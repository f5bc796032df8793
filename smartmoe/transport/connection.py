"""The transfers of one group, for ranks that are known to be in step. The handshakes in `group.py` see to that."""

import os
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.trace.unobserved import unobserved
from smartmoe.transport import open_transport
from smartmoe.transport.c10d import Express
from smartmoe.transport.caller import THIS_THREAD
from smartmoe.transport.handshake import checksum
from smartmoe.transport.interface import Transfer, TransportError
from smartmoe.transport.link import Link, measure_link
from smartmoe.transport.nodes import Nodes
from smartmoe.transport.profiled import profiled
from smartmoe.transport.wire import WORD


class GroupTransfer(Transfer):
    """Adds the phase to a transfer's errors, and calls `before_waiting` ahead of each wait."""

    def __init__(self, transfer: Transfer, phase: str, before_waiting: Callable[[], None]) -> None:
        self.transfer, self.phase, self.before_waiting = transfer, phase, before_waiting

    def _do(self, action: Callable[..., Any], *args: Tensor) -> Any:
        try:
            return action(*args)
        except TransportError as error:
            raise TransportError(f"{self.phase}: {error}") from error

    def start(self, outgoing: Tensor) -> None:
        self._do(self.transfer.start, outgoing)

    def start_with_next(self, outgoing: Tensor) -> None:
        self._do(self.transfer.start_with_next, outgoing)

    def wait(self) -> Tensor:
        self.before_waiting()
        return self._do(self.transfer.wait)

    def read(self) -> Tensor:
        self.before_waiting()
        return self._do(self.transfer.read)


class GroupLock:
    """Lets one thread at a time use a group. That thread and its micro-batches may take the lock again."""

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._holder: int | None = None
        self.contended = False  # a thread has had to wait for it

    def __enter__(self) -> None:
        if (thread := THIS_THREAD.caller.thread) != self._holder:
            if not self._lock.acquire(blocking=False):
                self.contended = True
                self._lock.acquire()
            self._holder = thread
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
            self._lock.release()


class Connection:
    """Building one is collective."""

    @unobserved()
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size, self.device = group.rank(), group.size(), device
        self.transport, self._group = open_transport(group, device), weakref.ref(group)
        self.lock = GroupLock()
        self.fault: str | None = None
        self.express: Express | None = None
        self._before_waiting: Callable[[], None] | None = None  # is called once, ahead of the next wait
        self._disagreement: int | None = None  # the id of the error that the latest handshake revealed
        with self.abort_on_error("the group's first call"):
            self.nodes = Nodes(self.gather([checksum(node_name())])[:, 0].tolist())

    def process_group(self) -> dist.ProcessGroup:
        group = self._group()
        assert group is not None  # whoever calls holds it
        return group

    @property
    def nodes(self) -> Nodes:
        return self.transport.nodes

    @nodes.setter
    def nodes(self, nodes: Nodes) -> None:
        self.transport.nodes = nodes

    @cached_property
    def link(self) -> Link:
        """Measured, by all ranks together, when it is first needed."""
        with unobserved(), self.abort_on_error("the measurement of the link"):
            return measure_link(self.transport, self.nodes, self.rank, self.device, self.gather)

    @contextmanager
    def abort_on_error(self, where: str) -> Iterator[None]:
        """Surrounds transfers. An exception in there leaves the ranks out of step, so nothing may be sent again.

        A disagreement does not, since all ranks raise it after the same message.
        """
        with self.lock:
            if self.fault:
                raise TransportError(f"{where} cannot run: the group has been out of step since {self.fault}")
            try:
                yield
            except BaseException as error:
                if id(error) == self._disagreement and hasattr(error, "told_to_all"):
                    raise
                self.give_up(f"{type(error).__name__} in {where}")
                if isinstance(error, TransportError):
                    raise TransportError(f"rank {self.rank}, {where}, {error}") from error
                raise

    def give_up(self, cause: str) -> None:
        """The ranks are out of step, and the others cannot be told."""
        self.fault = self.fault or cause
        self.transport.abort()

    def hand_over(self) -> None:
        """Let the caller's other micro-batches use the group, in the middle of a pass whose transfers are prepared."""
        check, self._before_waiting = self._before_waiting, None
        if check:
            self.transport.isolate(None)
        THIS_THREAD.caller.hand_over()
        self._before_waiting = check

    def prepare(
        self, phase: str, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0, **facts: int
    ) -> Transfer:
        express = self.express if phase == "counts" and THIS_THREAD.caller.takes_turns else None
        try:
            transfer = (express or self.transport).prepare(incoming, receives, sends, lane)
        except TransportError as error:
            raise TransportError(f"{phase}: {error}") from error
        sent = (sum(sends) - sends[self.rank]) * incoming.shape[1] * incoming.element_size()
        return GroupTransfer(profiled(transfer, phase, bytes=sent, **facts), phase, self._settle)

    def send_to_all(self, phase: str, row: Tensor) -> tuple[Transfer, Tensor]:
        """Start an all-gather of one row of words. Also returns the buffer that it fills."""
        ones, incoming = [1] * self.size, row.new_empty(self.size, row.shape[0])
        transfer = self.prepare(phase, incoming, ones, ones)
        transfer.start(row.expand(self.size, -1).contiguous())
        return transfer, incoming

    def gather(self, values: Sequence[float], dtype: torch.dtype = WORD) -> np.ndarray:
        """All ranks' values, as `[W, len(values)]`."""
        row = torch.tensor(values, dtype=dtype, device=self.device)
        return self.send_to_all("counts", row)[0].read().numpy()

    def _settle(self) -> None:
        if check := self._before_waiting:
            self._before_waiting = None
            check()


def node_name() -> tuple[str, str]:
    """The host, and the launcher's number for it, since containers may share a host name."""
    first_rank = str(dist.get_rank() - int(os.environ["LOCAL_RANK"])) if "LOCAL_RANK" in os.environ else ""
    return socket.gethostname(), os.environ.get("GROUP_RANK", first_rank)
