"""`save_pretrained` for a spread model. The first rank writes, and holds one layer's experts at a time.

It reads the other ranks' experts by itself, so it may come alone. Only a state that FSDP2 has sharded, or one of which
the program passes each rank's share, needs all ranks.
"""

import json
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub import HfApi
from torch import Tensor
from transformers import PreTrainedModel

from smartmoe.groups import is_first_rank, rank_and_size, timeout_of
from smartmoe.models.remote_code import CODE
from smartmoe.models.stacks import ModelExperts
from smartmoe.models.upcycle import Recipe
from smartmoe.models.writer import plain_save, untied, writing
from smartmoe.parallel.experts import spread_layers
from smartmoe.parallel.groups import gathered, ranks_of
from smartmoe.parallel.polling import roll_call, wait_until
from smartmoe.parallel.state.mark import LAYER_KEY
from smartmoe.parallel.state.share import Contract, contract, serve, share_of
from smartmoe.parallel.state.whole import fetched
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import is_sharded
from smartmoe.transport.together import together

ALL_RANKS = "It needs all ranks {}, so do not put it under `if rank == 0`."


@torch.no_grad()
def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,  # the first rank writes, even if this is False
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "5GB",
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    distributed_checkpoint: bool = False,
    **hub_options: Any,  # transformers too ignores those that it does not know
) -> None:
    """Save the whole model, with transformers' arguments. On every rank that calls it, it returns when that is done."""
    if distributed_checkpoint:
        raise ValueError("for a distributed checkpoint of a model with smartmoe's layers, use smartmoe.save_checkpoint")
    folder, first, layers = Path(save_directory), is_first_rank(), _stacked_layers(model)
    if recipe := Recipe.of(model):
        model.config.upcycled = asdict(recipe)
    state, collective = _state_to_save(model, state_dict)
    writes = WriteLog(folder, max((share_of(layer).steps for layer in spread_layers(model)), default=0))
    if not (first or collective):
        return _require_same(folder, writes.wait(), is_main_process)
    written = gathered(writes.folder)[0] if collective else writes.folder
    with nullcontext() if collective else writes.recording():
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapters are saved, and they are not spread
            dense = {key: _unsharded(t) for key, t in state.items() if not key.startswith(_expert_prefixes(layers))}
            with together() if collective else nullcontext():
                plain_save(model, folder, first, dense, save_peft_format=save_peft_format)
        else:
            options = {"max_shard_size": max_shard_size, "save_original_format": save_original_format}
            _write(model, layers, state, collective, writing(model, folder, variant, **options))
    if push_to_hub and first:
        _upload(folder, token, **hub_options)
    if collective:
        _require_same(folder, written, is_main_process)


def _require_same(folder: Path, written: str, is_main_process: bool) -> None:
    if is_main_process and os.path.realpath(folder) != written:
        raise ValueError(
            f"only rank 0 writes, and it has saved the model to {written}, so nothing was saved to {folder}. Pass all "
            "ranks the same folder, or call save_pretrained on rank 0 alone."
        )


def _stacked_layers(model: PreTrainedModel) -> dict[str, ModelExperts]:
    for name, layer in routed_layers(model):
        if not isinstance(layer, ModelExperts) and layer.world_size > 1:
            raise ValueError(f"save_pretrained cannot gather the experts of {name}; use smartmoe.save_checkpoint")
    return {name: layer for name, layer in routed_layers(model) if isinstance(layer, ModelExperts)}


def _expert_prefixes(layers: dict[str, ModelExperts]) -> tuple[str, ...]:
    return tuple(
        f"{name}.{part}" for name, layer in layers.items() for part in (layer.experts_prefix, "placement", LAYER_KEY)
    )


def _state_to_save(model: PreTrainedModel, given: dict[str, Tensor] | None) -> tuple[dict[str, Tensor], bool]:
    """The state, and whether all ranks have to take part in gathering it."""
    sharded = any(map(is_sharded, model.parameters() if given is None else given.values()))
    if sharded:
        roll_call("save_pretrained", ALL_RANKS.format("under FSDP2"))
        return dict(model.state_dict() if given is None else given), True
    if given is not None:
        spread = {name: layer for name, layer in routed_layers(model) if layer.world_size > 1}
        if not any(_holds_share(name, layer, given) for name, layer in spread.items()):
            return dict(given), False
        if not _is_live(model, given):
            roll_call("save_pretrained", ALL_RANKS.format("to gather a state_dict of each rank's own experts"))
            return dict(given), True
    if unserved := [layer for layer in spread_layers(model) if share_of(layer).readers is None]:
        roll_call(
            "save_pretrained", ALL_RANKS.format("for a model that has been unpickled, or if gloo did not connect")
        )
        if not all(map(serve, unserved)):
            return {key: t for key, t in model.state_dict().items() if given is None or key in given}, True
    with contract(Contract.WHOLE):
        return {key: t for key, t in model.state_dict().items() if given is None or key in given}, False


def _holds_share(name: str, layer: RoutedExperts, state: dict[str, Tensor]) -> bool:
    lengths = {len(t) for key, t in state.items() if key.startswith(f"{name}.{layer.experts_prefix}")}
    return f"{name}.{LAYER_KEY}" in state or bool(lengths - {layer.placement.num_experts})


def _is_live(model: PreTrainedModel, state: dict[str, Tensor]) -> bool:
    """Whether the state's weights are the model's own, and no copies."""
    return all(state[name].data_ptr() == p.data_ptr() for name, p in model.named_parameters() if name in state)


def _write(
    model: PreTrainedModel, layers: dict[str, ModelExperts], state: dict[str, Tensor], collective: bool, output: Any
) -> None:
    first, step = is_first_rank(), together if collective else nullcontext
    by_layer = {name: _pop_prefix(state, f"{name}.") for name in layers}
    with ExitStack() as stack:
        rest = {key: _unsharded(tensor) for key, tensor in untied(model, state).items()}
        with step():
            if first:
                writer = stack.enter_context(output)
                writer.add_rest(rest)
        for name, layer in layers.items():
            whole = _whole(layer, by_layer[name])
            with step():
                if first and whole:
                    writer.add(layer.stored_weights(name, whole))
        with step():
            stack.close()


def _pop_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def _unsharded(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else fetched(tensor)


def _whole(layer: RoutedExperts, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the first rank, a layer's state with the stacks of all experts."""
    experts = layer.placement.num_experts
    order = state.pop("placement").tolist() if "placement" in state else range(experts)
    state = {key: _unsharded(tensor) for key, tensor in state.items() if key != LAYER_KEY}
    for key in (
        key for key, tensor in state.items() if key.startswith(layer.experts_prefix) and len(tensor) != experts
    ):
        state[key] = _gather(layer, Placement(order, layer.world_size), state[key])
    return state


def _gather(layer: RoutedExperts, placement: Placement, mine: Tensor) -> Tensor:
    """Other replicas of the experts than the first rank's take no part."""
    ranks = ranks_of(layer.group)
    if dist.get_rank() != 0:
        if 0 in ranks and len(mine):
            dist.send(mine.contiguous(), 0, layer.group)
        return mine
    whole = mine.new_empty(placement.num_experts, *mine.shape[1:], device="cpu")
    for rank in range(layer.world_size):
        if ids := placement.experts_of(rank):
            part = mine if rank == layer.rank else mine.new_empty(len(ids), *mine.shape[1:])
            if rank != layer.rank:
                dist.recv(part, ranks[rank], layer.group)
            whole[ids] = part.cpu()
    return whole


def _upload(folder: Path, token: str | bool | None, repo_id: str | None = None, **options: Any) -> None:
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id or folder.name, private=options.get("private"), exist_ok=True).repo_id
    wanted = {name: options[name] for name in ("commit_message", "create_pr", "revision") if name in options}
    # The folder may hold a run's other files.
    ours = ["*.safetensors", "*.safetensors.index*.json", "*config.json", *(path.name for path in CODE)]
    hub.upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=ours, ignore_patterns="*/*", **wanted)


class WriteLog:
    """The first rank's latest saves, in the store, by which the other ranks wait for the one that they have joined.

    The first rank may also have saved alone, so a save is recognised by its folder and the number of optimizer steps.
    """

    KEY, LENGTH = "smartmoe/save_pretrained", 16
    NEXT_SAVE_SECONDS, OTHER_FOLDER_SECONDS = 1, 10
    _joined: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()

    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = os.path.realpath(folder), steps
        self.group: Any = dist.group.WORLD if rank_and_size()[1] > 1 else None

    def _read(self) -> list[dict[str, Any]]:
        store = self.group.get_group_store()
        return json.loads(store.get(self.KEY)) if store.check([self.KEY]) else []

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self.group is None:
            yield
            return
        store, log = self.group.get_group_store(), self._read()[-self.LENGTH :]
        log.append({"number": log[-1]["number"] + 1 if log else 1, "folder": self.folder, "steps": self.steps})
        store.set(self.KEY, json.dumps(log))
        try:
            yield
            log[-1]["error"] = None
        except BaseException as error:
            log[-1]["error"] = isinstance(error, ValueError), str(error) or repr(error)
            raise
        finally:
            store.set(self.KEY, json.dumps(log))

    def wait(self) -> str:
        """Returns the folder that the first rank has written."""
        ended_before = {save["number"] for save in self._read() if "error" in save}
        quiet_since, writing = time.monotonic(), False
        found: list[dict[str, Any]] = []

        def has_ended() -> bool:
            """A save that had ended before, or that went elsewhere, counts only if no better one follows."""
            nonlocal quiet_since, writing, found
            log = self._read()
            if writing := bool(log) and "error" not in log[-1]:
                quiet_since = time.monotonic()
            quiet, joined = time.monotonic() - quiet_since, self._joined.get(self.group, 0)
            saves = [
                save for save in log if "error" in save and save["number"] > joined and save["steps"] >= self.steps
            ]
            here = [save for save in saves if save["folder"] == self.folder]
            found = [save for save in here if save["number"] not in ended_before]
            found = found or (here if quiet > self.NEXT_SAVE_SECONDS else [])
            found = found or (saves if quiet > self.OTHER_FOLDER_SECONDS else [])
            return bool(found)

        def news() -> str:
            return "" if writing else f"rank {dist.get_rank()} is in save_pretrained, but rank 0, which writes, is not."

        if not wait_until(has_ended, timeout_of(self.group).total_seconds(), news):
            raise TimeoutError(news() or f"rank 0 has not finished saving to {self.folder}")
        self._joined[self.group] = found[0]["number"]
        if error := found[0]["error"]:
            raise (ValueError if error[0] else OSError)(f"rank 0 could not save: {error[1]}")
        return found[0]["folder"]
