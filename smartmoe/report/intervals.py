"""Sets of time intervals, in integer nanoseconds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Intervals:
    """Disjoint intervals in ascending order."""

    start: np.ndarray
    end: np.ndarray

    @staticmethod
    def union(start: np.ndarray, end: np.ndarray, gap: float = 0) -> "Intervals":
        """The time that any of the given intervals covers, with gaps up to `gap` closed."""
        if not len(start):
            return Intervals(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        breaks = start[1:] - reach[:-1] > gap
        return Intervals(start[np.r_[True, breaks]], reach[np.r_[breaks, True]])

    @staticmethod
    def of(events: np.ndarray, gap: float = 0) -> "Intervals":
        return Intervals.union(events["start"], events["end"], gap)

    @property
    def length(self) -> int:
        return int(self._running_length[-1])

    @cached_property
    def _running_length(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self.end - self.start)]

    def _length_before(self, times: np.ndarray) -> np.ndarray:
        if not len(self.start):
            return np.zeros_like(times)
        begun = np.searchsorted(self.start, times, side="right")
        still_to_run = np.where(begun > 0, np.maximum(self.end[begun - 1] - times, 0), 0)
        return self._running_length[begun] - still_to_run

    def covers(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """How much of each of the given intervals lies in this set."""
        return self._length_before(end) - self._length_before(start)

    def without(self, other: "Intervals") -> "Intervals":
        edges = np.unique(np.r_[self.start, self.end, other.start, other.end])
        start, end = edges[:-1], edges[1:]
        kept = (self.covers(start, end) > 0) & (other.covers(start, end) == 0)
        return Intervals.union(start[kept], end[kept])
