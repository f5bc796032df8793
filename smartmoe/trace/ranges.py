"""Named ranges round the parts of a layer's step, for Nsight Systems and the PyTorch profiler.

With neither attached, a call only checks that, and makes nothing.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import profiler

from smartmoe.trace import cores, labels
from smartmoe.trace.labels import DOMAIN, PASSES, PREFIX, spell
from smartmoe.trace.names import module_name

try:
    import nvtx
except ImportError:  # only Nsight Systems needs it
    nvtx = None

# A tool attaches when the process starts, or never.
_NSIGHT = nvtx is not None and nvtx.enabled() and isinstance(nvtx.get_domain(DOMAIN), nvtx.Domain)
_NOTHING = nullcontext()


def recording() -> bool:
    return _NSIGHT or profiling()


def under_nsight() -> bool:
    return _NSIGHT


def profiling() -> bool:
    """Whether any thread has started the PyTorch profiler."""
    return profiler._is_profiler_enabled  # torch has no public way to ask


def span(name: str, **facts: int) -> AbstractContextManager[object]:
    """A range round host code, such as `span("experts", chunk=2, slots=512)`."""
    if torch.compiler.is_compiling() or not recording():  # a range would break a compiled graph
        return _NOTHING
    if name in PASSES and dist.is_initialized():
        facts["rank"] = dist.get_rank()  # Nsight knows processes, not ranks
    return labelled(spell(name, facts))


def mark(name: str, **facts: int) -> None:
    with span(name, **facts):
        pass


def forward_span(
    layer: nn.Module, number: int, recomputing: Callable[[], bool], overlaps: bool
) -> AbstractContextManager[object]:
    """The range round a layer's forward, with what the report needs to name the layer and to find the steps."""
    return _described_forward(layer, number, recomputing(), overlaps) if recording() else _NOTHING


@contextmanager
def _described_forward(layer: nn.Module, number: int, recomputed: bool, overlaps: bool) -> Iterator[None]:
    if cores.is_due():
        mark_cores()
    with ExitStack() as stack:
        if name := module_name(layer):
            stack.enter_context(labelled(labels.spell_module(name)))
        if recomputed:
            stack.enter_context(span(labels.RECOMPUTE))
        with span(PASSES[0], layer=number):
            if not any(each.is_leaf and each.grad is not None for each in layer.parameters()):
                mark(labels.NO_GRADIENTS)
            if not overlaps:
                mark(labels.OVERLAP_OFF)
            yield


def mark_optimizer_step(*_: object) -> None:
    mark(labels.OPTIMIZER_STEP)


def mark_cores() -> None:
    if clocks := cores.read():
        mark(labels.CPU, **clocks)


def warn_if_threads_are_missed() -> None:
    """Call this before work moves to other threads. Torch cannot make a running profiler follow it there."""
    if torch.autograd._profiler_enabled():  # only true of a profiler that is bound to this thread
        mark(labels.THREADS_MISSED)
        warnings.warn(labels.ALL_THREADS_ADVICE, stacklevel=3)


@contextmanager
def labelled(label: str) -> Iterator[None]:
    in_nsight = nvtx.annotate(label, domain=DOMAIN) if _NSIGHT else _NOTHING
    with in_nsight, torch.profiler.record_function(PREFIX + label):
        yield


def open_range(label: str) -> Callable[[], None]:
    """Open a range, and return a function with which any thread can close it."""
    in_nsight = nvtx.start_range(label, domain=DOMAIN) if _NSIGHT else None
    closed: torch.futures.Future[None] = torch.futures.Future()
    with torch.profiler.record_function(PREFIX + label) as in_profiler:
        # The profiler's state is per thread, and this is torch's one way to carry it to another.
        in_profiler._call_end_callbacks_on_future(closed)

    def close() -> None:
        if _NSIGHT:
            nvtx.end_range(in_nsight)
        closed.set_result(None)

    return close
