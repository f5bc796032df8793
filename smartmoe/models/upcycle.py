"""Turn dense MLPs into MoE layers whose experts all start as that MLP."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.gates.top_k_gate import TopKGate
from smartmoe.models.files import Stored
from smartmoe.models.hf_experts import expert_sites
from smartmoe.models.mlp_parts import MLPParts, matching_parts
from smartmoe.models.mlps import DenseMLP, find_mlps
from smartmoe.models.stacks import ModelExperts, fill_experts, join
from smartmoe.routed import routed_layers
from smartmoe.trace.ranges import span

ROUTER = "gate.gate.weight"


class UpcycledMLP(ModelExperts):
    """A token's scores add up to 1, so equal experts give what one of them gives."""

    def __init__(self, mlp: DenseMLP, recipe: "Recipe", **layer: Any) -> None:
        super().__init__(None, num_experts=recipe.num_experts, **layer)
        self.gate = TopKGate(mlp.width, recipe.num_experts, 1, recipe.top_k, normalize=recipe.top_k > 1)
        self.parts, self.recipe = mlp.parts, replace(recipe, layers=None)

    def follows_recipe(self) -> bool:
        """Whether it still routes as it was built to. A program may have changed or replaced the gate."""
        gate, top_k = self.gate, self.recipe.top_k
        names = [name for name, _ in (*gate.named_parameters(), *gate.named_buffers())]
        if type(gate).forward is not TopKGate.forward or names != ["gate.weight"]:
            return False
        return (gate.top_k, gate.normalize, gate.score, gate.scale, gate.groups) == (top_k, top_k > 1, "softmax", 1, 1)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            return self.as_operator("_forward_eagerly", x, runs_foreign_code=not self.gate.is_built_in)
        return self._forward_eagerly(x)

    def _forward_eagerly(self, x: Tensor) -> Tensor:  # type: ignore[override]
        rows = x.reshape(-1, x.shape[-1])
        with span("gate"):
            ids, scores = self.gate(rows)
            if not self.gate.normalize:  # a lone score divided by itself would teach the router nothing
                scores = scores / scores.detach()
        return self.route(rows, ids, scores).view(x.shape)


@dataclass
class Recipe:
    """What was upcycled, and how. It is saved in the model's config, under "upcycled"."""

    num_experts: int
    top_k: int
    layers: list[int] | None
    parts: MLPParts | None

    @classmethod
    def make(cls, num_experts: int, top_k: int | None, layers: Iterable[int] | None, parts: Any) -> "Recipe":
        if not isinstance(num_experts, int) or num_experts < 1:
            raise ValueError(f"num_experts must be a whole number of at least 1, not {num_experts!r}")
        top_k = min(2, num_experts) if top_k is None else top_k
        if not isinstance(top_k, int) or not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be between 1 and num_experts={num_experts}, not {top_k!r}")
        parts = MLPParts(**parts) if isinstance(parts, dict) else parts
        return cls(num_experts, top_k, None if layers is None else sorted(set(layers)), parts)

    @classmethod
    def of(cls, model: nn.Module) -> "Recipe | None":
        """The recipe that makes this model from the dense one, even if its parts were upcycled one by one."""
        upcycled = {m.parts.owner(name): m.recipe for name, m in model.named_modules() if isinstance(m, UpcycledMLP)}
        if not upcycled:
            return None
        recipe, *others = upcycled.values()
        if any(other != recipe for other in others):
            raise ValueError(
                "this model's MLPs were upcycled with different num_experts, top_k or parts, which save_pretrained "
                "cannot describe; use smartmoe.save_checkpoint"
            )
        is_upcycled = [
            moe
            for name, module in model.named_modules()
            if (moe := f"{name}.".lstrip(".") in upcycled) or matching_parts(name, module, recipe.parts)
        ]
        return replace(recipe, layers=[number for number, moe in enumerate(is_upcycled) if moe])

    def sites(self, model: nn.Module) -> list["UpcycleSite"]:
        if any(routed_layers(model)) or expert_sites(model):
            raise ValueError(
                "this model has experts or split MLPs already; to upcycle a dense model as it loads, "
                "give num_experts to smartmoe.from_pretrained"
            )
        mlps = find_mlps(model, self.parts)
        chosen = range(len(mlps)) if self.layers is None else self.layers
        if not chosen or not set(chosen) <= set(range(len(mlps))):
            raise ValueError(f"layers must be some of 0 to {len(mlps) - 1}, the model's MLPs, not {self.layers}")
        return [UpcycleSite(mlps[i], self) for i in chosen]


def share_routers(model: nn.Module) -> None:
    """The ranks' seeds may differ, so after a fresh upcycling they take the first one's routers."""
    for layer in model.modules():
        if isinstance(layer, UpcycledMLP) and layer.world_size > 1 and not layer.gate.gate.weight.is_meta:
            dist.broadcast(layer.gate.gate.weight.detach(), group=layer.group, group_src=0)


@dataclass
class UpcycleSite:
    mlp: DenseMLP
    recipe: Recipe

    def replaced(self) -> dict[str, Tensor]:
        return self.mlp.parameters()

    def saved(self) -> dict[str, Tensor]:
        """What a saved model has in place of the MLP, as meta tensors."""
        count, dtype = self.recipe.num_experts, self.mlp.like.dtype
        shapes: dict[str, tuple[int, ...]] = {ROUTER: (count, self.mlp.width)}
        for name, parts in self.mlp.read(dict(self.replaced())).items():
            shapes[f"experts.{name}"] = (count, sum(map(len, parts)), *parts[0].shape[1:])
        return {f"{self.mlp.name}.{n}": torch.empty(shape, dtype=dtype, device="meta") for n, shape in shapes.items()}

    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        mlp = self.mlp
        moe = UpcycledMLP(mlp, self.recipe, **layer)
        moe.gate.to(device, mlp.like.dtype)
        sources: dict[str, Any]
        if f"{mlp.name}.{ROUTER}" in weights:
            moe.gate.gate.weight.detach().copy_(weights[f"{mlp.name}.{ROUTER}"][...])
            prefix = f"{mlp.name}.experts."
            sources = {n.removeprefix(prefix): weights[n].__getitem__ for n in self.saved() if n.startswith(prefix)}
        else:
            sources = {name: lambda _, whole=join(parts): whole for name, parts in mlp.read(weights).items()}  # noqa: B008
        fill_experts(moe, sources, (mlp.width, mlp.hidden), mlp.activation, bool(mlp.parts.gate), mlp.like, device)
        mlp.replace(model, moe)
