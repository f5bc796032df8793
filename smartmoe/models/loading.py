"""Load a model with its experts spread over ranks, or spread the MLPs of one that is already in memory."""

import atexit
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from smartmoe.dispatch.settings import Settings
from smartmoe.groups import backend_of, is_first_rank
from smartmoe.launch import launched
from smartmoe.layers.padding import follow_attention_mask
from smartmoe.models.balance import balance_through_outputs, declare_moe
from smartmoe.models.files import Checkpoint
from smartmoe.models.folders import open_checkpoint
from smartmoe.models.megatron_gpt import MegatronGPTConfig
from smartmoe.models.mlp_parts import MLPParts
from smartmoe.models.opening import open_model
from smartmoe.models.resuming import accept_counterparts_names, accept_saved_names
from smartmoe.models.routers import watch_routers
from smartmoe.models.upcycle import Recipe, share_routers
from smartmoe.parallel.experts import spread_layers
from smartmoe.parallel.state.share import serve
from smartmoe.routed import routed_layers
from smartmoe.transport.together import together

M = TypeVar("M", bound=nn.Module)


def replace_mlps(
    model: M,
    num_experts: int,
    *,
    top_k: int | None = None,
    layers: Iterable[int] | None = None,
    parts: MLPParts | None = None,
    world_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    **settings: Any,
) -> M:
    """Turn the model's MLPs, in place, into MoE layers that start with the same outputs. All ranks call it.

    num_experts: of each layer, over all ranks. top_k: experts a token, by default 2.
    layers: which of the model's MLPs, counted from 0; by default all.
    parts: the names of an MLP's parts, for an architecture that is not recognised.
    world_size, group: the ranks that share one set of experts; by default all.
    settings: those of `RoutedExperts`, such as `same_tokens` and `overlap`.
    """
    recipe = Recipe.make(num_experts, top_k, layers, parts)
    layer = spread(world_size, group) | settings
    with on_each_rank(layer):
        sites = recipe.sites(model)
        while sites:  # a finished site lets go of its dense weights
            site = sites.pop(0)
            site.install(model, {**site.replaced()}, site.mlp.like.device, **layer)
    share_routers(model)
    follow_attention_masks(model)
    balance_through_outputs(model)
    accept_counterparts_names(model)
    return served(model)


def from_pretrained(
    name_or_folder: str | os.PathLike[str] | Checkpoint,
    dtype: torch.dtype | str | None = None,
    *,
    device: torch.device | str | None = None,
    model_class: Any = None,
    variant: str | None = None,
    num_experts: int | None = None,
    top_k: int | None = None,
    layers: Iterable[int] | None = None,
    parts: MLPParts | None = None,
    world_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a Hugging Face model, a Megatron-DeepSpeed checkpoint or a saved model. All ranks call it.

    Each rank reads only its own experts or, of a dense model, its own slice of each MLP.

    dtype: by default the checkpoint's. device: by default the current GPU under NCCL, and else the CPU.
    model_class: such as `AutoModelForSequenceClassification`; by default the checkpoint's.
    variant: the one that `save_pretrained` was given, if any.
    num_experts, top_k, layers, parts, world_size, group: as for `replace_mlps`; `num_experts` upcycles a dense model.
    options: settings of `RoutedExperts`, and changes to the model's config, such as `num_labels`.
    """
    if num_experts is None and (top_k is not None or layers is not None):
        raise ValueError("top_k and layers say how to upcycle a dense model, so they need num_experts")
    recipe = None if num_experts is None else Recipe.make(num_experts, top_k, layers, parts)
    settings = {key: options.pop(key) for key in Settings.__slots__ if key in options}
    layer = spread(world_size, group) | settings
    on_gpu = dist.is_initialized() and backend_of(group, "cuda") == "nccl"
    device = torch.device(device or (f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu"))
    with on_each_rank(layer):
        checkpoint = (
            name_or_folder if isinstance(name_or_folder, Checkpoint) else open_checkpoint(name_or_folder, variant)
        )
        if recipe or hasattr(checkpoint.config, "upcycled") or isinstance(checkpoint.config, MegatronGPTConfig):
            declare_moe(checkpoint.config.get_text_config())
        update_config(checkpoint.config, options)
        split = layer["world_size"] > 1
        opened = open_model(checkpoint, dtype, model_class=model_class, recipe=recipe, parts=parts, split=split)
        for site in logging.tqdm(opened.sites, "Loading experts", disable=not (opened.sites and is_first_rank())):
            site.install(opened.model, opened.weights, device, **layer)
        opened.model.to(device)
    if recipe:
        share_routers(opened.model)
    follow_attention_masks(opened.model)
    watch_routers(opened.model)
    balance_through_outputs(opened.model)
    accept_saved_names(opened.model)
    accept_counterparts_names(opened.model)
    return served(opened.model)


def served(model: M) -> M:
    """Let the first rank read the others' experts, so that it can call `save_pretrained` alone."""
    for layer in spread_layers(model):
        serve(layer)
    return model


def follow_attention_masks(model: nn.Module) -> None:
    """Each layer follows the innermost transformers model round it, since an encoder and a decoder have a mask each."""
    models = [
        (f"{name}.".lstrip("."), each) for name, each in model.named_modules() if isinstance(each, PreTrainedModel)
    ]
    for name, _ in routed_layers(model):
        if enclosing := [each for prefix, each in models if name.startswith(prefix)]:
            follow_attention_mask(enclosing[-1])


def spread(world_size: int | None, group: dist.ProcessGroup | None) -> dict[str, Any]:
    """The arguments that spread a layer over `group`, or over `world_size` neighbouring ranks, or over all."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and world_size != 1:
        job = ExitStack()
        job.enter_context(launched())
        atexit.register(job.close)
    ranks = dist.get_world_size(group) if dist.is_initialized() else 1
    if world_size is None or world_size == ranks:
        return {"group": group, "world_size": ranks}
    if world_size < 1 or group is not None:
        raise ValueError(f"world_size={world_size} does not fit a group of {ranks}")
    if ranks % world_size:
        raise ValueError(
            f"world_size={world_size} needs {world_size} ranks or a multiple, but this job has {ranks}; "
            f"launch it with: torchrun --nproc-per-node {world_size} YOUR_SCRIPT.py"
        )
    return {"group": dist.new_subgroups(world_size)[0] if world_size > 1 else None, "world_size": world_size}


def on_each_rank(layer: dict[str, Any]) -> AbstractContextManager[Any]:
    """A block whose errors reach all the ranks that `spread` chose."""
    return together(layer["group"]) if layer["world_size"] > 1 else nullcontext()


def update_config(config: PreTrainedConfig, changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        name = f"_{key}" if key == "attn_implementation" else key
        if not hasattr(config, name):
            raise TypeError(f"{key} is neither an argument of from_pretrained nor an entry of {type(config).__name__}")
        setattr(config, name, value)
