"""What all gates share: the number of experts and a place for the balance loss.

Shapes: S tokens on this rank, k slots a token, n experts a rank, W ranks, E = n * W experts.
"""

from typing import Any

import torch
from torch import Tensor

from smartmoe.dispatch.custom_ops import OpaqueModule, like
from smartmoe.gates.attached import Attachment
from smartmoe.gates.loss import BackwardHook, Loss, total
from smartmoe.gates.losses import Losses
from smartmoe.gates.recompute import awaits_backward


class BaseGate(OpaqueModule):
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

    # In compiled code, a gate's call and the collection of its loss are one operator each.

    @property
    def is_built_in(self) -> bool:
        """Whether a call runs neither a `forward` nor a forward hook of the program's."""
        hooks = sum(len(part._forward_hooks) for part in self.modules())
        return hooks == 1 and type(self).forward.__module__.startswith("smartmoe.gates.")

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """The operator holds the hooks too, since they keep the losses."""
        compiling = torch.compiler.is_dynamo_compiling() and len(args) == 1 and not kwargs
        if not (compiling and self.is_built_in and (x := args[0]).ndim == 2 and self.can_be_opaque()):
            return super()._call_impl(*args, **kwargs)
        shape: Any = x.shape[0], self.top_k
        results = like(shape, torch.int64, x.device), like(shape, self._score_dtype(x), x.device)
        return tuple(self.call_opaquely("_copy_of_routing", args, results))

    def _score_dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, torch.float32) if torch.is_autocast_enabled(x.device.type) else x.dtype

    def _copy_of_routing(self, x: Tensor) -> list[Tensor]:
        return [each.clone() for each in super()._call_impl(x)]

    @property
    def has_eager_loss(self) -> bool:
        """Whether a loss is waiting whose graph was built outside compiled code."""
        return any(loss.deferred is None and not loss.backward_ran for loss in self._losses.with_graph)

    def loss_as_operator(self, clear: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
        """`get_loss` as a scalar, which is 0 if there is no loss."""
        method = "_take_scalar_loss" if clear else "_scalar_loss"
        return self.call_opaquely(method, [], [like((), dtype, device)], uses_parameters=False)[0]

    def _scalar_loss(self) -> Tensor:
        return _as_scalar(self.get_loss(clear=False))

    def _take_scalar_loss(self) -> Tensor:
        return _as_scalar(self.get_loss())


def _as_scalar(loss: Tensor | None) -> Tensor:
    return torch.zeros(()) if loss is None else loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))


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
