"""What a layer remembers of its routing, for load statistics and rebalancing."""

from collections import deque

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from smartmoe.experts import ops
from smartmoe.planner.costs import Costs
from smartmoe.trace.unobserved import unobserved

SAMPLE = 1024  # tokens kept of each recent training call
TRACKER = ModuleTracker()


def recomputing() -> bool:
    """Whether this forward runs inside a backward, as activation checkpointing makes it."""
    return TRACKER.is_bw


def in_reentrant_forward() -> bool:
    """Inside an `autograd.Function`, which turns forward-mode gradients off as well, unlike `no_grad`."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class History:
    """This rank's tokens only. Recording never waits for the device."""

    def __init__(self, num_experts: int) -> None:
        self.num_experts = num_experts
        self.recent: deque[tuple[int, Tensor]] = deque(maxlen=8)  # a call's token count, and a sample of its keys
        self.training_calls = 0  # since the last rebalance
        self.costs: Costs | None = None  # behind the latest plan
        self.interleaved = False  # whether the latest forward with gradients took turns with others
        self.reset()

    def reset(self) -> None:
        """Start counting the load again."""
        self._counts: Tensor | None = None

    @unobserved()
    def record(self, ids: Tensor, training: bool) -> Tensor:
        """Count a call's expert ids, and return them as keys."""
        if recomputing():
            return ops.to_keys(ids, None)
        if self._counts is None or self._counts.device != ids.device:
            with torch.inference_mode(False):  # later calls add to it in place
                zeros = torch.zeros(self.num_experts + 1, dtype=torch.int64, device=ids.device)
                self._counts = zeros if self._counts is None else zeros.copy_(self._counts)
        keys = ops.to_keys(ids, self._counts)
        if training:
            self.training_calls += 1
            self.recent.append((len(keys), keys[:: len(keys) // SAMPLE + 1].clone()))
        return keys

    def sample(self, device: torch.device) -> tuple[Tensor, float]:
        """Keys from the recent calls, and how many of one call's tokens each of their rows stands for."""
        calls = [(tokens, keys) for tokens, keys in self.recent if keys.shape[1] == self.recent[-1][1].shape[1]]
        keys = torch.cat([keys.to(device) for _, keys in calls]).clamp_(0, self.num_experts)
        return keys, sum(tokens for tokens, _ in calls) / len(calls) / max(1, len(keys))

    def _read(self) -> Tensor:
        return torch.zeros(self.num_experts + 1, dtype=torch.int64) if self._counts is None else self._counts

    @property
    def load(self) -> Tensor:
        """`[E]` the slots sent to each global expert since the last reset."""
        return self._read()[1:]

    @property
    def dropped(self) -> Tensor:
        """The slots sent to no expert since the last reset."""
        return self._read()[0]
