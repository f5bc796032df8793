"""Small host tables on the device, for looking keys up."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from smartmoe.planner.placement import Placement
from smartmoe.trace.unobserved import unobserved

# Each lives as long as its placement, since a CUDA graph reads it at every replay.
_LOCAL: WeakKeyDictionary[Placement, dict[tuple[int, torch.device], Tensor]] = WeakKeyDictionary()


def by_key(per_expert: np.ndarray, none: int, device: torch.device) -> Tensor:
    """`[E + 1]` with `none` for key 0. The copy to a GPU does not wait for the stream."""
    return torch.from_numpy(np.concatenate([[none], per_expert])).to(device, non_blocking=True)


def local_experts(placement: Placement, rank: int, device: torch.device) -> Tensor:
    """Each key's index among the rank's experts, or their number if it is not one of them."""
    tables = _LOCAL.setdefault(placement, {})
    if (rank, device) not in tables:
        count = int(placement.sizes[rank])
        with unobserved():
            table = by_key(np.where(placement.holder == rank, placement.local, count), count, torch.device("cpu"))
            tables[rank, device] = table.to(device)  # blocks once, and is then safe on any stream
    return tables[rank, device]
