"""How rows get from rank to rank."""

import os
import warnings

import torch
import torch.distributed as dist

from smartmoe.groups import backend_of
from smartmoe.transport import native
from smartmoe.transport.c10d import C10dTransport
from smartmoe.transport.interface import Transport


def open_transport(group: dist.ProcessGroup, device: torch.device) -> Transport:
    """The native transport on NVIDIA GPUs if it loads on every rank, and c10d otherwise. All ranks call this together.

    `SMARTMOE_TRANSPORT=c10d` or `native` insists on one.
    """
    wanted = os.environ.get("SMARTMOE_TRANSPORT", "")
    if wanted not in ("", "c10d", "native"):
        raise ValueError(f"SMARTMOE_TRANSPORT must be c10d or native, not {wanted!r}")
    on_nccl = backend_of(group, device.type) == "nccl" and not torch.version.hip
    if wanted != "native" and not on_nccl:
        return C10dTransport(group, device)
    reason = "SMARTMOE_TRANSPORT is c10d" if wanted == "c10d" else native.unavailable()
    failures = torch.tensor(int(reason is not None), device=device)
    dist.all_reduce(failures, group=group)
    if not failures.item():
        return native.NativeTransport(group, device)
    problem = f"smartmoe's native transport is unavailable: {reason or 'it does not load on another rank'}"
    if wanted == "native":
        raise RuntimeError(problem)
    if wanted != "c10d":
        warnings.warn(f"{problem}. Using torch.distributed instead.", stacklevel=2)
    return C10dTransport(group, device)
