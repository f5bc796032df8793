"""Loss scaling for float16 in which all ranks skip the same steps."""

from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.parallel.clipping import shard_groups
from smartmoe.parallel.experts import layers_with_idle_ranks, live_spread_layers, model_of
from smartmoe.sharded import local
from smartmoe.transport.waiting import waiting_for_ranks


class GradScaler(torch.amp.GradScaler):
    """torch's scaler, except that an overflow on any rank of `group` counts on all of them."""

    def __init__(self, *args: Any, group: dist.ProcessGroup | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group

    def _check_scale_growth_tracker(self, funcname: str) -> tuple[Tensor, Tensor]:
        if self._scale is None:  # only a pipeline's last stage has a loss to scale
            self._lazy_init_scale_growth_tracker(torch.device(self._device))
        return super()._check_scale_growth_tracker(funcname)

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # Fused and plain optimizers both come through here. torch's ShardedGradScaler overrides it too.
        groups = [self.group] if dist.is_initialized() else []
        return unscale_together(super()._unscale_grads_, groups, optimizer, inv_scale, found_inf, allow_fp16)


def unscale_grads(
    original: Callable[..., Any], scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, *args: Any
) -> dict[torch.device, Tensor]:
    """Takes the place of that method in torch's scaler, which has no group and so asks the experts for theirs."""
    parameters = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
    layers, with_idle_ranks = [], layers_with_idle_ranks()
    for layer in live_spread_layers():
        if any(p in parameters for p in (model_of(layer) if layer in with_idle_ranks else layer.experts).parameters()):
            layers.append(layer)
    if not layers:
        return original(scaler, optimizer, *args)
    groups = [*(layer.group for layer in layers), *(group for p in parameters for group in shard_groups(p))]
    return unscale_together(partial(original, scaler), dict.fromkeys(groups), optimizer, *args)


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
        with waiting_for_ranks("the loss scaler's search for infinities"):
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)
    return {found_inf.device: found_inf}


def _with_gradient(gradient: Tensor) -> Tensor:
    """A stand-in parameter, since torch cannot check the shards of two device meshes in one call."""
    parameter = gradient.detach()
    parameter.grad = gradient
    return parameter
