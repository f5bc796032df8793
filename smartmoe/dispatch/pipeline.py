"""Runs a plan, forward and backward, inside one autograd function.

Both directions are one walk, with different work in it:

    post every receive -> start every dispatch -> work that needs no wire
    -> each chunk's experts as it arrives, and its combine -> more work that needs no wire -> add what returned

A lane is a queue, so every dispatch is issued before the first combine, which has to wait for the experts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from smartmoe.dispatch.call import Call
from smartmoe.dispatch.dispatcher import Dispatcher, Work
from smartmoe.dispatch.shadows import Shadows
from smartmoe.dispatch.tables import by_key
from smartmoe.experts.interface import Grads, Tape, Weights
from smartmoe.experts.room import room_for_exchange
from smartmoe.experts.slots import Slots
from smartmoe.experts.sums import empty_sums
from smartmoe.planner.plan import Plan
from smartmoe.trace.ranges import span

LEAD, TAIL, SHADOWS = "lead", "tail", "shadows"  # the batches of own tokens; the others are named by their chunk


class Pipeline:
    def __init__(self, call: Call, plan: Plan) -> None:
        self.call, self.plan, self.experts = call, plan, call.experts
        self.tapes: dict[int | str, Tape] = {}
        self.borrowed: list[Tensor] = []
        self.dispatcher: Dispatcher | None = None
        self.interrupted: BaseException | None = None

    def kept_lists(self) -> list[list[Tensor]]:
        return [self.borrowed, *(tape.tensors for tape in self.tapes.values())]

    @contextmanager
    def _running(self, direction: str) -> Iterator[Callable[[], AbstractContextManager[object]]]:
        ep_group = self.call.ep_group
        if ep_group is None or not self.plan.chunks:
            yield nullcontext
            return
        room = nullcontext() if self.plan.merged else room_for_exchange(ep_group.device)
        with (
            ep_group.guarded(f"{self.call.name}, {direction}"),
            room,
            ep_group.transport.computing() as on_callers_stream,
        ):
            yield on_callers_stream

    def _walk(
        self, parts: Sequence[Tensor], backward: bool, work: Work, sums: list[Any], first: Callable[[], None] | None
    ) -> Iterator[None]:
        """Pauses twice, where the caller has work that needs no wire: after the dispatches and after the combines."""
        journeys = []
        if self.dispatcher:
            formats = self.call.formats(backward)
            rows = formats[0].pack(*parts)
            journeys = [self.dispatcher.journey(c, rows, formats, work, sums) for c in range(len(self.plan.chunks))]
            del rows

        def advance(chunks: Sequence[int]) -> None:
            for chunk in chunks:
                next(journeys[chunk], None)

        every = range(len(journeys))
        advance(every)
        if first:
            first()
        advance(every)
        yield
        advance(self.plan.relay_order())
        yield
        advance(every)

    def _travelling(self, keys: Tensor) -> Tensor:
        """The keys, with 0 for the choices that this rank serves itself."""
        stays = (self.call.placement.holder == self.call.rank) & (not self.plan.merged)
        if self.plan.loan:
            stays[self.plan.loan.borrowed] = True
        return by_key(np.where(stays, 0, np.arange(1, len(stays) + 1)), 0, keys.device)[keys]

    def _own_batches(self, keys: Tensor, scores: Tensor) -> dict[str, Slots]:
        plan, batches = self.plan, {}
        if not plan.merged and self.experts.count:
            own = self.call.slots(keys, scores, plan.own_counts)
            cut = plan.lead
            batches = {LEAD: own} if cut is None else {LEAD: own.part(0, cut), TAIL: own.part(cut, len(own))}
        if plan.loan and (count := len(plan.loan.borrowed)):
            index = np.full(self.call.placement.num_experts, count)
            index[plan.loan.borrowed] = range(count)
            batches[SHADOWS] = Slots.sort(by_key(index, count, keys.device)[keys], scores, count, plan.loan.counts)
        return {name: slots for name, slots in batches.items() if len(slots) or name == LEAD}

    def forward(self, x: Tensor, scores: Tensor, weights: Weights, keep: bool, grad_enabled: bool) -> Tensor:
        call, plan = self.call, self.plan

        def run(batch: int | str, its_weights: Weights, rows: Tensor, slots: Slots, onto: Tensor | None) -> Tensor:
            with batch_span(batch, slots):
                result, self.tapes[batch] = self.experts.forward(its_weights, rows, slots, onto, keep)
            return result

        def serve(chunk: int, arrived: list[Tensor]) -> list[Tensor]:
            rows, their_scores, keys = arrived
            if not self.experts.count or not (len(rows) or plan.merged):
                return [sums[0][:0]]
            return [run(chunk, weights, rows, call.slots(keys, their_scores, plan.chunks[chunk].counts), None)]

        def run_own(batch: str, its_weights: Weights) -> None:
            if batch in own:
                sums[0] = run(batch, its_weights, x, own[batch], sums[0])

        with self._running("forward") as on_callers_stream:
            sums: list[Any] = [None]  # a lone batch makes its own, which may spare a GPU the wide copy
            travelling, shadows = call.keys, self._shadows(weights, backward=False)
            if call.ep_group and plan.chunks:
                travelling = self._travelling(call.keys)
                self.dispatcher = Dispatcher(call.ep_group, plan, travelling)
            if call.output and (plan.chunks or not self.experts.count):
                sums = [empty_sums(len(x), call.output[0], scores)]
            walk = self._walk([x, scores, travelling], False, serve, sums, shadows.lend if shadows else None)
            next(walk)
            own = self._own_batches(call.keys, scores)
            run_own(LEAD, weights)
            next(walk)
            if not call.settings.overlap:
                next(walk, None)
            with on_callers_stream(), torch.set_grad_enabled(grad_enabled):
                self.interrupted = call.try_meanwhile()
            run_own(TAIL, weights)
            if shadows:
                self.borrowed += shadows.borrow()
                run_own(SHADOWS, self.borrowed)
            next(walk, None)
            output = sums[0].to(call.output[1] if call.output else x.dtype)
        # Backward needs only their shapes, and checkpointing must be able to free them.
        self.call = replace(call, x=hollow(x), keys=hollow(call.keys), scores=hollow(scores))
        return output

    def _shadows(self, weights: Weights, backward: bool) -> Shadows | None:
        ep_group, loan = self.call.ep_group, self.plan.loan
        return Shadows(ep_group, self.experts, weights, loan, backward) if ep_group and loan else None

    def backward(self, grad: Tensor, weights: Weights, wanted: Sequence[bool]) -> tuple[Tensor, Tensor, Grads]:
        call, tapes = self.call, self.tapes
        top_k = call.keys.shape[1]

        def run(batch: int | str, its_weights: Weights, upstream: Tensor, onto: list[Any]) -> list[Tensor]:
            slots = tapes[batch].slots
            with batch_span(batch, slots):
                x_grad, slot_grads = self.experts.input_grad(its_weights, tapes[batch], upstream, onto[0])
                onto[1].view(-1)[slots.places] = slot_grads
            return [x_grad, onto[1]]

        def serve(chunk: int, arrived: list[Tensor]) -> list[Tensor]:
            if chunk not in tapes:
                return [total[:0] for total in sums]
            return run(chunk, weights, arrived[0], [None, sums[1].new_zeros(len(arrived[0]), top_k)])

        def run_own(batch: str, its_weights: Weights) -> None:
            if batch in tapes:
                sums[:] = run(batch, its_weights, grad, sums)

        with self._running("backward"):
            sums: list[Any] = [None, call.scores.new_zeros(len(grad), top_k)]
            if self.dispatcher or not tapes:
                sums[0] = empty_sums(len(grad), call.x.shape[1], call.scores)
            shadows = self._shadows(weights, backward=True) if any(wanted) else None
            walk = self._walk([grad], True, serve, sums, None)
            next(walk)
            run_own(SHADOWS, self.borrowed)
            if shadows:
                shadows.repay(self._weight_grad(self.borrowed, [SHADOWS], [True] * len(self.borrowed)), self.borrowed)
            run_own(LEAD, weights)
            next(walk)
            if self.plan.merged:  # the link is fast, so free its buffers before the gradients are allocated
                next(walk, None)
            run_own(TAIL, weights)
            grads = self._weight_grad(weights, [batch for batch in tapes if batch != SHADOWS], wanted)
            if shadows:
                shadows.collect(grads)
            next(walk, None)
            self.borrowed.clear()
            return sums[0].to(call.x.dtype), sums[1], grads

    def _weight_grad(self, weights: Weights, batches: Sequence[int | str], wanted: Sequence[bool]) -> Grads:
        if not weights:
            return []
        with span("weight gradients"):
            tapes = [self.tapes[batch] for batch in batches if batch in self.tapes]
            return self.experts.weight_grad(weights, tapes, wanted, self.call.grad_scale)


def hollow(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, tensor.shape[1])


def batch_span(batch: int | str, slots: Slots) -> AbstractContextManager[object]:
    if isinstance(batch, int):
        return span("experts", chunk=batch, slots=len(slots))
    return span("shadows" if batch == SHADOWS else "own tokens", slots=len(slots))


class Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pipeline: Pipeline, anchor: Tensor, x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        output = pipeline.forward(x, scores, weights, keep=True, grad_enabled=True)
        lists = pipeline.kept_lists()
        ctx.pipeline, ctx.sizes = pipeline, [len(weights), *map(len, lists)]
        # The anchor makes every rank recompute here under checkpointing, even one that keeps nothing else.
        ctx.save_for_backward(*weights, *(tensor for kept in lists for tensor in kept), anchor)
        for kept in lists:
            kept.clear()
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # torch's `once_differentiable` would let the second derivative be zero at times
            raise RuntimeError("an MoE layer has no second derivative, so backward cannot take create_graph=True")
        pipeline, weights = ctx.pipeline, list[Tensor]()
        saved = iter(ctx.saved_tensors)
        for kept, size in zip([weights, *pipeline.kept_lists()], ctx.sizes):
            kept[:] = islice(saved, size)
        del saved
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, each is then freed after its last use
        with span("backward", layer=pipeline.call.layer[0]), torch.autocast(grad.device.type, enabled=False):
            x_grad, score_grad, grads = pipeline.backward(grad, weights, ctx.needs_input_grad[4:])
        return None, None, x_grad, score_grad, *grads


def run_plan(call: Call, plan: Plan, training: bool) -> Tensor:
    """If `training`, the output needs a gradient even where this rank's inputs need none: its peers' do."""
    pipeline, weights, grad_enabled = Pipeline(call, plan), call.experts.weights(), torch.is_grad_enabled()
    if training:
        output = Routed.apply(pipeline, call.x.new_empty(0).requires_grad_(), call.x, call.scores, *weights)
    else:
        with torch.no_grad():
            output = pipeline.forward(call.x, call.scores, weights, False, grad_enabled)
    if pipeline.interrupted:
        raise pipeline.interrupted
    return output
