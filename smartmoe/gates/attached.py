"""Lets a gate's loss join the backward pass through the gate's scores, so that nobody has to collect it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.dispatch.inner_graph import at_end_of_backward
from smartmoe.gates.deferred import Join
from smartmoe.gates.loss import Loss, total

Weight = float | Tensor | Callable[[], float | Tensor]

ON_FIRST_USE: list[Callable[[], None]] = []  # where the check on loss scalers attaches
_SCALED_BY: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # a gate's latest scaler, by id


def give_gradient(gates: Sequence[Any], gradient: Tensor) -> None:
    """For the rest of this backward pass, the gates' attached losses get `gradient`, whatever the weight and scaler."""

    def give(gradient: Tensor | None) -> None:
        for gate in gates:
            gate._losses.given_gradient = gradient

    give(gradient)
    at_end_of_backward(partial(give, None))


@dataclass(frozen=True, eq=False)
class Attachment:
    weight: Weight
    scaler: torch.amp.GradScaler | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        return self  # a copy of the model follows the same schedule and the same scaler

    def current_weight(self) -> float | Tensor:
        return self.weight() if callable(self.weight) else self.weight

    def join(self, gate: nn.Module, scores: Tensor | None, loss: Loss) -> Tensor | None:
        """The scores to go on with. `loss` is left with its value only."""
        if not loss.has_graph:
            return scores
        if scores is None:
            raise TypeError(f"an attached loss needs a gate that returns ids and scores, unlike {type(gate).__name__}")
        value, loss.value = loss.value, loss.value.detach()
        return Join.apply(scores, value, partial(self._gradient, weakref.ref(gate), loss))

    def _gradient(self, reference: "weakref.ref[nn.Module]", loss: Loss) -> Tensor:
        """It runs in backward, so a sum over the ranks is taken once, however often checkpointing repeats the call."""
        gate = reference()
        given = getattr(getattr(gate, "_losses", None), "given_gradient", None)
        if gate is not None and given is None:
            self._note(gate)
        with torch.enable_grad():
            value = loss.value.detach().requires_grad_()
            finished = getattr(gate, "_total", total)([Loss(value, loss.finish)])
            weighted = finished.sum(dtype=torch.promote_types(finished.dtype, torch.float32))
            if given is not None:
                return torch.autograd.grad(weighted * given, value)[0]
            weighted = weighted * self.current_weight()
            return torch.autograd.grad(self.scaler.scale(weighted) if self.scaler else weighted, value)[0]

    def _note(self, gate: nn.Module) -> None:
        if gate not in _SCALED_BY:
            for hook in ON_FIRST_USE:
                hook()
        _SCALED_BY[gate] = id(self.scaler)


def refuse_other_scalers(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`GradScaler.step`. A frozen gate's loss reaches the weights in front of it, which may be any optimizer's."""
    for gate, scaled_by in list(_SCALED_BY.items()) if scaler.is_enabled() else ():
        if scaled_by != id(scaler):
            trained = {parameter for parameter in gate.parameters() if parameter.requires_grad}
            if not trained or any(p in trained for group in optimizer.param_groups for p in group["params"]):
                raise ValueError(
                    "this loss scaler has not scaled the attached balance loss, and would divide its gradient away: "
                    "call smartmoe.attach_balance_loss(model, weight, scaler=scaler)"
                )
    return original(scaler, optimizer, *args, **kwargs)
