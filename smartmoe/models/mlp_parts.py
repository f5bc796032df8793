"""Recognise an MLP by the names of its parts. Saved folders get a copy of this file, so it cannot use smartmoe."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class MLPParts:
    """The dotted paths from a module to the parts of its MLP: `down(activation(up(x)))`.

    With `gate`, that module must be the MLP alone: `down(activation(gate(x)) * up(x))`.
    If one linear gives both halves, the gate's first, name it as `gate` and as `up`.
    """

    up: str
    activation: str
    down: str
    gate: str | None = None

    @property
    def inputs(self) -> list[str]:
        return [self.gate, self.up] if self.gate else [self.up]

    @property
    def fused(self) -> bool:
        return self.gate == self.up

    def owner(self, layer: str) -> str:
        """The prefix of the parts' names, given the name of the layer that replaced them."""
        return f"{layer}." if self.gate else layer.removesuffix(self.up)


KNOWN_PARTS = (
    MLPParts("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"),  # BERT, RoBERTa
    MLPParts("c_fc", "act", "c_proj"),  # GPT-2
    MLPParts("fc1", "activation_fn", "fc2"),  # OPT
    MLPParts("dense_h_to_4h", "gelu_impl", "dense_4h_to_h"),  # BLOOM
    MLPParts("dense_h_to_4h", "act", "dense_4h_to_h"),  # GPT-NeoX, Megatron
    MLPParts("up_proj", "act_fn", "down_proj", gate="gate_proj"),  # Llama, Mistral, Qwen, Gemma
    MLPParts("gate_up_proj", "activation_fn", "down_proj", gate="gate_up_proj"),  # Phi-3, GLM
)


def matching_parts(name: str, module: nn.Module, parts: MLPParts | None) -> MLPParts | None:
    """A gated MLP is replaced whole, so it cannot be the model itself."""
    candidates = [parts] if parts else KNOWN_PARTS
    return next((each for each in candidates if has_parts(module, each) and (name or not each.gate)), None)


def has_parts(module: nn.Module, parts: MLPParts) -> bool:
    try:
        activation, *linears = attrgetter(parts.activation, parts.down, *parts.inputs)(module)
    except AttributeError:
        return False
    return callable(activation) and all(isinstance(linear, nn.Linear | Conv1D) for linear in linears)


def set_path(module: nn.Module, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    setattr(module.get_submodule(parent), name, value)
