"""Save an upcycled model as its *counterpart*, the MoE architecture of transformers that computes the same.

An upcycled Llama, for example, is a Mixtral. The saved config adds only `upcycled_from`, by which smartmoe turns the
folder back into the upcycled model.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig

from smartmoe.models.files import Checkpoint, some
from smartmoe.models.opening import stack
from smartmoe.models.upcycle import ROUTER

UP, DOWN = "experts.htoh4.weight", "experts.h4toh.weight"
HEADS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification")

# What a block's weights are called on disk. A name with {} is one expert's, and a gate comes before its up projection.
MIXTRAL = {
    ROUTER: ["block_sparse_moe.gate.weight"],
    UP: ["block_sparse_moe.experts.{}.w1.weight", "block_sparse_moe.experts.{}.w3.weight"],
    DOWN: ["block_sparse_moe.experts.{}.w2.weight"],
}
QWEN = {
    ROUTER: ["mlp.gate.weight"],
    UP: ["mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"],
    DOWN: ["mlp.experts.{}.down_proj.weight"],
}
GRANITE = {
    ROUTER: ["block_sparse_moe.router.layer.weight"],
    UP: ["block_sparse_moe.input_linear.weight"],
    DOWN: ["block_sparse_moe.output_linear.weight"],
}
# Qwen2-MoE always has a shared expert, so it gets one with no hidden units. -1 stands for the model's width.
EMPTY_SHARED_EXPERT = {
    "mlp.shared_expert.gate_proj.weight": (0, -1),
    "mlp.shared_expert.up_proj.weight": (0, -1),
    "mlp.shared_expert.down_proj.weight": (-1, 0),
    "mlp.shared_expert_gate.weight": (1, -1),
}


@dataclass
class Counterpart:
    model_type: str
    names: dict[str, list[str]]
    count: str  # the config's entry for the number of experts
    fixed: dict[str, Any] = field(default_factory=dict)  # entries that make it compute as smartmoe's layers do
    lacks: tuple[str, ...] = ()  # the dense model's options that it has no equal for

    def entries(self, settings: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
        """What its config adds to the dense model's `settings`."""
        entries = self.fixed | {self.count: recipe["num_experts"], "num_experts_per_tok": recipe["top_k"]}
        if hasattr(CONFIG_MAPPING[self.model_type], "mlp_only_layers"):
            dense = sorted(set(range(settings["num_hidden_layers"])) - set(recipe["layers"]))
            entries |= {"mlp_only_layers": dense, "moe_intermediate_size": settings["intermediate_size"]}
        return entries

    def saved(self, state: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The weights of upcycled layers, as it has them on disk."""
        for key, tensor in state.items():
            block, _, weight = key.rpartition("mlp.")
            for name, part in zip(self.names[weight], tensor.chunk(len(self.names[weight]), 1)):
                pieces = (each.clone() for each in part) if "{}" in name else [part]
                yield from ((block + name.format(expert), piece) for expert, piece in enumerate(pieces))
            if weight == ROUTER and "shared_expert_intermediate_size" in self.fixed:
                for name, shape in EMPTY_SHARED_EXPERT.items():
                    yield block + name, tensor.new_zeros([tensor.shape[1] if size < 0 else size for size in shape])


_QWEN = {"norm_topk_prob": True, "decoder_sparse_step": 1}
_QWEN2 = _QWEN | {"qkv_bias": True, "shared_expert_intermediate_size": 0}
_LLAMA_ONLY = ("attention_bias", "mlp_bias", "sliding_window")  # the last is left over in some configs, and ignored
COUNTERPARTS = {
    "llama": Counterpart("mixtral", MIXTRAL, "num_local_experts", {"sliding_window": None}, _LLAMA_ONLY),
    "mistral": Counterpart("mixtral", MIXTRAL, "num_local_experts"),
    "qwen2": Counterpart("qwen2_moe", QWEN, "num_experts", _QWEN2, ("use_sliding_window",)),
    "qwen3": Counterpart("qwen3_moe", QWEN, "num_experts", _QWEN, ("use_sliding_window",)),
    "olmo2": Counterpart("flex_olmo", QWEN, "num_experts", {"norm_topk_prob": True}),
    "granite": Counterpart("granitemoe", GRANITE, "num_local_experts", {}, ("mlp_bias",)),
}


def as_counterpart(settings: dict[str, Any]) -> tuple[Counterpart, dict[str, Any]] | None:
    """For an upcycled model's config, its counterpart and the config of that, if there is an exact one."""
    family, recipe = settings["model_type"], settings["upcycled"]
    if not (counterpart := COUNTERPARTS.get(family)) or recipe["parts"] or any(map(settings.get, counterpart.lacks)):
        return None
    entries, architecture = counterpart.entries(settings, recipe), _same_head(settings, counterpart.model_type)
    if (
        not architecture
        or len(recipe["layers"]) + len(entries.get("mlp_only_layers", [])) != settings["num_hidden_layers"]
    ):
        return None
    entries |= {"model_type": counterpart.model_type, "architectures": [architecture], "upcycled_from": family}
    theirs = _without(settings, "upcycled", "auto_map") | entries
    if isinstance(weight := theirs.get("router_aux_loss_coef"), int):
        theirs["router_aux_loss_coef"] = float(weight)
    try:
        AutoConfig.for_model(**deepcopy(theirs))
    except StrictDataclassError:  # a value that only the dense model's config allows
        return None
    return counterpart, theirs


def restore_upcycled(checkpoint: Checkpoint) -> None:
    """Undo all that. A folder that has since become another model, such as by an edit, stays a Hugging Face MoE."""
    config, tensors = checkpoint.config, checkpoint.tensors
    family = vars(config).pop("upcycled_from", None)
    if family not in COUNTERPARTS or any(key.endswith(".experts.down_proj") for key in tensors):
        return
    counterpart, settings = COUNTERPARTS[family], config.to_diff_dict()
    count, width, hidden = getattr(config, counterpart.count), config.hidden_size, config.intermediate_size
    layers = sorted(set(range(config.num_hidden_layers)) - set(settings.get("mlp_only_layers", [])))
    recipe = {"num_experts": count, "top_k": config.num_experts_per_tok, "layers": layers, "parts": None}
    entries, architecture = counterpart.entries(settings, recipe), _same_head(settings, family)
    differs = any(getattr(config, key) != value for key, value in entries.items())
    if differs or not architecture or any(map(settings.get, (*counterpart.lacks, "router_jitter_noise"))):
        return
    dense = _without(settings, *entries, "num_local_experts", "router_jitter_noise", "model_type", "architectures")
    checkpoint.config = AutoConfig.for_model(family, **dense, architectures=[architecture], upcycled=recipe)

    shapes = {UP: torch.Size([count, 2 * hidden, width]), DOWN: torch.Size([count, width, hidden])}
    for block in (f"{'' if architecture.endswith('Model') else 'model.'}layers.{number}." for number in layers):
        for weight, names in counterpart.names.items():
            if "{}" in names[0]:
                keys = [[block + name.format(expert) for expert in range(count)] for name in names]
                if missing := {key for part in keys for key in part} - tensors.keys():
                    raise ValueError(f"the checkpoint lacks {some(missing)}")
                tensors[f"{block}mlp.{weight}"] = stack(tensors, keys, shapes[weight])
            elif block + names[0] in tensors:
                tensors[f"{block}mlp.{weight}"] = tensors.pop(block + names[0])
        for name in EMPTY_SHARED_EXPERT:
            tensors.pop(block + name, None)


def saved_parts(layer: str, num_experts: int) -> Iterator[tuple[str, str | None, int | None, int, int]]:
    """Each key that some counterpart has on disk for the layer of this name, and where it belongs.

    That is the layer's weight, or None if it has no use; the expert, or None for all; and which part of how many.
    """
    block = layer.removesuffix("mlp")
    yield from ((block + name, None, None, 0, 1) for name in EMPTY_SHARED_EXPERT)
    for weight, names in (*MIXTRAL.items(), *QWEN.items(), *GRANITE.items()):
        for part, name in enumerate(names):
            for expert in range(num_experts) if "{}" in name else [None]:
                yield block + name.format(expert), weight, expert, part, len(names)


def _same_head(settings: dict[str, Any], model_type: str) -> str | None:
    """The name of the class of `model_type` with the head of the config's architecture, if transformers has one."""
    ours, theirs = (
        CONFIG_MAPPING[each].__name__.removesuffix("Config") for each in (settings["model_type"], model_type)
    )
    heads = [head for head in HEADS if settings.get("architectures") == [ours + head]]
    return next((theirs + head for head in heads if hasattr(transformers, theirs + head)), None)


def _without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
