"""Gives the routers of a Hugging Face MoE model a balance loss, so that `balance_loss` finds one as in any gate.

Most programs never ask for it. So a call only keeps its logits, and the arithmetic waits until the loss is collected.
"""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from smartmoe.dispatch.custom_ops import like
from smartmoe.dispatch.history import recomputing
from smartmoe.gates.base_gate import BaseGate
from smartmoe.gates.context import padding_of
from smartmoe.gates.loss import WATCHED, Loss, evict
from smartmoe.gates.top_k_gate import BatchGate, BatchLoss
from smartmoe.gates.utils import count, precise, without
from smartmoe.groups import GroupRef
from smartmoe.models.hf_experts import TransformersExperts

ROUTER_NAMES = "router", "gate"  # of the experts' sibling, in every family


class LogitsLoss(BatchLoss):
    """`TopKGate`'s balance loss, made from the logits `[S, E]` of one call."""

    def __init__(self, logits: Tensor, ids: Tensor, padding: Tensor | None, ranks: int) -> None:
        self.ids, self.padding, self.experts, self.ranks = ids, padding, logits.shape[1], ranks
        self.dtype = torch.promote_types(logits.dtype, torch.float32)
        self.share, self.is_summed = 1 / ranks, ranks == 1

    @cached_property
    def load(self) -> Tensor:  # type: ignore[override]
        slots = count(without(self.padding, self.ids, -1), self.experts)
        return torch.cat([slots, slots.sum(0, keepdim=True)]).to(self.dtype)

    def __call__(self, logits: Tensor) -> Tensor:
        mass = without(self.padding, precise(logits).softmax(-1)).sum(0)
        return super().__call__(F.pad(mass * (self.experts * self.ranks * self.ids.shape[1]), (0, 1)))


class RouterBalance(BatchGate):
    """A gate without weights, which passes a router's choice on and keeps its loss."""

    def __init__(self, num_experts: int, top_k: int) -> None:
        super().__init__(num_experts, 1)
        self.top_k, self._batch = top_k, GroupRef(None)

    def forward(self, logits: Tensor, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        if not recomputing() and any(loss.is_abandoned and not loss.is_stale for loss in self._losses.with_graph):
            # Without smartmoe, the activations of an earlier call would have been freed with its output.
            ours = (loss for loss in WATCHED if isinstance(loss.finish, LogitsLoss))
            evict([loss for loss in ours if loss.is_abandoned and not loss.backward_ran])
        self._losses.replace(self._loss(logits, ids))
        return ids, scores

    def _loss(self, logits: Tensor, ids: Tensor) -> Loss:
        ranks = dist.get_world_size(self._batch.group) if self.training and dist.is_initialized() else 1
        return Loss(logits, LogitsLoss(logits, ids, padding_of(logits), ranks))

    def watch(self, logits: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Returns the scores to go on with."""
        if torch.compiler.is_dynamo_compiling():
            results = [like(scores.shape, scores.dtype, scores.device)]
            return self.call_opaquely("_copy_of_scores", [logits, ids, scores], results, uses_parameters=False)[0]
        return self._watch(logits, ids, scores)

    def _copy_of_scores(self, logits: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return self._watch(logits.clone(), ids.clone(), scores).clone()  # the compiler reuses its tensors' memory

    @torch._disable_dynamo
    def _watch(self, logits: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        if self.training or torch.is_grad_enabled():
            return self(logits, ids, scores)[1]
        self._losses.keep_until_next_call(self._loss(logits, ids))  # a decoding step has no time for more
        return scores


def watch_routers(model: PreTrainedModel) -> None:
    top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    for block in list(model.modules()):
        if isinstance(experts := getattr(block, "experts", None), TransformersExperts) and experts is not block:
            routers = (getattr(block, name, None) for name in ROUTER_NAMES)
            router = next((each for each in routers if isinstance(each, nn.Module)), None)
            if router is not None and not isinstance(router, BaseGate):
                router.balance = RouterBalance(experts.placement.num_experts, top_k).train(router.training)
                router.register_forward_hook(_after_router)


def _after_router(router: Any, _: object, output: Any) -> Any:
    """Nearly all routers return logits, scores and ids. Llama 4's has no ids, and some return the logits alone."""
    parts = list(output) if isinstance(output, tuple) else [output]
    tensors = [place for place, part in enumerate(parts) if isinstance(part, Tensor)]
    floats = [place for place in tensors if parts[place].is_floating_point()]
    if integers := [parts[place] for place in tensors if place not in floats]:
        first, second = floats[:2]
        logits, scores = (second, first) if parts[second].shape[-1] > parts[first].shape[-1] else (first, second)
        ids = integers[0]
    else:
        logits, scores = floats[-1], floats[0]
        ids = parts[logits].detach().topk(router.balance.top_k).indices
    parts[scores] = router.balance.watch(parts[logits].flatten(0, -2), ids.flatten(0, -2), parts[scores])
    return tuple(parts) if isinstance(output, tuple) else parts[0]
