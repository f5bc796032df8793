"""PEFT's LoRA on Hugging Face experts. These functions take the place of methods of its `ParamWrapper`.

An adapter covers all experts and is equal on all ranks, as in plain PEFT. So it is a dense weight to every wrapper,
optimizer and file. Each rank folds only the part for its own experts into their weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smartmoe.models.low_rank import LowRankUpdate
from smartmoe.parallel.state.dtensors import placed_like
from smartmoe.parallel.state.share import share_of
from smartmoe.sharded import is_sharded


def get_param(original: Callable[..., Tensor], wrapper: Any) -> Tensor:
    """PEFT sizes an adapter by this tensor, which has a row for every expert and takes no memory."""
    stack, experts = original(wrapper), wrapper.get_base_layer().num_experts
    return torch.empty((), dtype=stack.dtype, device=stack.device).expand(experts, *stack.shape[1:])


def get_delta_factors(original: Callable[..., Any], wrapper: Any, adapter_name: str) -> tuple[Tensor, Tensor, float]:
    """The factors of a `LowRankUpdate`, and the scale of their product."""
    *factors, scaling = original(wrapper, adapter_name)
    left, right = (each.full_tensor() if is_sharded(each) else each for each in factors)
    if wrapper.get_param().ndim == 2:  # PEFT adapts the biases as one matrix, with a row for each expert
        return right.permute(2, 0, 1), left.mT.expand(right.shape[2], -1, -1), scaling
    return left, right, scaling


def update_of(wrapper: Any, adapter: str) -> LowRankUpdate:
    left, right, scaling = wrapper.get_delta_factors(adapter)
    return LowRankUpdate.of(wrapper.parameter_name, adapter, left, right * scaling)


def forward(original: Callable[..., Tensor], wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Hand the adapters to the layer. PEFT would rewire the parameter, which FSDP2 and other threads also use."""
    if wrapper.disable_adapters or wrapper.merged or kwargs.get("adapter_names") is not None:
        return original(wrapper, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    updates = [update_of(wrapper, adapter) for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    return wrapper.base_layer(*args, *(tensor for update in updates for tensor in update), **kwargs)


@torch.no_grad()
def get_delta_weight(_: object, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Tensor:
    """What merging adds to this rank's stack."""
    layer, update = wrapper.get_base_layer(), update_of(wrapper, adapter_name)
    stack = getattr(layer, wrapper.parameter_name)
    return placed_like(stack, update.added_to(update.left.new_zeros(stack.shape), layer))


def count_as_edit(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """For `merge` and `unmerge`, so that a rank that saves never joins merged experts and unmerged ones."""
    layer = wrapper.get_base_layer()
    count = partial(share_of(layer).note_load, replaces=False) if layer.world_size > 1 else lambda: None
    count()
    original(wrapper, *args, **kwargs)
    count()
