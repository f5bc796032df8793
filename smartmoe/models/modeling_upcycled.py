"""A transformers model whose MLPs smartmoe has turned into mixtures of experts, in plain PyTorch.

Saved folders get a copy of this file, for `trust_remote_code=True`, so it cannot use smartmoe. It has a subclass of
each of transformers' models and configs, such as `UpcycledGPT2LMHeadModel`, which is made when it is first asked for.
"""

import os
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .mlp_parts import MLPParts, matching_parts, set_path

PREFIX = "Upcycled"
# Without this code, transformers would open the dense model with random MLPs. So the config names a missing file.
REFUSAL = {"transformers_weights": "use-trust_remote_code-or-smartmoe-for-this-upcycled-model.safetensors"}


class Router(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Returns each expert's score, computed in at least float32."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.to(dtype), self.weight.to(dtype)).softmax(-1)


class StackedLinear(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs).normal_(std=0.02))
        self.bias = nn.Parameter(torch.zeros(experts, outputs)) if bias else None

    def forward(self, x: Tensor, expert: int) -> Tensor:
        return F.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])


class MixtureOfExperts(nn.Module):
    """Each token goes to its `top_k` best experts, whose scores are scaled to add up to 1."""

    def __init__(self, mlp: nn.Module, parts: MLPParts, num_experts: int, top_k: int) -> None:
        super().__init__()
        up, down, self.activation = attrgetter(parts.up, parts.down, parts.activation)(mlp)
        width, hidden = (down.weight.T if isinstance(down, Conv1D) else down.weight).shape
        # In this mode BLOOM reads the second linear's weight itself, and never adds its bias.
        skips_bias = getattr(mlp, "slow_but_exact", False) and getattr(mlp, "pretraining_tp", 1) > 1
        first = StackedLinear(num_experts, width, hidden * len(parts.inputs), up.bias is not None)
        second = StackedLinear(num_experts, hidden, width, down.bias is not None and not skips_bias)
        self.gate = nn.ModuleDict({"gate": Router(width, num_experts, bias=False)})
        self.experts = nn.ModuleDict({"htoh4": first, "h4toh": second})
        self.top_k, self.gated = top_k, bool(parts.gate)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        scores, ids = self.gate["gate"](rows).topk(self.top_k)
        # A lone score divided by itself would teach the router nothing.
        scores = scores / (scores.sum(-1, keepdim=True) if self.top_k > 1 else scores.detach())
        output = torch.zeros_like(rows, dtype=scores.dtype)
        for expert in ids.unique().tolist():
            tokens, choices = torch.where(ids == expert)
            hidden = self.experts["htoh4"](rows[tokens], expert)
            gate, up = hidden.chunk(2, -1) if self.gated else (hidden, 1)
            result = self.experts["h4toh"](self.activation(gate) * up, expert)
            output.index_add_(0, tokens, result * scores[tokens, choices, None])
        return output.to(x.dtype).view(x.shape)


def upcycle(model: nn.Module, num_experts: int, top_k: int, layers: list[int], parts: dict[str, str] | None) -> None:
    """A mixture takes the place of an MLP's first linear or, if the MLP is gated, of the whole module."""
    given = MLPParts(**parts) if parts else None
    mlps = [(name, mlp, found) for name, mlp in model.named_modules() if (found := matching_parts(name, mlp, given))]
    for name, mlp, found in (mlps[number] for number in layers):
        mixture = MixtureOfExperts(mlp, found, num_experts, top_k)
        if found.gate:
            set_path(model, name, mixture)
            continue
        for path, module in (found.up, mixture), (found.activation, nn.Identity()), (found.down, nn.Identity()):
            set_path(mlp, path, module)
        if hasattr(mlp, "slow_but_exact"):
            mlp.slow_but_exact = False


def config_class(dense: Any) -> type:
    class Config(dense):
        @classmethod
        def from_dict(cls, settings: dict[str, Any], **kwargs: Any) -> Any:
            settings = dict(settings)
            settings["transformers_weights"] = settings.pop("smartmoe_weights", None)  # set only during a save
            return super().from_dict(settings, **kwargs)

        def to_dict(self) -> dict[str, Any]:
            return super().to_dict() | REFUSAL

    return Config


def model_class(dense: Any) -> type:
    class Model(dense):
        config_class = __getattr__(PREFIX + dense.config_class.__name__)

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            upcycle(self, **config.upcycled)

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
            """An index that smartmoe has left in the folder would lead it to the older weights."""
            super().save_pretrained(save_directory, *args, **kwargs)
            for index in Path(save_directory).glob("smartmoe.safetensors.index*.json"):
                index.unlink(missing_ok=True)

    return Model


@cache
def __getattr__(name: str) -> type:
    if not name.startswith(PREFIX):
        raise AttributeError(name)
    dense = getattr(transformers, name.removeprefix(PREFIX))
    made = config_class(dense) if issubclass(dense, transformers.PreTrainedConfig) else model_class(dense)
    made.__name__ = made.__qualname__ = name
    return made
