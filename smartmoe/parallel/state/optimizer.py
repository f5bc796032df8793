"""The hooks by which an optimizer's `state_dict` keeps the contract of its model's, and by which it loads any."""

import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain, count, groupby
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from smartmoe.parallel import rows
from smartmoe.parallel.experts import live_spread_layers, model_of, spread_parameters
from smartmoe.parallel.state import dtensors
from smartmoe.parallel.state.mark import OPTIMIZER_KEY, Mark, Saving, check_mark
from smartmoe.parallel.state.readers import Share
from smartmoe.parallel.state.share import Contract, LayerShare, is_list, renumbered, share_of
from smartmoe.parallel.state.whole import Common, Remote, Stack, WholeTensor, fetched, mixed, parts_of
from smartmoe.parallel.state.witness import Witness, dense_weight_of
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts

INCOMPLETE_KEY = "missing_experts"


class OptimizerShare(Share):
    """An optimizer's state for one layer's experts. Its keys are "<parameter>/<state>"."""

    def __init__(self, layer: LayerShare) -> None:
        super().__init__()
        self.layer, self.state, self.parameters = layer, dict[Tensor, Any](), list[weakref.ref[Tensor]]()
        layer.optimizers[number := next(layer.optimizer_numbers)] = self
        if layer.readers is not None:
            self.publish(layer.readers, f"{layer.name}/optimizer {number}")

    def values(self) -> dict[str, Any]:
        named = self.layer.experts.named_parameters()
        return {f"{name}/{key}": value for name, p in named for key, value in list(self.state.get(p, {}).items())}

    def placement(self) -> Placement:
        return self.layer.placement()


class Slot(NamedTuple):
    """A parameter of the optimizer that one process would have."""

    local: int | None  # its number in this rank's optimizer, or None for another rank's module expert
    share: OptimizerShare | None = None
    name: str = ""  # within the experts, on the rank that holds it
    rank: int = 0
    like: int = 0  # the number of a local parameter that corresponds to it


def after_new_parameters(original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    """Takes the place of the two methods by which an optimizer gets parameters, and hooks it if they are experts'."""
    original(optimizer, *args, **kwargs)
    layer_of = spread_parameters()
    experts = [p for p in _parameters(optimizer) if p in layer_of]
    if (experts or _empty_lists()) and "_expert_shares" not in vars(optimizer):
        vars(optimizer)["_expert_shares"] = {}
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_step_post_hook(_after_step)
        optimizer.register_state_dict_post_hook(_after_saving, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_before_loading)
    shares: dict[LayerShare, OptimizerShare] = vars(optimizer).get("_expert_shares", {})
    for layer in dict.fromkeys(share_of(layer_of[p]) for p in experts):
        share = shares[layer] = shares.get(layer) or OptimizerShare(layer)
        share.parameters = [weakref.ref(p) for p in experts if share_of(layer_of[p]) is layer]
    for p, values in getattr(optimizer, "state", {}).items():  # of a model in one process, loaded from a spread one
        if p not in layer_of and isinstance(values, dict):
            values.update({key: fetched(value).to(value.device) for key, value in values.items() if parts_of(value)})
    for share in shares.values():
        if share.state is not optimizer.state:
            share.state = optimizer.state
            for p in (p for p in share.layer.experts.parameters() if p in share.state):  # some loads bypass the hooks
                share.state[p] = _own_state(share, p, share.state[p])
            share.note_load(replaces=True)


def _empty_lists() -> list[RoutedExperts]:
    """The layers of module experts of which this rank holds none."""
    return [layer for layer in live_spread_layers() if is_list(share_of(layer)) and not len(layer.experts)]


class Incomplete:
    """An entry that keeps a state from being stored. Tools take the state on all ranks, also if only one stores it."""

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "this rank holds no expert of a layer, so its optimizer cannot tell where the other ranks' experts belong "
            "in its state_dict. Save on rank 0, or use smartmoe.save_checkpoint."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Incomplete":
        return self


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


@torch._disable_dynamo
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """A step begins only after its closure, in whose forward pass a rank may be waiting for one that saves."""
    closure, calls = args[1] if len(args) > 1 else kwargs.get("closure"), count()

    def begin() -> None:
        for layer, share in optimizer._expert_shares.items():
            layer.note_step()
            share.note_step()

    if not callable(closure):
        begin()
        return None

    @wraps(closure)
    def closure_then_begin(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        if next(calls) == 0:
            begin()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_begin, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_then_begin}


@torch._disable_dynamo
def _after_step(optimizer: Any, *_: object) -> None:
    stepped, witnesses = None, dict[nn.Module, Witness | None]()
    for layer, share in optimizer._expert_shares.items():
        if layer.readers is not None:
            parameters = [p for reference in share.parameters if (p := reference()) is not None]
            layer.count_edits_from_now(parameters)
            layer.readers.kept.clear()
            if module := layer.layer():
                if (model := model_of(module)) not in witnesses:
                    witnesses[model] = _next_witness(layer, model)
                layer.witness = witnesses[model]
            if parameters and parameters[0].is_cuda and not torch.cuda.is_current_stream_capturing():
                stepped = stepped or torch.cuda.current_stream(parameters[0].device).record_event()
                layer.stepped = share.stepped = stepped
        layer.note_step()
        share.note_step()


def _next_witness(layer: LayerShare, model: nn.Module) -> Witness | None:
    """The search for a weight takes time, so it is repeated only now and then."""
    due = (layer.steps + 1).bit_count() == 1
    weight = dense_weight_of(model) if due else layer.witness and layer.witness.weight
    return None if weight is None else Witness.of(weight)


def whole_names(optimizer: Any, local_names: dict[Tensor, str]) -> list[str]:
    """The name of each parameter that the optimizer's `state_dict` has a number for."""
    names = [local_names[p] for p in _parameters(optimizer)]
    groups = _slots(optimizer, lambda layer: layer.has_global_numbers)
    return [_whole_name(slot, names[slot.like]) for group in groups for slot in group]


def _slots(optimizer: Any, whole: Callable[[LayerShare], bool]) -> Iterator[list[Slot]]:
    """Each group's parameters. The module experts of layers that are `whole` are joined by those of the other ranks."""
    shares = getattr(optimizer, "_expert_shares", {})
    owners = {p: (share, name) for layer, share in shares.items() for name, p in layer.experts.named_parameters()}
    numbers = {p: number for number, p in enumerate(_parameters(optimizer))}
    for group in optimizer.param_groups:
        slots = [Slot(numbers[p], *owners.get(p, (None, "")), like=numbers[p]) for p in group["params"]]
        runs = ((share, list(run)) for share, run in groupby(slots, lambda slot: slot.share))
        yield [
            slot
            for share, run in runs
            for slot in (_all_experts(share, run) if share and is_list(share.layer) and whole(share.layer) else run)
        ]


def _all_experts(share: OptimizerShare, run: list[Slot]) -> Iterator[Slot]:
    """Another rank's expert is taken to have the parameters of the one at its place on this rank."""
    placement, held = share.placement(), len(share.layer.ids())
    for rank, index in zip(placement.holder.tolist(), placement.local.tolist()):
        for slot in (slot for slot in run if slot.name.startswith(f"{index % held}.")):
            name = renumbered(slot.name, {index % held: index})
            yield Slot(slot.local if rank == share.layer.rank else None, share, name, rank, slot.like)


def _after_saving(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    groups = list(_slots(optimizer, lambda layer: layer.has_global_numbers))
    remote = _remote_states(optimizer, [slot for group in groups for slot in group])
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    saving, number, packed = None, 0, []
    for slots, group in zip(groups, saved["param_groups"]):
        packed.append(group | {"params": list(range(number, number + len(slots)))})
        if "param_names" in group:
            names = dict(zip(group["params"], group["param_names"]))
            packed[-1]["param_names"] = [_whole_name(slot, names[slot.like]) for slot in slots]
        for slot in slots:
            share, values = slot.share, saved["state"].get(slot.local, remote.get(slot))
            if share and values and slot.local is not None and share.layer.rank is not None:
                if share.layer.contract is Contract.SHARE:
                    layer = share.layer.layer()
                    saving = saving or Saving(
                        layer.group if layer and dist.is_initialized() else None, "state", share.steps
                    )
                    values = values | {OPTIMIZER_KEY: Mark.of(share.layer.rank, share.placement().world_size, saving)}
                elif not is_list(share.layer):
                    parameter = share.layer.experts.get_parameter(slot.name)
                    values = {key: _whole_state(share, f"{slot.name}/{key}", v, parameter) for key, v in values.items()}
            if values is not None:
                state[number] = values
            number += 1
    models = {model_of(layer) for layer in _empty_lists() if share_of(layer).contract is Contract.WHOLE}
    if not {p for model in models for p in model.parameters()}.isdisjoint(_parameters(optimizer)):
        state[INCOMPLETE_KEY] = {INCOMPLETE_KEY: Incomplete()}
    return saved | {"state": state, "param_groups": packed}


def _whole_name(slot: Slot, name: str) -> str:
    if slot.share is None or not is_list(slot.share.layer) or not slot.share.layer.has_global_numbers:
        return name
    head = name.split(".")[: -len(slot.name.split("."))]
    return ".".join([*head, renumbered(slot.name, slot.share.placement().experts_of(slot.rank))])


def _remote_states(optimizer: Any, slots: list[Slot]) -> dict[Slot, dict[str, Any]]:
    """The state of other ranks' module experts."""
    places = {(slot.share, slot.rank, slot.name): slot for slot in slots if slot.local is None}
    states: dict[Slot, dict[str, Any]] = {}
    for layer, share in optimizer._expert_shares.items():
        if layer.contract is not Contract.WHOLE:
            continue
        layer.readers.begin()
        mine = share.values()
        for peer, outline in layer.readers.outline(share).items() if is_list(layer) and mine else ():
            for key, value in outline.items():
                name, _, kind = key.partition("/")
                if (share, peer, name) not in places:
                    raise ValueError(
                        f"the optimizer's {key!r} on rank {peer} has no counterpart on this rank, so its number in a "
                        "state_dict of the whole model is unknown. Use smartmoe.save_checkpoint."
                    )
                if isinstance(value, Tensor):
                    device = getattr(mine.get(key), "device", torch.device("cpu"))
                    value = WholeTensor.of(Remote(share, key, value, peer), device)
                states.setdefault(places[share, peer, name], {})[kind] = value
    return states


def _whole_state(share: OptimizerShare, key: str, value: Any, parameter: Tensor) -> Any:
    if rows.is_scalar(value):
        alike = key.endswith("/step") or not isinstance(value, Tensor) or share.layer.contract is Contract.DTENSORS
        return value if alike else WholeTensor.of(Common(share, key, value), value.device)
    could_be_columns = parameter.dim() == 2 and getattr(value, "shape", ()) == parameter.shape[1:]
    if not rows.by_expert(value, len(parameter)) or could_be_columns:
        raise mixed(key)
    if share.layer.contract is Contract.DTENSORS:
        return dtensors.as_whole(share.layer, value)
    if not rows.by_expert(parameter, len(share.layer.ids()), key):
        return WholeTensor.of(Common(share, key, value), value.device)
    return WholeTensor.of(Stack(share, key, value), value.device)


def _before_loading(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
    lengths = [len(group["params"]) for group in saved["param_groups"]]
    groups = list(_slots(optimizer, lambda _: True))
    if lengths != list(map(len, groups)):
        groups = list(_slots(optimizer, lambda _: False))
    if lengths != list(map(len, groups)):
        return None  # torch says what does not fit
    parameters, state, packed = _parameters(optimizer), dict(saved["state"]), []
    state.pop(INCOMPLETE_KEY, None)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    _turn_former_layout(state, [(slot.share, parameters[slot.like], key) for slot, key in zip(chain(*groups), keys)])
    for slots, group in zip(groups, saved["param_groups"]):
        mine = {}
        for slot, key in zip(slots, group["params"]):
            if slot.local is None:
                state.pop(key, None)
                continue
            mine[slot.local] = key
            if slot.share and key in state:
                state[key] = _own_state(slot.share, parameters[slot.local], state[key])
        packed.append(group | {"params": [mine[number] for number in sorted(mine)]})
        if len(mine) < len(slots):
            packed[-1].pop("param_names", None)
    for share in optimizer._expert_shares.values():
        share.note_load(replaces=True)
    return saved | {"state": state, "param_groups": packed}


def _turn_former_layout(state: dict[Any, Any], entries: list[tuple[OptimizerShare | None, Tensor, int]]) -> None:
    """The first release kept gpt-oss's weights transposed. If one is square, its layer's other one tells."""
    stacks = [(share, p, key) for share, p, key in entries if share and p.dim() == 3 and key in state]
    former = {
        share
        for share, p, key in stacks
        if any(transposed for _, transposed in getattr(share.layer.layer(), "former_names", {}).values())
        and any(getattr(v, "shape", ())[1:] == p.shape[:0:-1] != p.shape[1:] for v in state[key].values())
    }
    for key in (key for share, _, key in stacks if share in former):
        state[key] = {name: v.mT.contiguous() if getattr(v, "ndim", 0) == 3 else v for name, v in state[key].items()}


def _own_state(share: OptimizerShare, parameter: Tensor, values: dict[str, Any]) -> dict[str, Any]:
    layer, experts = share.layer, share.placement().num_experts
    values = {key: parts.mine if isinstance(parts := parts_of(v), Common) else v for key, v in values.items()}
    if (mark := values.pop(OPTIMIZER_KEY, None)) is not None:
        check_mark(mark, (layer.rank or 0, share.placement().world_size), "this optimizer's state", OPTIMIZER_KEY)
    if is_list(layer):
        return {key: dtensors.placed_like(parameter, value) for key, value in values.items()}
    if mark is not None or not rows.by_expert(parameter, len(layer.ids())):
        return values
    if not any(rows.by_expert(v, experts) and v.dim() == parameter.dim() for v in values.values()):
        return values
    if other := [key for key, v in values.items() if not rows.is_scalar(v) and not rows.by_expert(v, experts)]:
        raise ValueError(f"the saved optimizer's {other[0]!r} mixes the experts, so no rank can take its share of it")
    return {key: v if rows.is_scalar(v) else dtensors.as_share(layer, v, parameter) for key, v in values.items()}
