"""Named ranges round the parts of a layer's step, for Nsight Systems and the PyTorch profiler.

With neither attached, a call only checks that, and makes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist

from smartmoe.trace.labels import DOMAIN, PASSES, PREFIX, spell

try:
    import nvtx
except ImportError:  # only Nsight Systems needs it
    nvtx = None

# A tool attaches when the process starts, or never.
_NSIGHT = nvtx is not None and nvtx.enabled() and isinstance(nvtx.get_domain(DOMAIN), nvtx.Domain)
_profiling = torch.autograd._profiler_enabled  # torch has no public way to ask
_NOTHING = nullcontext()


def recording() -> bool:
    return _NSIGHT or _profiling()


def span(name: str, **facts: int) -> AbstractContextManager[object]:
    """A range round host code, such as `span("experts", chunk=2, slots=512)`."""
    if torch.compiler.is_compiling() or not recording():  # a range would break a compiled graph
        return _NOTHING
    if name in PASSES and dist.is_initialized():
        facts["rank"] = dist.get_rank()  # Nsight knows processes, not ranks
    return labelled(spell(name, facts))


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
