"""What the schedule asks of a transport. It knows streams and buffers, and nothing of experts or routing.

The contract:
- Every rank calls `prepare` in one order, and `start` in one order, from one thread at a time.
- What rank a sends to rank b is exactly what b expects from a. Zero rows mean no message. A rank may send to itself.
- A transfer is prepared, started and awaited on one stream, and holds both its buffers until it has been awaited.
- On a GPU no call blocks the host, except `Transfer.read`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from smartmoe.transport.nodes import Nodes


class TransportError(RuntimeError):
    """A peer died, stalled past the group's timeout or could not be reached."""


class Transfer(ABC):
    """One all-to-all of rows. Both buffers are contiguous, with their rows in the order of the ranks."""

    @abstractmethod
    def start(self, outgoing: Tensor) -> None:
        """Send `outgoing` as soon as the work queued so far on the current stream is done."""

    def start_with_next(self, outgoing: Tensor) -> None:
        """Like `start`, but it may leave with the next transfer, or at `isolate(None)`, if that is cheaper."""
        self.start(outgoing)

    @abstractmethod
    def wait(self) -> Tensor:
        """Make the current stream wait for the transfer, and return the incoming rows."""

    def read(self) -> Tensor:
        """Wait on the host, no longer than the group's timeout, and return the incoming rows on the CPU."""
        return self.wait().cpu()


class Transport(ABC):
    name: str
    can_isolate = False  # NCCL pairs transfers by their order alone
    nodes: Nodes  # the group finds them out over lane 0, and sets this before it uses lane 1

    @abstractmethod
    def prepare(self, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0) -> Transfer:
        """Get ready to receive `receives[r]` rows from each rank r into `incoming`, and to send it `sends[r]`.

        A lane is a queue: its transfers run in the order in which they start. Lane 1 reaches only the ranks of this
        rank's node, so that the hop inside a node need not queue behind the hop between nodes.
        """

    @contextmanager
    def computing(self) -> Iterator[Callable[[], AbstractContextManager[object]]]:
        """Run the block on a compute stream that forks from the caller's stream and joins it again at the end.

        Yields a factory of contexts that go back to the caller's stream, for work that runs beside the block.
        """
        yield nullcontext

    def isolate(self, number: int | None) -> None:
        """Until `isolate(None)`, prepare transfers that pair only with those that peers prepare under this `number`."""
        raise NotImplementedError

    def abandon(self, numbers: Collection[int]) -> None:  # noqa: B027 (only if it can isolate)
        """Give up the transfers that were isolated under these numbers. All ranks call this with the same."""

    def without_timeout(self) -> AbstractContextManager[object]:
        """A transfer that starts and is read inside the block waits for any length of time. A lost peer ends it."""
        return nullcontext()

    @abstractmethod
    def abort(self) -> None:
        """Give up the transfers in flight, after a fault that the peers cannot know of. Nothing works afterwards."""
