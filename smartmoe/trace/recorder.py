"""Record a few steps of a job for `smartmoe report`, with no tool but PyTorch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

import torch

from smartmoe.groups import rank_and_size
from smartmoe.trace import ranges


@contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Write a PyTorch profiler trace of the block to `folder/rank{r}.json`, in place of an earlier recording."""
    if ranges.profiling():
        raise RuntimeError("record() cannot run inside another profiler; `smartmoe report` reads that one's trace too")
    rank, world_size = rank_and_size()
    path = _trace_of(rank, folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # fail now if it cannot be written: the profiler would only log that, at the end
    if rank == 0:  # ranks of an earlier, larger job would pass for part of this one
        for stale in takewhile(Path.exists, (_trace_of(other, folder) for other in count(world_size))):
            stale.unlink(missing_ok=True)
    all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)  # for `interleave`
    profiler = torch.profiler.profile(experimental_config=all_threads)
    profiler.start()
    try:
        ranges.mark_cores()
        yield
        ranges.mark_cores()
    finally:
        profiler.stop()
        profiler.export_chrome_trace(str(path))


def _trace_of(rank: int, folder: str | os.PathLike[str]) -> Path:
    return Path(folder, f"rank{rank}.json").absolute()
