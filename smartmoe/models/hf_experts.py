"""The one hook for transformers' MoE models: each block's `experts(x, ids, scores)` module is ours instead.

Routers and shared experts lie outside that module, so every family keeps its own. Ours has the same parameters under
the same names and in the same layout, but only the rows of this rank's experts.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.experts.activations import Activation, Function, Pure
from smartmoe.experts.binding import Stacks
from smartmoe.models.files import Stored, some
from smartmoe.models.low_rank import LowRankUpdate
from smartmoe.models.stacks import ModelExperts, plain_activation

LAYOUT_FLAGS = ("has_gate", "has_bias", "is_transposed")  # set by transformers' `use_experts_implementation`
FORMER_NAMES = ("experts.htoh4.weight", "experts.h4toh.weight", "experts.htoh4.bias", "experts.h4toh.bias")


@dataclass(frozen=True)
class ExpertsLayout:
    """How a family of models stores its experts, and what they compute."""

    names: tuple[str, ...]  # of both weights, and then of both biases if there are any
    transposed: bool  # whether an expert's weight is [in, out]
    gated: bool
    activation: Function

    @staticmethod
    def of(module: Any) -> "ExpertsLayout":
        """Of a module that has transformers' layout flags. Raises if it is more than a stack of MLPs."""
        kind, weights = type(module).__name__, ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        names = (*weights, *(f"{name}_bias" for name in weights if module.has_bias))
        if getattr(module, "has_post_expert_norm", False):
            raise ValueError(f"{kind} has a norm after each expert (has_post_expert_norm), which is not supported")
        if others := module.state_dict().keys() ^ set(names):
            raise ValueError(f"{kind} is more than a stack of MLPs ({some(others)}), which is not supported")
        if not module.has_gate or module._apply_gate.__name__ == "_default_apply_gate":
            activation = plain_activation(f"{kind}.act_fn", module.act_fn)
        else:
            weightless = copy.copy(module)
            weightless._parameters, weightless._modules = {}, dict(module._modules)
            activation = Pure(weightless._apply_gate, whole=True)
        return ExpertsLayout(names, module.is_transposed, module.has_gate, activation)

    def stacks(self, tensors: Sequence[Tensor], grad_factor: float = 1, adapters: tuple[str, ...] = ()) -> Stacks:
        """From the tensors of these `names`, without a copy."""
        weights = [tensor.mT if self.transposed and tensor.ndim == 3 else tensor for tensor in tensors]
        activation = Activation.of(self.activation, self.gated) or Activation(Pure(self.activation), self.gated)
        return Stacks(weights, activation, grad_factor, adapters)


class TransformersExperts(ModelExperts):
    """Routed experts that hold their weights themselves, as transformers' module does."""

    experts_prefix = ""

    def __init__(self, layout: ExpertsLayout, **layer: Any) -> None:
        super().__init__(None, **layer)
        self.layout, self.num_experts = layout, self.placement.num_experts

    @property
    def experts(self) -> nn.Module:  # type: ignore[override]
        return self

    @property
    def former_names(self) -> dict[str, tuple[str, bool]]:
        """By its name in the first release: each parameter's name, and whether it was transposed there."""
        pairs = zip(FORMER_NAMES, self.layout.names)
        return {former: (name, self.layout.transposed and former.endswith("weight")) for former, name in pairs}

    def forward(self, x: Tensor, expert_ids: Tensor, scores: Tensor, *updates: Tensor) -> Tensor:
        """`updates` are the tensors of each `LowRankUpdate` that applies to this call, one after another."""
        if not updates:
            return super().forward(x, expert_ids, scores)
        if torch.compiler.is_dynamo_compiling():
            return self.as_operator("route", x, expert_ids, scores, *updates)
        return self.route(x, expert_ids, scores, *updates)

    @torch._disable_dynamo
    def route(self, x: Tensor, ids: Tensor, scores: Tensor, *updates: Tensor, **options: Any) -> Tensor:
        tensors, adapters = {name: getattr(self, name) for name in self.layout.names}, set()
        for update in map(LowRankUpdate, updates[0::3], updates[1::3], updates[2::3]):
            parameter, adapter = update.names()
            tensors[parameter] = update.added_to(tensors[parameter], self)
            adapters.add(adapter)
        stacks = self.layout.stacks(list(tensors.values()), adapters=tuple(sorted(adapters)))
        return super().route(x, ids, scores, fused=stacks, **options)

    def serve(self, x: Tensor, ids: Tensor, scores: Tensor) -> None:
        self(x, ids, scores)  # with the module's hooks, by which FSDP2 gathers the weights

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for former, (name, transposed) in self.former_names.items():
            if (tensor := state_dict.pop(prefix + former, None)) is not None:
                state_dict[prefix + name] = tensor.mT.contiguous() if transposed else tensor
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{self.placement.num_experts} experts on {self.world_size} ranks"


@dataclass
class ExpertsSite:
    name: str
    module: nn.Module
    layout: ExpertsLayout

    def replaced(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters(self.name))

    @torch.no_grad()
    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        routed = TransformersExperts(self.layout, num_experts=len(next(self.module.parameters())), **layer)
        mine = routed.placement.experts_of(routed.rank)
        for name, like in self.module.named_parameters():
            stack = torch.empty(len(mine), *like.shape[1:], dtype=like.dtype, device=device)
            for row, expert in zip(stack, mine):
                row.copy_(weights[f"{self.name}.{name}"][expert])
            routed.register_parameter(name, nn.Parameter(stack, like.requires_grad))
        for flag in (flag for flag in LAYOUT_FLAGS if hasattr(self.module, flag)):  # PEFT shapes its adapters by them
            setattr(routed, flag, getattr(self.module, flag))
        model.set_submodule(self.name, routed.train(model.training))


def expert_sites(model: nn.Module) -> list[ExpertsSite]:
    flagged = [(name, each) for name, each in model.named_modules() if all(hasattr(each, f) for f in LAYOUT_FLAGS)]
    return [ExpertsSite(name, module, ExpertsLayout.of(module)) for name, module in flagged]
