"""Make each layer's experts an FSDP2 unit of their own, sharded only among ranks that hold the same experts."""

import dataclasses
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from smartmoe.dispatch.custom_ops import TRAINED_COMPILED
from smartmoe.groups import backend_of
from smartmoe.parallel.experts import fingerprint, layers_with_experts, model_of, spread_layers, with_other_experts
from smartmoe.parallel.groups import DATA_PARALLEL, alone, gathered, ranks_of, replicas, slice_group_of
from smartmoe.parallel.pipeline import job_has_pipeline
from smartmoe.parallel.polling import roll_call
from smartmoe.parallel.sharing import settle_shared_weights
from smartmoe.parallel.state.model import under_fsdp
from smartmoe.parallel.tensor_parallel import leave_to_wrapper
from smartmoe.routed import RoutedExperts, Run
from smartmoe.sharded import has_shards, is_fsdp_unit, is_sharded

_CHECKED: weakref.WeakKeyDictionary[nn.Module, tuple] = weakref.WeakKeyDictionary()  # how experts looked as they passed
_GUESSED: weakref.WeakKeyDictionary[RoutedExperts, list[int]] = weakref.WeakKeyDictionary()  # replicas, without a mesh
_REPLICAS: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()  # for each job, by share
_PREFETCHING: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # outermost units
_UNHOOKED: dict[nn.Module, tuple[int, tuple]] = {}  # experts: the calls in progress, and their hooks from before those
_PASS_THE_MESH = "Pass shard_experts the mesh of the ranks that hold the same experts, even if that is one rank."


def shard_experts(model: nn.Module, mesh: DeviceMesh | None = None, **options: Any) -> nn.Module:
    """Call this first, then torch's `fully_shard` on the blocks and on `model`, over all ranks.

    `mesh` holds the ranks that have the same experts as this one, and is found if left out, except in a pipeline.
    `options` are `fully_shard`'s, such as `mp_policy` and `reshard_after_forward`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

    policy = options.pop("mp_policy", MixedPrecisionPolicy())
    options["mp_policy"] = dataclasses.replace(policy, cast_forward_inputs=False)  # the scores keep their precision
    settle_shared_weights(model, even_if_frozen=True)  # a parameter can be in one unit only
    found = _find_replicas(model) if mesh is None else {}
    meshes: dict[nn.Module, DeviceMesh] = {}
    for _, layer in layers_with_experts(model):  # all are checked before any is changed
        if is_fsdp_unit(layer.experts):  # shared with a layer of an earlier call
            continue
        layer_mesh = meshes[layer.experts] = meshes.get(layer.experts) or mesh or _mesh_of(found[layer], model)
        _check_mesh(layer, layer_mesh)
        DATA_PARALLEL[layer] = [weakref.ref(group) for group in layer_mesh.get_all_groups()]
        leave_to_wrapper(layer, experts=layer_mesh.mesh.flatten().tolist())
    for experts, layer_mesh in meshes.items():
        for parameter in experts.parameters():
            if not parameter.numel():  # on a rank that holds no expert; FSDP2 cannot reduce an empty gradient
                parameter.requires_grad_(False)
        defaults: dict[str, Any] = {"shard_placement_fn": partial(_even_split, shards=layer_mesh.size(-1))}
        # In a list, since FSDP2 refuses a bare ModuleList for having no forward; `gather_experts` gives it one.
        fully_shard([experts], mesh=layer_mesh, **defaults | options)
    for layer in spread_layers(model):
        if layer.experts in meshes:
            under_fsdp(layer, meshes[layer.experts])
    return model


def gather_experts(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """Run FSDP2's hooks round the whole call, which reads the experts' parameters without calling their module."""
    experts = layer.experts
    if experts is None or "torch.distributed.fsdp" not in sys.modules:
        return run(x, scores)
    looks = type(experts), type(next(experts.children(), None)), type(model_of(layer)), _is_managed(experts)
    if _CHECKED.get(experts) != looks:
        _check_sharding(layer)
        if layer.world_size > 1:
            _prefetch_past_host_syncs(model_of(layer))
        _CHECKED[experts] = looks
    if experts is layer or not is_fsdp_unit(experts):  # the layer's own hooks are running already
        return run(x, scores)
    if "run_gathered" not in vars(experts):
        experts.run_gathered = partial(_without_fsdp_hooks, experts)
        dist.fsdp.register_fsdp_forward_method(experts, "run_gathered")
    return experts.run_gathered(run, x, scores)


def _without_fsdp_hooks(experts: Any, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    """The pipeline calls fused experts, and their hooks would shard the parameters again while it still needs them."""
    state = state_of(experts)
    calls, hooks = _UNHOOKED.get(experts, (0, (experts._forward_pre_hooks, experts._forward_hooks)))
    _UNHOOKED[experts] = calls + 1, hooks  # interleaved micro-batches can be in one layer at once
    experts._forward_pre_hooks, experts._forward_hooks = (
        OrderedDict(item for item in each.items() if getattr(item[1], "__self__", None) is not state) for each in hooks
    )
    try:
        return run(x, scores)
    finally:
        if calls := _UNHOOKED.pop(experts)[0] - 1:
            _UNHOOKED[experts] = calls, hooks
        else:
            experts._forward_pre_hooks, experts._forward_hooks = hooks


def _is_managed(module: nn.Module) -> bool:
    """Whether FSDP shards the module's own parameters. There is no public test."""
    return "_is_fsdp_managed_module" in vars(module)


def _check_sharding(layer: RoutedExperts) -> None:
    experts, advice = layer.experts, "Build the model anew, and call smartmoe.shard_experts(model) before fully_shard."
    if any(is_fsdp_unit(part) for part in experts.modules() if part is not experts):
        raise ValueError(f"single experts cannot be FSDP units, since ranks call them at different times. {advice}")
    if is_fsdp_unit(experts):
        for mesh in {p.device_mesh for p in experts.parameters() if is_sharded(p)}:
            _check_mesh(layer, mesh)
        if layer in _GUESSED:
            _check_guessed_mesh(layer)
    elif layer.world_size > 1:
        if any(_is_managed(part) and part._parameters for part in experts.modules()):
            raise ValueError(f"FSDP has sharded an MoE layer's experts as if every rank held the same ones. {advice}")
        modules = list(model_of(layer).modules())
        if any(map(is_fsdp_unit, modules)) and not any(map(_is_managed, modules)):
            raise RuntimeError(
                f"this version of fully_shard does not show whether it has sharded the experts. {advice}"
            )


def _check_mesh(layer: RoutedExperts, mesh: DeviceMesh) -> None:
    if mixed := with_other_experts(layer, mesh.mesh.flatten().tolist()):
        raise ValueError(
            f"ranks {mixed} hold different experts, so FSDP cannot shard them among those ranks. "
            "Use smartmoe.shard_experts(model), with no mesh or with the mesh of the experts' replicas."
        )


def _find_replicas(model: nn.Module) -> dict[RoutedExperts, dist.ProcessGroup]:
    """Ranks with the same share of a layer are taken for replicas, unless they may be other pipeline stages.

    The ranks talk only until they know the groups, since stages may differ in how often they come here.
    """
    layers, world = layers_with_experts(model), dist.distributed_c10d._get_default_group()
    keys = {layer: (layer.group and layer.group.group_name, *layer.placement.order.tolist()) for _, layer in layers}
    guessed = [layer for layer in keys if layer.world_size < world.size()]
    known = _REPLICAS.setdefault(world, weakref.WeakValueDictionary())
    if not known or not all(key in known for key in keys.values()):
        if guessed or not layers:
            roll_call("shard_experts", f"In a pipeline: {_PASS_THE_MESH}", unless=job_has_pipeline)
            if job_has_pipeline():
                raise ValueError(f"some ranks of this job are the stages of a pipeline. {_PASS_THE_MESH}")
            _refuse_other_stages(len(set(gathered(tuple(name for name, _ in layers)))) > 1)
        groups = {layer: replicas(layer, None) or alone() for layer in keys}
        for layer in guessed:
            _refuse_other_stages(len(set(gathered(fingerprint(layer.experts.parameters()), groups[layer]))) > 1)
        known.update({keys[layer]: group for layer, group in groups.items()})
    for layer in guessed:
        if not is_fsdp_unit(layer.experts):
            _GUESSED[layer] = ranks_of(known[keys[layer]])
    return {layer: known[key] for layer, key in keys.items()}


def _mesh_of(group: dist.ProcessGroup, model: nn.Module) -> DeviceMesh:
    device = next(model.parameters()).device.type
    if device in ("cpu", "meta"):  # as fully_shard does, move the model to the accelerator
        device = "cuda" if backend_of(group, "cuda") == "nccl" else "cpu"
    return DeviceMesh.from_group(group, device)


def _refuse_other_stages(seen_here: bool) -> None:
    if any(gathered(seen_here)):
        raise ValueError(
            "ranks that would be replicas hold different layers or weights, as the stages of a pipeline do. "
            + _PASS_THE_MESH
        )


def _check_guessed_mesh(layer: RoutedExperts) -> None:
    """Stages that start from the same weights, or from none, show only in the mesh of the dense weights."""
    units = [module for module in model_of(layer).modules() if is_fsdp_unit(module)]
    experts = {each.experts for _, each in layers_with_experts(model_of(layer))}
    states = [state_of(unit) for unit in units if unit not in experts]
    groups = [group for state in states for group in parameter_groups(state)]
    ranks = {rank for group in groups for rank in group.mesh_info.mesh.mesh.flatten().tolist()}
    slices = slice_group_of(layer)
    spanned = len(ranks) * (slices.size() if slices else 1)
    if ranks and spanned < dist.get_world_size() and not ranks.issuperset(_GUESSED[layer]):
        raise ValueError(
            f"shard_experts took ranks {_GUESSED[layer]} for replicas of an MoE layer, but fully_shard spans only "
            f"ranks {sorted(ranks)}. Build the model anew. {_PASS_THE_MESH}"
        )


def state_of(unit: nn.Module) -> Any:
    return dist.fsdp.fully_shard.state(unit)  # type: ignore[attr-defined]


def parameter_groups(state: Any) -> list[Any]:
    """FSDP2 has no public way to ask for a unit's mesh while it runs. Before torch 2.13 a unit has a single group."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if hasattr(group, "mesh_info")]


def _prefetch_past_host_syncs(model: nn.Module) -> None:
    """Have each block start to gather its experts and the next block before its count exchange stops the host.

    FSDP2's own prefetching in forward is nothing but the host running ahead of the device.
    """
    units = [module for module in model.modules() if is_fsdp_unit(module)]
    if not units or units[0] in _PREFETCHING or not set(units) <= set(units[0].modules()):
        return
    plan, planned = {}, set[nn.Module]()
    for position, block in enumerate(units[1:], 1):
        set_by_user = getattr(state_of(block), "_states_to_forward_prefetch", True)  # there is no public way to ask
        if block not in planned and len(spread_layers(block)) == 1 and not set_by_user:
            inner = list(filter(is_fsdp_unit, block.modules()))
            plan[block] = inner[1:] + [unit for unit in units[position:] if unit not in inner][:1]
            planned.update(inner)
    _PREFETCHING.add(units[0])
    units[0].register_forward_pre_hook(partial(_set_prefetching, plan))


@torch._disable_dynamo
def _set_prefetching(plan: dict[Any, list[nn.Module]], *_: object) -> None:
    """Only backward discards what was gathered for a block that then did not run, which would otherwise go stale."""
    for block, following in plan.items():
        block.set_modules_to_forward_prefetch(following if torch.is_grad_enabled() else [])


def gather_for_split_backward(
    original: Callable[..., Any], stage: Any, backward_type: str, bwd_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """A pipeline stage that splits backward in two finds its weights by `parameters()`, so all must be gathered."""
    if backward_type == "full" or not layers_with_experts(stage.submod):
        return original(stage, backward_type, bwd_kwargs, *args, **kwargs)
    # Such a layer accumulates its own gradients, and would do so in both halves.
    if any(module in TRAINED_COMPILED and has_shards(module) for module in stage.submod.modules()):
        raise RuntimeError(
            "a schedule that splits backward cannot train compiled MoE layers with sharded parameters: "
            "do not compile them, or use a schedule such as ScheduleInterleaved1F1B"
        )
    for unit in filter(is_fsdp_unit, stage.submod.modules()):
        unit.unshard()
    # Older versions free the nodes of Python's autograd functions, a layer's too, before the second half runs.
    outputs = bwd_kwargs["stage_output"] if backward_type == "input" and torch.__version__ < "2.13" else ()
    graph = [output.clone().grad_fn for output in outputs if output.requires_grad]
    gradients, groups = original(stage, backward_type, bwd_kwargs, *args, **kwargs)
    for group in groups if graph else ():
        group["graph"] = graph
    return gradients, groups


def _even_split(parameter: nn.Parameter, shards: int) -> Any:
    """A rank has few experts, so splitting their stack would often leave most shards as padding."""
    return dist.tensor.Shard(next((dim for dim, size in enumerate(parameter.shape) if size % shards == 0), 0))
