"""Make each layer's experts an FSDP2 unit of their own, sharded only among ranks that hold the same experts."""

import dataclasses
import sys
import weakref
from collections import OrderedDict
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from smartmoe.groups import backend_of
from smartmoe.parallel.experts import layers_with_experts, model_of, with_other_experts
from smartmoe.parallel.groups import alone, replicas
from smartmoe.routed import RoutedExperts, Run
from smartmoe.sharded import is_sharded

_CHECKED: weakref.WeakKeyDictionary[nn.Module, tuple] = weakref.WeakKeyDictionary()  # how experts looked as they passed


def shard_experts(model: nn.Module, mesh: DeviceMesh | None = None, **options: Any) -> nn.Module:
    """Call this first, then torch's `fully_shard` on the blocks and on `model`, over all ranks.

    `mesh` holds the ranks that have the same experts as this one, and is found if left out. `options` are
    `fully_shard`'s, such as `mp_policy` and `reshard_after_forward`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    policy = options.pop("mp_policy", MixedPrecisionPolicy())
    options["mp_policy"] = dataclasses.replace(policy, cast_forward_inputs=False)  # the scores keep their precision
    for _, layer in layers_with_experts(model):
        layer_mesh = mesh or _replica_mesh(layer, model)
        _check_mesh(layer, layer_mesh)
        for parameter in layer.experts.parameters():
            if not parameter.numel():  # on a rank that holds no expert; FSDP2 cannot reduce an empty gradient
                parameter.requires_grad_(False)
        defaults: dict[str, Any] = {"shard_placement_fn": partial(_even_split, shards=layer_mesh.size(-1))}
        # In a list, since FSDP2 refuses a bare ModuleList for having no forward; `gather_experts` gives it one.
        fully_shard([layer.experts], mesh=layer_mesh, **defaults | options)
    return model


def gather_experts(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """Run FSDP2's hooks round the whole call, which reads the experts' parameters without calling their module."""
    experts = layer.experts
    if experts is None or "torch.distributed.fsdp" not in sys.modules:
        return run(x, scores)
    looks = type(experts), type(next(experts.children(), None)), type(model_of(layer)), _is_managed(experts)
    if _CHECKED.get(experts) != looks:
        _check_sharding(layer)
        _CHECKED[experts] = looks
    if not _is_unit(experts):
        return run(x, scores)
    if "run_pipeline" not in vars(experts):
        experts.run_pipeline = partial(_without_fsdp_hooks, experts)
        dist.fsdp.register_fsdp_forward_method(experts, "run_pipeline")
    return experts.run_pipeline(run, x, scores)


def _without_fsdp_hooks(experts: Any, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """The pipeline calls fused experts, and their hooks would shard the parameters again while it still needs them."""
    state = dist.fsdp.fully_shard.state(experts)  # type: ignore[attr-defined]
    hooks = experts._forward_pre_hooks, experts._forward_hooks
    experts._forward_pre_hooks, experts._forward_hooks = (
        OrderedDict(item for item in each.items() if getattr(item[1], "__self__", None) is not state) for each in hooks
    )
    try:
        return run(x, scores)
    finally:
        experts._forward_pre_hooks, experts._forward_hooks = hooks


def _is_unit(module: nn.Module) -> bool:
    return isinstance(module, dist.fsdp.FSDPModule)


def _is_managed(module: nn.Module) -> bool:
    """Whether FSDP shards the module's own parameters. There is no public test."""
    return "_is_fsdp_managed_module" in vars(module)


def _check_sharding(layer: RoutedExperts) -> None:
    experts, advice = layer.experts, "Build the model anew, and call smartmoe.shard_experts(model) before fully_shard."
    if any(_is_unit(part) for part in experts.modules() if part is not experts):
        raise ValueError(f"single experts cannot be FSDP units, since ranks call them at different times. {advice}")
    if _is_unit(experts):
        for mesh in {p.device_mesh for p in experts.parameters() if is_sharded(p)}:
            _check_mesh(layer, mesh)
    elif layer.world_size > 1:
        if any(_is_managed(part) and part._parameters for part in experts.modules()):
            raise ValueError(f"FSDP has sharded an MoE layer's experts as if every rank held the same ones. {advice}")
        modules = list(model_of(layer).modules())
        if any(map(_is_unit, modules)) and not any(map(_is_managed, modules)):
            raise RuntimeError(
                f"this version of fully_shard does not show whether it has sharded the experts. {advice}"
            )


def _check_mesh(layer: RoutedExperts, mesh: DeviceMesh) -> None:
    if mixed := with_other_experts(layer, mesh.mesh.flatten().tolist()):
        raise ValueError(
            f"ranks {mixed} hold different experts, so FSDP cannot shard them among those ranks. "
            "Use smartmoe.shard_experts(model), with no mesh or with the mesh of the experts' replicas."
        )


def _replica_mesh(layer: RoutedExperts, model: nn.Module) -> DeviceMesh:
    group = replicas(layer, None) or alone()
    device = next(model.parameters()).device.type
    if device in ("cpu", "meta"):  # as fully_shard does, move the model to the accelerator
        device = "cuda" if backend_of(group, "cuda") == "nccl" else "cpu"
    return DeviceMesh.from_group(group, device)


def _even_split(parameter: nn.Parameter, shards: int) -> Any:
    """A rank has few experts, so splitting their stack would often leave most shards as padding."""
    return dist.tensor.Shard(next((dim for dim, size in enumerate(parameter.shape) if size % shards == 0), 0))
