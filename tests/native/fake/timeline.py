"""The log of one rank's device, and the vector clocks that find its races."""

from collections import defaultdict
from typing import NamedTuple


class Access(NamedTuple):
    block: int
    start: int
    end: int
    writes: bool

    def conflicts(self, other):
        return (self.writes or other.writes) and self.start < other.end and other.start < self.end


class Work(NamedTuple):
    stream: int
    name: str
    accesses: list
    spans: tuple = ()  # the (name, facts) of the ranges that were open


class Record(NamedTuple):
    stream: int
    event: int


class Wait(NamedTuple):
    stream: int
    event: int


class HostSync(NamedTuple):
    source: int  # an event or a stream
    name: str
    spans: tuple = ()


class Allocate(NamedTuple):
    stream: int
    block: int


class Free(NamedTuple):
    block: int


class Stamped(NamedTuple):
    work: Work
    clock: dict

    def precedes(self, clock):
        return self.clock[self.work.stream] <= clock.get(self.work.stream, 0)

    def unordered_with(self, other):
        return not self.precedes(other.clock) and not other.precedes(self.clock)


def joined(first, second):
    return first | {stream: tick for stream, tick in second.items() if tick > first.get(stream, 0)}


class Timeline:
    """Plays a log. `dropped` is the position of a wait that the device is to ignore.

    The allocator is the worst that torch's may be: any block freed so far can be what a stream's next allocation
    returns, if that stream allocated it.

    With `launches_in_order`, no NCCL kernel starts before the one that was issued before it, on whichever stream. That
    is what NCCL_LAUNCH_ORDER_IMPLICIT does. It can cost overlap, but no result may depend on it.
    """

    def __init__(self, log, dropped=None, launches_in_order=False):
        self.launches_in_order, self.last_launch = launches_in_order, {}
        self.clocks = defaultdict(dict)  # of streams and of events
        self.host = {}
        self.uses = defaultdict(list)  # block -> [(Access, Stamped)]
        self.homes = {}  # block -> the stream that allocated it
        self.freed = defaultdict(list)  # stream -> the work that used its freed blocks
        self.stamps, self.races = [], []
        for position, entry in enumerate(log):
            if position != dropped:
                getattr(self, f"on_{type(entry).__name__}")(entry)

    def now(self, stream):
        return joined(self.clocks[stream], self.host)

    def stamp(self, work):
        clock = self.clocks[work.stream] = self.now(work.stream)
        clock[work.stream] = clock.get(work.stream, 0) + 1
        return Stamped(work, clock)

    def on_Work(self, work):
        if self.launches_in_order and work.name == "nccl":
            self.last_launch = self.clocks[work.stream] = joined(self.now(work.stream), self.last_launch)
        stamped = self.stamp(work)
        self.stamps.append(stamped)
        for access in work.accesses:
            for earlier, by in self.uses[access.block]:
                if by.work.stream != work.stream and access.conflicts(earlier) and not by.precedes(stamped.clock):
                    self.races.append(f"{describe(work)} may run before {describe(by.work)}")
            self.uses[access.block].append((access, stamped))

    def on_Record(self, record):
        self.clocks[record.event] = self.now(record.stream)

    def on_Wait(self, wait):
        self.clocks[wait.stream] = joined(self.clocks[wait.stream], self.clocks[wait.event])

    def on_HostSync(self, sync):
        self.host = joined(self.host, self.clocks[sync.source])

    def on_Allocate(self, allocation):
        # The memory's last owner may still be at work on this stream, so the allocation counts as a write.
        stamped = self.stamp(Work(allocation.stream, "the memory's previous user", []))
        self.homes[allocation.block] = allocation.stream
        self.uses[allocation.block] = [(Access(allocation.block, 0, float("inf"), True), stamped)]
        for by in self.freed.pop(allocation.stream, ()):
            if not by.precedes(stamped.clock):
                self.races.append(f"stream {allocation.stream} may reuse memory under {describe(by.work)}")

    def on_Free(self, free):
        uses = self.uses.pop(free.block, ())
        if free.block in self.homes:
            self.freed[self.homes.pop(free.block)] += [by for _, by in uses]


def describe(work):
    return f"{work.name} on stream {work.stream} in {list(work.spans)}"
