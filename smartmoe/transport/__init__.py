"""How rows get from rank to rank. `open_transport`, below, picks one of the two transports.

Keeping the ranks in step
    group.py         `ExpertGroup`, which is what a layer uses. Start here
    handshake.py     the first message of a call, and the errors that it can reveal
    hosts.py         checks that all GPU ranks are about to run the same backward
    together.py      raises one rank's exception on all of them
    waiting.py       tells the user where a rank has been waiting for long
    caller.py        who is using a group: a thread, or one of several micro-batches
    connection.py    the group's transfers, and what happens after one has failed
Moving rows
    wire.py          a row's format on the wire
    interface.py     what the two transports must do
    c10d.py          the transport made of `torch.distributed` calls
    native.py        the transport for NVIDIA GPUs, in front of the C++ in cuda/
    watchdog.py      turns its faults into exceptions
    environment.py   sets the two variables of NCCL that it needs
    profiled.py      shows transfers to profilers
What the planner needs to know
    nodes.py         which node holds which rank
    link.py          how fast the links are
"""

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
