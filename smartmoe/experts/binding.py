"""From a layer's `experts` module to the interface that the pipeline calls."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.experts.activations import Activation
from smartmoe.experts.interface import Experts
from smartmoe.experts.mlp import StackedMLP, stacked_mlps
from smartmoe.experts.modules import Fused, FusedModule, Modules


@dataclass(frozen=True)
class Stacks:
    """Stacked MLP experts that are given as tensors for one call, and not as a module.

    `weights` are in the order and shapes of `Stacked`, and may be views or computed. See `Experts` for the last two.
    """

    weights: list[Tensor]
    activation: Activation
    grad_factor: float = 1
    adapters: tuple[str, ...] = ()


def row_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype


def is_hooked(part: object) -> bool:
    """The hand-written path calls no module, so it would skip hooks, such as pruning's. There is no public test."""
    return isinstance(part, nn.Module) and bool(
        part._forward_pre_hooks or part._forward_hooks or part._backward_pre_hooks or part._backward_hooks
    )


def bind(
    module: nn.Module | None,
    fused: Fused | Stacks | None,
    layer: nn.Module,
    count: int,
    x: Tensor,
    outputs: dict[Hashable, Any],
) -> Experts:
    """Made anew for each call, since programs rebind parameters at will. `outputs` is the layer's memo of shapes."""
    if isinstance(fused, Stacks):
        experts = stacked_mlps(fused.weights, fused.activation, row_dtype(fused.weights[0].dtype, x.device))
        experts.grad_factor, experts.adapters = fused.grad_factor, fused.adapters
        return experts
    dtype = row_dtype(x.dtype, x.device)
    if fused is not None:
        return FusedModule(fused, module, layer, count, dtype, outputs, row_wise=False)
    if module is None:
        raise ValueError("the layer has no experts: pass `expert=`, or assign `self.experts` in the subclass")
    if isinstance(module, nn.ModuleList):
        return Modules(list(module), dtype, outputs)
    if not isinstance(module, StackedMLP) or not module.runs_as_written():
        return FusedModule(module, module, module, count, dtype, outputs, row_wise=False)
    first, second = module.htoh4, module.h4toh
    weights = [first.weight, second.weight]  # read once, since a parametrization computes them
    dtype = row_dtype(weights[0].dtype, x.device)
    activation = Activation.of(module.activation, module.gated)
    biases = [bias for bias in (first.bias, second.bias) if bias is not None]
    if activation is None or len(biases) == 1 or any(map(is_hooked, (module, first, second, module.activation))):
        return FusedModule(module, module, module, module.num_expert, dtype, outputs, row_wise=True)
    return stacked_mlps([*weights, *biases], activation, dtype)
