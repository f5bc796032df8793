"""The ranks of one group, as all its layers share them: the transport, and the first message of every call."""

import atexit
import json
import os
import socket
import time
import weakref
from array import array
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.trace.unobserved import unobserved
from smartmoe.transport import open_transport
from smartmoe.transport.handshake import (
    HEADER,
    KINDS,
    NOTES,
    Handshake,
    State,
    Subject,
    all_alike,
    checksum,
    explain,
    fitted,
    lasting_header,
    new_header,
    told_to_all,
)
from smartmoe.transport.interface import Transfer, TransportError
from smartmoe.transport.link import Link, measure_link
from smartmoe.transport.nodes import Nodes
from smartmoe.transport.watched import watched
from smartmoe.transport.wire import WORD


class Named(Transfer):
    """Adds the phase to a transfer's errors."""

    def __init__(self, transfer: Transfer, phase: str) -> None:
        self.transfer, self.phase = transfer, phase

    def _do(self, action: Callable[..., Any], *args: Tensor) -> Any:
        try:
            return action(*args)
        except TransportError as error:
            raise TransportError(f"{self.phase}: {error}") from error

    def start(self, outgoing: Tensor) -> None:
        self._do(self.transfer.start, outgoing)

    def wait(self) -> Tensor:
        return self._do(self.transfer.wait)

    def read(self) -> Tensor:
        return self._do(self.transfer.read)


class ExpertGroup:
    """Whatever is kept here follows from messages that all ranks saw, and so is the same on all of them."""

    _known: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, ExpertGroup]]" = (
        weakref.WeakKeyDictionary()
    )

    @classmethod
    def of(cls, group: dist.ProcessGroup, device: torch.device) -> "ExpertGroup":
        """The first call for a group and device is collective."""
        by_device = cls._known.setdefault(group, {})
        if device not in by_device:
            by_device[device] = cls(group, device)
        return by_device[device]

    @unobserved()
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size, self.device = group.rank(), group.size(), device
        self.transport, self._group = open_transport(group, device), weakref.ref(group)
        self.costs: dict[Hashable, Any] = {}  # by the kind of call
        self.fault: str | None = None
        self.serving = False
        self.overheard: Handshake | None = None  # by an idle rank, which now joins that call
        self._capacity = 0  # for a payload in the next first message, in words
        self._capacity_is_fixed = False
        self._layers: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._serials = array("q")
        with self.guarded("the first contact"):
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
        with unobserved(), self.guarded("the measurement of the link"):
            return measure_link(self.transport, self.nodes, self.rank, self.device, self.gather)

    def identify(self, layer: object, serial: int) -> tuple[int, int]:
        """A layer's number, by first use, and how many of those used before it were also built before it.

        The second tells layers of one shape apart if the ranks call them in different orders from the start.
        """
        if layer not in self._layers:
            older = bisect(self._serials, serial)
            self._layers[layer] = len(self._serials), older
            self._serials.insert(older, serial)
        return self._layers[layer]

    def prepare(
        self, phase: str, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0, **facts: int
    ) -> Transfer:
        try:
            transfer = self.transport.prepare(incoming, receives, sends, lane)
        except TransportError as error:
            raise TransportError(f"{phase}: {error}") from error
        sent = (sum(sends) - sends[self.rank]) * incoming.shape[1] * incoming.element_size()
        return Named(watched(transfer, phase, bytes=sent, **facts), phase)

    @contextmanager
    def guarded(self, where: str) -> Iterator[None]:
        """Round transfers. After an exception in there the ranks are out of step, so nothing may be sent again."""
        if self.fault:
            raise TransportError(f"{where} cannot run: the group has been out of step since {self.fault}")
        try:
            yield
        except BaseException as error:
            self.fault = self.fault or f"{type(error).__name__} in {where}"
            self.transport.abort()
            if isinstance(error, TransportError):
                raise TransportError(f"rank {self.rank}, {where}, {error}") from error
            raise

    def send_to_all(self, phase: str, row: Tensor) -> tuple[Transfer, Tensor]:
        """Start an all-gather of one row of words. Also returns the buffer that it fills."""
        ones, incoming = [1] * self.size, row.new_empty(self.size, row.shape[0])
        transfer = self.prepare(phase, incoming, ones, ones)
        transfer.start(row.expand(self.size, -1).contiguous())
        return transfer, incoming

    def gather(self, values: Sequence[float], dtype: torch.dtype = WORD) -> np.ndarray:
        """All ranks' values, where the ranks are known to be in step."""
        row = torch.tensor(values, dtype=dtype, device=self.device)
        return self.send_to_all("counts", row)[0].read().numpy()

    def handshake(
        self,
        where: str,
        subject: Subject,
        notes: Sequence[int] = (),
        payload: Tensor | None = None,
        state: State = State.CALLING,
        blind: bool = False,
        meanwhile: Callable[[], None] | None = None,
    ) -> Handshake:
        """Tell all ranks what this one is about to do, and raise on all of them unless they agree. One host sync.

        The message's size never depends on the call, so ranks that disagree still understand each other. A payload
        that does not fit is sent again in a second message, and has room from then on. A `blind` rank expects the
        others' headers to match its own, and has the device check that: no host sync, once its payload fits.
        `meanwhile` is called while the message travels.
        """
        if self.overheard:
            handshake, self.overheard = self.overheard, None
            return handshake
        payload = torch.empty(0, dtype=WORD, device=self.device) if payload is None else payload
        words = state, checksum(subject), payload.shape[0], *notes, *[0] * (NOTES - len(notes))
        with self.guarded(where):
            with unobserved():
                header, room = (lasting_header if blind else new_header)(words, self.device), self._capacity
                transfer, messages = self.send_to_all("counts", torch.cat([header, fitted(payload, room)]))
            if meanwhile:
                meanwhile()
        with self.guarded(where), unobserved():
            if blind and payload.shape[0] <= room:
                if all_alike(transfer.wait(), header):
                    self._fix_capacity(payload.shape[0])
                    return Handshake([False], [list(words[3:])], messages[:, HEADER:], None)
                on_host = messages
            else:
                on_host = transfer.read()  # host sync
            headers = on_host.numpy()[:, :HEADER].tolist()
            states, subjects, sizes, *_ = zip(*headers)
            agreed = State.FAILED not in states and len({s for s, at in zip(subjects, states) if at != State.IDLE}) < 2
            if not agreed:
                views = self._gather_views(subject if state != State.IDLE else ())
            elif max(sizes) > room:
                transfer, messages = self.send_to_all("counts", torch.cat([header, fitted(payload, max(sizes))]))
                on_host = transfer.read()
        if not agreed:
            raise told_to_all(explain(where, states, views))
        if State.BOUNDED in states:
            self._fix_capacity(max(sizes))
        elif max(sizes) > room or any(any(each[3:]) for each in headers):  # a gate's message leaves the layer its room
            self._resize(max(sizes))
        idle = [each == State.IDLE for each in states]
        return Handshake(idle, [each[3:] for each in headers], messages[:, HEADER:], on_host[:, HEADER:])

    def _resize(self, size: int) -> None:
        """Expect a payload like the last. Padding costs time on the wire, and too little room a round trip."""
        if not (self._capacity_is_fixed or size <= self._capacity <= size + size // 8 + 64):
            self._capacity = size

    def _fix_capacity(self, size: int) -> None:
        """A graph replays the size that it captured, unseen by its host: only a larger bounded call may change it."""
        self._capacity, self._capacity_is_fixed = max(size, self._capacity * self._capacity_is_fixed), True

    def refuse(self, error: Exception) -> NoReturn:
        """Raise `error` here, and its message on the other ranks when they next meet."""
        if self.fault or getattr(error, "told_to_all", False):
            raise error
        if self.overheard:  # too late to tell them
            with self.guarded("serving"):
                raise error
        kind = next((name for name, kind in KINDS.items() if isinstance(error, kind)), "RuntimeError")
        with suppress(*KINDS.values()):  # the meeting raises this rank's own news, or that the peers are gone
            self.handshake("a refusal", (("error", str(error)), ("kind", kind)), state=State.FAILED)
        raise told_to_all(error)

    def share(self, counts: Tensor) -> Tensor:
        """Every rank's int64 `counts [m]`, as `[W, m]`. An idle rank's are zero."""
        handshake = self.handshake("a gate", (("a gate's counts", len(counts)),), payload=counts.to(WORD))
        return handshake.payloads[:, : len(counts)]

    def _gather_views(self, subject: Subject) -> list[dict[str, str]]:
        text = json.dumps({name: str(value) for name, value in subject}).encode()
        longest = self.gather([len(text)]).max()
        return [json.loads(row.tobytes()) for row in self.gather(list(text.ljust(longest)), torch.uint8)]


@atexit.register
def let_gloo_finish() -> None:
    """The threads of a group that is still held somewhere need the GIL to free their last collective's tensors.

    If they get it only once the interpreter has begun to shut down, the process aborts.
    """
    if ExpertGroup._known:
        time.sleep(0.05)


def node_name() -> tuple[str, str]:
    """The host, and the launcher's number for it, since containers may share a host name."""
    first_rank = str(dist.get_rank() - int(os.environ["LOCAL_RANK"])) if "LOCAL_RANK" in os.environ else ""
    return socket.gethostname(), os.environ.get("GROUP_RANK", first_rank)
