"""Where the core meets data-parallel wrappers: those that would mix up different experts are corrected or refused."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from smartmoe.sharded import is_sharded

if TYPE_CHECKING:
    from smartmoe.parallel.reducer import Reducer
    from smartmoe.routed import RoutedExperts

SPREAD: WeakSet["RoutedExperts"] = WeakSet()  # layers with experts on several ranks that have run or been saved
_REDUCERS: WeakKeyDictionary[nn.Module, WeakSet["Reducer"]] = WeakKeyDictionary()  # by the experts they listen to
_CHECKED: WeakKeyDictionary[nn.Module, tuple] = WeakKeyDictionary()  # what the experts looked like when they passed
_UNDER_PLAIN_DDP: WeakSet[nn.Module] = WeakSet()  # modules in which a DDP found no experts to take over


def check_wrappers(layer: "RoutedExperts") -> None:
    """Called before each forward exchange."""
    if (experts := layer.experts) is None:
        return
    _watch(layer)
    looks = type(experts), type(next(iter(experts._modules.values()), None)), _under_fsdp(experts)
    if _CHECKED.get(experts) != looks:
        _check_fsdp(layer, experts)
        _check_ddp(layer, experts)
        _CHECKED[experts] = looks
    if torch.is_grad_enabled():
        _tick(experts, False)


def note_saving(layer: "RoutedExperts", state: dict[str, Any], prefix: str) -> None:
    """Called by `state_dict`. The note goes beside the keys, where torch keeps each module's version."""
    if layer.experts is not None and layer.group is not None:
        from smartmoe.checkpoint.stock import guard_torchs_save

        guard_torchs_save()
        _watch(layer)
        getattr(state, "_metadata", {}).get(prefix[:-1], {})["expert_rank"] = [layer.rank, layer.world_size]


def check_loading(layer: "RoutedExperts", state: dict[str, Any], prefix: str, notes: dict[str, Any]) -> None:
    """Called by `load_state_dict`. Programs written for dense models save on rank 0, and load that on every rank."""
    rank, ranks = notes.get("expert_rank", (0, 0))
    if ranks == layer.world_size and rank != layer.rank and any(key.startswith(f"{prefix}experts.") for key in state):
        raise ValueError(
            f"this state_dict has rank {rank}'s {prefix}experts, which would replace rank {layer.rank}'s. Save one "
            "file for each rank, or use smartmoe.save_checkpoint. To copy them on purpose, load dict(state_dict)."
        )


def holding(experts: nn.Module | None, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which reads the experts' parameters, with FSDP2's hooks round it if they are a unit."""
    if experts is None:
        return function(*inputs)
    if _is_unit(experts):
        if "run_pipeline" not in vars(experts):
            experts.run_pipeline = partial(_without_fsdp_hooks, experts)  # type: ignore[assignment]
            dist.fsdp.register_fsdp_forward_method(experts, "run_pipeline")
        output = experts.run_pipeline(function, *inputs)  # type: ignore[operator]
    else:
        output = function(*inputs)
    if output.requires_grad and experts in _REDUCERS:
        output.register_hook(partial(_tick, experts, True))
    return output


def report_exchanges(layer: "RoutedExperts", reducer: "Reducer") -> None:
    """Have `reducer` tick before each of the layer's exchanges, forward and backward."""
    _REDUCERS.setdefault(layer.experts, WeakSet()).add(reducer)
    if hasattr(layer, "gate") and _before_gate not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_before_gate)


@torch._disable_dynamo
def _before_gate(layer: "RoutedExperts", _: object) -> None:
    """Some gates communicate too, and checkpointing runs them in the middle of backward."""
    if torch.is_grad_enabled():
        _tick(layer.experts, False)


def with_other_experts(layer: "RoutedExperts", ranks: Iterable[int]) -> list[int]:
    """Those of `ranks` that share out the layer's experts with this one; none if it is the only one among them."""
    mixed = set(ranks) & set(dist.get_process_group_ranks(layer.group)) if layer.world_size > 1 else set()
    return sorted(mixed) if len(mixed) > 1 else []


def check_mesh(layer: "RoutedExperts", mesh: Any) -> None:
    if mixed := with_other_experts(layer, mesh.mesh.flatten().tolist()):
        raise ValueError(
            f"ranks {mixed} hold different experts, so FSDP cannot shard them among those ranks. "
            "Use smartmoe.shard_experts(model), with no mesh or with the mesh of the experts' replicas."
        )


def _watch(layer: "RoutedExperts") -> None:
    if layer.world_size > 1 and layer not in SPREAD:
        from smartmoe.parallel.stock import adapt_torch

        adapt_torch()
        SPREAD.add(layer)


def _without_fsdp_hooks(experts: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The pipeline calls fused experts, and their hooks would shard the parameters again while it still needs them."""
    state, hooks = experts._get_fsdp_state(), (experts._forward_pre_hooks, experts._forward_hooks)
    experts._forward_pre_hooks, experts._forward_hooks = (
        OrderedDict(item for item in each.items() if getattr(item[1], "__self__", None) is not state) for each in hooks
    )
    try:
        return function(*inputs)
    finally:
        experts._forward_pre_hooks, experts._forward_hooks = hooks


def _tick(experts: nn.Module, backward: bool, _gradient: Tensor | None = None) -> None:
    for reducer in _REDUCERS.get(experts, ()):
        reducer.tick(backward)


def _is_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")  # isinstance would need the slow import


def _under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def _check_fsdp(layer: "RoutedExperts", experts: nn.Module) -> None:
    advice = "Build the model anew, and call smartmoe.shard_experts(model) before fully_shard."
    if any(_is_unit(part) for part in experts.modules() if part is not experts):
        raise ValueError(f"single experts cannot be FSDP units, since ranks call them at different times. {advice}")
    if _is_unit(experts):
        for mesh in {p.device_mesh for p in experts.parameters() if is_sharded(p)}:  # type: ignore[attr-defined]
            check_mesh(layer, mesh)
    elif layer.world_size > 1 and any(_under_fsdp(part) and part._parameters for part in experts.modules()):
        raise ValueError(f"FSDP has sharded an MoE layer's experts as if every rank held the same ones. {advice}")


def _check_ddp(layer: "RoutedExperts", experts: nn.Module) -> None:
    mine = set(experts.parameters())
    if layer.world_size > 1 and any(not mine.isdisjoint(module.parameters()) for module in _UNDER_PLAIN_DDP):
        raise ValueError(
            "an MoE layer's experts are replicated as if every rank held the same ones. Build the model anew, and wrap "
            "all of it in DistributedDataParallel."
        )


def _on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """DDP's constructor adopts the model before it copies rank 0's parameters: the last moment to save the experts."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
        from smartmoe.parallel.ddp import take_over_experts

        if not take_over_experts(parent, module):
            _UNDER_PLAIN_DDP.add(module)
            _CHECKED.clear()


nn.modules.module.register_module_module_registration_hook(_on_submodule)
