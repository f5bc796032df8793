"""The two variables without which NCCL could hang under a layer. Importing smartmoe sets those that the user has not.

Neither has a counterpart in a communicator's configuration, and NCCL reads each only once in a process: the first
when it launches its first kernel, and the second when a CUDA graph first captures one.
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist

LAUNCH_ORDER = "NCCL_LAUNCH_ORDER_IMPLICIT"
SAFE_VALUES = {
    # Our kernels run beside DDP's or FSDP2's. If two GPUs start them in different orders, each can wait for the other.
    LAUNCH_ORDER: "1",
    # At 1, a captured transfer uses another protocol than an eager one. But a rank that replays may meet an eager rank.
    "NCCL_GRAPH_REGISTER": "0",
}


def set_by_user() -> set[str]:
    """The names in the environment and in NCCL's configuration files, which the environment would override."""
    names = set(os.environ)
    for file in os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf":
        if os.path.isfile(file) and os.access(file, os.R_OK):
            names |= {line.partition("=")[0] for line in Path(file).read_text(errors="replace").splitlines()}
    return names


def set_safe_values() -> str | None:
    """Returns why more communicators would not be safe in this process, or None if they are."""
    missing = SAFE_VALUES.keys() - set_by_user()
    os.environ.update({name: SAFE_VALUES[name] for name in missing})
    if LAUNCH_ORDER in missing and dist.is_initialized() and torch.cuda.is_initialized():
        return (
            f"smartmoe was imported after init_process_group, which may be too late for NCCL to see {LAUNCH_ORDER}=1. "
            "Import smartmoe first, or set that variable when you start the job"
        )
    return None


TOO_LATE = set_safe_values()
