"""Build this rank's share of a stack of experts from weights that are still on disk, or in another module."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from smartmoe.experts.activations import Pure
from smartmoe.experts.binding import row_dtype
from smartmoe.experts.mlp import StackedMLP
from smartmoe.gates.context import padding_of
from smartmoe.layers.padding import PaddingAware
from smartmoe.models.files import Stored
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_fsdp_unit

# Transformers spells these out in Python. Torch's own are one kernel each, and ours can fuse them.
TORCH_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "SiLUActivation": nn.SiLU,
    "GELUActivation": nn.GELU,
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation", "BloomGelu"), lambda: nn.GELU("tanh")),
}


class ModelExperts(PaddingAware):
    """A layer that this package put into a model. Its experts are one stack, which `save_pretrained` can gather."""

    @torch._disable_dynamo
    def route(self, x: Tensor, ids: Tensor, scores: Tensor, **options: Any) -> Tensor:
        padding = padding_of(x)
        output = super().route(x, ids, scores, **options)
        self.count_padding(ids, padding)
        return output

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """If the layer is itself a unit of FSDP2, the operator must hold its hooks, which would break the graph."""
        if torch.compiler.is_dynamo_compiling() and is_fsdp_unit(self) and len(args) <= 3 and not kwargs:
            return self.as_operator("_call_with_hooks", *args)
        return super()._call_impl(*args, **kwargs)

    @torch._disable_dynamo
    def _call_with_hooks(self, *args: Tensor) -> Tensor:
        return super()._call_impl(*args)

    def _expected_output(self, width: int, dtype: torch.dtype, device: torch.device) -> tuple[int, torch.dtype]:
        return width, row_dtype(dtype, device)

    def stored_weights(self, name: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The layer's state, with all ranks' experts, as a saved model has it."""
        return {f"{name}.{key}": tensor for key, tensor in state.items()}


class Site(Protocol):
    """A place in a model that gets a routed layer. Sites are found by name, so they fit any copy of the model."""

    def replaced(self) -> dict[str, Tensor]:
        """The model's parameters that the layer replaces, by full name."""

    def install(self, model: nn.Module, weights: dict[str, Stored], device: torch.device, **layer: Any) -> None:
        """Put the layer in `model`. `weights` has a source for each replaced parameter; `layer` goes to the layer."""


def plain_activation(name: str, activation: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(activation, nn.Module) and list(activation.parameters()):
        raise ValueError(f"{name} is a {type(activation).__name__}, and activations with weights are not supported")
    kind = type(activation)
    if not kind.__module__.startswith("transformers."):
        return activation
    return TORCH_ACTIVATIONS[kind.__name__]() if kind.__name__ in TORCH_ACTIVATIONS else Pure(activation)


@torch.no_grad()
def fill_experts(
    layer: RoutedExperts,
    sources: dict[str, Callable[[int], Tensor]],
    sizes: tuple[int, int],
    activation: Any,
    gated: bool,
    like: Tensor,
    device: torch.device,
) -> None:
    """Give `layer` its experts of `sizes` (model, hidden). `sources` reads each parameter for a global expert id."""
    mine = layer.placement.experts_of(layer.rank)
    bias = any(name.endswith(".bias") for name in sources)
    experts = StackedMLP(len(mine), *sizes, activation, gated=gated, bias=bias, device="meta", dtype=like.dtype)
    layer.experts = experts.to_empty(device=device).requires_grad_(like.requires_grad)
    for name, linear in experts.named_children():
        if bias and name in ("htoh4", "h4toh") and f"{name}.bias" not in sources:
            zeros = torch.zeros_like(linear.get_parameter("bias"))  # the fast path takes both biases or neither
            del linear.bias
            linear.register_buffer("bias", zeros, persistent=False)
    for local, expert in enumerate(mine):
        for name, read in sources.items():
            experts.get_parameter(name)[local] = read(expert)


def join(parts: Iterable[Tensor]) -> Tensor:
    first, *others = parts
    return torch.cat([first, *others]) if others else first
