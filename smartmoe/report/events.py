"""What every reader makes of a file: tables of events, whatever the format was."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from smartmoe.trace.labels import Label, parse

# Times are in ns. `name` is an index into `Trace.names`. `thread` is unique in its file. A kernel's `thread` and
# `launch` say who launched it and when, or are NONE; until `launched_by` has run, `launch` holds the correlation id.
COLUMNS = ("start", "end", "name", "process", "thread", "device", "stream", "launch")
EVENT = np.dtype([(column, np.int64) for column in COLUMNS])
NONE = -1
LAST_NS = 2**62  # the year 2116: two times can be subtracted without overflow

USUAL_DEFAULT_STREAM = 7  # CUPTI's id for the default stream of a process's first context

StreamKind = Literal["default", "blocking"]  # a blocking stream takes turns with the default stream


class TraceError(ValueError):
    """A file that holds no trace, or none that can be reported on."""


class NotATrace(TraceError):
    """Nothing in the file suggests that a profiler wrote it."""


class NoCommunication(TraceError):
    """A sound trace without a transfer, such as that of a server's front end."""


def no_events(count: int = 0) -> np.ndarray:
    return np.zeros(count, EVENT)


@dataclass
class Trace:
    names: list[str]
    kernels: np.ndarray
    calls: np.ndarray  # into CUDA or HIP
    ranges: np.ndarray  # smartmoe's
    operators: np.ndarray = field(default_factory=no_events)  # torch's, on the CPU
    collectives: np.ndarray = field(default_factory=no_events)  # gloo's
    streams: dict[tuple[int, int], StreamKind] = field(default_factory=dict)  # by process and stream
    rank: int | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def labels(self) -> list[Label]:
        return [parse(name) for name in self.names]

    def named(self, events: np.ndarray, pattern: re.Pattern[str]) -> np.ndarray:
        """Which events have a name that starts with the pattern."""
        return _by_name(events, lambda name: bool(pattern.match(self.names[name])), bool)

    def labelled(self, ranges: np.ndarray, test: Callable[[Label], bool]) -> np.ndarray:
        return _by_name(ranges, lambda name: test(self.labels[name]), bool)

    def fact(self, ranges: np.ndarray, key: str, default: int = 0) -> np.ndarray:
        return _by_name(ranges, lambda name: self.labels[name].facts.get(key, default), int)


def _by_name(events: np.ndarray, value_of: Callable[[int], object], dtype: type) -> np.ndarray:
    names, at = np.unique(events["name"], return_inverse=True)
    return np.array([value_of(name) for name in names.tolist()], dtype)[at]


def finished(events: np.ndarray) -> np.ndarray:
    """The events with a start and an end. Those that were cut off have an end of NONE, or of zero."""
    return events[(events["start"] > -LAST_NS) & (events["start"] <= events["end"]) & (events["end"] < LAST_NS)]


def launched_by(kernels: np.ndarray, calls: np.ndarray) -> np.ndarray:
    """The kernels, with the thread and time of the call that has their correlation id."""
    calls = calls[calls["launch"] != NONE]
    order = np.argsort(calls["launch"], kind="stable")
    call = np.r_[order, NONE][np.searchsorted(calls["launch"][order], kernels["launch"])]
    found = np.r_[calls["launch"], NONE][call] == kernels["launch"]
    kernels["thread"] = np.where(found, np.r_[calls["thread"], NONE][call], NONE)
    kernels["launch"] = np.where(found, np.r_[calls["start"], NONE][call], NONE)
    return kernels


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key, ascending, with its positions."""
    order = np.argsort(keys, kind="stable")
    distinct, first = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, first[1:]))
