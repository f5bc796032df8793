"""Notice when weights that all ranks should share have drifted apart, which no loss curve shows."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

EVERY = 256  # steps, once the first few have been checked more often


class DriftWatch:
    def __init__(self) -> None:
        self.steps, self.warned = 0, False

    @torch.no_grad()
    def step(self, parameters: list[Tensor], group: dist.ProcessGroup) -> None:
        """All ranks of `group` call this once a step, with the parameters that they share."""
        self.steps += 1
        if self.warned or not parameters or (self.steps.bit_count() > 1 and self.steps % EVERY):
            return
        norms = torch.stack([norm.float() for norm in torch._foreach_norm(parameters)])
        extremes = torch.stack([norms, -norms])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        highest, lowest = extremes[0], -extremes[1]
        if (highest - lowest > 1e-5 * highest).any():  # waits for the device
            self.warned = True
            warnings.warn(
                "the ranks' copies of the dense weights differ. Each rank has other experts' gradients, so clipping or "
                "an overflow check of the program's own acts differently on each: use smartmoe.clip_grad_norm_(model, "
                "max_norm) and smartmoe.GradScaler.",
                RuntimeWarning,
                stacklevel=3,
            )
