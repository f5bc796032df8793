"""Module experts in `get_state_dict` and `set_state_dict` of `torch.distributed.checkpoint.state_dict`.

Those functions look each key up in the model, where a rank's experts are numbered from 0. So they are given local
numbers, and the program global ones. Each function here takes the place of one of torch's, whose options are `info`.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from smartmoe.parallel.groups import gathered
from smartmoe.parallel.state.model import whole_list
from smartmoe.parallel.state.optimizer import whole_names
from smartmoe.parallel.state.share import Contract, LayerShare, contract, is_list, renumbered, share_of
from smartmoe.routed import RoutedExperts

TORCHS = "torch.distributed.checkpoint.state_dict"  # slow to import
Lists = dict[str, LayerShare]  # by the prefix of the experts' names


def get_model_state(original: Callable[..., Any], model: nn.Module, info: Any) -> Any:
    if not (lists := _lists(model)) or not info.handle_model:
        return original(model, info)
    with contract(Contract.LOCAL_NAMES):
        state = original(model, replace(info, full_state_dict=False, cpu_offload=False))
    for head, share in lists.items():
        mine = {key.removeprefix(head): state.pop(key) for key in list(state) if key.startswith(head)}
        if mine or not share.ids():  # the options may have left the experts out
            state |= {head + name: value for name, value in whole_list(share, mine).items()}
    return import_module(TORCHS)._maybe_full_or_cpu_state_dict(_completed(state, lists, info), info)


def get_optimizer_state(original: Callable[..., Any], model: nn.Module, optimizers: Any, info: Any) -> Any:
    if not (lists := _lists(model)) or not info.handle_optim:
        return original(model, optimizers, info)
    torchs, state, groups = import_module(TORCHS), dict[str, Any](), []
    local_names: dict[Tensor, str] = {p: _plain_name(model, name) for name, p in model.named_parameters()}
    for optimizer in optimizers:
        torchs._init_optim_state(optimizer)
        saved, names = optimizer.state_dict(), whole_names(getattr(optimizer, "optimizer", optimizer), local_names)
        state |= {names[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()}
        groups += [group | {"params": [names[number] for number in group["params"]]} for group in saved["param_groups"]]
    whole = {"state": _completed(state, lists, info), "param_groups": groups}
    whole = torchs._flatten_optim_state_dict(whole) if info.flatten_optimizer_state_dict else whole
    return torchs._maybe_full_or_cpu_state_dict(whole, info)


def set_model_state(original: Callable[..., Any], model: nn.Module, state_dict: Any, info: Any) -> Any:
    if not (lists := _lists(model)):
        return original(model, state_dict, info)
    _refuse_broadcast(info)
    with contract(Contract.LOCAL_NAMES):
        return original(model, _own(state_dict, lists), info)


def set_optimizer_state(
    original: Callable[..., None], model: nn.Module, optimizers: Any, state_dict: Any, info: Any
) -> None:
    if not (lists := _lists(model)):
        return original(model, optimizers, state_dict, info)
    _refuse_broadcast(info)
    if "state" in state_dict:
        groups = [g | {"params": [*_own(dict.fromkeys(g["params"]), lists)]} for g in state_dict["param_groups"]]
        for group in groups:
            group.pop("param_names", None)
        own = {"state": _own(state_dict["state"], lists), "param_groups": groups}
    else:  # flattened
        own = _own(state_dict, {part + head: s for head, s in lists.items() for part in ("state.", "param_groups.")})
    names = [[group.get("param_names") for group in optimizer.param_groups] for optimizer in optimizers]
    with contract(Contract.LOCAL_NAMES):
        original(model, optimizers, own, info)
    for optimizer, kept in zip(optimizers, names):  # the saved ones are those of all ranks
        for group, own_names in zip(optimizer.param_groups, kept):
            group.pop("param_names", None)
            group.update({"param_names": own_names} if own_names else {})


def _lists(model: nn.Module) -> Lists:
    modules = model.named_modules(remove_duplicate=False)
    shares = {name: share_of(m) for name, m in modules if isinstance(m, RoutedExperts) and m.world_size > 1}
    return {
        _plain_name(model, f"{name}.experts".lstrip(".")) + ".": share
        for name, share in shares.items()
        if is_list(share) and share.has_global_numbers
    }


def _plain_name(model: nn.Module, name: str) -> str:
    """Without the prefixes of wrappers."""
    return min(import_module(TORCHS)._get_fqns(model, name))


def _completed(entries: dict[str, Any], lists: Lists, info: Any) -> dict[str, Any]:
    """Under FSDP2 a rank lists only its own experts, unless the program asks for a full state."""

    def on_host(tensor: Any) -> Tensor:
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()

    for head, share in lists.items():
        if info.full_state_dict and share.contract is Contract.DTENSORS and (layer := share.layer()):
            mine = {key: entries.pop(key) for key in list(entries) if key.startswith(head)}
            for theirs in gathered(tree_map_only(Tensor, on_host, mine), layer.group):
                entries |= theirs
    return entries


def _own(entries: dict[Any, Any], lists: Lists) -> dict[Any, Any]:
    """Without the other ranks' experts, and with this rank's under their local numbers."""
    own = dict(entries)
    for head, share in lists.items():
        local, experts = {expert: index for index, expert in enumerate(share.ids())}, share.placement().num_experts
        names = [key.removeprefix(head) for key in own if str(key).startswith(head)]
        known = {name: int(n) for name in names if (n := name.split(".")[0]).isdigit() and int(n) < experts}
        taken = {name: own.pop(head + name) for name in known}
        own |= {head + renumbered(name, local): value for name, value in taken.items() if known[name] in local}
    return own


def _refuse_broadcast(info: Any) -> None:
    if info.broadcast_from_rank0:
        raise ValueError(
            "broadcast_from_rank0 cannot send each rank other module experts. Give all ranks the full state, which "
            "takes little memory if it comes from torch.load(path, mmap=True)."
        )
