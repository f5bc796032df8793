"""The ranks that share out experts, as all their layers see them, and the handshakes that keep them in step.

A step is a handshake or a backward. All ranks must take the same steps in the same order, and each step checks that.
"""

import atexit
import json
import secrets
import threading
import time
import warnings
import weakref
from array import array
from bisect import bisect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.trace.unobserved import unobserved
from smartmoe.transport.c10d import C10dTransport, Express
from smartmoe.transport.caller import THIS_THREAD
from smartmoe.transport.connection import Connection
from smartmoe.transport.handshake import (
    HEADER,
    KINDS,
    Capacity,
    Handshake,
    Header,
    State,
    Subject,
    View,
    agree,
    all_alike,
    checksum,
    explain,
    headers_in,
    lasting_header,
    message,
    told_to_all,
)
from smartmoe.transport.hosts import Hosts
from smartmoe.transport.interface import Transfer
from smartmoe.transport.waiting import Wait, waiting_for_ranks
from smartmoe.transport.wire import WORD

Side = TypeVar("Side")
MAY_MEET_A_GRAPH = State.IDLE, State.BOUNDED


class ExpertGroup(Connection):
    """What is kept here follows from messages that all ranks saw, and so is the same on all of them, unless noted."""

    _known: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, ExpertGroup]]" = (
        weakref.WeakKeyDictionary()
    )
    _opening: "weakref.WeakKeyDictionary[dist.ProcessGroup, threading.Lock]" = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, group: dist.ProcessGroup, device: torch.device) -> "ExpertGroup":
        """The first call for a group and device is collective."""
        by_device = cls._known.setdefault(group, {})
        if device not in by_device:
            with cls._opening.setdefault(group, threading.Lock()), waiting_for_ranks("the group's first call"):
                if device not in by_device:
                    by_device[device] = cls(group, device)
        return by_device[device]

    @classmethod
    def is_serving(cls, group: dist.ProcessGroup) -> bool:
        return any(each.serving for each in cls._known.get(group, {}).values())

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self.costs: dict[Hashable, Any] = {}  # by the kind of call
        self._capacity = Capacity()
        self._layers: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._serials = array("q")
        self._steps = 0  # handshakes and backwards, but for those that a CUDA graph could have run unseen
        self._forwards = 0  # that have a backward
        self._hosts: Hosts | None = None
        self._has_interleaved = False

        # This rank's own:
        self.serving: list[int] = []  # the thread of each open `serving` block
        self.overheard: Handshake | None = None  # by an idle rank, which now joins that call
        self.served_subject = 0  # the checksum of that rank's own subject for the call

    @property
    def may_hand_over(self) -> bool:
        """Not in `serving`, where the ranks make different calls, and so would not hand over equally often."""
        return THIS_THREAD.caller.takes_turns and not (self.serving or self.overheard)

    def identify(self, layer: object, serial: int) -> tuple[int, int]:
        """A layer's number, by first use, and how many of those used before it were also built before it.

        The second tells layers of one shape apart if the ranks call them in different orders from the start.
        """
        if layer not in self._layers:
            with self.lock:
                if layer not in self._layers:
                    older = bisect(self._serials, serial)
                    self._layers[layer] = len(self._serials), older
                    self._serials.insert(older, serial)
        return self._layers[layer]

    def handshake(
        self,
        where: str,
        subject: Subject,
        notes: Sequence[int] = (),
        payload: Tensor | None = None,
        state: State = State.CALLING,
        blind: bool = False,
        meanwhile: Callable[[], None] | None = None,
        hand_over: bool = False,
    ) -> Handshake:
        """Tell all ranks what this one is about to do, and raise on all of them unless they agree. One host sync.

        A payload above the capacity is sent again in a second message, and fits from then on. A `blind` rank expects
        the others' headers to match its own, and has the device check that: no host sync, once its payload fits.
        While the message travels, `meanwhile` is called, and with `hand_over` the caller's other micro-batches run.
        """
        self._before_step()
        hand_over = hand_over and self.may_hand_over
        with self.abort_on_error(where):
            if self.overheard:
                handshake, self.overheard, self.served_subject = self.overheard, None, checksum(subject)
                return handshake
            self._settle()
            with self._begin_step(where, state) as wait, self._timeout_in(state):
                with unobserved():
                    payload = torch.empty(0, dtype=WORD, device=self.device) if payload is None else payload
                    header = Header.of(state, subject, payload.shape[0], notes, hand_over)
                    capacity = self._capacity.words
                    words = lasting_header(header, self.device) if blind else header.to(self.device)
                    transfer, messages = self.send_to_all("counts", message(words, payload, capacity))
                if meanwhile:
                    meanwhile()
                if hand_over:
                    with wait.paused():
                        THIS_THREAD.caller.hand_over()
                with unobserved():
                    unread = blind and header.size <= capacity
                    if unread and all_alike(transfer.wait(), words):
                        self._capacity.fix(header.size)
                        return Handshake([False], [header.notes], messages[:, HEADER:], None)
                    on_host = messages if unread else transfer.read()  # host sync
            with unobserved():
                headers = self._require_agreement(where, state, subject, on_host)
                if (size := max(each.size for each in headers)) > capacity:
                    transfer, messages = self.send_to_all("counts", message(words, payload, size))
                    on_host = transfer.read()
                self._capacity.follow(headers)
                idle = [each.state == State.IDLE for each in headers]
                agreed = next((each.subject for each in headers if each.state == State.CALLING), None)
                payloads = messages[:, HEADER:], on_host[:, HEADER:]
                return Handshake(idle, [each.notes for each in headers], *payloads, agreed)

    def _before_step(self) -> None:
        caller, transport = THIS_THREAD.caller, self.transport
        caller.before_step(self)
        if caller.takes_turns and not self._has_interleaved:
            self._has_interleaved = True
            if isinstance(transport, C10dTransport) and self.device.type == "cpu":
                self.express = self._connect(partial(Express, transport.poster), "interleave will be a little slower")

    def _begin_step(self, where: str, state: State) -> AbstractContextManager[Wait]:
        """Count a handshake, and return the context in which to wait for it.

        A rank that waits there would never answer one that asks the hosts about a backward, so it declines.
        """
        decline = partial(self._hosts.decline, self._steps) if self._hosts and state != State.BOUNDED else None
        self._steps += state not in MAY_MEET_A_GRAPH
        return waiting_for_ranks(None if state == State.IDLE else where, decline)

    def _timeout_in(self, state: State) -> AbstractContextManager[object]:
        """A server may be quiet for any length of time."""
        return self.transport.without_timeout() if self.serving or state == State.IDLE else nullcontext()

    def _require_agreement(self, where: str, state: State, subject: Subject, messages: Tensor) -> list[Header]:
        headers = headers_in(messages)
        if state in MAY_MEET_A_GRAPH:  # it counts as a step unless all the busy ranks could have been graphs
            self._steps += {each.state for each in headers} - {State.IDLE} != {State.BOUNDED}
        if agree(headers):
            return headers
        if any(each.hands_over for each in headers) and not headers[self.rank].hands_over:
            THIS_THREAD.caller.hand_over()  # to catch up with those ranks' order of turns
        self.transport.abandon({each.notes[0] for each in headers if each.state == State.BACKWARD})
        view = View(state, where, {name: str(value) for name, value in subject}, self.lock.contended)
        text = json.dumps(view).encode()
        texts = self.gather(list(text.ljust(self.gather([len(text)]).max())), torch.uint8)
        error = told_to_all(explain([View(*json.loads(each.tobytes())) for each in texts]))
        self._disagreement = id(error)  # the error itself would keep the caller's tensors alive
        raise error

    def refuse(self, error: BaseException) -> NoReturn:
        """Raise `error` here, and its message on the other ranks at their next handshake."""
        if self.fault or getattr(error, "told_to_all", False):
            raise error
        with self.lock:
            if self.overheard:  # too late to tell them
                with self.abort_on_error("serving"):
                    raise error
            kind = next((name for name, kind in KINDS.items() if isinstance(error, kind)), "RuntimeError")
            with suppress(*KINDS.values()):  # the handshake raises this rank's own news, or that the peers are gone
                subject = ("error", str(error) or repr(error)), ("kind", kind)
                self.handshake(f"telling them of an error ({error})", subject, state=State.FAILED)
        raise told_to_all(error)

    def share(self, counts: Tensor) -> Tensor:
        """Every rank's int64 `counts [m]`, as `[W, m]`. An idle rank's are zero."""
        handshake = self.handshake("a gate", (("a gate's counts", len(counts)),), (), counts.to(WORD), hand_over=True)
        return handshake.payloads[:, : len(counts)]

    def number_forward(self) -> int:
        """All ranks call this in a forward that has a backward, and later pass the result to `backward_of`."""
        if not self._forwards and not self.transport.can_isolate:
            self._hosts = self._connect(Hosts, "smartmoe cannot check that all ranks run the same backwards")
        self._forwards += 1
        return self._forwards

    def _connect(self, connect: Callable[[dist.ProcessGroup, str], Side], otherwise: str) -> Side | None:
        """Open a gloo connection beside the group's, on all ranks or on none."""
        with unobserved(), self.abort_on_error("the opening of a second connection"):
            name = self.gather([secrets.randbits(63)])[0, 0]  # the store may still hold an earlier group's addresses
            try:
                side, problem = connect(self.process_group(), str(name)), "another rank could not connect"
            except RuntimeError as error:
                side, problem = None, str(error)
            if self.gather([side is not None]).all():
                return side
        warnings.warn(
            f"{otherwise}, since gloo does not connect the ranks: {problem}. "
            "Set GLOO_SOCKET_IFNAME to the network interface between the nodes.",
            stacklevel=1,
        )
        return None

    @contextmanager
    def backward_of(self, name: str, number: int, hands_over: bool = False) -> Iterator[None]:
        """Surrounds a backward's transfers, and raises on all ranks unless all are in the backward of that forward.

        Where the transport can isolate them, the transfers start right behind a handshake, which is read before the
        first wait. They then cost no round trip. Otherwise the hosts agree first, without waiting for their devices.
        `hands_over` says that the block calls `hand_over` once before its first wait.
        """
        self._before_step()
        where, subject = f"{name}, backward (of the group's forward {number})", (("the backward of", number),)
        with self.abort_on_error(f"{name}, backward"):
            self._settle()
            if self.transport.can_isolate:
                transfer = self._announce_backward(Header.of(State.BACKWARD, subject, 0, (number,), hands_over))
                self._before_waiting = partial(self._read_backward, where, subject, transfer)
                self.transport.isolate(number)
            elif self._hosts:
                with waiting_for_ranks(where):
                    agreed = self._hosts.all_have(number, self._steps)
                if not agreed:  # this meets the others' handshake, wherever they are, and raises
                    self.handshake(where, subject, (number,), state=State.BACKWARD)
                self._steps += 1
            yield
            self._settle()

    def _announce_backward(self, header: Header) -> Transfer:
        """It has the size and the place in the order of any other handshake, which it meets if a rank is elsewhere."""
        words, ones = np.zeros((self.size, HEADER + self._capacity.words), np.int64), [1] * self.size
        words[:, :HEADER] = header.words()
        with unobserved():
            transfer = self.prepare("counts", torch.from_numpy(np.empty_like(words)), ones, ones)
            transfer.start_with_next(torch.from_numpy(words))
        return transfer

    def _read_backward(self, where: str, subject: Subject, transfer: Transfer) -> None:
        self.transport.isolate(None)
        with unobserved(), waiting_for_ranks(where):
            self._require_agreement(where, State.BACKWARD, subject, transfer.read())


@atexit.register
def let_gloo_finish() -> None:
    """The threads of a group that is still held somewhere need the GIL to free their last collective's tensors.

    If they get it only once the interpreter has begun to shut down, the process aborts.
    """
    if ExpertGroup._known:
        time.sleep(0.05)
