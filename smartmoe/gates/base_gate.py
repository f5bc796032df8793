"""What all gates share: the number of experts and a place for the balance loss.

Shapes: S tokens on this rank, k slots a token, n experts a rank, W ranks, E = n * W experts.
"""

from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.gates.attached import Attachment
from smartmoe.gates.losses import BackwardHook, Loss, Losses, total
from smartmoe.gates.recompute import awaits_backward


class BaseGate(nn.Module):
    """`forward(x [S, d])` returns global expert ids [S, k], with -1 for a dropped slot, and scores [S, k]."""

    _attachment: Attachment | None = None

    def __init__(self, num_expert: int, world_size: int) -> None:
        super().__init__()
        self.num_expert, self.world_size, self.tot_expert = num_expert, world_size, num_expert * world_size
        self._losses = Losses()
        self.register_forward_pre_hook(_begin_call)
        self.register_forward_hook(_end_call, always_call=True)

    @property
    def loss(self) -> Tensor | None:
        return self.get_loss(clear=False)

    @loss.setter
    def loss(self, loss: Tensor | None) -> None:
        self.set_loss(loss)

    @property
    def has_loss(self) -> bool:
        return bool(self._losses.waiting())

    @torch._disable_dynamo
    def set_loss(self, loss: Tensor | None) -> None:
        """Inside `forward`, set the loss of this call. Anywhere else, replace all that the gate holds."""
        self._losses.replace(None if loss is None else Loss(loss))

    @torch._disable_dynamo
    def get_loss(self, clear: bool = True) -> Tensor | None:
        """The sum of the losses of all calls since it was last cleared, for the program to add to its own."""
        if not (losses := self._losses.waiting()):
            return None
        if clear:
            self._losses.replace(None)
        else:  # a backward from the loss alone would not reach the scores
            for loss in losses:
                if loss.has_graph:
                    loss.value.register_hook(BackwardHook(loss))
        return self._total(losses)

    def _total(self, losses: list[Loss]) -> Tensor:
        return total(losses)


@torch._disable_dynamo
def _begin_call(gate: BaseGate, _: object) -> None:
    gate._losses.begin_call()


@torch._disable_dynamo
def _end_call(gate: BaseGate, _: object, routing: Any) -> tuple[Tensor, ...] | None:
    if routing is None:  # forward has raised
        gate._losses.cancel_call()
        return None
    scores = _scores_of(routing)
    if gate._attachment is None or not awaits_backward():
        scores = gate._losses.end_call(scores)
    elif loss := gate._losses.end_attached_call():
        scores = gate._attachment.join(gate, scores, loss)
    return _with_scores(routing, scores)


def attach(gate: Any, attachment: Attachment) -> None:
    """A gate with a `get_loss` of its own is asked for its loss after each call."""
    if getattr(type(gate), "get_loss", None) is BaseGate.get_loss:
        gate._attachment = attachment
        return
    if not hasattr(gate, "_own_loss_attachment"):
        gate.register_forward_hook(_attach_own_loss)
    gate._own_loss_attachment = attachment


@torch._disable_dynamo
def _attach_own_loss(gate: Any, _: object, routing: Any) -> tuple[Tensor, ...] | None:
    return _with_scores(routing, gate._own_loss_attachment.join(gate, _scores_of(routing), Loss(gate.get_loss())))


def _scores_of(routing: Any) -> Tensor | None:
    is_pair = isinstance(routing, tuple | list) and len(routing) > 1 and isinstance(routing[1], Tensor)
    return routing[1] if is_pair else None


def _with_scores(routing: Any, scores: Tensor | None) -> tuple[Tensor, ...] | None:
    """What a forward hook returns, which is None if nothing has changed."""
    if scores is None or scores is routing[1]:
        return None
    return getattr(routing, "_make", type(routing))([routing[0], scores, *routing[2:]])  # a named tuple stays one
