"""Refuses a `micro_step` that changes the model while other micro-batches are using it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import nn

from smartmoe.dispatch.micro_batch import Switch, current
from smartmoe.parallel.experts import model_of
from smartmoe.routed import RoutedExperts


def refuse_step(*_: object) -> None:
    if current():
        raise RuntimeError(
            "an optimizer cannot step inside a micro_step, where the gradients are not averaged yet and other "
            "micro-batches are using the weights: clip, step and call zero_grad() after interleave"
        )


class UnchangedModel(Switch):
    """Refuses a step in which one micro-batch switches the model's mode or adapters while another is using it.

    Both are spread over every module, which is too much to save at each turn. The error waits for the step's end, where
    it leaves the ranks in step.
    """

    def __init__(self, model: nn.Module | None, layers: Sequence[RoutedExperts]) -> None:
        self.layers, self.was_changed = layers, False
        self.adapted: list[Any] = []  # one module of each model
        if peft := sys.modules.get("peft.tuners.tuners_utils"):
            for each in set(map(model_of, layers)) if model is None else [model]:
                self.adapted += islice((part for part in each.modules() if isinstance(part, peft.BaseTunerLayer)), 1)

    def pause(self) -> object:
        adapters = [(each.disable_adapters, each.active_adapters) for each in self.adapted]
        return [layer.training for layer in self.layers], adapters

    def resume(self, saved: object) -> None:
        self.was_changed |= saved != self.pause()

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.was_changed:
                raise RuntimeError(
                    "a micro_step called train() or eval(), or switched adapters, while another micro-batch was using "
                    "the model, so this step's results are wrong: do that outside interleave, or pass in_flight=1"
                )
