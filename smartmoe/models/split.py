"""A dense MLP, cut along its hidden units into one piece a rank. Every token visits all, so the sum is exact."""

import math
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.models.files import Stored
from smartmoe.models.mlps import DenseMLP
from smartmoe.models.stacks import ModelExperts, fill_experts, join
from smartmoe.parallel.polling import roll_call
from smartmoe.sharded import has_shards


class SplitMLP(ModelExperts):
    def __init__(self, mlp: DenseMLP, **layer: Any) -> None:
        super().__init__(None, num_experts=layer["world_size"], **layer)
        self.parts, self.hidden, self.transposed, self.adds_bias = mlp.parts, mlp.hidden, mlp.transposed, mlp.adds_bias
        self.piece = math.ceil(mlp.hidden / self.world_size)  # the last pieces are padded with units that do nothing
        self.bias: nn.Parameter | None = None  # of the second linear, which is added once
        self.replaced: dict[str, Any] = {}  # the MLP's own parts, without weights, by their paths

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        ids = torch.arange(self.world_size, device=x.device).expand(*x.shape[:-1], -1)
        y = super().forward(x, ids, x.new_ones(ids.shape))
        return y if self.bias is None or not self.adds_bias else y + self.bias.to(y.dtype)

    def cut(self, tensors: list[Tensor], transpose: bool, index: int) -> Tensor:
        pieces = [(t.T if transpose else t)[index * self.piece :][: self.piece] for t in tensors]
        if short := self.piece - len(pieces[0]):
            pieces = [F.pad(piece.t(), (0, short)).t() for piece in pieces]
        return join(pieces).T if transpose else join(pieces)

    def stored_weights(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        down = state["experts.h4toh.weight"].transpose(0, 1).flatten(1)[:, : self.hidden]
        weights = {f"{self.parts.down}.weight": down}
        if "bias" in state:
            weights[f"{self.parts.down}.bias"] = state["bias"]
        for kind in "weight", "bias":
            if (stack := state.get(f"experts.htoh4.{kind}")) is not None:
                wholes = [pieces.flatten(0, 1)[: self.hidden] for pieces in stack.split(self.piece, 1)]
                for path, whole in zip(self.parts.inputs, [join(wholes)] if self.parts.fused else wholes):
                    weights[f"{path}.{kind}"] = whole
        return {self.parts.owner(name) + key: t.t() if self.transposed else t for key, t in weights.items()}

    @torch.no_grad()
    def put_back(self, model: nn.Module, name: str) -> None:
        """Replace this layer, which `model` has under `name`, by the dense MLP. All of the layer's ranks call it."""
        if has_shards(self):
            raise ValueError(f"{name} is sharded by FSDP2, so add the adapter before you shard the model")
        roll_call("PEFT", "An adapter for a split MLP has to be added on all ranks.", self.group)
        state: dict[str, Tensor] = {} if self.bias is None else {"bias": self.bias}
        for key, mine in self.experts.named_parameters("experts"):
            pieces = [torch.empty_like(mine) for _ in range(self.world_size)]
            dist.all_gather(pieces, mine, self.group)
            state[key] = torch.cat(pieces)[self.placement.order.argsort().tolist()]
        for path, part in self.replaced.items():
            parent, _, attribute = (self.parts.owner(name) + path).rstrip(".").rpartition(".")
            if isinstance(part, nn.Module):
                part.train(self.training)
            else:
                delattr(model.get_submodule(parent), attribute)  # only a module may take a module's place
            setattr(model.get_submodule(parent), attribute, part)
        for key, weight in self.stored_weights(name, state).items():
            linear, _, kind = key.rpartition(".")
            trained = self.experts.htoh4.weight.requires_grad
            setattr(model.get_submodule(linear), kind, nn.Parameter(weight.contiguous(), trained))


@dataclass
class SplitSite:
    mlp: DenseMLP

    def replaced(self) -> dict[str, Tensor]:
        return self.mlp.parameters()

    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        mlp, tensors = self.mlp, self.mlp.read(weights)
        split = SplitMLP(mlp, **layer)
        tensors.pop("h4toh.bias", None)
        if (bias := weights.get(f"{mlp.prefix}{mlp.parts.down}.bias")) is not None:
            split.bias = nn.Parameter(bias[...].to(device, mlp.like.dtype, copy=True), mlp.adds_bias)
        sources: Any = {name: partial(split.cut, parts, name == "h4toh.weight") for name, parts in tensors.items()}
        fill_experts(split, sources, (mlp.width, split.piece), mlp.activation, bool(mlp.parts.gate), mlp.like, device)
        split.replaced = _weightless_parts(mlp, model.get_submodule(mlp.module_name))
        mlp.replace(model, split)


def _weightless_parts(mlp: DenseMLP, module: nn.Module) -> dict[str, Any]:
    """What `mlp.replace` is about to change in `module`."""
    for path in mlp.linears:
        module.get_submodule(path).to("meta")
    if mlp.parts.gate:
        return {"": module}
    paths = [*mlp.linears, mlp.parts.activation, *([] if mlp.adds_bias else ["slow_but_exact"])]
    return {path: attrgetter(path)(module) for path in paths}
