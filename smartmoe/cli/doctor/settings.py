"""Environment variables that defeat overlap, slow the link down or let NCCL hang."""

import os
from collections.abc import Iterator

import torch

from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.transport.environment import SAFE_VALUES

ON, OFF = ("1", "y", "yes", "t", "true"), ("0", "off")
BLOCKING_WAIT = "makes the host wait for each of torch.distributed's collectives"
HARMFUL = {  # variable: its harmful values, and what they do
    "FMOE_FASTER_SCHEDULE_ENABLE": (OFF, "makes the blocking schedule the default"),
    "FMOE_FASTER_SHADOW_ENABLE": (OFF, "turns shadowing off, so all ranks wait for the one with a hot expert"),
    "CUDA_LAUNCH_BLOCKING": (("1",), "makes the host wait for every kernel, so nothing can overlap"),
    "CUDA_DEVICE_MAX_CONNECTIONS": (("1",), "puts all streams into one hardware queue, which weakens overlap"),
    "TORCH_NCCL_BLOCKING_WAIT": (ON, BLOCKING_WAIT),
    "NCCL_BLOCKING_WAIT": (ON, BLOCKING_WAIT),
    "TORCH_DISTRIBUTED_DEBUG": (("detail",), "adds a blocking check to each of torch.distributed's collectives"),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": (("1",), "makes every freed tensor wait for the GPU"),
    "NCCL_P2P_DISABLE": (("1",), "sends rows through host memory, and not over NVLink or from GPU to GPU"),
    "NCCL_SHM_DISABLE": (("1",), "sends rows over the network between GPUs that cannot reach each other"),
    "NCCL_IB_DISABLE": (("1",), "sends rows through sockets, even where there is InfiniBand or RoCE"),
}
SM_SHARE = "NCCL_MAX_CTAS", "NCCL_MIN_CTAS"


def settings(device: torch.device) -> Iterator[Finding]:
    harms = [
        f"{name}={value} {effect}"
        for name, (values, effect) in HARMFUL.items()
        if (value := os.environ.get(name, "")).strip().lower() in values
    ]
    harms += [
        f"{name}={os.environ[name]} overrides how many SMs the native transport takes from the experts"
        for name in SM_SHARE
        if name in os.environ
    ]
    yield from (Finding("settings", harm, Level.WARNING) for harm in harms)
    if not harms:
        yield Finding("settings", "no variable is set that defeats overlap")
    if device.type == "cuda":
        for name, safe in SAFE_VALUES.items():
            if (value := os.environ.get(name, "set in NCCL's configuration file")) != safe:
                yield Finding("settings", f"{name} is {value}; unless it is {safe}, NCCL can hang", Level.WARNING)
