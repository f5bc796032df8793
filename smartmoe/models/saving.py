"""Gather a spread model and save it. The first rank writes, and holds one layer's experts at a time."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from smartmoe.models.ranks import is_first_rank, roll_call
from smartmoe.models.stacks import ModelExperts
from smartmoe.models.upcycle import Recipe
from smartmoe.models.writer import untied, writing
from smartmoe.parallel.groups import ranks_of
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import is_sharded
from smartmoe.transport.together import together

ALONE = (
    "All ranks must call save_pretrained, since each has its own experts: do not put it under `if rank == 0`. "
    "Transformers' Trainer does that, so it cannot save on several ranks"
)


@torch.no_grad()
def save_pretrained(
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,  # the first rank writes, whatever this says
    state_dict: dict[str, Tensor] | None = None,
    *,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = True,  # transformers also accepts and ignores these two
    save_function: Any = None,
) -> None:
    """Save the whole model. All ranks call it, and it returns when the folder is complete."""
    layers = stacked_layers(model)
    step: Any = nullcontext
    if any(layer.world_size > 1 for layer in layers.values()):
        roll_call("save_pretrained", ALONE)
        step = together
    if recipe := Recipe.of(model):
        model.config.upcycled = asdict(recipe)
    state = dict(state_dict or model.state_dict())
    spread = {name: pop_prefix(state, f"{name}.") for name in layers}
    with ExitStack() as stack:
        rest = {key: unsharded(tensor) for key, tensor in untied(model, state).items()}
        with step(None):
            if is_first_rank():
                writer = stack.enter_context(writing(model, Path(save_directory), max_shard_size=max_shard_size))
                writer.add_rest(rest)
        for name, layer in layers.items():
            whole = {key: gather(layer, key, unsharded(t)) for key, t in spread[name].items() if key != "placement"}
            with step(None):
                if is_first_rank():
                    writer.add(layer.stored_weights(name, whole))
        with step(None):
            stack.close()


def stacked_layers(model: PreTrainedModel) -> dict[str, ModelExperts]:
    for name, layer in routed_layers(model):
        if not isinstance(layer, ModelExperts) and layer.world_size > 1:
            raise ValueError(f"save_pretrained cannot gather the experts of {name}; use smartmoe.save_checkpoint")
    return {name: layer for name, layer in routed_layers(model) if isinstance(layer, ModelExperts)}


def pop_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def unsharded(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def gather(layer: RoutedExperts, key: str, mine: Tensor) -> Tensor:
    """On the first rank, the stack of all experts by global id. Other replicas of the experts take no part."""
    ranks = ranks_of(layer.group) if layer.world_size > 1 else []
    if not key.startswith("experts.") or (ranks and 0 not in ranks):
        return mine
    if not is_first_rank():
        if ranks and len(mine):
            dist.send(mine.contiguous(), 0, layer.group)
        return mine
    whole = mine.new_empty(layer.placement.num_experts, *mine.shape[1:], device="cpu")
    for rank in range(layer.world_size):
        if ids := list(layer.placement.experts_of(rank)):
            part = mine if rank == layer.rank else mine.new_empty(len(ids), *mine.shape[1:])
            if rank != layer.rank:
                dist.recv(part, ranks[rank], layer.group)
            whole[ids] = part.cpu()
    return whole
