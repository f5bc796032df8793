"""Joins the ranks that `torchrun` started."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

POLL_SECONDS = 0.005


@contextmanager
def launched(timeout: timedelta | None = None, cpu: bool = False) -> Iterator[torch.device]:
    """Yield this rank's device, inside the default process group if there is a launcher.

    It is a GPU, with NCCL, if each of the node's ranks can have its own; otherwise the CPU, with gloo.
    """
    use_gpu = not cpu and torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if use_gpu else torch.device("cpu")
    if use_gpu:
        torch.cuda.set_device(device)
    if "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    backend, device_id = ("nccl", device) if use_gpu else ("gloo", None)
    dist.init_process_group(backend, timeout=timeout, device_id=device_id, **fresh_rendezvous(timeout))
    try:
        yield device
    except BaseException:
        if not use_gpu:  # NCCL would wait for peers that may never come
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def fresh_rendezvous(timeout: timedelta | None = None) -> dict[str, Any]:
    """`store`, `rank` and `world_size` for `init_process_group`, with keys that no earlier attempt has used.

    torchrun keeps its store from one attempt to the next, so a restarted rank could read a dead rank's address. The
    restart count would not do as a prefix for the keys, since each node counts for itself.
    """
    timeout = timeout or dist.default_pg_timeout
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    lobby = dist.PrefixStore("smartmoe/lobby", store)
    if rank == 0:
        attempt = _announce(lobby, size - 1, timeout)
    else:
        attempt = lobby.get(f"answer{lobby.add('tickets', 1)}").decode()
        lobby.add(attempt, 1)
    return {"store": dist.PrefixStore(attempt, store), "rank": rank, "world_size": size}


def _announce(lobby: dist.Store, others: int, timeout: timedelta) -> str:
    """Answer every ticket, those of dead ranks too, with a new name, until all living ranks have heard it."""
    attempt, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout.total_seconds()
    while (heard := lobby.add(attempt, 0)) < others:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {heard + 1} of {others + 1} ranks have started after {timeout}")
        tickets = lobby.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            lobby.set(f"answer{ticket}", attempt)
        answered = tickets
        time.sleep(POLL_SECONDS)
    return attempt
