"""How a rank reads the other ranks' shares as they are at its own place in the program, though none stops for it."""

import math
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.groups import is_alive
from smartmoe.parallel.polling import wait_until
from smartmoe.parallel.state.server import BLOCKED_SECONDS, MainThread, Server, connect, is_communicating
from smartmoe.parallel.state.witness import Witness, have_parted
from smartmoe.planner.placement import Placement

SETTLE_SECONDS = 2  # at most, for the program to come to rest before its values are read
PAUSE_SECONDS = 0.5  # after which a program that computes nothing is at rest, and one that reads nothing has stopped


class Share:
    """Values that other ranks may read, and a clock that counts their changes alike on all ranks.

    The clock has the optimizer's steps and, since the last step, the loads and the writes through a `state_dict`.
    Each step and load is counted before it changes anything.
    """

    def __init__(self) -> None:
        self.name, self.steps, self.loads, self.writes = "", 0, 0, Counter[str]()
        self.replacements = 0  # loads that put new tensors in the place of the old
        self.readers: Readers | None = None
        self.kept: dict[str, Any] | None = None  # the last values, once the owner is gone
        self.stepped: torch.cuda.Event | None = None
        self.witness: Witness | None = None

    def values(self) -> dict[str, Any]:
        raise NotImplementedError

    def placement(self) -> Placement:
        raise NotImplementedError

    def edits(self, key: str) -> float:
        """Other changes in place since the clock last moved. Ranks may differ in these."""
        return 0

    @property
    def is_copy(self) -> bool:
        """Of a wrapped model, as a moving average is. All ranks must edit that alike."""
        return False

    def checksums(self, to_host: Callable[[Tensor], Tensor]) -> list[int] | None:
        return self.witness.checksums(to_host) if self.witness else None

    def clock(self, key: str) -> list[int]:
        return [self.steps, self.loads, self.writes[key]]

    def note_step(self) -> None:
        self.steps += 1
        self.loads = 0
        self.writes.clear()

    def note_load(self, replaces: bool) -> None:
        self.loads += 1
        self.replacements += replaces
        self.writes.clear()

    def publish(self, readers: "Readers", name: str) -> None:
        self.readers, self.name = readers, name
        readers.shares[name] = self

    def __del__(self) -> None:
        """A rank may return from its training function while another is still saving."""
        if self.readers is not None and not self.readers.server.leaving:
            kept = Share()
            kept.steps, kept.loads, kept.writes, kept.stepped = self.steps, self.loads, self.writes, self.stepped
            kept.kept = {key: v.detach() if isinstance(v, Tensor) else v for key, v in self.values().items()}
            kept.witness = self.witness and self.witness._replace(weight=self.witness.weight.detach())
            self.readers.keep(self.name, kept)


class Readers:
    """Both ends of reading shares within one expert group."""

    _of_group: "dict[weakref.ref[dist.ProcessGroup], Readers | None]" = {}

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Readers | None":
        """The first call for a group is collective. None if the ranks cannot connect."""
        for known in list(cls._of_group):
            if not is_alive(known()) and (readers := cls._of_group.pop(known)):
                readers.server.leave()
        if weakref.ref(group) not in cls._of_group:
            cls._of_group[weakref.ref(group)] = cls(group, gloo) if (gloo := connect(group)) else None
        return cls._of_group[weakref.ref(group)]

    def __init__(self, group: dist.ProcessGroup, gloo: Any) -> None:
        self.shares: weakref.WeakValueDictionary[str, Share] = weakref.WeakValueDictionary()
        self.kept: dict[str, Share] = {}
        self.dropped_by: dict[str, set[int]] = defaultdict(set)
        self.layer_numbers = count()
        self._settled: set[int] = set()  # the peers that are known to have caught up
        self._out_of_step: set[int] = set()  # the peers that are reading, but not what this rank reads
        self._ahead: set[int] = set()  # the peers that are waiting for this rank to catch up
        self._served: set[tuple[int, str, str]] = set()
        self._last_read = -math.inf
        self.server = Server(group, gloo, self._handle)

    def begin(self) -> None:
        """A new `state_dict` is about to be read."""
        self._settled.clear()
        self._out_of_step.clear()

    def outline(self, share: Share) -> dict[int, dict[str, Any]]:
        """Each peer's values, with its tensors on the meta device."""
        holders = [peer for peer in self.server.peers if share.placement().sizes[peer]]
        return self.server.ask(holders, {"share": share.name, "placement": share.placement().checksum})

    def read(self, share: Share, key: str, peers: Iterable[int], in_step: bool = True) -> dict[int, Any]:
        """Ranks that read the same keys stay `in_step`, so that none goes on to change what another has yet to read."""
        peers, self._last_read = list(peers), math.inf
        message = {"share": share.name, "placement": share.placement().checksum, "key": key}
        message |= {"clock": share.clock(key), "edits": share.edits(key), "settle": not self._settled >= set(peers)}
        try:
            answers = self.server.ask(peers, message | {"witness": share.checksums(Tensor.cpu)})
            self._settled.update(peers)
            for peer, (_, reading) in answers.items():
                if in_step and reading and peer not in self._out_of_step:
                    self._wait_to_be_read((peer, share.name, key))
        finally:
            self._last_read = time.monotonic()
        return {peer: value for peer, (value, _) in answers.items()}

    def _wait_to_be_read(self, request: tuple[int, str, str]) -> None:
        if not wait_until(lambda: request in self._served or request[0] in self._ahead, BLOCKED_SECONDS):
            self._out_of_step.add(request[0])
        self._served.discard(request)

    def keep(self, name: str, share: Share) -> None:
        """Hold a dropped share until the peers have dropped theirs, or until the next step."""
        self.kept[name] = share
        self.server.tell({"dropped": name})
        self._release(name)

    def _release(self, name: str) -> None:
        if name in self.kept and len(self.dropped_by[name]) == len(self.server.peers):
            self.kept.pop(name, None)
            self.dropped_by.pop(name, None)

    def _handle(self, peer: int, message: dict[str, Any]) -> Any:
        if "dropped" in message:
            self.dropped_by[message["dropped"]].add(peer)
            return self._release(message["dropped"])
        try:
            share = self._caught_up(peer, message)
        finally:
            self._ahead.discard(peer)
        if message.get("settle"):
            self._settle()
        values = share.values() if share.kept is None else share.kept
        if (key := message.get("key")) is None:
            return {key: _described(value) for key, value in values.items()}
        value = _on_host(values[key], share.stepped) if key in values else None
        if share.clock(key) != message["clock"]:
            raise RuntimeError(
                "it has gone on to change them, by an optimizer step or a load. Save after `optimizer.step()` and "
                "before the next forward pass, or let all ranks meet in `dist.barrier()` after the save."
            )
        if _has_parted(share, message):
            raise RuntimeError(
                "the two ranks have not made the same changes to the model's weights. Update a moving average, "
                "and swap it in, on all ranks. Put `dist.barrier()` between a save and the next change."
            )
        if value is None:
            raise RuntimeError(f"it has no {key!r}.")
        if reading := self._is_reading():
            self._served.add((peer, message["share"], key))
        return value, reading

    def _caught_up(self, peer: int, message: dict[str, Any]) -> Share:
        """Wait until this rank has made the changes that the one that asks has made."""
        main, key = MainThread(), message.get("key", "")

        def find() -> Share | None:
            return self.shares.get(message["share"]) or self.kept.get(message["share"])

        def has_counted() -> bool:
            if (share := find()) is None or share.clock(key) < message.get("clock", []):
                return False
            return share.kept is not None or bool(share.placement().checksum == message["placement"])

        def has_edited() -> bool:
            share = find()
            if share is None or share.kept is not None or not key:
                return True
            return share.edits(key) >= message["edits"] and not _has_parted(share, message)

        def will_not(seconds: float) -> bool:
            self._ahead.add(peer)
            return self.server.leaving or main.blocked() > seconds

        wait_until(lambda: has_counted() or will_not(4 * BLOCKED_SECONDS), self.server.timeout)
        if (share := find()) is None:
            raise RuntimeError("it does not hold this model or optimizer. A copy has to be made and kept on all ranks.")
        if not has_counted():
            raise RuntimeError(
                "it lacks this rank's optimizer steps, loads, merged adapters or writes to a state_dict."
            )
        ahead = share.clock(key) > message.get("clock", [math.inf])
        wait_until(lambda: ahead or has_edited() or will_not(BLOCKED_SECONDS), self.server.timeout)
        return share

    def _settle(self) -> None:
        """Changes through `.data` are counted nowhere, so let the program come to rest first."""
        main = MainThread()

        def is_at_rest() -> bool:
            return self._last_read == math.inf or main.blocked() > 0.2 or main.idle() > PAUSE_SECONDS

        wait_until(lambda: self.server.leaving or is_at_rest(), SETTLE_SECONDS)

    def _is_reading(self) -> bool:
        """Also in the pause between two tensors."""
        pause = time.monotonic() - self._last_read
        return pause < 0 or (pause < PAUSE_SECONDS and not is_communicating())


def _has_parted(share: Share, message: dict[str, Any]) -> bool:
    if share.is_copy and share.edits(message["key"]) == 0 < message["edits"]:
        return True
    return have_parted(share.checksums(partial(_on_host, stepped=share.stepped)), message["witness"])


def _described(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def _on_host(value: Tensor, stepped: torch.cuda.Event | None) -> Tensor:
    """The program's own stream may be held up by a collective that waits for the rank that asks.

    So may others, since torch hands out the streams of one small pool in turn, to NCCL too.
    """
    if not value.is_cuda:
        return value.detach().to("cpu", copy=True)
    torch.cuda.set_device(value.device)  # or this thread would open a context on GPU 0
    streams = (torch.cuda.Stream(value.device) for _ in count())
    with torch.cuda.stream(stream := next(each for each in streams if each.query())):
        if stepped is not None:
            stream.wait_event(stepped)
        return value.detach().to("cpu")
