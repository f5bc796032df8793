"""Find a dense model's MLPs, and put a layer in their place without touching the norms and dropout round them."""

import copy
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from smartmoe.models.files import Stored
from smartmoe.models.mlp_parts import MLPParts, matching_parts, set_path
from smartmoe.models.stacks import plain_activation


class DenseMLP:
    """One MLP of a model. Its layer takes the place of the first linear or, if it is gated, of the whole module."""

    def __init__(self, name: str, module: nn.Module, parts: MLPParts) -> None:
        self.parts, self.module_name = parts, name
        self.name = name if parts.gate else f"{name}.{parts.up}".lstrip(".")
        self.prefix = parts.owner(self.name)
        self.linears: dict[str, Any] = {path: module.get_submodule(path) for path in (*parts.inputs, parts.down)}
        for linear in self.linears.values():
            if not is_plain_float(linear.weight):
                raise ValueError(f"{type(linear).__name__} layers are quantised or sharded, which is not supported")
        self.like: Tensor = self.linears[parts.up].weight
        self.transposed = isinstance(self.linears[parts.up], Conv1D)
        up, down = (w.T if self.transposed else w for w in (self.like, self.linears[parts.down].weight))
        self.width, self.hidden = down.shape
        self.activation = plain_activation(self.prefix + parts.activation, attrgetter(parts.activation)(module))
        # In this mode BLOOM reads the second linear's weight itself, and never adds its bias.
        self.adds_bias = not (getattr(module, "slow_but_exact", False) and getattr(module, "pretraining_tp", 1) > 1)
        if up.shape != (self.hidden * (1 + parts.fused), self.width):
            raise ValueError(f"{self.prefix}{parts.down} does not map the output of {parts.up} back to its input")
        if parts.gate and not is_only_gated_mlp(module, parts):
            raise ValueError(f"{name} ({type(module).__name__}) computes more than a gated MLP, which is not supported")

    def parameters(self) -> dict[str, Tensor]:
        return {n: p for path, linear in self.linears.items() for n, p in linear.named_parameters(self.prefix + path)}

    def read(self, weights: dict[str, Stored]) -> dict[str, list[Tensor]]:
        """Its tensors under the names of a stack's parameters, weights as [out, in], a gate before its up."""
        tensors: dict[str, list[Tensor]] = {}
        for path, linear in self.linears.items():
            for kind, _ in linear.named_parameters():
                tensor = weights[f"{self.prefix}{path}.{kind}"][...]
                name = f"{'h4toh' if path == self.parts.down else 'htoh4'}.{kind}"
                if name != "h4toh.bias" or self.adds_bias:
                    halves = 2 if self.parts.fused and path == self.parts.up else 1
                    tensors.setdefault(name, []).extend((tensor.t() if self.transposed else tensor).chunk(halves))
        return tensors

    def replace(self, model: nn.Module, layer: nn.Module) -> None:
        module = model.get_submodule(self.module_name)
        model.set_submodule(self.name, layer.train(module.training))
        if not self.parts.gate:
            set_path(module, self.parts.activation, nn.Identity())
            set_path(module, self.parts.down, nn.Identity())
            if not self.adds_bias:
                module.slow_but_exact = False  # type: ignore[assignment]


def find_mlps(model: nn.Module, parts: MLPParts | None = None) -> list[DenseMLP]:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "experts":  # of a layout that the hook for MoE models does not know
            raise ValueError(
                f"the experts of {type(model).__name__} ({name}, a {type(module).__name__}) are not supported"
            )
    found = [
        DenseMLP(name, module, match)
        for name, module in model.named_modules()
        if (match := matching_parts(name, module, parts))
    ]
    if found:
        return found
    raise ValueError(
        f"{type(model).__name__} has no MLP {f'with {parts}' if parts else 'or experts of a known layout'}; "
        'name its parts, as in parts=smartmoe.MLPParts(up="fc1", activation="act", down="fc2")'
    )


def is_plain_float(weight: Tensor) -> bool:
    return type(weight.data) is Tensor and weight.is_floating_point() and weight.itemsize > 1


class BothHalves(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([half(x) for half in self], -1)


@torch.no_grad()
def is_only_gated_mlp(module: nn.Module, parts: MLPParts) -> bool:
    """Some families add a norm, a clamp or a factor under the same names. Try the module with tiny stand-in linears."""
    probe = copy.deepcopy(module, {id(p): p for p in module.parameters()}).eval()
    stand_ins: list[nn.Module] = [nn.Identity(), nn.Softsign(), nn.Tanhshrink()]
    for path, stand_in in zip((*parts.inputs, parts.down), stand_ins):
        set_path(probe, path, stand_in)
    gate, up, down = stand_ins
    if parts.fused:
        set_path(probe, parts.up, BothHalves([gate, up]))
    x = torch.linspace(-30, 30, 61, dtype=torch.float32, device="cpu")[None, None]
    try:
        return torch.allclose(probe(x), down(attrgetter(parts.activation)(probe)(gate(x)) * up(x)))
    except (RuntimeError, TypeError):
        return False
