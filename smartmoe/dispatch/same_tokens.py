"""All ranks hold the same tokens: each computes its own experts, and one sum over the ranks completes the output."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.dispatch.call import Call, Gradients, Payload
from smartmoe.dispatch.pipeline import run_plan
from smartmoe.planner.plan import Plan
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import as_words, told_to_all

INLINE_BYTES = 1 << 15  # a partial sum this small rides in the first message


class SumOfGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: dist.ProcessGroup, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sums = [grad.clone(memory_format=torch.contiguous_format) for grad in grads]
        for total in sums:
            dist.all_reduce(total, group=ctx.group)
        return None, *sums


class SumOfOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, call: Call, ep_group: ExpertGroup, group: dist.ProcessGroup) -> Tensor:
        inline = partial.nbytes <= INLINE_BYTES
        subject = (*call.subject(), ("the number of tokens, with same_tokens=True,", len(partial)))
        # Ranks whose routing differs hold different tokens, and their sum would mean nothing.
        routing = (call.keys * torch.arange(1, len(partial) + 1, device=partial.device)[:, None]).sum().view(1)
        payload = torch.cat([routing, as_words(partial)]) if inline else routing
        handshake = ep_group.handshake(call.name, subject, call.notes(Payload.NOTHING), payload)
        if any(handshake.idle) or len(set(handshake.table[:, 0].tolist())) > 1:
            raise told_to_all(ValueError(f"{call.name} has same_tokens=True, but the ranks routed different tokens"))
        if inline:
            parts = handshake.payloads[:, 1:].view(partial.dtype)[:, : partial.numel()]
            return parts.unflatten(1, partial.shape).sum(0, dtype=call.scores.dtype).to(partial.dtype)
        total = partial.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad, None, None, None


def run_on_same_tokens(call: Call, ep_group: ExpertGroup, group: dist.ProcessGroup) -> Tensor:
    training, x, scores = call.gradients == Gradients.NEEDED, call.x, call.scores
    if training:
        x, scores = SumOfGradients.apply(group, x, scores)
    try:
        call.require_valid(call.keys)
        partial = run_plan(replace(call, x=x, scores=scores), Plan(), training)
    except (ValueError, RuntimeError) as error:
        ep_group.refuse(error)
    return SumOfOutputs.apply(partial, call, ep_group, group)
