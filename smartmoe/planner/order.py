"""The order in which micro-batches take turns. It looks at no clock, data or plan, so all ranks come to the same.

    the device:  attention 0 | attention 1 | experts 0  | experts 1 | attention 0 | attention 1 | ...
    the wire:                | dispatch 0  | dispatch 1 | combine 0 | combine 1   | dispatch 0  | ...

The micro-batches go round in a ring. One hands over after it has started a transfer, so by its next turn the others
have queued theirs behind it, and the link stays busy. Forward has more wire than arithmetic, and backward has less. So
only two are in forward at a time, and the next starts when one of them has reached its backward.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

IN_FLIGHT, IN_FORWARD = 4, 2


class Progress:
    """All that the order needs to know of a micro-batch."""

    in_forward, has_dispatched, keeps_activations = True, False, False


Member = TypeVar("Member", bound=Progress)


class Order(Generic[Member]):
    """`start(index)` makes a micro-batch, when its first turn comes."""

    def __init__(self, count: int, most: int, start: Callable[[int], Member]) -> None:
        self.waiting, self.most, self.start = deque(range(count)), most, start
        self.in_flight: deque[Member] = deque()  # in the order of their turns, from the present one

    def hand_over(self) -> Member:
        self.in_flight.rotate(-1)
        return self.next()

    def end(self) -> Member | None:
        self.in_flight.popleft()
        return self.next() if self.in_flight or self.waiting else None

    def next(self) -> Member:
        forwards = [each for each in self.in_flight if each.in_forward]
        if (
            self.waiting
            and len(self.in_flight) < self.most
            and len(forwards) < IN_FORWARD
            and 2 * sum(each.keeps_activations for each in forwards) < self.most  # the others empty what these fill
            and all(each.has_dispatched for each in self.in_flight)  # so that its attention has a transfer to hide
        ):
            self.in_flight.appendleft(self.start(self.waiting.popleft()))
        return self.in_flight[0]
