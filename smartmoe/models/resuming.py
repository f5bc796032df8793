"""Lets a model's `load_state_dict` take the weights under the names that a saved folder has.

`Trainer` resumes, and loads its best model, by passing a folder's files to `load_state_dict` one at a time, with
`strict=False`. It would skip every weight that has another name on disk, and so most families' experts.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from smartmoe.models.counterparts import saved_parts
from smartmoe.models.files import check_shape
from smartmoe.models.hf_experts import TransformersExperts
from smartmoe.models.opening import NUMBERED, stacks_experts
from smartmoe.models.split import SplitMLP
from smartmoe.models.upcycle import UpcycledMLP
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import is_sharded


def accept_saved_names(model: PreTrainedModel) -> None:
    model.register_load_state_dict_pre_hook(_before_loading)


def accept_counterparts_names(model: nn.Module) -> None:
    """An upcycled model may be saved as one of transformers' MoE models. `model` may be only a part of it."""
    if any(isinstance(layer, UpcycledMLP) for layer in model.modules()):
        model.register_load_state_dict_pre_hook(_before_loading_upcycled)


class Shares:
    """What the model will load instead. A stack starts as a copy of this rank's, since a file may hold only a part."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.state: dict[str, Tensor] = {}

    def stack(self, layer_name: str, layer: RoutedExperts, name: str) -> Tensor:
        if (key := f"{layer_name}.{name}") not in self.state:
            if is_sharded(weight := layer.get_parameter(name)):
                raise ValueError(f"{key} is sharded by FSDP2, so load a saved folder before you shard the model")
            self.state[key] = weight.detach().clone()
            self.state[f"{layer_name}.placement"] = torch.tensor(layer.placement.order, device="cpu")
        return self.state[key]


@torch.no_grad()
def _before_loading(model: PreTrainedModel, state: dict[str, Any], prefix: str, *_: object) -> None:
    known = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    given = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
    foreign, shares = {key: tensor for key, tensor in given.items() if key not in known}, Shares(model)
    for key in [*_take_dense_mlps(given, shares, known), *_take_converted(foreign, shares, known)]:
        del state[prefix + key]
    state.update({prefix + key: tensor for key, tensor in shares.state.items()})


@torch.no_grad()
def _before_loading_upcycled(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    shares = Shares(model)
    for name, layer in routed_layers(model):
        mine = layer.placement.experts_of(layer.rank)
        for key, weight, expert, part, parts in saved_parts(prefix + name, layer.placement.num_experts):
            if not isinstance(layer, UpcycledMLP) or (tensor := state.pop(key, None)) is None or weight is None:
                continue
            if expert is None:
                shares.state[f"{name}.{weight}"] = tensor
                continue
            rows = shares.stack(name, layer, weight).chunk(parts, 1)[part]
            check_shape(key, tensor, rows.shape[1:])
            if expert in mine:
                rows[mine.index(expert)] = tensor
    state.update({prefix + key: tensor for key, tensor in shares.state.items()})


def _take_dense_mlps(given: dict[str, Tensor], shares: Shares, known: dict[str, Tensor]) -> Iterator[str]:
    """Yields the keys that it has used."""
    for name, layer in routed_layers(shares.model):
        if not isinstance(layer, SplitMLP):
            continue
        parts, mine = layer.parts, layer.placement.experts_of(layer.rank)
        for path in dict.fromkeys([*parts.inputs, parts.down]):
            for kind in "weight", "bias":
                if (key := f"{parts.owner(name)}{path}.{kind}") not in given:
                    continue
                if key in known and known[key].shape == given[key].shape and f"{name}.weight" not in given:
                    continue  # the layer's own bias, which is the second linear's under the first one's name
                tensor = given[key].t() if layer.transposed else given[key]
                if path == parts.down and kind == "bias":
                    shares.state[f"{name}.bias"] = tensor
                elif path == parts.down:
                    check_shape(key, tensor, (len(tensor), layer.hidden))
                    for row, piece in zip(shares.stack(name, layer, "experts.h4toh.weight"), mine):
                        row.copy_(layer.cut([tensor], True, piece))
                else:
                    check_shape(key, tensor, (layer.hidden * (1 + parts.fused), *tensor.shape[1:]))
                    for row, piece in zip(shares.stack(name, layer, f"experts.htoh4.{kind}"), mine):
                        rows = layer.cut(list(tensor.chunk(1 + parts.fused)), False, piece)
                        row.narrow(0, parts.inputs.index(path) * layer.piece, len(rows)).copy_(rows)
                yield key


def _take_converted(given: dict[str, Tensor], shares: Shares, known: dict[str, Tensor]) -> Iterator[str]:
    """The same for the weights that transformers renames or converts as it opens a folder."""
    model, transforms = shares.model, get_model_conversion_mapping(shares.model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    others: dict[str, Any] = {}
    for key, tensor in given.items():
        name, pattern = rename_source_key(key, renamings, converters)
        if name not in known:
            continue
        layer_name, _, weight = name.rpartition(".")
        layer, number = model.get_submodule(layer_name), NUMBERED.fullmatch(key)
        if pattern is None:
            shares.state[name] = tensor
        elif isinstance(layer, TransformersExperts) and number and stacks_experts(converter_of[pattern]):
            if (expert := int(number[2])) >= layer.placement.num_experts:
                continue
            sources, mine = converter_of[pattern].source_patterns, layer.placement.experts_of(layer.rank)
            part = shares.stack(layer_name, layer, weight).chunk(len(sources), 1)[sources.index(pattern)]
            check_shape(key, tensor, part.shape[1:])
            if expert in mine:
                part[mine.index(expert)] = tensor
        else:
            others.setdefault(name, deepcopy(converter_of[pattern])).add_tensor(name, key, pattern, tensor)
        yield key
    for name, converter in others.items():
        for target, value in converter.convert(name, model=model, config=model.config).items():
            shares.state[target] = value[0] if isinstance(value, list) else value


def load_sharded_checkpoint(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Reports the keys that no file has filled and those that were of no use, as the loads themselves found them."""
    if not any(routed_layers(model)):
        return original(model, *args, **kwargs)
    loads: list[Any] = []
    with model.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)):
        by_name = original(model, *args, **kwargs)
    missing = set(by_name.missing_keys).intersection(*(load.missing_keys for load in loads))
    return type(by_name)(sorted(missing), sorted(key for load in loads for key in load.unexpected_keys))
