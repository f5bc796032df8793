"""The transport made of asynchronous `torch.distributed` calls."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, cached_property, partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.groups import FOREVER, timeout_of
from smartmoe.transport.hosts import open_gloo
from smartmoe.transport.interface import Transfer, Transport, TransportError

FIRST_TAG, TAGS = 0x5E000000, 1 << 24  # far from the tags of the program's own messages
CHANNELS, CHANNEL_TAGS = 1 << 17, 1 << 11  # for isolated transfers; a pass of 256 chunks and two hops has 1,025

Job = tuple[list[Callable[[], None]], SimpleQueue[Exception | None]]  # what to post, and where to report


def attempt(what: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except RuntimeError as error:
        raise TransportError(f"{what} failed: {error}") from error


class PostingThread:
    """Posts gloo's messages from a thread of its own, while the caller waits.

    Posting holds a lock for which gloo's network thread spins. Where the two share a core, that thread pre-empts one
    that has been computing, and then spins until the next scheduler tick: 4 ms. A thread that has just woken is spared.
    """

    def __init__(self) -> None:
        self.pending: list[Callable[[], None]] = []

    @cached_property
    def jobs(self) -> SimpleQueue[Job | None]:
        """The thread starts with the first message, so a group on NCCL has none."""
        jobs = SimpleQueue[Job | None]()  # an executor's futures would cost a decoding step 2%
        threading.Thread(target=post_all, args=(jobs,), name="smartmoe-gloo", daemon=True).start()
        weakref.finalize(self, jobs.put, None).atexit = False
        return jobs

    def flush(self) -> None:
        if self.pending:
            posts, self.pending, outcome = self.pending, [], SimpleQueue[Exception | None]()
            self.jobs.put((posts, outcome))
            if error := outcome.get():
                raise error


def post_all(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        posts, outcome = job
        try:
            while posts:  # they hold buffers and the group, so none may outlast its job
                posts.pop(0)()
            outcome.put(None)
        except Exception as error:
            posts.clear()
            outcome.put(error)


class PointToPoint(Transfer):
    """For gloo, which sends only once it has heard that the receive is posted.

    That word queues behind the rows already on their way, so the receives of all prepared transfers are posted ahead of
    the next send. Otherwise the two directions of a link take turns.
    """

    timeout = timedelta(0)  # stands for the group's

    def __init__(
        self,
        group: dist.ProcessGroup,
        poster: PostingThread,
        tag: int,
        incoming: Tensor,
        receives: Sequence[int],
        sends: Sequence[int],
    ) -> None:
        self.group, self.poster, self.tag, self.incoming, self.sends = group, poster, tag, incoming, sends
        self.rank, self.works = group.rank(), list[tuple[str, dist.Work]]()
        self.own = self._queue("receiving from", group.recv, incoming, receives)

    def _queue(self, doing: str, call: Callable[..., dist.Work], rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Queue a message for every peer, and return this rank's own part."""
        parts, works, tag = rows.split_with_sizes(counts), self.works, self.tag

        def post(peer: int) -> None:
            what = f"{doing} rank {peer}"
            works.append((what, attempt(what, call, [parts[peer]], peer, tag)))

        peers = [*range(self.rank + 1, len(parts)), *range(self.rank)]  # each rank begins with another peer
        self.poster.pending += [partial(post, peer) for peer in peers if parts[peer].numel()]
        return parts[self.rank]

    def start(self, outgoing: Tensor) -> None:
        own = self._queue("sending to", self.group.send, outgoing, self.sends)
        self.poster.flush()
        if own.numel():
            self.own.copy_(own)

    def start_with_next(self, outgoing: Tensor) -> None:
        self.own.copy_(self._queue("sending to", self.group.send, outgoing, self.sends))

    def wait(self) -> Tensor:
        while self.works:
            what, work = self.works.pop(0)
            attempt(what, work.wait, self.timeout)
        return self.incoming


class Collective(Transfer):
    """For NCCL, where receives that are posted ahead of their sends would deadlock."""

    def __init__(self, group: dist.ProcessGroup, incoming: Tensor, receives: Sequence[int], sends: Sequence[int]):
        self.group, self.incoming, self.splits = group, incoming, (list(receives), list(sends))

    def start(self, outgoing: Tensor) -> None:
        self.outgoing = outgoing
        self.work = attempt(
            "the all-to-all", dist.all_to_all_single, self.incoming, outgoing, *self.splits, self.group, async_op=True
        )

    def wait(self) -> Tensor:
        attempt("the all-to-all", self.work.wait)
        return self.incoming

    def read(self) -> Tensor:
        """On a stream of its own, so that the host does not wait for work that was queued after the start."""
        with torch.cuda.stream(reading_stream(self.incoming.device)) if self.incoming.is_cuda else nullcontext():
            return super().read()


@cache
def reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class Express:
    """A gloo connection for the handshakes of micro-batches, which would else queue behind each other's rows."""

    def __init__(self, poster: PostingThread, group: dist.ProcessGroup, name: str) -> None:
        self.gloo, self.timeout = open_gloo(group, name), timeout_of(group)
        self.poster, self.serials = poster, count()

    def prepare(self, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0) -> Transfer:
        transfer = PointToPoint(self.gloo, self.poster, next(self.serials) % TAGS, incoming, receives, sends)
        transfer.timeout = self.timeout
        return transfer


class C10dTransport(Transport):
    """Both lanes use the layer's group, so on NCCL they share one queue."""

    name = "c10d"

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = weakref.ref(group)  # destroy_process_group must be able to free it
        self.serials, self.poster, self.can_isolate = count(), PostingThread(), device.type == "cpu"
        self.waits_forever = False
        self.channel: int | None = None  # a range of tags, while transfers are isolated
        self.isolated: dict[int, list[list[tuple[str, dist.Work]]]] = {}  # by channel, each transfer's messages
        self.abandoned: deque[object] = deque(maxlen=4)
        self.spoiled: set[int] = set()  # the channels in which abandoned messages still wait

    def _live_group(self) -> dist.ProcessGroup:
        if (group := self.group()) is None:
            raise TransportError("the process group has been destroyed or aborted")
        return group

    def prepare(self, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0) -> Transfer:
        group = self._live_group()
        if not incoming.is_cpu:
            return Collective(group, incoming, receives, sends)
        if self.channel is None:
            tag = next(self.serials) % TAGS
        else:
            tag = TAGS + self.channel * CHANNEL_TAGS + len(self.isolated[self.channel])
        transfer = PointToPoint(group, self.poster, FIRST_TAG + tag, incoming, receives, sends)
        if self.channel is not None:
            self.isolated[self.channel].append(transfer.works)
        if self.waits_forever:
            transfer.timeout = FOREVER
        return transfer

    def isolate(self, number: int | None) -> None:
        if number is None:
            self.channel = None
            self.poster.flush()
        else:
            self.channel = self._channel_of(number)
            in_flight = {channel: transfers for channel, transfers in self.isolated.items() if any(transfers)}
            self.isolated = in_flight | {self.channel: []}

    def _channel_of(self, number: int) -> int:
        while number % CHANNELS in self.spoiled:
            number += CHANNELS // 2 + 1
        return number % CHANNELS

    def abandon(self, numbers: Collection[int]) -> None:
        """Ranks that did agree may be in mid-message, and gloo stalls if a message's buffer goes away."""
        channels = {self._channel_of(number) for number in numbers}
        self.abandoned.extend(self.isolated.pop(channel) for channel in channels & self.isolated.keys())
        self.spoiled |= channels

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """NCCL takes a transfer's timeout from the group when it starts, and gloo is told at each wait."""
        group = self._live_group()
        timeout, self.waits_forever = timeout_of(group), True
        group.set_timeout(FOREVER)
        try:
            yield
        finally:
            group.set_timeout(timeout)
            self.waits_forever = False

    def abort(self) -> None:
        """The group is the program's, so it stays; its own timeout ends the peers' waits."""
        self.poster.pending.clear()
        self.group = lambda: None  # type: ignore[assignment]
