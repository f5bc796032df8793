"""Tells gates and load statistics which tokens a model's `attention_mask` marks as padding.

Unlike those of a layer's `mask`, these tokens still visit their experts. With padding on the left, the last padded
position predicts the first real token, so skipping it would change the model's loss.
"""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.dispatch.custom_ops import OpaqueModule, constant_while_tracing
from smartmoe.dispatch.history import recomputing
from smartmoe.gates.context import CONTEXT
from smartmoe.gates.recompute import Stamped
from smartmoe.routed import RoutedExperts
from smartmoe.trace.unobserved import unobserved


class PaddingAware(RoutedExperts):
    """The core counts every slot that it is given. This counts those of padding, for `load_statistics` to subtract."""

    padding_load: Tensor | None = None  # [1 + E]: the slots that went to no expert, and then to each

    def count_padding(self, ids: Tensor, padding: Tensor | None) -> None:
        """Call it after `route`, with the same `ids`."""
        if padding is None or recomputing() or not self.records_load:
            return
        with unobserved():
            size, before = self.placement.num_experts + 1, self.padding_load
            keys, is_padding = ids.long().flatten() + 1, padding.expand_as(ids).long().flatten()
            before = keys.new_zeros(size) if before is None else before.to(keys.device)
            self.padding_load = before.scatter_add(0, keys, is_padding)


def follow_attention_mask(model: nn.Module) -> None:
    """Keep the tokens for which the `attention_mask [batch, length]` of a call of `model` is 0 out of balancing.

    `from_pretrained` and `replace_mlps` do this themselves. It is for models in which you place the layers by hand.
    """
    if _enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


class ModelPadding(OpaqueModule):
    """Sets the padding of the running model, in compiled code at the time when the graph runs."""

    def set(self, *padding: Tensor) -> None:
        if torch.compiler.is_dynamo_compiling():
            self.call_opaquely("_set", padding)
        else:
            self._set(*padding)

    @torch._disable_dynamo
    def _set(self, padding: Tensor | None = None) -> None:
        is_empty = padding is None or (padding.is_cpu and not padding.any())
        CONTEXT.model_padding = Stamped(None if is_empty else padding)


PADDING = ModelPadding()
_signature = cache(inspect.signature)


@constant_while_tracing
def _positional_names(kind: type[nn.Module]) -> tuple[str, ...]:
    return tuple(_signature(kind.forward).parameters)[1:]


def _enter(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    padding = _padding(dict(zip(_positional_names(type(model)), args)) | kwargs)
    PADDING.set(*() if padding is None else (padding,))


def _leave(*_: object) -> None:
    PADDING.set()


def _padding(arguments: dict[str, Any]) -> Tensor | None:
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    inputs = [arguments[name] for name in ("input_ids", "inputs_embeds") if isinstance(arguments.get(name), Tensor)]
    length = inputs[0].shape[1] if inputs and inputs[0].ndim > 1 else mask.shape[1]
    if length == 1 < mask.shape[1]:  # a generated token is real, and a decoding step has no time to spare
        return None
    return (mask[:, -length:] == 0).reshape(-1, 1)  # the columns in front are those of the cache
