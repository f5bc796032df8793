"""Which range was open, on a thread, when an event was launched."""

import numpy as np

from smartmoe.report.events import LAST_NS, NONE, groups


class Nesting:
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
