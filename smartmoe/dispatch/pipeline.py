"""Runs a plan. Forward and backward are plain functions of tensors, and have the same shape:

    the wire:     dispatch 0 | dispatch 1 | dispatch 2 | combine 0 | combine 1 | combine 2
    the experts:  own tokens | chunk 0    | chunk 1    | chunk 2   | work that needs no wire | unpermute

The rank's own tokens need no wire. The first of them, the *lead*, fill the wait for the first chunk. The others, the
*tail*, fill the wait for the last combine, as do the shadows, the shared experts and the weights' gradients. Every wait
for rows or weights is a `Transfer.wait`, in `dispatcher.py` or `shadows.py`. Under `interleave`, `hand_over` comes
ahead of them, and other micro-batches fill the waits too.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smartmoe.dispatch.call import Call
from smartmoe.dispatch.dispatcher import Dispatcher, Exchange
from smartmoe.dispatch.micro_batch import current
from smartmoe.dispatch.shadows import Shadows
from smartmoe.experts import ops
from smartmoe.experts.interface import Grads, RowGrads, Tape, Weights
from smartmoe.experts.keys import key_table
from smartmoe.experts.reserved_sms import sms_reserved_for_exchange
from smartmoe.experts.slots import Slots, empty_sums
from smartmoe.planner.plan import Plan
from smartmoe.trace.ranges import span

Batch = int | str  # a chunk's number, or one of these batches of the rank's own tokens:
LEAD, TAIL, SHADOWS = "lead", "tail", "shadows"


@dataclass
class Saved:
    """What forward leaves for backward."""

    call: Call
    plan: Plan
    dispatcher: Dispatcher | None = None
    number: int = 0  # by which the ranks know this forward
    tapes: dict[Batch, Tape] = field(default_factory=dict)
    borrowed: list[Tensor] = field(default_factory=list)  # the shadows' weights

    def tensor_lists(self) -> list[list[Tensor]]:
        return [self.borrowed, *(tape.tensors for tape in self.tapes.values())]


def forward(call: Call, plan: Plan, x: Tensor, scores: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Saved]:
    """The output, and what backward needs of this pass. Without `keep` there will be no backward."""
    # Backward needs only the inputs' shapes, and checkpointing must be able to free them.
    saved = Saved(replace(call, x=hollow(x), keys=hollow(call.keys), scores=hollow(scores)), plan)

    def compute(batch: Batch, its_weights: Weights, rows: Tensor, slots: Slots, onto: Tensor | None) -> Tensor:
        with batch_span(batch, slots):
            sums, saved.tapes[batch] = call.experts.forward(its_weights, rows, slots, onto, keep)
        return sums

    def compute_chunk(chunk: int, arrived: list[Tensor], _: object) -> list[Tensor]:
        rows, their_scores, keys = arrived
        if not call.experts.count or not (len(rows) or plan.merged):
            return [call.no_output(0)]
        return [compute(chunk, weights, rows, call.slots(keys, their_scores, plan.chunks[chunk].counts), None)]

    def compute_own(batch: str, its_weights: Weights) -> None:
        if batch in own:
            compute(batch, its_weights, x, own[batch], sums[0])

    if not plan.chunks:  # nothing travels
        output = compute(LEAD, weights, x, call.slots(call.keys, scores), None) if call.experts.count else None
        return (call.no_output(len(x)) if output is None else output).to(call.output_dtype), saved

    assert call.ep_group is not None
    saved.number = call.ep_group.number_forward() if keep else 0
    if keep and (micro_batch := current()):
        micro_batch.keeps_activations = True
    # Other micro-batches use the caller's stream in the middle of this pass, and free what a fork has allocated.
    computing = nullcontext(nullcontext) if call.takes_turns else call.ep_group.transport.computing()
    with exchanging(call, plan), computing as on_callers_stream:
        shadows = Shadows(call, weights, plan.loan, backward=False) if plan.loan else None
        saved.dispatcher = Dispatcher(call, plan)
        exchange = Exchange(saved.dispatcher, *call.formats(backward=False))
        if shadows:
            shadows.lend()
        exchange.dispatch(x, scores, saved.dispatcher.travelling(call.keys))
        own = own_batches(call, plan, scores)
        sums = [call.no_output(len(x))] if own else []
        if not call.interleaved:
            compute_own(LEAD, weights)
        call.hand_over()
        exchange.serve(compute_chunk)
        if call.interleaved:  # the replies leave first, since forward waits for the link
            compute_own(LEAD, weights)
        if call.settings.overlap:
            with on_callers_stream():
                call.meanwhile.run()
        compute_own(TAIL, weights)
        if shadows:
            saved.borrowed += shadows.borrow()
            compute_own(SHADOWS, saved.borrowed)
        call.hand_over()
        return exchange.collect(sums)[0].to(call.output_dtype), saved


def backward(saved: Saved, grad: Tensor, weights: Weights, wanted: Sequence[bool]) -> tuple[Tensor, Tensor, Grads]:
    """The gradients of the input, of the scores and of the `wanted` weights.

    It stays on the caller's stream. Autograd frees each saved tensor after its last use, and the allocator would hand
    out those that the caller made, such as the input, while another stream was still reading them.
    """
    call, plan, tapes = saved.call, saved.plan, saved.tapes
    held = [tape for batch, tape in tapes.items() if batch != SHADOWS]

    def zeros(rows: int) -> list[Tensor]:
        return [empty_sums(rows, like.shape[1], call.scores) for like in (call.x, call.scores)]

    def compute(batch: Batch, its_weights: Weights, rows: Tensor, onto: Any, out: Any = None) -> RowGrads:
        with batch_span(batch, tapes[batch].slots):
            return call.experts.input_grad(its_weights, tapes[batch], rows, onto, out)

    def compute_chunk(chunk: int, arrived: list[Tensor], out: list[Tensor] | None) -> RowGrads:
        return compute(chunk, weights, arrived[0], None, out) if chunk in tapes else zeros(0)

    def compute_own(batch: str, its_weights: Weights) -> None:
        if batch in tapes:
            compute(batch, its_weights, grad, sums)

    def prepare(its_weights: Weights, its_tapes: list[Tape], its_wanted: Sequence[bool]) -> None:
        call.experts.prepare_backward(its_weights, its_tapes, its_wanted, call.grad_scale)

    def weight_grads(its_weights: Weights, its_tapes: list[Tape], its_wanted: Sequence[bool]) -> Grads:
        if not its_weights:
            return []
        with span("weight gradients"):
            return call.experts.weight_grad(its_weights, its_tapes, its_wanted, call.grad_scale)

    if saved.dispatcher is None:
        prepare(weights, held, wanted)
        x_grad, score_grad = compute(LEAD, weights, grad, None) if tapes else zeros(len(grad))
        return x_grad.to(call.x.dtype), score_grad, weight_grads(weights, held, wanted)

    with exchanging(call, plan, backward_of=saved.number):
        shadows = Shadows(call, weights, plan.loan, backward=True) if plan.loan and any(wanted) else None
        exchange = Exchange(saved.dispatcher, *call.formats(backward=True))
        exchange.dispatch(grad)
        sums: RowGrads = zeros(len(grad)) if LEAD in tapes or SHADOWS in tapes else []
        loan = saved.borrowed, [tapes[SHADOWS]] if SHADOWS in tapes else [], [bool(shadows)] * len(saved.borrowed)
        prepare(*loan)
        compute_own(SHADOWS, saved.borrowed)
        if shadows:
            shadows.repay(weight_grads(*loan), saved.borrowed)
        prepare(weights, held, wanted)
        compute_own(LEAD, weights)
        call.hand_over()
        exchange.serve(compute_chunk)
        if micro_batch := current():
            micro_batch.in_forward = False
        # On a fast link the buffers are freed before the weights' gradients are allocated.
        if collected := plan.merged and not call.takes_turns:
            sums = exchange.collect(sums)
        compute_own(TAIL, weights)
        grads = weight_grads(weights, held, wanted)
        call.hand_over()
        if shadows:
            shadows.collect(grads)
        x_grad, score_grad = sums if collected else exchange.collect(sums)
        return x_grad.to(call.x.dtype), score_grad, grads


@contextmanager
def exchanging(call: Call, plan: Plan, backward_of: int = 0) -> Iterator[None]:
    """Surrounds a pass's transfers. It keeps the ranks in step, and reserves SMs for NCCL if the pass overlaps."""
    ep_group = call.ep_group
    assert ep_group is not None
    if backward_of:
        in_step = ep_group.backward_of(call.name, backward_of, call.takes_turns)
    else:
        in_step = ep_group.abort_on_error(f"{call.name}, forward")
    reserved = nullcontext() if plan.merged else sms_reserved_for_exchange(ep_group.device, len(plan.next_ranks))
    with in_step, reserved:
        yield


def own_batches(call: Call, plan: Plan, scores: Tensor) -> dict[str, Slots]:
    """The slots of this rank's tokens that it computes itself."""
    batches = {}
    if not plan.merged and call.experts.count:
        own, cut = call.slots(call.keys, scores, plan.own_counts), plan.lead
        batches = {LEAD: own} if cut is None else {LEAD: own.part(0, cut), TAIL: own.part(cut, len(own))}
    if plan.loan and (count := len(plan.loan.borrowed)):
        index = np.full(call.placement.num_experts, count)
        index[plan.loan.borrowed] = range(count)
        table = key_table(index, count, scores.device)
        batches[SHADOWS] = ops.sort_by_expert(call.keys, scores, table, count, plan.loan.counts)
    return {name: slots for name, slots in batches.items() if len(slots) or name == LEAD}


def hollow(tensor: Tensor) -> Tensor:
    """A tensor of the same width, dtype and device, with no rows."""
    return tensor.new_empty(0, tensor.shape[1])


def batch_span(batch: Batch, slots: Slots) -> AbstractContextManager[object]:
    if isinstance(batch, int):
        return span("experts", chunk=batch, slots=len(slots))
    return span("shadows" if batch == SHADOWS else "own tokens", slots=len(slots))


class Routed(torch.autograd.Function):
    """Has autograd keep the saved tensors between the passes, so that checkpointing and offloading see them."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, plan: Plan, anchor: Tensor, x: Tensor, scores: Tensor, *weights: Tensor
    ) -> Tensor:
        output, ctx.saved = forward(call, plan, x, scores, weights, keep=True)
        lists = ctx.saved.tensor_lists()
        ctx.sizes = [len(weights), *map(len, lists)]
        # The anchor makes every rank recompute here under checkpointing, even one that keeps nothing else.
        ctx.save_for_backward(*weights, *(tensor for kept in lists for tensor in kept), anchor)
        for kept in lists:
            kept.clear()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # torch's `once_differentiable` would let the second derivative be zero at times
            raise RuntimeError("an MoE layer has no second derivative, so backward cannot take create_graph=True")
        saved, weights, tensors = ctx.saved, list[Tensor](), iter(ctx.saved_tensors)
        for kept, size in zip([weights, *saved.tensor_lists()], ctx.sizes):
            kept[:] = islice(tensors, size)
        del tensors
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, each is then freed after its last use
        with span("backward", layer=saved.call.layer[0]), torch.autocast(grad.device.type, enabled=False):
            x_grad, score_grad, grads = backward(saved, grad, weights, ctx.needs_input_grad[5:])
        for kept in saved.tensor_lists():
            kept.clear()
        return None, None, None, x_grad, score_grad, *grads


def run_plan(call: Call, plan: Plan, training: bool) -> Tensor:
    """If `training`, the output needs a gradient even where this rank's inputs need none: the others' do."""
    weights = call.weights
    if training:
        return Routed.apply(call, plan, call.x.new_empty(0).requires_grad_(), call.x, call.scores, *weights)
    with torch.no_grad():
        return forward(call, plan, call.x, call.scores, weights, keep=False)[0]
