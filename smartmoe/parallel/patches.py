"""Every function of another library that smartmoe wraps, and every global hook that it adds. No other module does.

Training tools take each rank's parameters for a copy of the other ranks', which is untrue of spread experts, those that
differ from rank to rank. A public hook corrects that where there is one, and a `Patch` elsewhere. The import adds only
the hooks for DDP, pipelines and Nsight Systems; the rest comes with the first spread layer. Calls without such experts
pass through. What an `Interleaving` lists is changed only while `interleave` runs.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial, wraps
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from smartmoe.dispatch.micro_batch import Switch
from smartmoe.gates import attached, loss, selection_bias
from smartmoe.groups import rank_and_size
from smartmoe.parallel import (
    clipping,
    ddp,
    experts,
    fsdp,
    pipeline,
    reducer,
    scaling,
    sharing,
    tensor_parallel,
    trainers,
)
from smartmoe.parallel.interleaved_checks import refuse_step
from smartmoe.parallel.interleaved_ddp import InterleavedDDP
from smartmoe.parallel.interleaved_fsdp import InterleavedFSDP
from smartmoe.parallel.overrides import Hook, Methods, OwnAttributes
from smartmoe.parallel.state import by_name, dtensors, share
from smartmoe.parallel.state import model as model_state
from smartmoe.parallel.state import optimizer as optimizer_state
from smartmoe.routed import HOOKS, RoutedExperts
from smartmoe.trace import ranges


@dataclass(frozen=True, eq=False)
class Patch:
    """Calls of the function `target`, written "module:name", go to `replacement(original, *args, **kwargs)`.

    The target's first parameters must be `parameters`, and `trial`, a tiny use of the tool, must reach it. Otherwise
    the library has changed, and the public functions in `tool` refuse spread experts and recommend `instead`.
    """

    target: str
    parameters: tuple[str, ...]
    replacement: Callable[..., Any]
    tool: tuple[str, ...]
    instead: str
    trial: Callable[[], object] | None = None


def _trained_parameter() -> Tensor:
    parameter = torch.ones(1, device="cpu")
    parameter.grad = torch.ones(1, device="cpu")
    return parameter


def _try_clipping() -> None:
    nn.utils.clip_grad_norm_([_trained_parameter()], 1.0)


def _try_unscaling() -> None:
    optimizer: Any = SimpleNamespace(param_groups=[{"params": [_trained_parameter()]}])  # a real one is slow to import
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(_trained_parameter())
    scaler.unscale_(optimizer)


CLIPPING = "torch.nn.utils:clip_grad_norm_", "torch.nn.utils:get_total_norm"
OPTIMIZER_STATE = "torch.optim:Optimizer.state_dict", "torch.optim:Optimizer.load_state_dict"

TRAINING_PATCHES = (
    # The norm would lack the other ranks' experts, so each rank would scale the dense gradients differently.
    Patch(
        "torch.nn.utils:get_total_norm",
        ("tensors", "norm_type", "error_if_nonfinite", "foreach"),
        clipping.get_total_norm,
        CLIPPING,
        "smartmoe.clip_grad_norm_",
        _try_clipping,
    ),
    # Under FSDP2 the experts have a device mesh of their own, and torch cannot scale two meshes in one call.
    Patch(
        "torch.nn.utils:clip_grads_with_norm_",
        ("parameters", "max_norm", "total_norm", "foreach"),
        clipping.clip_grads_with_norm_,
        CLIPPING,
        "smartmoe.clip_grad_norm_",
        _try_clipping,
    ),
    # An overflow in an expert would skip the step on its rank alone.
    Patch(
        "torch.amp:GradScaler._unscale_grads_",
        ("self", "optimizer", "inv_scale", "found_inf", "allow_fp16"),
        scaling.unscale_grads,
        ("torch.amp:GradScaler.unscale_", "torch.amp:GradScaler.step"),
        "bfloat16, which needs no loss scaling",
        _try_unscaling,
    ),
    # An optimizer's `state_dict` would hold one rank's experts. Hooks correct that, but each optimizer needs its own.
    Patch(
        "torch.optim:Optimizer.add_param_group",
        ("self", "param_group"),
        optimizer_state.after_new_parameters,
        OPTIMIZER_STATE,
        "an earlier version of torch",
    ),
    Patch(
        "torch.optim:Optimizer.__setstate__",
        ("self", "state"),
        optimizer_state.after_new_parameters,
        OPTIMIZER_STATE,
        "an earlier version of torch",
    ),
    # A rank that has joined no longer runs its experts, so the others would wait for it until the timeout.
    Patch(
        "torch.distributed.algorithms.join:Join.__init__",
        ("self", "joinables", "enable", "throw_on_early_termination"),
        ddp.refuse_join,
        ("torch.distributed.algorithms.join:Join.__init__",),
        "the same number of batches on every rank",
    ),
    # Lightning calls this before `validate`, `test` and `predict`. Rank 0's experts would overwrite the others'.
    Patch(
        "torch.distributed.utils:_sync_module_states",
        ("module", "process_group", "broadcast_bucket_size", "src", "params_and_buffers_to_ignore"),
        ddp.sync_module_states,
        ("torch.distributed.utils:_sync_module_states",),
        "an earlier version of torch",
    ),
)

TRAINER_PATCHES = (
    # `predict` gives the ranks different numbers of batches. One that has ended would leave the rest waiting.
    *(
        Patch(
            f"{package}.loops.prediction_loop:_PredictionLoop.run",
            ("self",),
            trainers.predict_while_serving,
            (f"{package}:Trainer.predict",),
            "Lightning 2.6",
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    # With `sync_ref_model`, a rank's experts would be blended into a reference model that holds all of them.
    Patch(
        "trl.trainer.callbacks:SyncRefModelCallback._sync_target_model",
        ("model", "target_model", "alpha"),
        trainers.blend_whole_model,
        ("trl.trainer.callbacks:SyncRefModelCallback.sync_target_model",),
        "TRL 1.21",
    ),
)

# Of the entries that several ranks store under one key, a single rank's would be kept.
DISTRIBUTED_CHECKPOINT = Patch(
    "torch.distributed.checkpoint:DefaultSavePlanner.create_global_plan",
    ("self", "all_plans"),
    model_state.refuse_lost_experts,
    ("torch.distributed.checkpoint:save", "torch.distributed.checkpoint:async_save"),
    "smartmoe.save_checkpoint",
)

# A step that the scaler skips calls no hook, so its tokens would count towards the next move of a selection bias.
SKIPPED_STEPS = Patch(
    "torch.amp:GradScaler.step",
    ("self", "optimizer"),
    selection_bias.step_with_scaler,
    ("torch.amp:GradScaler.step",),
    "bfloat16, which needs no loss scaling",
)

# A scaler that an attached balance loss was not told of would shrink that loss's gradient to almost nothing.
OTHER_SCALERS = Patch(
    "torch.amp:GradScaler.step",
    ("self", "optimizer"),
    attached.refuse_other_scalers,
    ("torch.amp:GradScaler.step",),
    "bfloat16, which needs no loss scaling",
)

PIPELINE_PATCHES = (
    # By default a gate balances the tokens of all ranks, which would mix it up with the gates of other stages.
    Patch(
        "torch.distributed.pipelining.stage:_PipelineStageBase.__init__",
        ("self", "submodule"),
        pipeline.new_stage,
        ("torch.distributed.pipelining:PipelineStage.__init__",),
        "an earlier version of torch",
    ),
    # The trial run from which a stage learns its shapes would count in load statistics and move selection biases.
    Patch(
        "torch.distributed.pipelining:PipelineStage._prepare_forward_infra",
        ("self", "num_microbatches"),
        pipeline.infer_shapes,
        ("torch.distributed.pipelining:PipelineStage.__init__",),
        "an earlier version of torch",
    ),
    # Zero-bubble schedules would drop the gradients of every FSDP2 unit that was sharded again after its forward.
    Patch(
        "torch.distributed.pipelining.stage:_PipelineStageBase.backward_maybe_with_nosync",
        ("self", "backward_type", "bwd_kwargs"),
        fsdp.gather_for_split_backward,
        ("torch.distributed.pipelining.stage:_PipelineStageBase.backward_weight_one_chunk",),
        "a schedule that does not split backward, such as ScheduleInterleaved1F1B",
    ),
)

# Under FSDP2, experts that have moved are in a `state_dict` as a copy, which a load would fill in vain.
LOAD_IN_PLACE = Patch(
    "torch.distributed.checkpoint:load",
    ("state_dict",),
    dtensors.load_through_copies,
    ("torch.distributed.checkpoint:load",),
    "smartmoe.load_checkpoint",
)

# `broadcast_from_rank0=True` would cut a stack of all the experts as if it were this rank's share of them.
BROADCAST_STATE = Patch(
    "torch.distributed._state_dict_utils:_distribute_tensors",
    ("local_state_dict", "keys"),
    dtensors.distribute_tensors,
    ("torch.distributed.checkpoint.state_dict:set_model_state_dict",),
    "the model's own load_state_dict",
)

# `get_state_dict` and `set_state_dict` would look for module experts under their global numbers.
STATES_BY_NAME = tuple(
    Patch(f"{by_name.TORCHS}:{name}", parameters, replacement, (f"{by_name.TORCHS}:{name}",), "state_dict() itself")
    for name, parameters, replacement in (
        ("_get_model_state_dict", ("model", "info"), by_name.get_model_state),
        ("_get_optim_state_dict", ("model", "optimizers", "info"), by_name.get_optimizer_state),
        ("_load_model_state_dict", ("model", "state_dict", "info"), by_name.set_model_state),
        ("_load_optim_state_dict", ("model", "optimizers", "state_dict", "info"), by_name.set_optimizer_state),
    )
)


@dataclass(frozen=True, eq=False)
class Interleaving:
    """What `interleave` changes in a wrapper, and only while it runs. Names are written "module:Class.name"."""

    methods: dict[str, Callable[..., Any]]  # each goes to `replacement(switch, original, *args, **kwargs)`
    own: tuple[str, ...]  # attributes of which each micro-batch has its own
    used: tuple[str, ...]  # the other private names on which the replacements rely


_DDP, _REDUCER = "torch.nn.parallel:DistributedDataParallel", "torch.distributed:Reducer"
_FSDP = "torch.distributed.fsdp._fully_shard"
_STATE, _STATES = f"{_FSDP}._fsdp_state:FSDPState", f"{_FSDP}._fsdp_state:FSDPStateContext"
_GROUP, _GROUPS = f"{_FSDP}._fsdp_param_group:FSDPParamGroup", f"{_FSDP}._fsdp_param_group:FSDPCommContext"
_PARAMETER = f"{_FSDP}._fsdp_param:FSDPParam"


def _members(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())


# DDP's reducer serves one backward at a time.
INTERLEAVED_DDP = Interleaving(
    {f"{_DDP}._pre_forward": InterleavedDDP.pre_forward, f"{_DDP}._post_forward": InterleavedDDP.post_forward},
    own=_members(_DDP, "require_backward_grad_sync"),
    used=(
        *_members(_DDP, "_active_ddp_module _module_parameters _static_graph_delay_allreduce_enqueued"),
        *_members(_DDP, "_delay_all_reduce_params _use_python_reducer mixed_precision require_forward_param_sync"),
        *_members(_REDUCER, "_reset_state"),
    ),
)

# FSDP2 keeps track of one pass at a time, and would free the parameters that a paused micro-batch is using.
INTERLEAVED_FSDP = Interleaving(
    {
        **dict.fromkeys(_members(_GROUP, "unshard is_unsharded"), InterleavedFSDP.hold),  # recomputation only asks
        **dict.fromkeys(_members(_GROUP, "_to_sharded _to_sharded_post_forward"), InterleavedFSDP.release),
        f"{_GROUP}.pre_backward": InterleavedFSDP.pre_backward,
        f"{_GROUP}.post_backward": InterleavedFSDP.post_backward,
        f"{_GROUP}.finalize_backward": InterleavedFSDP.finalize_backward,
    },
    own=(
        *_members(_STATE, "_training_state _states_to_forward_prefetch _states_to_backward_prefetch"),
        *_members(_STATES, "iter_forward_root post_backward_final_callback_queued is_last_backward"),
        *_members(_GROUP, "_training_state _post_forward_indices reduce_grads all_reduce_grads reshard_after_backward"),
        *_members(_GROUPS, "post_forward_order"),
    ),
    used=(
        *_members(_STATE, "_state_ctx _modules_to_run_forward _root_post_backward_final_callback"),
        *_members(_STATES, "all_states"),
        *_members(_GROUP, "modules mp_policy fsdp_params _all_gather_result _partial_reduce_output"),
        *_members(_PARAMETER, "_unsharded_param unsharded_accumulated_grad reduce_dtype orig_dtype"),
    ),
)


def attach() -> None:
    """Connect the core to the wrappers. `import smartmoe` does this."""
    HOOKS.created.append(_on_new_layer)
    HOOKS.before_gate.append(reducer.tick_before_gate)
    HOOKS.before_call += [_adapt_pipelines_if_imported, experts.note_model, sharing.check_ties, ddp.check_layer]
    HOOKS.around_call += [
        reducer.tick_at_exchanges,
        fsdp.gather_experts,
        sharing.sum_common_gradients,
        tensor_parallel.average_over_slices,
    ]
    HOOKS.saved += [_on_save, sharing.note_saved, model_state.after_saving]
    HOOKS.loading += [model_state.before_loading, sharing.note_loading]
    selection_bias.ON_FIRST_USE.append(_watch_steps)
    attached.ON_FIRST_USE.append(partial(install, OTHER_SCALERS))
    loss.ON_FIRST_USE.append(register_optimizer_step_post_hook)  # a loss from before a step is of the old weights
    model_state.ON_FSDP += [partial(install, BROADCAST_STATE), partial(install, LOAD_IN_PLACE)]
    model_state.ON_MODULE_EXPERTS += [partial(install, patch) for patch in STATES_BY_NAME]
    # DDP's constructor would overwrite every rank's experts with rank 0's. It may run before any layer is spread.
    nn.modules.module.register_module_module_registration_hook(ddp.on_submodule)
    _adapt_pipelines_if_imported()  # also on a stage that has no MoE layer
    nn.modules.module.register_module_module_registration_hook(_notice_imports)
    if ranges.under_nsight():  # the report needs the steps, which the PyTorch profiler marks by itself
        register_optimizer_step_post_hook(ranges.mark_optimizer_step)


_AWAITED: dict[tuple[str, str], Callable[[Any], None]] = {}


def _once_imported(module: str, name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a class that is slow to import, when the program has imported it and builds a model."""
    _AWAITED[module, name] = action
    _notice_imports()


def _install_once_imported(patch: Patch) -> None:
    module, _, path = patch.target.partition(":")
    _once_imported(module, path.partition(".")[0], lambda _: install(patch))


def _notice_imports(*_: object) -> None:
    for module, name in () if torch.compiler.is_compiling() else list(_AWAITED):
        if (found := getattr(sys.modules.get(module), name, None)) and (action := _AWAITED.pop((module, name), None)):
            action(found)


def _on_new_layer(layer: RoutedExperts) -> None:
    _notice_imports()  # unpickling registers no submodule
    if layer.world_size > 1:
        experts.register_spread(layer)
        share.track(layer)
        sharing.origin_of(layer)  # before anyone copies the layer
        _adapt_training_tools()
    if layer.world_size < rank_and_size()[1]:  # the other ranks may be other stages
        _adapt_pipelines()
    _adapt_pipelines_if_imported()


def _watch_steps() -> None:
    register_optimizer_step_post_hook(selection_bias.after_step)  # a selection bias moves once for each step
    install(SKIPPED_STEPS)


def _adapt_pipelines_if_imported(*_: object) -> None:
    if "torch.distributed.pipelining.stage" in sys.modules:
        _adapt_pipelines()


@cache
def _adapt_pipelines() -> None:
    for patch in PIPELINE_PATCHES:
        install(patch)


def _on_save(layer: RoutedExperts, *_: object) -> None:
    if layer.world_size > 1:
        install(DISTRIBUTED_CHECKPOINT)  # not sooner, since it is slow to import


@cache
def _adapt_training_tools() -> None:
    for patch in TRAINING_PATCHES:
        install(patch)
    for patch in TRAINER_PATCHES:
        _install_once_imported(patch)
    # ZeroRedundancyOptimizer would broadcast one rank's experts over the others'.
    register_optimizer_step_pre_hook(ddp.refuse_zero_redundancy)


def adapt_transformers(ours: type[nn.Module], save_pretrained: Callable, generate: Callable) -> None:
    """Send models that contain a module of the class `ours` to these two functions.

    Transformers' own would save one rank's experts, and stop serving them when that rank's text ends. Its classes are
    patched, because smartmoe may be given only a part of a model and never see the whole.
    """

    def divert(function: Callable, original: Callable, model: Any, *args: Any, **kwargs: Any) -> Any:
        concerned = isinstance(model, nn.Module) and any(isinstance(each, ours) for each in model.modules())
        return (function if concerned else original)(model, *args, **kwargs)

    saving, generating = "transformers:PreTrainedModel.save_pretrained", "transformers:GenerationMixin.generate"
    saves = partial(divert, save_pretrained)
    install(Patch(saving, ("self", "save_directory"), saves, (saving,), "smartmoe.save_checkpoint"))
    install(Patch(generating, ("self",), partial(divert, generate), (generating,), "`smartmoe generate`"))


def adapt_resuming(load_sharded_checkpoint: Callable) -> None:
    """`Trainer` would warn of missing experts, since this function compares the names on disk with those in memory."""
    target = "transformers.trainer_utils:load_sharded_checkpoint"
    _install_once_imported(Patch(target, ("model",), load_sharded_checkpoint, (), ""))  # nothing to refuse


def offer_expert_parallelism(name: str, implementation: str) -> None:
    """Enter the class `implementation`, written "module:name", in transformers' registry. It is imported when used."""

    def register(registry: Any) -> None:
        registry.register(name, lambda *args, **kwargs: resolve_name(implementation)(*args, **kwargs))

    _once_imported("transformers.distributed.expert_parallel", "EPImplementationInterface", register)


def adapt_peft(ours: type[nn.Module], lora: ModuleType) -> None:
    """Send the calls of PEFT's `ParamWrapper` to the functions in `lora`, if it wraps a module of the class `ours`.

    It sizes an adapter by the parameter that it finds, and has no hook for one that is a rank's share. Each rank would
    get another adapter, of which DDP would make a mixture, and no file of it would fit plain PEFT.
    """
    module = "peft.tuners.lora.layer"
    methods = {
        "get_param": (("self",), lora.get_param),
        "get_delta_factors": (("self", "adapter_name"), lora.get_delta_factors),
        "get_delta_weight": (("self", "adapter_name"), lora.get_delta_weight),
        "forward": (("self", "x"), lora.forward),
        "merge": (("self",), lora.count_as_edit),
        "unmerge": (("self",), lora.count_as_edit),
    }

    def divert(function: Callable, original: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        concerned = isinstance(wrapper.get_base_layer(), ours)
        return (partial(function, original) if concerned else original)(wrapper, *args, **kwargs)

    def install_all(_: type) -> None:
        tool, instead = (f"{module}:ParamWrapper.update_layer",), "PEFT 0.22, or leave the experts out of the adapter"
        for name, (parameters, function) in methods.items():
            install(Patch(f"{module}:ParamWrapper.{name}", parameters, partial(divert, function), tool, instead))

    _once_imported(module, "ParamWrapper", install_all)


def prepare_for_adapters(adapters: ModuleType) -> None:
    """PEFT would skip an adapter's part for a split or upcycled MLP, and take a rank's experts for all of them."""
    injecting = "peft.tuners.tuners_utils:BaseTuner.inject_adapter"
    for target, parameters, function in (
        (injecting, ("self", "model", "adapter_name"), adapters.inject_adapter),
        ("peft.utils.save_and_load:get_peft_model_state_dict", ("model",), adapters.with_whole_experts),
        ("peft.utils.save_and_load:set_peft_model_state_dict", ("model",), adapters.with_whole_experts),
    ):
        _install_once_imported(Patch(target, parameters, function, (target,), "PEFT 0.22"))


def wrapper_switches(model: nn.Module | None) -> list[Switch] | None:
    """What makes torch's wrappers right under `interleave`, or None if this version of torch is not as expected."""
    tables = [INTERLEAVED_DDP, INTERLEAVED_FSDP] if _FSDP in sys.modules else [INTERLEAVED_DDP]
    if not all(map(_fits, tables)):
        return None
    wrappers = {table: InterleavedFSDP(model) if table is INTERLEAVED_FSDP else InterleavedDDP() for table in tables}
    methods = {name: partial(method, wrappers[table]) for table in tables for name, method in table.methods.items()}
    return [
        *wrappers.values(),  # first, so that they finish with torch's classes as they were
        Methods({_member(name): method for name, method in methods.items()}),
        OwnAttributes([_member(name) for table in tables for name in table.own]),
        Hook(register_optimizer_step_pre_hook, refuse_step),  # the ranks would step with different gradients
    ]


@cache
def _member(target: str) -> tuple[type, str]:
    owner, _, name = target.rpartition(".")
    return resolve_name(owner), name


@cache
def _fits(table: Interleaving) -> bool:
    missing = [target for target in table.methods if not _defines(target, on_class=True)]
    missing += [target for target in table.own if not _defines(target, on_objects=True)]
    missing += [target for target in table.used if not _defines(target, on_class=True, on_objects=True)]
    if missing:
        warnings.warn(
            "smartmoe.interleave runs the micro-batches one after another, because this version of "
            f"{missing[0].replace(':', '.')} is not what smartmoe expects",
            RuntimeWarning,
            stacklevel=2,
        )
    return not missing


def _defines(target: str, on_class: bool = False, on_objects: bool = False) -> bool:
    """Whether the class has the name itself, or else its methods use it for an attribute of its objects."""
    try:
        owner, name = _member(target)
    except (ImportError, AttributeError):
        return False
    if name in vars(owner):
        return on_class
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values()))
    return on_objects and any(name in method.__code__.co_names for method in methods)


@cache
def install(patch: Patch) -> None:
    """Apply `patch` once, or else refuse its tool."""
    try:
        found = tuple(inspect.signature(resolve_name(patch.target)).parameters)
        if found[: len(patch.parameters)] != patch.parameters:
            raise TypeError(f"its parameters are {found}")
        if patch.trial:
            _require_reached(patch.target, patch.trial)
        _wrap(patch.target, patch.replacement)
    except Exception as error:
        for function in patch.tool:
            message = (
                f"{function.replace(':', '.')} cannot be used with experts on several ranks, because this version of "
                f"{patch.target.replace(':', '.')} is not what smartmoe expects ({error}). Use {patch.instead}."
            )
            try:
                _wrap(function, partial(_refuse, message))
            except (ImportError, AttributeError):
                continue  # what is gone cannot be called either


def _require_reached(target: str, trial: Callable[[], object]) -> None:
    calls = []

    def noting(original: Callable, *args: Any, **kwargs: Any) -> Any:
        calls.append(original)
        return original(*args, **kwargs)

    undo = _wrap(target, noting)
    try:
        with ThreadPoolExecutor(1) as thread:  # which is free of the caller's default device and dispatch modes
            thread.submit(trial).result()
    finally:
        undo()
    if not calls:
        raise LookupError("it is no longer called")


def _wrap(target: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Returns a function that undoes it."""
    places = _places(target)
    original = getattr(*places[0])

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    def put(function: Callable[..., Any]) -> None:
        for owner, name in places:
            setattr(owner, name, function)

    put(patched)
    return partial(put, original)


def _places(target: str) -> list[tuple[Any, str]]:
    """The attributes through which a function is reached, also by programs that have imported it by name already."""
    function, (module, _, path) = resolve_name(target), target.partition(":")
    owner, _, name = path.rpartition(".")
    if owner:
        return [(resolve_name(f"{module}:{owner}"), name)]
    if hasattr(function, "__wrapped__"):  # every name for it leads to the one function inside its decorator
        for cell in function.__closure__ or ():
            if inspect.unwrap(cell.cell_contents) is inspect.unwrap(function):
                return [(cell, "cell_contents")]
    modules = [each for each in list(sys.modules.values()) if inspect.ismodule(each)]
    return [(each, alias) for each in modules for alias, value in list(vars(each).items()) if value is function]


def _refuse(message: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args = tuple(map(_listed, args))
    kwargs = {name: _listed(value) for name, value in kwargs.items()}
    tensors = [t for p in experts.spread_parameters() for t in (p, p.grad) if t is not None]
    if not set(map(experts.memory_of, tensors)).isdisjoint(map(experts.memory_of, _tensors_in((args, kwargs)))):
        raise RuntimeError(message)
    return original(*args, **kwargs)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(stage := getattr(value, "submod", None), nn.Module):  # of a pipeline
        yield from stage.parameters()
    elif isinstance(value, Optimizer):
        yield from _tensors_in(value.param_groups)
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
