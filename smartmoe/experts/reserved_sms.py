"""SMs reserved for communication. A GEMM that fills every SM makes NCCL's kernel wait, so the two take turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock

import torch

EXCHANGE_SMS = 16  # one for each of NCCL's blocks, which are too large to share an SM with a GEMM's

# The carve-out is one for the whole process, and layers on several threads need not finish in the order they began.
_LOCK = Lock()
_found: list[int | None] = []  # by each layer that is running; the first is the user's own setting


@cache
def all_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def exchange_sms(sms: int, lanes: int = 1) -> int:
    """How many of a GPU's SMs are left to the exchange. A small GPU may have no more than 16."""
    return min(lanes * EXCHANGE_SMS, sms // 4)


def reserved_sms() -> int:
    return torch._C._get_sm_carveout_experimental() or 0


@contextmanager
def sms_reserved_for_exchange(device: torch.device, lanes: int = 1) -> Iterator[None]:
    """The Triton kernels, `grouped_mm` and cuBLASLt leave SMs free if launched in here. torch has no public switch."""
    if device.type != "cuda" or torch.version.hip:
        yield
        return
    wanted = exchange_sms(all_sms(device), lanes)
    with _LOCK:
        _found.append(torch._C._get_sm_carveout_experimental())
        torch._C._set_sm_carveout_experimental(max(reserved_sms(), wanted))
    try:
        yield
    finally:
        with _LOCK:
            torch._C._set_sm_carveout_experimental(_found.pop())
