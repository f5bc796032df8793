"""The steps of training libraries that take each rank's model for a whole one, and have no hook."""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from torch import nn

from smartmoe.layers.serving import serving
from smartmoe.parallel.experts import spread_layers
from smartmoe.parallel.state.whole import fetched


def predict_while_serving(original: Callable[..., Any], loop: Any) -> Any:
    """Lightning's loop for `predict`. A rank that has run out of batches serves its experts until all have."""
    model = loop.trainer.lightning_module
    if len({layer.group for layer in spread_layers(model)}) != 1:
        return original(loop)
    with ExitStack() as batches:
        batches.enter_context(serving(model))
        end = loop.on_run_end

        def end_together() -> Any:
            batches.close()  # before the program's hooks, which may gather the predictions
            return end()

        loop.on_run_end = end_together
        batches.callback(delattr, loop, "on_run_end")
        return original(loop)


def blend_whole_model(original: Callable[..., None], model: nn.Module, target_model: nn.Module, alpha: float) -> None:
    """TRL's update of a reference model. One that TRL has opened itself holds all the experts, so it needs them all."""
    if not spread_layers(model) or spread_layers(target_model):
        return original(model, target_model, alpha)
    state = model.state_dict()
    whole = (fetched(state[name]).to(parameter.device) for name, parameter in model.named_parameters())
    original(SimpleNamespace(parameters=lambda: whole), target_model, alpha)
