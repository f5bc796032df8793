"""Tables on the device in which keys are looked up. A key is a global expert id plus one, so that 0 is "none"."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from smartmoe.trace.unobserved import unobserved

_LASTING: WeakKeyDictionary[object, dict[tuple[bytes, int, torch.device], Tensor]] = WeakKeyDictionary()


def key_table(per_expert: np.ndarray, none: int, device: torch.device, owner: object = None) -> Tensor:
    """`[E + 1]` with `none` for key 0.

    With an `owner`, it is copied to the device once and lasts as long as the owner, since a CUDA graph reads it at
    every replay. Without one, it is copied now, and the copy does not wait for the stream.
    """
    tables, name = {} if owner is None else _LASTING.setdefault(owner, {}), (per_expert.tobytes(), none, device)
    if name not in tables:
        with unobserved():
            on_host = torch.from_numpy(np.concatenate([[none], per_expert]))
            tables[name] = on_host.to(device, non_blocking=owner is None)  # a lasting one is then safe on any stream
    return tables[name]
