"""The default transport on NVIDIA GPUs: the C++ stream manager in cuda/, with its own streams and communicators."""

import functools
import importlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.groups import timeout_of
from smartmoe.transport import environment
from smartmoe.transport.interface import Transfer, Transport, TransportError
from smartmoe.transport.watchdog import Watchdog

ID_BYTES = 128


def libraries() -> tuple[str, str]:
    """The CUDA runtime and the NCCL that this torch runs on."""
    if torch.version.cuda is None:
        raise RuntimeError("this build of torch has no CUDA")
    return f"libcudart.so.{torch.version.cuda.partition('.')[0]}", "libnccl.so.2"


@functools.cache
def extension() -> ModuleType:
    try:
        module = importlib.import_module("smartmoe.transport._streams")
    except ModuleNotFoundError:
        raise RuntimeError("the stream manager was not built: install smartmoe again with a C++ compiler") from None
    module.load(*libraries())
    return module


def unavailable() -> str | None:
    """Why this process cannot use the native transport, or None if it can."""
    try:
        extension()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return environment.TOO_LATE


@functools.cache
def as_torch_stream(handle: int, index: int) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(handle, device=index)


class NativeTransport(Transport):
    """Building one is collective, and so is the first `prepare` on lane 1."""

    name = "native"

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = weakref.ref(group), device  # destroy_process_group must be able to free it
        self.index = torch.cuda.current_device() if device.index is None else device.index
        timeout = timeout_of(group).total_seconds()
        self.manager = extension().StreamManager(self.index, timeout)
        self.rank, self.size = group.rank(), group.size()
        self.lanes: dict[int, list[int]] = {}  # the ranks of each open lane
        first_id = self._share_id(0)
        self.watchdog = Watchdog(self.manager, extension().Fault, self.index, group, first_id)
        weakref.finalize(self, self.watchdog.close)
        self._open(0, list(range(self.size)), first_id)

    def _share_id(self, maker: int) -> bytes:
        """The id of a new communicator, made by its first rank. The whole group calls this, each with its `maker`."""
        group = self.group()
        if group is None:
            raise TransportError("the process group has been destroyed")
        ours = extension().unique_id() if self.rank == maker else bytes(ID_BYTES)
        ids = torch.empty(self.size, ID_BYTES, dtype=torch.uint8, device=self.device)
        dist.all_gather(list(ids), torch.tensor(list(ours), dtype=torch.uint8, device=self.device), group)
        return bytes(ids[maker].tolist())

    def _open(self, lane: int, ranks: list[int], unique_id: bytes) -> None:
        self.watchdog.call(self.manager.open, lane, ranks.index(self.rank), len(ranks), unique_id)
        self.lanes[lane] = ranks

    def current_stream(self) -> int:
        return torch.cuda.current_stream(self.index).cuda_stream

    def prepare(self, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int = 0) -> Transfer:
        if lane not in self.lanes:
            # NCCL gives every pair in a communicator as few channels as its slowest pair: two, if it spans nodes.
            node = self.nodes.beside(self.rank)
            self._open(lane, node, self._share_id(node[0]))
        if len(ranks := self.lanes[lane]) < self.size:
            rows = sum(receives) + sum(sends)
            receives, sends = [receives[rank] for rank in ranks], [sends[rank] for rank in ranks]
            if sum(receives) + sum(sends) != rows:
                raise ValueError(f"lane {lane} reaches only the ranks of this node, {ranks}")
        return NativeTransfer(self, incoming, receives, sends, lane)

    @contextmanager
    def computing(self) -> Iterator[Callable[[], AbstractContextManager[object]]]:
        caller = torch.cuda.current_stream(self.index)
        compute = extension().fork(self.index, caller.cuda_stream)
        try:
            with torch.cuda.stream(as_torch_stream(compute, self.index)):
                yield functools.partial(torch.cuda.stream, caller)
        finally:
            extension().order(self.index, compute, caller.cuda_stream)

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        self.manager.suspend_timeout(True)
        try:
            yield
        finally:
            self.manager.suspend_timeout(False)

    def abort(self) -> None:
        self.manager.abort("the transport was aborted after an earlier error")


class NativeTransfer(Transfer):
    done: Any = None  # the event behind the exchange
    in_flight = False  # from its start until a stream or the host has waited for it

    def __init__(
        self, transport: NativeTransport, incoming: Tensor, receives: Sequence[int], sends: Sequence[int], lane: int
    ) -> None:
        self.transport, self.incoming, self.receives, self.sends, self.lane = transport, incoming, receives, sends, lane
        self.row_bytes = math.prod(incoming.shape[1:]) * incoming.element_size()
        self.outgoing: Tensor | None = None

    def start(self, outgoing: Tensor) -> None:
        transport = self.transport
        source, destination = self._address(outgoing, self.sends), self._address(self.incoming, self.receives)
        if not (outgoing.numel() or self.incoming.numel()):
            return
        self.outgoing, self.stream = outgoing, transport.current_stream()
        self.done = transport.watchdog.call(
            transport.manager.start,
            self.lane,
            source,
            self.sends,
            destination,
            self.receives,
            self.row_bytes,
            self.stream,
        )
        self.in_flight = True

    def _address(self, buffer: Tensor, rows: Sequence[int]) -> int:
        """NCCL gets a bare pointer, so a buffer that does not fit would corrupt memory instead of raising."""
        fits = buffer.is_contiguous() and buffer.nbytes == sum(rows) * self.row_bytes
        if not fits or buffer.device.type != self.transport.device.type or buffer.device != self.incoming.device:
            raise ValueError(
                f"expected {sum(rows)} contiguous rows of {self.row_bytes} bytes on {self.transport.device}, "
                f"got {buffer.dtype} of shape {tuple(buffer.shape)} and strides {buffer.stride()} on {buffer.device}"
            )
        return buffer.data_ptr()

    def wait(self) -> Tensor:
        if self.in_flight:
            self.transport.watchdog.call(self.transport.manager.wait, self.done, self.stream)
        self.in_flight, self.outgoing = False, None
        return self.incoming

    def read(self) -> Tensor:
        transport, rows = self.transport, torch.empty_like(self.incoming, device="cpu")
        if not rows.numel():
            self.wait()
            return rows
        transport.watchdog.call(
            transport.manager.read, self.lane, self.done, self.incoming.data_ptr(), rows.data_ptr(), rows.nbytes
        )
        self.in_flight, self.outgoing = False, None
        return rows

    def __del__(self) -> None:
        if self.in_flight:  # dropped in flight: the allocator must not hand the buffers out under NCCL
            self.done.precede(self.stream)
