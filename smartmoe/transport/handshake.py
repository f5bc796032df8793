"""The handshake: the message with which every rank says what it is about to do, and the errors that it can reveal.

    | state | the subject's checksum | the payload's size | notes ... | hands over | payload ...  | padding |
    |<---------------------------------- header ---------------------------------->|<------ capacity ------>|

Its size never depends on the call, so ranks that disagree still understand each other.
"""

import zlib
from collections.abc import Hashable, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smartmoe.transport.wire import WORD

Subject = tuple[tuple[str, Hashable], ...]  # what all ranks must agree on, by name
Error = TypeVar("Error", bound=BaseException)
KINDS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)}
NOTES = 13
HEADER = 4 + NOTES  # in words


class State(IntEnum):
    CALLING = 0
    IDLE = 1  # has nothing to ask, and serves whatever the others do
    FAILED = 2
    BOUNDED = 3  # calls with a token bound, and so may be a CUDA graph from now on
    BACKWARD = 4  # its first note is the number of the forward


class Header(NamedTuple):
    state: int
    subject: int
    size: int
    notes: tuple[int, ...]
    hands_over: int  # the rank runs its other micro-batches before it reads the answers

    @classmethod
    def of(cls, state: State, subject: Subject, size: int, notes: Sequence[int], hands_over: bool) -> "Header":
        return cls(state, checksum(subject), size, (*notes, *[0] * (NOTES - len(notes))), hands_over)

    def words(self) -> np.ndarray:
        return np.array([*self[:3], *self.notes, self.hands_over])

    def to(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.words()).to(device, non_blocking=True)


lasting_header = cache(Header.to)  # a CUDA graph cannot copy from the host, and reads this one at every replay


class Handshake(NamedTuple):
    """What every rank said. Payloads are `[W, words]`, padded with zeros."""

    idle: list[bool]
    notes: list[tuple[int, ...]]
    payloads: Tensor
    payloads_on_host: Tensor | None  # None if the host did not look
    subject: int | None = None  # its checksum; None under a token bound, which a call in rounds lowers

    @property
    def table(self) -> np.ndarray:
        assert self.payloads_on_host is not None
        return self.payloads_on_host.numpy()


class Capacity:
    """How many words of payload the next handshake carries. All ranks change it alike."""

    def __init__(self) -> None:
        self.words, self.is_fixed = 0, False

    def follow(self, headers: Sequence[Header]) -> None:
        """Expect a payload like the last layer's. Padding costs time on the wire, and too little a round trip."""
        size, from_a_layer = max(each.size for each in headers), any(any(each.notes) for each in headers)
        if any(each.state == State.BOUNDED for each in headers):
            self.fix(size)
        elif not self.is_fixed and (size > self.words or (from_a_layer and self.words > size + size // 8 + 64)):
            self.words = size

    def fix(self, size: int) -> None:
        """A graph replays the size that it captured, unseen by its host: only a larger bounded call may change it."""
        self.words, self.is_fixed = max(size, self.words) if self.is_fixed else size, True


@lru_cache(maxsize=4096)
def checksum(value: Hashable) -> int:
    return zlib.crc32(repr(value).encode())


def as_words(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    padding = -len(flat) % (WORD.itemsize // flat.dtype.itemsize)
    return (F.pad(flat, (0, padding)) if padding or flat.storage_offset() or not len(flat) else flat).view(WORD)


def message(header: Tensor, payload: Tensor, capacity: int) -> Tensor:
    """The header, and the payload cut or padded to `capacity` words."""
    if payload.shape[0] != capacity:
        payload = F.pad(payload[:capacity], (0, max(0, capacity - payload.shape[0])))
    return torch.cat([header, payload])


def headers_in(messages: Tensor) -> list[Header]:
    return [Header(row[0], row[1], row[2], tuple(row[3:-1]), row[-1]) for row in messages.numpy()[:, :HEADER].tolist()]


def agree(headers: Sequence[Header]) -> bool:
    busy = [header for header in headers if header.state != State.IDLE]
    states = {header.state for header in busy}
    if State.FAILED in states or (State.BACKWARD in states and len(busy) < len(headers)):
        return False
    return len({header.subject for header in busy}) < 2


def all_alike(messages: Tensor, header: Tensor) -> bool:
    """Whether all busy ranks sent this state, subject, size and first note. A GPU stops if they did not."""
    alike = ((messages[:, :4] == header[:4]).all(1) | (messages[:, 0] == State.IDLE)).all()
    if messages.is_cpu:
        return bool(alike)
    torch._assert_async(alike, "with a token_bound, another rank failed or called a different MoE layer")
    return True


def told_to_all(error: Error) -> Error:
    """Mark an error that every rank is raising, so that an outer handler does not announce it again."""
    error.told_to_all = True  # type: ignore[attr-defined]
    return error


class View(NamedTuple):
    """A rank's handshake in full. The ranks exchange these only once they know that they disagree."""

    state: int
    where: str
    subject: dict[str, str]
    has_threads: bool


def explain(views: Sequence[View]) -> Exception:
    """The error that all ranks raise."""
    states = [view.state for view in views]
    if State.FAILED in states:
        failure = views[rank := states.index(State.FAILED)].subject
        return KINDS[failure["kind"]](f"rank {rank} failed: {failure['error']}")
    in_backward = State.BACKWARD in states
    first, *others = (rank for rank, state in enumerate(states) if state != State.IDLE or in_backward)
    other = next(rank for rank in others if views[rank].subject != views[first].subject)
    ours, theirs = views[first].subject, views[other].subject
    places = f"rank {first} is in {views[first].where}, but rank {other} is in {views[other].where}"
    if in_backward:
        text = f"the ranks are out of step: {places}. All ranks must run the same backwards in the same order"
    elif ours.keys() != theirs.keys():
        text = f"the ranks are out of step: {places}"
    else:
        differences = "; ".join(
            f"{name} is {ours[name]} on rank {first} but {theirs[name]} on rank {other}"
            for name in ours
            if ours[name] != theirs[name]
        )
        text = (
            f"the ranks disagree in {views[first].where}: {differences}. "
            "All ranks must call the same layers in the same order, with the same shapes, dtype and settings"
        )
    if any(view.has_threads for view in views):
        text += ". Several threads call these layers, and each rank serves its threads in an order of its own: "
        text += "hold one lock round the whole model's call"
    return ValueError(text)
