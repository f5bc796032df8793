"""Keep the ranks in step while transformers generates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from smartmoe.layers.serving import model_lock, serving
from smartmoe.parallel.groups import gathered
from smartmoe.routed import routed_layers

plain_generate: Any = GenerationMixin.generate  # before `adapt_transformers` wraps it


def generate(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Transformers' `generate`. Ranks may stop at different lengths; with `same_tokens` they sample alike."""
    layer = next(layer for _, layer in routed_layers(model))
    if layer.world_size == 1 or layer.settings.token_bound:  # a bound needs every rank in every call
        return plain_generate(model, *args, **kwargs)
    if not layer.settings.same_tokens:
        with model_lock(model), serving(model):
            return plain_generate(model, *args, **kwargs)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    prompts = [hash(tuple(tensor.flatten().tolist())) for tensor in tensors]
    (first, seed), *others = gathered((prompts, int(torch.randint(1 << 62, ()))), layer.group)
    if any(theirs != first for theirs, _ in others):
        raise ValueError("the model was made with same_tokens=True, but the ranks gave generate() different prompts")
    on_gpu = model.device.type == "cuda"
    with torch.random.fork_rng([model.device] if on_gpu else []):
        (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(seed)
        return plain_generate(model, *args, **kwargs)


@contextmanager
def same_tokens(model: PreTrainedModel) -> Iterator[None]:
    """Within the block, all ranks give the model the same tokens."""
    before = [(layer.settings, layer.settings.same_tokens) for _, layer in routed_layers(model)]
    for settings, _ in before:
        settings.same_tokens = True
    try:
        yield
    finally:
        for settings, value in before:
            settings.same_tokens = value
