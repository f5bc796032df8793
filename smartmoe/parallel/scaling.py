"""Loss scaling for float16 in which all ranks skip the same steps."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.sharded import local


class GradScaler(torch.amp.GradScaler):
    """torch's scaler, except that an overflow on any rank of `group` counts on all of them."""

    def __init__(self, *args: Any, group: dist.ProcessGroup | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # Fused and plain optimizers both come through here. torch's ShardedGradScaler overrides it too.
        groups = [self.group] if dist.is_initialized() else []
        return unscale_together(super()._unscale_grads_, groups, optimizer, inv_scale, found_inf, allow_fp16)


def unscale_together(
    unscale: Callable[..., dict[torch.device, Tensor]],
    groups: Iterable[dist.ProcessGroup | None],
    optimizer: torch.optim.Optimizer,
    inv_scale: Tensor,
    found_inf: Tensor,
    allow_fp16: bool,
) -> dict[torch.device, Tensor]:
    """An expert's gradient is on one rank only, so `unscale` alone would skip a step there and take it elsewhere."""
    shards = [_with_gradient(local(p.grad)) for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    for found in unscale(SimpleNamespace(param_groups=[{"params": shards}]), inv_scale, found_inf, allow_fp16).values():
        found_inf = found_inf.maximum(found.to(found_inf.device))
    for group in groups:
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)
    return {found_inf.device: found_inf}


def _with_gradient(gradient: Tensor) -> Tensor:
    """A stand-in parameter, since torch cannot check the shards of two device meshes in one call."""
    parameter = gradient.detach()
    parameter.grad = gradient
    return parameter
