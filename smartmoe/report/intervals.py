"""Arithmetic on time intervals, in integer nanoseconds: their unions, overlaps and nesting."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from smartmoe.report.events import LAST_NS, NONE, groups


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

    def cut_out_of(self, events: np.ndarray) -> np.ndarray:
        """The pieces of the events that lie outside this set."""
        gap_start, gap_end = np.r_[-LAST_NS, self.end], np.r_[self.start, LAST_NS]
        first = np.searchsorted(gap_end, events["start"], side="right")
        counts = np.maximum(np.searchsorted(gap_start, events["end"]) - first, 0)
        gaps = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        pieces = np.repeat(events, counts)
        pieces["start"] = np.maximum(pieces["start"], gap_start[gaps])
        pieces["end"] = np.minimum(pieces["end"], gap_end[gaps])
        return pieces


class Nesting:
    """Finds the range that was open on a thread when that thread launched an event."""

    def __init__(self, ranges: np.ndarray) -> None:
        self.changes = {}
        for thread, own in groups(ranges["thread"]):
            own = own[np.lexsort((-ranges["end"][own], ranges["start"][own]))]
            since, owner = _changes_of_owner(ranges["start"][own].tolist(), ranges["end"][own].tolist())
            self.changes[thread] = since, np.r_[own, NONE][owner]

    def innermost(self, events: np.ndarray) -> np.ndarray:
        """For each event, the position of the innermost range that holds its launch, or NONE."""
        holder = np.full(len(events), NONE)
        for thread, own in groups(events["thread"]):
            if thread in self.changes:
                since, owner = self.changes[thread]
                holder[own] = owner[np.searchsorted(since, events["launch"][own], side="right") - 1]
        return holder


def _changes_of_owner(starts: list[int], ends: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The times at which the innermost open range changes, and to which. The ranges come outermost first."""
    since, owner, open_ranges = [-LAST_NS], [NONE], [NONE]
    for index, start in enumerate([*starts, LAST_NS]):
        while len(open_ranges) > 1 and ends[open_ranges[-1]] <= start:
            since.append(max(ends[open_ranges.pop()], since[-1]))
            owner.append(open_ranges[-1])
        since.append(start)
        owner.append(index)
        open_ranges.append(index)
    return np.array(since[:-1]), np.array(owner[:-1])
