"""What is installed, and what it runs on."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata

import torch

from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.experts.kernels import choice
from smartmoe.transport import native

PACKAGES = "smartmoe", "triton", "transformers", "nvtx", "matplotlib"


def installed(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"


def versions(device: torch.device) -> Iterator[Finding]:
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}", *map(installed, PACKAGES)]
    if torch.cuda.is_available():
        found.append(f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}")
        if torch.distributed.is_nccl_available():
            found.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    yield Finding("versions", ", ".join([*found, "nsys on the path" if shutil.which("nsys") else "no nsys"]))


def devices(device: torch.device) -> Iterator[Finding]:
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield Finding("device", f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {memory}, one of {gpus} on its node")
        return
    threads, cores = torch.get_num_threads(), os.cpu_count() or 1
    yield Finding("device", f"CPU ({platform.machine()}), {cores} cores; torch's thread count is {threads}")
    if 0 < gpus < ranks:
        yield Finding("device", f"{ranks} ranks share a node with {gpus} GPUs, so they use the CPU", Level.WARNING)
    elif not gpus and shutil.which("nvidia-smi"):
        why = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "this build of it has no CUDA"
        yield Finding("device", f"nvidia-smi is installed, but torch finds no GPU: {why}", Level.WARNING)
    if ranks * threads > cores:
        text = f"{ranks * threads} threads of {ranks} ranks compete for {cores} cores: start fewer ranks or threads"
        yield Finding("device", text, Level.WARNING)


def transport(device: torch.device) -> Iterator[Finding]:
    reason = native.unavailable()
    if reason is None:
        yield Finding("transport", "the native transport loads")
    elif os.environ.get("SMARTMOE_TRANSPORT") == "native":
        yield Finding("transport", f"SMARTMOE_TRANSPORT is native, but that does not load: {reason}", Level.FAULT)
    else:
        level = Level.WARNING if device.type == "cuda" and not torch.version.hip else Level.OK
        yield Finding("transport", f"torch.distributed; the native transport does not load: {reason}", level)


def kernels(device: torch.device) -> Iterator[Finding]:
    if device.type != "cuda":
        return
    if reason := choice.unavailable(device):
        yield Finding("kernels", f"the experts run on torch's own kernels: {reason}")
        return
    problems = choice.compare_with_references(device)
    yield from (Finding("kernels", problem, Level.FAULT) for problem in problems)
    if not problems:
        yield Finding("kernels", f"the Triton kernels agree with plain torch; {choice.describe(device)}")
