"""Puts the fake under the real stream manager and under torch, on ranks of their own."""

import ctypes
import os
import traceback
import warnings
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.utils._python_dispatch import _get_current_dispatch_mode

from fake.cuda import OWN_GPU
from fake.nccl import Gpu
from fake.tensors import Watcher, tensors_in
from fake.timeline import Timeline
from smartmoe.dispatch import threads
from smartmoe.trace import ranges
from smartmoe.transport import native, profiled

LIBRARY = str(Path(__file__).parents[3] / "build" / "native" / "libfake.so")
Handler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
INTERNAL_ERROR = 3


class Stream(NamedTuple):
    cuda_stream: int


class Rig(Gpu):
    """Changes its process for good."""

    def __init__(self):
        super().__init__(dist.get_rank())
        self.runtime.device = OWN_GPU
        self.watcher = Watcher(self)
        self.handler = Handler(self.handle)
        ctypes.c_void_p.in_dll(ctypes.CDLL(LIBRARY), "handler").value = ctypes.cast(self.handler, ctypes.c_void_p).value
        os.environ.pop("SMARTMOE_TRANSPORT", None)
        # What torch says on a GPU machine after a plain `init_process_group()`, with the CPU in the GPU's part.
        dist.get_backend = lambda group=None: "undefined"
        dist.get_backend_config = lambda group=None: "cpu:nccl"
        warnings.filterwarnings("error", "smartmoe's native transport is unavailable")
        native.libraries = lambda: (LIBRARY, LIBRARY)
        torch.cuda.current_device = lambda: OWN_GPU
        torch.cuda.current_stream = self.current_stream
        threads.current_stream, torch.cuda.set_stream = self.current_stream, self.set_stream
        torch.cuda.ExternalStream = lambda handle, device: Stream(handle)
        torch.cuda.stream, torch.cuda.device = self.on_stream, self.on_device
        ranges._NSIGHT, ranges.labelled, profiled._Timed = True, self.in_range, lambda transfer, label: transfer
        for name in ("tolist", "numpy"):  # these two bypass the dispatcher
            setattr(torch.Tensor, name, self.looking(name, getattr(torch.Tensor, name)))
        torch.Tensor.is_cpu = property(lambda tensor: not self.thread.spans)  # a layer takes its branches for GPUs
        native.NativeTransfer.read = self.reading(native.NativeTransfer.read)

    def handle(self, name, arguments, count):
        try:
            self.before_call(name.decode())
            return getattr(self, name.decode())(*arguments[:count]) or 0
        except BaseException:
            self.misuse.append(traceback.format_exc())
            return INTERNAL_ERROR

    def looking(self, name, method):
        def look(tensor, **keywords):
            if _get_current_dispatch_mode():
                self.watcher.look(name, tensors_in(tensor))
            return method(tensor, **keywords)

        return look

    def reading(self, method):
        def read(transfer):
            rows = method(transfer)
            self.watcher.block(rows).known = True
            return rows

        return read

    def current_stream(self, device=None):
        self.runtime.device = OWN_GPU  # torch has done so on any thread that works with the GPU's tensors
        return Stream(self.thread.stream)

    @contextmanager
    def on_device(self, index):
        """torch does not go back to a GPU on which the process has no context."""
        self.runtime.device = index
        yield

    def set_stream(self, stream):
        self.thread.stream, self.runtime.device = stream.cuda_stream, OWN_GPU

    def new_stream(self):
        return Stream(next(self.handles))

    @contextmanager
    def on_stream(self, stream):
        previous, self.thread.stream = self.thread.stream, stream.cuda_stream
        try:
            yield
        finally:
            self.thread.stream = previous

    @contextmanager
    def in_range(self, label):
        outer = self.thread.spans
        self.thread.spans += (label,)
        try:
            yield
        finally:
            self.thread.spans = outer

    @contextmanager
    def recording(self):
        """Yields a list that, after the block, holds the log of just that block."""
        start, entries = len(self.log), []
        yield entries
        entries += self.log[start:]

    def assert_no_race(self):
        races = Timeline(self.log[:]).races
        assert not races, "\n".join(races[:5])


def run_rigged(function, args, kwargs):
    gpu = Rig()
    try:
        with gpu.watcher:
            result = function(gpu, *args, **kwargs)
    finally:
        assert not gpu.misuse, "\n".join(gpu.misuse[:5])
    gpu.assert_no_race()
    return result, gpu.launches


def on_fake_gpus(size, function, *args, seconds=60, in_step=True, **kwargs):
    """Call `function(gpu, ...)` on each rank. Fails on a race, on misuse of CUDA or NCCL and, unless the case puts
    its ranks out of step on purpose, on two ranks that take their communicators in different orders."""
    results, launches = zip(*on_ranks(size, run_rigged, function, args, kwargs, seconds=seconds, fresh=True))
    for first, second in combinations(range(size if in_step else 0), 2):
        ours = [name for name, peers in launches[first] if second in peers]
        theirs = [name for name, peers in launches[second] if first in peers]
        assert ours == theirs, f"ranks {first} and {second} take their communicators in different orders"
    return list(results)
