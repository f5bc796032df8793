"""All ranks hold the same tokens: each computes its own experts, and one sum over the ranks completes the output."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from smartmoe.dispatch.call import Call, Gradients, Notes, Payload
from smartmoe.dispatch.history import recomputing
from smartmoe.trace.unobserved import unobserved
from smartmoe.transport.caller import THIS_THREAD
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import Handshake, State, as_words, checksum, told_to_all

INLINE_BYTES = 1 << 15  # a partial sum this small rides in the handshake


@dataclass
class Forward:
    """What the backward needs to know, some of which only the handshake at the forward's end tells."""

    ep_group: ExpertGroup
    name: str
    number: int = 0


class SumOfGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.its_forward = forward
        return tuple(each.view_as(each) for each in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        forward = ctx.its_forward
        with forward.ep_group.lock:
            with forward.ep_group.backward_of(forward.name, forward.number):  # an all-reduce cannot be isolated
                sums = [grad.clone(memory_format=torch.contiguous_format) for grad in grads]
            for work in [
                dist.all_reduce(total, group=forward.ep_group.process_group(), async_op=True) for total in sums
            ]:
                work.wait()
        return None, *sums


class SumOfOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, call: Call, forward: Forward, notes: Notes, bound: int | None) -> Tensor:
        ep_group = forward.ep_group
        rows = partial if bound is None else F.pad(partial, (0, 0, 0, bound - len(partial)))
        inline = rows.nbytes <= INLINE_BYTES
        subject = (*call.subject(), ("the number of tokens, with same_tokens=True,", len(partial)))
        # Ranks whose routing differs hold different tokens, and their sum would mean nothing.
        routing = (call.keys * torch.arange(1, len(partial) + 1, device=partial.device)[:, None]).sum().view(1)
        payload = torch.cat([routing, as_words(rows)]) if inline else routing
        state = State.BOUNDED if bound else State.CALLING
        handshake = ep_group.handshake(call.name, subject, notes, payload, state, bool(bound))
        require_same_routing(call, handshake, routing)
        heard = [Notes(*each) for each in handshake.notes]
        if len({each.fingerprint for each in heard} - {0}) > 1:
            raise told_to_all(
                ValueError(f"{call.name} has same_tokens=True, but the ranks' threads brought different ones")
            )
        if any(each.gradients == Gradients.NEEDED for each in heard):
            forward.number = ep_group.number_forward()
        if inline:
            parts = handshake.payloads[:, 1:].view(partial.dtype)[:, : partial.numel()]
            return parts.unflatten(1, partial.shape).sum(0, dtype=partial.dtype)  # CUDA's autocast would widen it
        total = partial.clone()
        dist.all_reduce(total, group=ep_group.process_group())
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None, None


def require_same_routing(call: Call, handshake: Handshake, routing: Tensor) -> None:
    problem = f"{call.name} has same_tokens=True, but the ranks routed different tokens"
    if handshake.payloads_on_host is None and not routing.is_cpu:
        torch._assert_async((handshake.payloads[:, 0] == routing).all(), problem)
        return
    seen = handshake.payloads if handshake.payloads_on_host is None else handshake.payloads_on_host
    if any(handshake.idle) or len(set(seen[:, 0].tolist())) > 1:
        raise told_to_all(ValueError(problem))


def request_checksum(x: Tensor) -> int:
    """A checksum of the tokens if the caller is not the program's main thread, and otherwise 0.

    Each rank serves its threads in an order of its own, and two requests may well be routed alike.
    """
    if THIS_THREAD.caller.thread == threading.main_thread().ident or recomputing():
        return 0
    with unobserved():
        return checksum(tuple(x.detach().flatten()[:: x.numel() // 61 + 1].tolist())) >> 1 | 1


def run_on_same_tokens(call: Call, ep_group: ExpertGroup, run_locally: Callable[[Call], Tensor]) -> Tensor:
    x, scores, forward = call.x, call.scores, Forward(ep_group, call.name)
    if call.gradients == Gradients.NEEDED:
        x, scores = SumOfGradients.apply(forward, x, scores)
    try:
        partial = run_locally(replace(call, x=x, scores=scores))
    except (ValueError, RuntimeError) as error:
        ep_group.refuse(error)
    notes = call.notes(Payload.NOTHING, fingerprint=0 if call.bound else request_checksum(call.x))
    return SumOfOutputs.apply(partial, call, forward, notes, call.bound)
