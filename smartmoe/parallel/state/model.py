"""The hooks by which a model's `state_dict` keeps its wrapper's contract, and by which it loads any of them."""

import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from smartmoe.parallel.experts import live_spread_layers
from smartmoe.parallel.groups import gathered
from smartmoe.parallel.rows import by_expert
from smartmoe.parallel.sharing import sources_among
from smartmoe.parallel.state import dtensors
from smartmoe.parallel.state.mark import LAYER_KEY, OPTIMIZER_KEY, Mark, Saving, check_mark, check_owner, saving_of
from smartmoe.parallel.state.share import Contract, LayerShare, is_list, renumbered, serve, share_of
from smartmoe.parallel.state.whole import Common, Remote, Stack, WholeTensor, fetched, parts_of
from smartmoe.routed import RoutedExperts

ON_FSDP: list[Callable[[], None]] = []  # for patches that are slow to import, and needed only there
ON_MODULE_EXPERTS: list[Callable[[], None]] = []  # likewise


def under_ddp(layers: list[RoutedExperts], group: dist.ProcessGroup) -> None:
    """All ranks of the wrapper's `group` call it. The contract outlasts the wrapper."""
    _require_loaded_on_all(layers, group)
    for layer in layers:
        _set_contract(layer, Contract.WHOLE if serve(layer) else Contract.SHARE)
    for copy in _copies_on_all_ranks(layers, group):
        share_of(copy).wrapper = Contract.WHOLE if serve(copy) else Contract.SHARE


def _copies_on_all_ranks(layers: list[RoutedExperts], group: dist.ProcessGroup) -> list[RoutedExperts]:
    """A moving average is often copied before the model is wrapped, and then updated through both `state_dict`s."""

    def find() -> dict[RoutedExperts, int]:
        sources = sources_among(layers)
        bare = (copy for copy in sources if copy not in layers and not share_of(copy).is_wrapped)
        return {copy: layers.index(sources[copy]) for copy in bare if share_of(copy).wrapper is Contract.SHARE}

    if find():
        gc.collect()  # the ranks would otherwise differ in the dropped copies that they still have
    copies = find()
    return list(copies) if all(theirs == [*copies.values()] for theirs in gathered([*copies.values()], group)) else []


def under_fsdp(layer: RoutedExperts, replicas: DeviceMesh) -> None:
    """All ranks of the layer's group call it, with the mesh that its experts are sharded over."""
    if layer.group is not None:
        for hook in ON_FSDP:
            hook()
        share = share_of(layer)
        share.mesh = dtensors.joint_mesh(layer.group, replicas)
        names = () if is_list(share) else layer.experts.named_parameters()
        whole = share.mesh is not None and all(by_expert(p, len(share.ids()), name) for name, p in names)
        _set_contract(layer, Contract.DTENSORS if whole else Contract.SHARE)


def under_grouped_wrapper(layers: list[RoutedExperts], group: dist.ProcessGroup | None) -> None:
    _require_loaded_on_all(layers, group)
    for layer in layers:
        _set_contract(layer, Contract.SHARE)


def _require_loaded_on_all(layers: list[RoutedExperts], group: dist.ProcessGroup | None) -> None:
    """Programs for dense models may load on rank 0, and leave it to the wrapper to copy the weights to the others."""
    partly = False
    for experts in dict.fromkeys(layer.group for layer in layers):
        shares = [share_of(layer) for layer in layers if layer.group is experts]
        everyones = gathered([share.was_loaded if share.ids() else None for share in shares], experts)
        partly |= any({True, False} <= set(flags) for flags in zip(*everyones))
    if layers and any(gathered(partly, group)):
        raise ValueError(
            "only some ranks have loaded a state_dict, and the wrapper cannot copy the other ranks' experts from "
            "them. Load it on all ranks; each takes its own share."
        )
    for layer in layers:
        share_of(layer).was_loaded = False


def _set_contract(layer: RoutedExperts, contract: Contract) -> None:
    share = share_of(layer)
    share.wrapper, share.is_wrapped = contract, True
    if is_list(share) and share.has_global_numbers:
        for hook in ON_MODULE_EXPERTS:
            hook()


def _experts_in(state: dict[str, Any], layer: RoutedExperts, prefix: str) -> dict[str, Any]:
    """The entries of the layer's experts, under their names within the experts."""
    head, placement = prefix + layer.experts_prefix, f"{prefix}placement"
    return {key.removeprefix(head): value for key, value in state.items() if key.startswith(head) and key != placement}


def after_saving(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    if layer.world_size == 1 or layer.experts is None or (share := share_of(layer)).rank is None:
        return
    head, mine = prefix + layer.experts_prefix, _experts_in(state, layer, prefix)
    keeps_parameters = any(isinstance(state[key], nn.Parameter) for key in state if key.startswith(prefix))
    if share.contract is Contract.SHARE or keeps_parameters:
        earlier = next(filter(None, map(saving_of, state.values())), None)
        saving = earlier or Saving(layer.group if dist.is_initialized() else None, "model", share.steps)
        state[prefix + LAYER_KEY] = Mark.of(share.rank, layer.world_size, saving)
        return
    state.pop(f"{prefix}placement", None)
    if share.readers is not None:
        share.readers.begin()
    if share.contract is Contract.LOCAL_NAMES:
        return
    if not is_list(share):
        state.update({head + name: _whole_stack(share, name, value) for name, value in mine.items()})
        return
    modules = list(layer._modules)
    later = tuple(f"{prefix}{name}." for name in modules[modules.index("experts") + 1 :])
    following = {key: state.pop(key) for key in list(state) if key.startswith(later)}
    for name in mine:
        del state[head + name]
    state.update({head + name: value for name, value in whole_list(share, mine).items()} | following)


def _whole_stack(share: LayerShare, name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    stacked = by_expert(value, len(share.ids()), name)
    if share.contract is Contract.DTENSORS:
        return dtensors.as_whole(share, value) if stacked else value
    return WholeTensor.of((Stack if stacked else Common)(share, name, value), value.device)


def whole_list(share: LayerShare, mine: dict[str, Any]) -> dict[str, Any]:
    """Under FSDP2 each rank lists its own module experts, as each pipeline stage lists its own layers."""
    entries = {renumbered(name, share.ids()): value for name, value in mine.items()}
    if share.contract is Contract.WHOLE:
        assert share.readers is not None
        device = next((v.device for v in mine.values() if isinstance(v, Tensor)), torch.device("cpu"))
        for peer, outline in share.readers.outline(share).items():
            for name, like in outline.items():
                value = WholeTensor.of(Remote(share, name, like, peer), device) if isinstance(like, Tensor) else like
                entries[renumbered(name, share.placement().experts_of(peer))] = value
    return dict(sorted(entries.items(), key=lambda item: int(item[0].split(".")[0])))


def before_loading(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Leave only this rank's share in `state`. The experts stay where they are, unless a share says otherwise."""
    head, mark = prefix + layer.experts_prefix, state.pop(prefix + LAYER_KEY, None)
    given = _experts_in(state, layer, prefix)
    if not given or layer.experts is None:
        return
    share = share_of(layer) if layer.world_size > 1 else None
    owner, what = (share.rank or 0 if share else 0, layer.world_size), f"this state_dict's {head[:-1]}"
    if mark is not None:
        check_mark(mark, owner, what, prefix + LAYER_KEY)
    elif "expert_rank" in metadata:  # where the first release put the mark
        check_owner(tuple(metadata["expert_rank"]), owner, what)
    if share is None:
        state.update({head + name: fetched(value).to(value.device) for name, value in given.items() if parts_of(value)})
        return
    share.was_loaded = True
    if mark is None and "expert_rank" not in metadata and f"{prefix}placement" not in state:
        mine = _share_of_list(share, given) if is_list(share) else _share_of_stacks(share, given)
        if mine is not None:
            for name in given:
                del state[head + name]
            state.update({head + name: value for name, value in mine.items()})
            state[f"{prefix}placement"] = torch.tensor(layer.placement.order, device="cpu")
    share.note_load(replaces=metadata.get("assign_to_params_buffers", False))
    share.count_edits_from_now(layer.experts.parameters())


def _share_of_stacks(share: LayerShare, given: dict[str, Any]) -> dict[str, Any] | None:
    """None if `given` is a share already."""
    held, experts, count = share.values(), share.placement().num_experts, len(share.ids())
    stacks = [name for name in given if by_expert(held.get(name), count, name)]
    whole = [name for name in stacks if by_expert(given[name], experts)]
    if stacks and not whole:
        return None
    common = {name: parts.mine for name, value in given.items() if isinstance(parts := parts_of(value), Common)}
    return given | common | {name: dtensors.as_share(share, given[name], held[name]) for name in whole}


def _share_of_list(share: LayerShare, given: dict[str, Any]) -> dict[str, Any] | None:
    """None if `given` is a share already."""
    if share.contract is Contract.LOCAL_NAMES:
        return given
    ids, numbers = share.ids(), {name: name.split(".")[0] for name in given}
    known = {name: int(n) for name, n in numbers.items() if n.isdigit() and int(n) < share.placement().num_experts}
    by_id = share.wrapper is Contract.DTENSORS and set(known.values()) <= set(ids)
    if not by_id and max(known.values(), default=0) < len(ids):
        return None
    local = {expert: index for index, expert in enumerate(ids)}
    mine = {renumbered(name, local): given[name] for name, expert in known.items() if expert in local}
    held = share.values()
    mine = {name: dtensors.placed_like(held.get(name), value) for name, value in mine.items()}
    return mine | {name: value for name, value in given.items() if name not in known}


def refuse_lost_experts(create_global_plan: Callable[..., Any], planner: Any, all_plans: list[Any]) -> Any:
    """Runs on the coordinator of `torch.distributed.checkpoint.save`, whose errors torch raises on all ranks.

    Shares are recognised by name and shape, which outlast the copies that `async_save` and `get_state_dict` make.
    """
    items = (item for plan in all_plans for item in plan.items if item.tensor_data)
    holders = Counter((item.index, item.tensor_data.size) for item in items)
    repeated = {f".{index.fqn}": size for (index, size), count in holders.items() if count > 1}
    layers = live_spread_layers()
    names = {(layer.experts_prefix + name, p.shape) for layer in layers for name, p in layer.experts.named_parameters()}
    marked = [key.removesuffix(LAYER_KEY) for key in repeated if key.endswith(f".{LAYER_KEY}")]
    heads = tuple(prefix + rest for prefix in marked for rest in {"experts.", *(name for name, _ in names)})
    lost = [key for key in repeated if key.startswith(heads) or key.endswith(f".{OPTIMIZER_KEY}")]
    if all(share_of(layer).wrapper is Contract.SHARE for layer in layers):  # the program may have left the marks out
        lost += [key for key, size in repeated.items() if any(size == s and f".{n}." in f"{key}." for n, s in names)]
    if lost:
        raise ValueError(
            f"the ranks hold different experts under the key {lost[0][1:]!r}, and torch.distributed.checkpoint would "
            "keep only one rank's. Use smartmoe.save_checkpoint(path, model, optimizer)."
        )
    return create_global_plan(planner, all_plans)
