"""The routing of Mixtral, Qwen, OLMoE, DeepSeek and their kin."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from smartmoe.dispatch.history import recomputing
from smartmoe.experts.routing import Rule
from smartmoe.gates.base_gate import BaseGate
from smartmoe.gates.context import padding_of
from smartmoe.gates.loss import Loss
from smartmoe.gates.recompute import awaits_backward
from smartmoe.gates.router import precise_logits, route
from smartmoe.gates.selection_bias import PendingLoad, summed_over
from smartmoe.gates.utils import check_top_k, precise
from smartmoe.groups import GroupRef

SUMMED_CALLS = 32  # the message has this many rows, so that ranks may make different numbers of calls


class BatchGate(BaseGate):
    """A gate whose loss is that of the tokens of all ranks in the group `_batch`."""

    _batch: GroupRef
    _pending: PendingLoad | None = None  # no buffer, which DDP would overwrite with rank 0's

    def _total(self, losses: list[Loss]) -> Tensor:
        """The loads are summed over the ranks only now, which keeps that wait out of the forward pass."""
        parts = [loss.finish for loss in losses if isinstance(loss.finish, BatchLoss) and not loss.finish.is_summed]
        if parts and dist.is_initialized() and dist.get_world_size(self._batch.group) > 1:
            loads = torch.stack([part.load for part in parts[:SUMMED_CALLS]])
            loads = summed_over(self._batch.group, F.pad(loads, (0, 0, 0, SUMMED_CALLS - len(loads))))
            for index, part in enumerate(parts):
                part.settle(loads[index] if index < SUMMED_CALLS else None)
        return super()._total(losses)


class TopKGate(BatchGate):
    """Dropless top-k routing in at least float32. `docs/layers.md` has the arguments for each family of models.

    score: "softmax" over all experts, or "sigmoid".
    normalize, scale: the k scores are divided by their sum, then multiplied by `scale`.
    groups, top_groups: a token chooses only within its best `top_groups` of `groups` equal runs of experts.
    bias_rate: adds `selection_bias` to the scores for choosing only. Each optimizer step moves it this far
        towards an even load; 0 keeps it fixed.
    balance_weight, z_weight: the loss is their weighted sum of the balance loss (1 when even) and the z-loss.
    balance_group: the ranks whose tokens make up the batch for the loss and the bias; by default all.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        top_k: int = 2,
        gate_bias: bool = False,
        *,
        score: str = "softmax",
        normalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int | None = None,
        bias_rate: float | None = None,
        balance_weight: float = 1.0,
        z_weight: float = 0.0,
        balance_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(num_expert, world_size)
        self.groups, self.top_groups = groups, groups if top_groups is None else top_groups
        if score not in ("softmax", "sigmoid"):
            raise ValueError(f"score must be 'softmax' or 'sigmoid', not {score!r}")
        if not 1 <= self.top_groups <= groups or self.tot_expert % groups:
            raise ValueError(f"cannot choose {self.top_groups} of {groups} equal groups of {self.tot_expert} experts")
        if min(bias_rate or 0, balance_weight, z_weight) < 0:
            raise ValueError("bias_rate, balance_weight and z_weight cannot be negative")
        self.top_k = check_top_k(top_k, self.tot_expert // groups * self.top_groups)
        self.score, self.normalize, self.scale, self.bias_rate = score, normalize, scale, bias_rate
        self.balance_weight, self.z_weight, self._batch = balance_weight, z_weight, GroupRef(balance_group)
        self.gate = nn.Linear(d_model, self.tot_expert, bias=gate_bias)
        self.register_buffer("selection_bias", None if bias_rate is None else precise(torch.zeros(self.tot_expert)))

    def reset_parameters(self) -> None:
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        ranks = dist.get_world_size(self._batch.group) if self.training and dist.is_initialized() else 1
        padding = padding_of(inp) if self.training else None
        ids, scores, sums, load = route(precise_logits(self.gate, inp), self.selection_bias, padding, self._rule(ranks))
        if load is not None:
            self._record(scores, sums, load, ranks)
        return ids, scores

    def _score_dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, torch.float32)

    def _rule(self, ranks: int) -> Rule:
        factor = ranks * self.top_k * self.training
        choice = self.top_k, self.score == "sigmoid", self.normalize, self.scale, self.groups, self.top_groups
        return Rule(*choice, self.training, self.balance_weight * self.tot_expert * factor, self.z_weight * factor)

    @torch._disable_dynamo
    def _record(self, scores: Tensor, sums: Tensor | None, load: Tensor, ranks: int) -> None:
        self._losses.replace(None if sums is None else Loss(sums, BatchLoss(load, ranks)))
        if not self.bias_rate:
            return
        if self._pending is None or self._pending.gate() is not self:
            self._pending = PendingLoad(self, self._batch)
        if not any(weight.requires_grad for weight in self.parameters()):  # backward may or may not come this way
            if awaits_backward() and not recomputing():
                self._pending.add(load)
        elif scores.requires_grad:  # backward passes through the scores once, however often checkpointing computes them
            scores.register_hook(partial(self._pending.add, load))

    def update_bias(self) -> None:
        """Favour the experts that got too few tokens since the last update. Any torch optimizer's step calls this."""
        if self._pending:
            self._pending.move_bias()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pending": None}  # like gradients, a load belongs to the original

    def __setattr__(self, name: str, value: Any) -> None:
        """Loading with `assign=True` comes this way."""
        is_bias = name == "selection_bias" and isinstance(value, Tensor)
        super().__setattr__(name, precise(value) if is_bias else value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The bias follows the module's device but never goes to 16 bits, where its steps would round away."""
        bias = self.selection_bias
        super()._apply(fn, recurse)
        if bias is not None and self.selection_bias is not None and self.selection_bias.dtype.itemsize < 4:
            self.selection_bias = precise(bias).to(self.selection_bias.device)
        return self


class BatchLoss:
    """Makes this rank's part of the whole batch's loss, so that the mean over ranks is what one process would get."""

    def __init__(self, load: Tensor, ranks: int) -> None:
        self.load, self.is_summed = load, False
        self.share = 1 / ranks  # of the batch that `load` covers

    def settle(self, summed_load: Tensor | None) -> None:
        """Without the load of all ranks, the loss is that of this rank's tokens."""
        self.is_summed = True
        if summed_load is not None:
            self.load, self.share = summed_load, 1

    def __call__(self, sums: Tensor) -> Tensor:
        weights = self.load / self.load[-1].clamp(min=1).square()
        return sums.dot(weights if self.share == 1 else weights * self.share)
