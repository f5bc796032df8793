"""A call's first message, and the errors that it can reveal."""

import zlib
from collections.abc import Hashable, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smartmoe.transport.wire import WORD

Subject = tuple[tuple[str, Hashable], ...]  # what all ranks must agree on, by name
KINDS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)}
NOTES = 13
HEADER = 3 + NOTES  # words: the rank's state, its subject's checksum, its payload's words, and the notes


class State(IntEnum):
    CALLING = 0
    IDLE = 1  # has nothing to ask, and serves whatever the others do
    FAILED = 2
    BOUNDED = 3  # calls with a token bound, and so may be a CUDA graph from now on


class Handshake(NamedTuple):
    """Every rank's first message. Payloads are `[W, words]`, padded with zeros."""

    idle: list[bool]
    notes: list[list[int]]
    payloads: Tensor
    payloads_on_host: Tensor | None  # None if the host did not look

    @property
    def table(self) -> np.ndarray:
        assert self.payloads_on_host is not None
        return self.payloads_on_host.numpy()


@lru_cache(maxsize=4096)
def checksum(value: Hashable) -> int:
    return zlib.crc32(repr(value).encode())


def as_words(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    padding = -len(flat) % (WORD.itemsize // flat.dtype.itemsize)
    return (F.pad(flat, (0, padding)) if padding or flat.storage_offset() or not len(flat) else flat).view(WORD)


def new_header(words: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(words)).to(device, non_blocking=True)


lasting_header = cache(new_header)  # a CUDA graph cannot copy from the host, and reads this one at every replay


def all_alike(messages: Tensor, header: Tensor) -> bool:
    """Whether all busy ranks sent this state, subject, size and first note. A GPU stops if they did not."""
    alike = ((messages[:, :4] == header[:4]).all(1) | (messages[:, 0] == State.IDLE)).all()
    if messages.is_cpu:
        return bool(alike)
    torch._assert_async(alike, "with a token_bound, another rank failed or called a different MoE layer")
    return True


def fitted(payload: Tensor, room: int) -> Tensor:
    return payload if payload.shape[0] == room else F.pad(payload[:room], (0, max(0, room - payload.shape[0])))


def told_to_all(error: Exception) -> Exception:
    """Mark an error that every rank is raising, so that an outer handler does not announce it again."""
    error.told_to_all = True  # type: ignore[attr-defined]
    return error


def explain(where: str, states: Sequence[int], views: list[dict[str, str]]) -> Exception:
    if State.FAILED in states:
        rank = states.index(State.FAILED)
        return KINDS[views[rank]["kind"]](f"rank {rank} failed: {views[rank]['error']}")
    (first, ours), *others = ((rank, view) for rank, view in enumerate(views) if view)
    other, theirs = next((rank, view) for rank, view in others if view != ours)
    if ours.keys() != theirs.keys():
        doing = [f"rank {r} is at {' '.join(next(iter(view.items())))}" for r, view in ((first, ours), (other, theirs))]
        return ValueError(f"the ranks are out of step: {doing[0]}, but {doing[1]}")
    differences = [
        f"{name} is {ours[name]} on rank {first} but {theirs[name]} on rank {other}"
        for name in ours
        if ours[name] != theirs[name]
    ]
    return ValueError(
        f"the ranks disagree in {where}: {'; '.join(differences)}. "
        "All ranks must call the same layers in the same order, with the same shapes, dtype and settings"
    )
