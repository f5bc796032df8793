"""Make each layer's experts an FSDP2 unit of their own, sharded only among ranks that hold the same experts."""

import dataclasses
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from smartmoe.groups import backend_of
from smartmoe.parallel import guard
from smartmoe.parallel.experts import layers_with_experts
from smartmoe.parallel.groups import alone, replicas
from smartmoe.routed import RoutedExperts


def shard_experts(model: nn.Module, mesh: DeviceMesh | None = None, **options: Any) -> nn.Module:
    """Call this first, then torch's `fully_shard` on the blocks and on `model`, over all ranks.

    `mesh` holds the ranks that have the same experts as this one, and is found if left out. `options` are
    `fully_shard`'s, such as `mp_policy` and `reshard_after_forward`.
    """
    policy = options.pop("mp_policy", MixedPrecisionPolicy())
    options["mp_policy"] = dataclasses.replace(policy, cast_forward_inputs=False)  # the scores keep their precision
    for _, layer in layers_with_experts(model):
        layer_mesh = mesh or _replica_mesh(layer, model)
        guard.check_mesh(layer, layer_mesh)
        for parameter in layer.experts.parameters():
            if not parameter.numel():  # on a rank that holds no expert; FSDP2 cannot reduce an empty gradient
                parameter.requires_grad_(False)
        defaults: dict[str, Any] = {"shard_placement_fn": partial(_even_split, shards=layer_mesh.size(-1))}
        # In a list, since FSDP2 refuses a bare ModuleList for having no forward; guard.holding gives it one.
        fully_shard([layer.experts], mesh=layer_mesh, **defaults | options)
    return model


def _replica_mesh(layer: RoutedExperts, model: nn.Module) -> DeviceMesh:
    group = replicas(layer, None) or alone()
    device = next(model.parameters()).device.type
    if device in ("cpu", "meta"):  # as fully_shard does, move the model to the accelerator
        device = "cuda" if backend_of(group, "cuda") == "nccl" else "cpu"
    return DeviceMesh.from_group(group, device)


def _even_split(parameter: nn.Parameter, shards: int) -> Shard:
    """A rank has few experts, so splitting their stack would often leave most shards as padding."""
    return Shard(next((dim for dim, size in enumerate(parameter.shape) if size % shards == 0), 0))
