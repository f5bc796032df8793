"""Which tensors of a model are the experts'. That follows from the module that owns them, so copies cannot lose it."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.routed import RoutedExperts, routed_layers


def layers_with_experts(model: nn.Module) -> list[tuple[str, RoutedExperts]]:
    """Each MoE layer, with the prefix of its experts' names."""
    return [
        (f"{name}.experts.".lstrip("."), layer) for name, layer in routed_layers(model) if layer.experts is not None
    ]


def spread_layers(model: nn.Module) -> list[RoutedExperts]:
    """The layers whose experts differ from rank to rank."""
    return [layer for _, layer in layers_with_experts(model) if layer.world_size > 1]


def owners(model: nn.Module) -> dict[Tensor, RoutedExperts]:
    """The layer of each of the experts' parameters."""
    return {p: layer for _, layer in layers_with_experts(model) for p in layer.experts.parameters()}


@torch.no_grad()
def copy_from_first_rank(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    if tensors:
        dist._broadcast_coalesced(group, [t.detach() for t in tensors], 250 << 20, 0)  # as torch's DDP does
