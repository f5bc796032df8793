"""What each micro-batch of `interleave` has of its own in gates and layers: the losses, and the padding.

Selection biases and load statistics are sums over the calls, to which the micro-batches may add in any order.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from smartmoe.dispatch.custom_ops import MODULES
from smartmoe.dispatch.inner_graph import MutedHooks
from smartmoe.dispatch.micro_batch import MicroBatch, Switch, Variables
from smartmoe.gates import BaseGate, context
from smartmoe.gates.recompute import Stamped
from smartmoe.layers.fmoe import FMoE
from smartmoe.routed import RoutedExperts


def layer_switches() -> list[Switch]:
    """For all of the process's gates and layers, since a micro-batch may call more than one model."""
    modules = list(MODULES.values())
    layers = [each for each in modules if isinstance(each, FMoE) and hasattr(each, "_masks")]
    gates = [each for each in modules if isinstance(each, BaseGate)]
    in_layers = [getattr(each, "gate", None) for each in modules if isinstance(each, RoutedExperts)]
    forked: list[tuple[object, str]] = [(gate, "_losses") for gate in gates] + [(layer, "_masks") for layer in layers]
    return [
        Forked([*forked, (context, "MODEL_PADDING")]),
        Masks(layers),
        Variables((gate, name) for gate in {*gates, *in_layers} for name in _where_it_keeps_its_loss(gate)),
        MutedHooks(),
    ]


def uncollected_losses() -> list[Tensor]:
    """The gates' losses to which the program may yet give a gradient."""
    gates = [each for each in list(MODULES.values()) if isinstance(each, BaseGate)]
    return [loss.value for gate in gates for loss in gate._losses.with_graph if loss.has_graph]


def _where_it_keeps_its_loss(gate: nn.Module | None) -> list[str]:
    """A gate with a `get_loss` of the program's keeps its loss in the attributes that this method names."""
    get_loss = getattr(type(gate), "get_loss", BaseGate.get_loss)
    if get_loss is BaseGate.get_loss:
        return []
    return [name for name in inspect.unwrap(get_loss).__code__.co_names if name != "_losses"]


class Forked(Variables):
    """Each micro-batch gets `value.fork(is_first)`, and gives that back through `value.merge` when it ends."""

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.resume(self.initial)

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        self.resume(forks := [value.fork(micro_batch.index == 0) for value in self.initial])
        yield
        for value, own in zip(self.initial, forks):
            value.merge(own)


class Masks(Variables):
    """A mask is stamped with the autograd numbers of its thread, so it is set anew in each that goes on to use it."""

    def __init__(self, layers: list[FMoE]) -> None:
        super().__init__((layer, name) for layer in layers for name in ("_stamped_mask", "mask_dict"))
        self.model_padding = context.CONTEXT.model_padding.value

    def _set_anew(self, values: list[Any]) -> None:
        self.resume([Stamped(each.value) if isinstance(each, Stamped) else each for each in values])

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._set_anew(self.pause())

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        self._set_anew(self.initial)
        context.CONTEXT.model_padding = Stamped(self.model_padding)
        yield
