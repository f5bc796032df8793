"""The fake CUDA runtime. Methods named like CUDA's calls get their arguments as integers; returning None is success."""

import ctypes
import itertools
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from fake.timeline import Access, HostSync, Record, Wait, Work

NOT_READY, NON_BLOCKING, DISABLE_TIMING, GREATEST_PRIORITY, RELAXED = 600, 1, 2, -5, 2
OWN_GPU = 1  # GPU 0 is another rank's
WITHOUT_CONTEXT = {"cudaGetDeviceCount", "cudaGetDevice", "cudaSetDevice", "cudaGetErrorString"}


def put(address, value, kind=ctypes.c_void_p):
    kind.from_address(address).value = value


@dataclass
class StreamFacts:
    priority: int
    name: str = ""


class ThreadState(threading.local):
    stream = 0
    spans = ()


@dataclass
class RuntimeState:
    """What the runtime keeps for each thread. Python forgets the locals of a C++ thread between two calls."""

    device: int = 0
    capture_mode: int = 0


class Cuda:
    def __init__(self):
        self.log, self.misuse = [], []
        self.thread, self.runtime_states = ThreadState(), defaultdict(RuntimeState)
        self.handles = itertools.count(1)
        self.streams, self.events, self.allocations = {}, set(), {}
        self.blocks = {}  # of torch's tensors, kept by fake.tensors
        self.captured = set()  # the streams and events of the graph being captured
        self.stuck = set()  # the streams and events behind a transfer that does not end
        self.freed_by_abort = threading.Event()
        self.text = ctypes.create_string_buffer(b"fake error")

    @property
    def runtime(self):
        return self.runtime_states[threading.get_native_id()]

    def before_call(self, name):
        if name.startswith("cuda") and name not in WITHOUT_CONTEXT:
            self.require(self.runtime.device == OWN_GPU, f"{name} opens a context on GPU {self.runtime.device}")

    def require(self, condition, complaint):
        if not condition:
            self.misuse.append(complaint)

    def allocated(self, address, size):
        return any(start <= address <= start + len(own) - size for start, own in [*self.allocations.items()])

    def access(self, address, size, writes):
        """What a raw pointer touches. The stream manager's own memory is not watched."""
        if self.allocated(address, size):
            return []
        for block in [*self.blocks.values()]:
            if block.address <= address and address + size <= block.address + block.size:
                block.known &= not writes
                return [Access(block.number, address - block.address, address - block.address + size, writes)]
        raise AssertionError(f"{size} bytes lie outside every live tensor")

    def work(self, stream, name, accesses):
        self.log.append(Work(stream, name, accesses, self.thread.spans))

    def host_sync(self, source, name):
        self.require(source not in self.captured, f"{name} waits for a graph that is being captured")
        if source in self.stuck:
            self.freed_by_abort.wait()
        self.log.append(HostSync(source, name, self.thread.spans))

    def unsafe_in_capture(self, name):
        self.require(not self.captured or self.runtime.capture_mode == RELAXED, f"{name} spoils the capture")

    @contextmanager
    def capturing(self):
        """Capture the current stream. Its work still runs at once, which stands for the first replay."""
        self.captured.add(self.thread.stream)
        try:
            yield
        finally:
            self.captured.clear()

    def cudaGetDeviceCount(self, count):
        put(count, 2, ctypes.c_int)

    def cudaGetDevice(self, device):
        put(device, self.runtime.device, ctypes.c_int)

    def cudaSetDevice(self, device):
        self.require(device == OWN_GPU, f"cudaSetDevice opens a context on GPU {device}")
        self.runtime.device = device

    def cudaGetLastError(self):
        pass

    def cudaGetErrorString(self, error):
        return ctypes.addressof(self.text)

    def cudaDeviceGetStreamPriorityRange(self, least, greatest):
        put(least, 0, ctypes.c_int)
        put(greatest, GREATEST_PRIORITY, ctypes.c_int)

    def cudaThreadExchangeStreamCaptureMode(self, mode):
        mode = ctypes.c_int.from_address(mode)
        self.runtime.capture_mode, mode.value = mode.value, self.runtime.capture_mode

    def cudaStreamCreateWithPriority(self, stream, flags, priority):
        self.require(flags == NON_BLOCKING, "a blocking stream takes turns with stream 0")
        handle = next(self.handles)
        self.streams[handle] = StreamFacts(priority)
        put(stream, handle)

    def nvtxNameCudaStreamA(self, stream, name):
        self.streams[stream].name = ctypes.string_at(name).decode()

    def cudaStreamDestroy(self, stream):
        del self.streams[stream]

    def cudaStreamSynchronize(self, stream):
        self.host_sync(stream, "cudaStreamSynchronize")

    def cudaStreamIsCapturing(self, stream, status):
        put(status, stream in self.captured, ctypes.c_int)

    def cudaEventCreateWithFlags(self, event, flags):
        self.require(flags == DISABLE_TIMING, "timing makes an event slower")
        handle = next(self.handles)
        self.events.add(handle)
        put(event, handle)

    def cudaEventRecord(self, event, stream):
        self.log.append(Record(stream, event))
        for state in (self.captured, self.stuck):
            (state.add if stream in state else state.discard)(event)

    def cudaStreamWaitEvent(self, stream, event, flags):
        self.require(event in self.captured or stream not in self.captured, "a graph waits for work outside it")
        self.log.append(Wait(stream, event))
        for state in (self.captured, self.stuck):
            if event in state:
                state.add(stream)

    def cudaEventQuery(self, event):
        self.unsafe_in_capture("cudaEventQuery")
        self.require(event not in self.captured, "a captured event cannot be queried")
        if event in self.stuck:
            return NOT_READY
        if self.runtime.capture_mode != RELAXED:  # what the manager's own threads learn orders nothing for the host
            self.host_sync(event, "read")

    def cudaMalloc(self, memory, size, flags=0):
        self.unsafe_in_capture("an allocation")
        buffer = ctypes.create_string_buffer(size)
        self.allocations[ctypes.addressof(buffer)] = buffer
        put(memory, ctypes.addressof(buffer))

    def cudaFree(self, memory):
        self.unsafe_in_capture("a free")
        del self.allocations[memory]

    cudaHostAlloc, cudaFreeHost = cudaMalloc, cudaFree

    def cudaMemsetAsync(self, memory, value, size, stream):
        self.work(stream, "memset", self.access(memory, size, True))
        ctypes.memset(memory, value, size)

    def cudaMemcpyAsync(self, destination, source, size, kind, stream):
        self.require(self.allocated(destination, size), "a copy to pageable memory blocks")
        self.work(stream, "memcpy", self.access(source, size, False))
        if stream not in self.stuck:
            ctypes.memmove(destination, source, size)
