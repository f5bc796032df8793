"""FastMoE has saved its MLP experts in two layouts: stacked, as here, and since 1.0.1 as a list of stacks of one."""

from collections.abc import Iterable
from itertools import count, takewhile

import torch
from torch import Tensor


def stack_experts(state: dict[str, Tensor], prefix: str, names: Iterable[str]) -> None:
    """Turn each `{prefix}{i}.{name}` [1, ...] of `state` into one `{prefix}{name}` [n, ...], in place."""
    for name in names:
        keys = list(takewhile(state.__contains__, (f"{prefix}{i}.{name}" for i in count())))
        if keys and prefix + name not in state:
            state[prefix + name] = torch.cat([state.pop(key) for key in keys])
