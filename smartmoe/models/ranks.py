"""Choose the ranks that share the experts, and pass small objects among all ranks."""

import atexit
import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from smartmoe.groups import rank_and_size
from smartmoe.launch import launched
from smartmoe.transport.together import together

T = TypeVar("T")
SPEAK_UP_SECONDS, GIVE_UP_SECONDS = 5, 60


def spread(world_size: int | None, group: dist.ProcessGroup | None) -> dict[str, Any]:
    """The arguments that spread a layer over `group`, or over `world_size` neighbouring ranks, or over all."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and world_size != 1:
        job = ExitStack()
        job.enter_context(launched())
        atexit.register(job.close)
    ranks = dist.get_world_size(group) if dist.is_initialized() else 1
    if world_size is None or world_size == ranks:
        return {"group": group, "world_size": ranks}
    if world_size < 1 or group is not None:
        raise ValueError(f"world_size={world_size} does not fit a group of {ranks}")
    if ranks % world_size:
        raise ValueError(
            f"world_size={world_size} needs {world_size} ranks or a multiple, but this job has {ranks}; "
            f"launch it with: torchrun --nproc-per-node {world_size} YOUR_SCRIPT.py"
        )
    return {"group": dist.new_subgroups(world_size)[0] if world_size > 1 else None, "world_size": world_size}


def on_each_rank(layer: dict[str, Any]) -> AbstractContextManager[Any]:
    """A block whose errors reach all the ranks that `spread` chose."""
    return together(layer["group"]) if layer["world_size"] > 1 else nullcontext()


def is_first_rank() -> bool:
    return rank_and_size()[0] == 0


def roll_call(name: str, advice: str) -> None:
    """Make sure that the first rank has not come alone. A collective would wait, without a word, for its long timeout.

    The other ranks only sign in: they often have to wait for the first, which has more to do.
    """
    rank, ranks = rank_and_size()
    assert dist.group.WORLD is not None
    store, key = dist.group.WORLD.get_group_store(), f"smartmoe/{name}"
    if rank:
        store.add(key, 1)
        return
    start, spoken = time.monotonic(), False
    while (present := 1 + store.add(key, 0)) < ranks:
        waited = time.monotonic() - start
        news = f"after {waited:.0f} s, only {present} of {ranks} ranks have called {name}. {advice}."
        if waited > GIVE_UP_SECONDS:
            raise TimeoutError(news)
        if waited > SPEAK_UP_SECONDS and not spoken:
            spoken = True
            print(f"smartmoe: {news} Still waiting.", file=sys.stderr, flush=True)
        time.sleep(0.01)
    store.add(key, 1 - ranks)


def from_first_rank(value: T, device: torch.device) -> T:
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, 0, device=device)
    return box[0]
