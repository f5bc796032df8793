"""The one hook for transformers' MoE models: each block's `experts(x, ids, scores)` module is ours instead.

Routers and shared experts lie outside that module, so every family keeps its own.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.experts.activations import Pure
from smartmoe.models.files import Stored, some
from smartmoe.models.stacks import ModelExperts, fill_experts, plain_activation

LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed")  # set by transformers' `use_experts_implementation`


class TransformersExperts(ModelExperts):
    """Routed experts that remember how transformers names and lays out their weights."""

    def __init__(self, names: dict[str, str], transposed: bool, **layer: Any) -> None:
        super().__init__(None, **layer)
        self.names, self.transposed = names, transposed

    def stored_weights(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"{name}.{theirs}": self.turn(ours, state[f"experts.{ours}"]) for ours, theirs in self.names.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also take transformers' own stacks, such as those that its `Trainer` resumes from."""
        for ours, theirs in self.names.items():
            if len(state_dict.get(prefix + theirs, ())) == self.placement.num_experts:
                state_dict[f"{prefix}experts.{ours}"] = self.turn(ours, state_dict.pop(prefix + theirs))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def turn(self, ours: str, tensor: Tensor) -> Tensor:
        """From their layout to ours, or back."""
        return tensor.mT if self.transposed and ours.endswith("weight") else tensor


@dataclass
class ExpertsSite:
    name: str
    module: Any

    def __post_init__(self) -> None:
        up = "gate_up_proj" if self.module.has_gate else "up_proj"
        self.names = {"htoh4.weight": up, "h4toh.weight": "down_proj"}
        if self.module.has_bias:
            self.names |= {"htoh4.bias": f"{up}_bias", "h4toh.bias": "down_proj_bias"}
        kind = type(self.module).__name__
        if getattr(self.module, "has_post_expert_norm", False):
            raise ValueError(f"{kind} has a norm after each expert (has_post_expert_norm), which is not supported")
        if others := self.module.state_dict().keys() ^ set(self.names.values()):
            raise ValueError(f"{kind} is more than a stack of MLPs ({some(others)}), which is not supported")

    def replaced(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters(self.name))

    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        down = self.module.down_proj.mT if self.module.is_transposed else self.module.down_proj
        experts, width, hidden = down.shape
        routed = TransformersExperts(self.names, self.module.is_transposed, num_experts=experts, **layer)

        def source(ours: str) -> Any:
            return lambda expert: routed.turn(ours, weights[f"{self.name}.{self.names[ours]}"][expert])

        sources = {ours: source(ours) for ours in self.names}
        like = self.module.down_proj
        fill_experts(routed, sources, (width, hidden), self.activation(), self.module.has_gate, like, device)
        model.set_submodule(self.name, routed.train(model.training))

    def activation(self) -> Any:
        if not self.module.has_gate or self.module._apply_gate.__name__ == "_default_apply_gate":
            return plain_activation(f"{self.name}.act_fn", self.module.act_fn)
        weightless = copy.copy(self.module)
        weightless._parameters = {}
        return Pure(weightless._apply_gate, whole=True)


def expert_sites(model: nn.Module) -> list[ExpertsSite]:
    modules = model.named_modules()
    return [ExpertsSite(name, module) for name, module in modules if all(hasattr(module, f) for f in LAYOUT_FLAGS)]
