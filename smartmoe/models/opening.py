"""Turn a checkpoint into a transformers model that lacks only the weights that will be spread over ranks.

Those weights are taken out of the checkpoint, still unread, and transformers loads the rest.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.utils import logging

from smartmoe.groups import is_first_rank
from smartmoe.models.files import Checkpoint, Lazy, Stored, check_shape, reading, some
from smartmoe.models.hf_experts import expert_sites
from smartmoe.models.llama4 import llama4_sites
from smartmoe.models.megatron_gpt import MegatronGPT, MegatronGPTConfig
from smartmoe.models.mlp_parts import MLPParts
from smartmoe.models.mlps import find_mlps
from smartmoe.models.split import SplitSite
from smartmoe.models.stacks import Site, join
from smartmoe.models.upcycle import Recipe

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
WEIGHTS = (".weight", "_proj", "_blocks")
NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclass
class Opened:
    model: PreTrainedModel
    sites: Sequence[Site]
    weights: dict[str, Stored]  # what the sites need, still unread


def open_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype | str | None,
    *,
    model_class: Any = None,
    recipe: Recipe | None = None,
    parts: MLPParts | None = None,
    split: bool = False,
) -> Opened:
    """`recipe` upcycles a dense model; failing that, `split` cuts its MLPs."""
    skeleton = build_skeleton(checkpoint, dtype, model_class)
    saved: dict[str, Tensor] = {}
    sites: Sequence[Site]
    if settings := getattr(skeleton.config, "upcycled", None):
        if recipe:
            raise ValueError(f"{checkpoint.folder} is upcycled already; load it without num_experts")
        with reading(checkpoint.folder / "config.json"):
            sites = upcycled = Recipe.make(**settings).sites(skeleton)
        saved = {name: shape for site in upcycled for name, shape in site.saved().items()}
    elif recipe:
        sites = recipe.sites(skeleton)
    else:
        sites = expert_sites(skeleton) or llama4_sites(skeleton)
        if split and not sites:
            sites = [SplitSite(mlp) for mlp in find_mlps(skeleton, parts)]
    replaced = {name: shape for site in sites for name, shape in site.replaced().items()}
    weights = take_weights(checkpoint.tensors, skeleton, saved or replaced)
    if missing := saved.keys() - weights.keys():
        raise ValueError(f"the checkpoint lacks {some(missing)}")
    with quiet_unless_first():
        model = load_rest(skeleton, checkpoint.tensors, replaced if saved else weights, new_head=bool(model_class))
    checkpoint.tensors.clear()
    converted = [] if saved else [name for name in replaced if name not in weights]
    weights |= {name: model.get_parameter(name).detach() for name in converted}
    # Transformers saves by undoing the conversions that it recorded, or with no record all that it knows. Unusual ones
    # may need several layers' experts at once, so those models are saved as they are in memory.
    model._weight_conversions = [] if converted else None  # type: ignore[assignment]
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    if (path := checkpoint.folder / "generation_config.json").exists() and model.can_generate():
        with reading(path):
            model.generation_config = GenerationConfig.from_pretrained(checkpoint.folder)
    return Opened(model, sites, weights)


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype | str | None, model_class: Any) -> PreTrainedModel:
    """The model on the meta device, for its names and shapes."""
    config = checkpoint.config
    if dtype in (None, "auto"):
        stored = (t.dtype for t in checkpoint.tensors.values() if isinstance(t, Tensor) and t.ndim > 1)
        dtype = config.dtype or next((found for found in stored if found in DTYPES.values()), torch.float32)
    chosen = DTYPES.get(str(dtype).removeprefix("torch."))
    if chosen is None:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype}")
    with reading(checkpoint.folder), torch.device("meta"):
        model_class = class_for(config, model_class)
        skeleton = model_class.from_config(config) if hasattr(model_class, "from_config") else model_class(config)
    skeleton.config.dtype = chosen
    return skeleton.to(chosen)


def class_for(config: PreTrainedConfig, asked: Any = None) -> Any:
    if isinstance(config, MegatronGPTConfig) and asked in (None, AutoModelForCausalLM):
        return MegatronGPT
    named = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return asked or (named if isinstance(named, type) and issubclass(named, PreTrainedModel) else AutoModelForCausalLM)


def take_weights(tensors: dict[str, Stored], skeleton: PreTrainedModel, wanted: dict[str, Tensor]) -> dict[str, Stored]:
    """Remove from `tensors` what makes up the `wanted` meta tensors, and return it under their names, still unread.

    Weights that need a conversion other than stacking experts are left for transformers.
    """
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.itemsize == 1 and tensor.dtype != torch.bool and key.endswith(WEIGHTS):
            raise ValueError(f"{key} is quantised ({tensor.dtype}), but the config does not say how")
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    known = skeleton.state_dict() | wanted
    keys: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in tensors:
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], skeleton.base_model_prefix, known)
        if name in wanted:
            keys[name][pattern].append(key)

    taken: dict[str, Stored] = {}
    for name, by_pattern in keys.items():
        converter = next((c for c in converters if by_pattern.keys() & set(c.source_patterns)), None)
        if converter is None:
            key = by_pattern[None][0]
            check_shape(key, tensors[key], wanted[name].shape)
            taken[name] = tensors.pop(key)
        elif stacks_experts(converter):
            if absent := [pattern for pattern in converter.source_patterns if pattern not in by_pattern]:
                raise ValueError(f"the checkpoint lacks {some(absent)} for {name}")
            taken[name] = stack(tensors, [by_pattern[p] for p in converter.source_patterns], wanted[name].shape)
    return taken


def stacks_experts(converter: WeightConverter) -> bool:
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    usual = [(MergeModulelist, 0), (Concatenate, 1)]
    return steps in (usual, usual[:1]) and len(converter.target_patterns) == 1


def stack(tensors: dict[str, Stored], parts: list[list[str]], shape: torch.Size) -> Lazy:
    """`parts` has the keys of each expert's gate, then those of each expert's up projection; or just one such list."""
    experts, rows, *rest = shape
    columns = []
    for keys in parts:
        expected = [NUMBERED.sub(rf"\g<1>{expert}\g<3>", keys[0]) for expert in range(experts)]
        if missing := set(expected) - set(keys):
            raise ValueError(f"the checkpoint lacks {some(missing)}")
        if unused := set(keys) - set(expected):
            raise ValueError(f"the checkpoint has more than its config's {experts} experts: {some(unused)}")
        for key in keys:
            check_shape(key, tensors[key], (rows // len(parts), *rest))
        columns.append([tensors.pop(key) for key in expected])
    return Lazy(tuple(shape), lambda expert: join(column[expert][...] for column in columns))


def load_rest(
    skeleton: PreTrainedModel, tensors: dict[str, Stored], skip: Iterable[str], new_head: bool
) -> PreTrainedModel:
    """Have transformers load all but the parameters in `skip`, which get a shape and no memory."""
    shapes = skeleton.state_dict()
    state = {key: t if isinstance(t, Tensor) else t[...].to(skeleton.config.dtype) for key, t in tensors.items()}
    for copy, source in skeleton.all_tied_weights_keys.items():  # or it would be converted, and held, twice
        if copy in state and source in state and torch.equal(state[copy], state[source]):
            del state[copy]
    state |= {name: torch.zeros((), dtype=shapes[name].dtype).expand(shapes[name].shape) for name in skip}
    model_class: Any = type(skeleton)
    model, report = model_class.from_pretrained(
        None,
        config=skeleton.config,
        state_dict=state,
        dtype=skeleton.config.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # for a message that names them
    )
    check_report(report, new_head)
    if isinstance(model, MegatronGPT) and report["unexpected_keys"]:  # the only sign of many a fork's additions
        raise ValueError(f"this variant of Megatron's GPT is not supported: it has {some(report['unexpected_keys'])}")
    return model


def check_report(report: dict[str, Any], new_head: bool) -> None:
    """Transformers only warns of weights that it made up. That is right for a new head, and for nothing else."""

    def matters(name: str) -> bool:
        return not new_head or bool(NUMBERED.fullmatch(name)) or "embed" in name

    for name, found, shape in sorted(report["mismatched_keys"]):
        check_shape(name, torch.empty(found, device="meta"), shape)
    if missing := [name for name in report["missing_keys"] if matters(name)]:
        raise ValueError(f"the checkpoint lacks {some(missing)}")


@contextmanager
def quiet_unless_first() -> Iterator[None]:
    """One progress bar and one report, rather than one of each a rank."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    if not is_first_rank():
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars and not is_first_rank():
            logging.enable_progress_bar()
