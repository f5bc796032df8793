"""Stacked MLPs on a GPU, where launches and passes over memory are what counts.

    forward:   permute -> grouped GEMM -> activate -> grouped GEMM -> unpermute
    backward:  the same five steps for the input's gradient, and two grouped GEMMs for the weights'

The weights' gradients are computed once for all batches, from operands that are sorted by expert across the batches.
Each batch's backward writes its share of them as it goes, so that nothing is copied to merge them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smartmoe.experts import ops
from smartmoe.experts.interface import Grads, RowGrads, Tape, Weights
from smartmoe.experts.kernels import choice
from smartmoe.experts.slots import Slots, empty_sums
from smartmoe.experts.stacked import Stacked

BIAS_COLUMNS = 16  # a bias's gradient is a GEMM too, and Triton counts only multiples of 16 as aligned


@dataclass
class Operands:
    """Of the weights' gradients, with a row for each slot of all batches. None where no gradient is wanted."""

    slots: Slots  # only their counts matter
    scale: float  # what `hidden` and the permuted inputs are multiplied by
    first_wanted: bool
    pre_grad: Tensor | None
    grad: Tensor | None
    hidden: Tensor | None


class Share(NamedTuple):
    """A batch's place in the operands: how far each expert's slots are shifted there, or None for a lone batch."""

    operands: Operands
    shifts: Tensor | None


class GpuMLP(Stacked):
    def forward(
        self, weights: Weights, x: Tensor, slots: Slots, onto: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tape]:
        w1, w2, b1, b2 = self.named(weights)
        if is_empty(slots):
            return empty_sums(len(x), w2.shape[1], x) if onto is None else onto, Tape(slots)
        pre = ops.grouped_gemm(ops.permuted(x, slots), w1.mT, slots)
        outputs = ops.grouped_gemm(ops.activate(pre, b1, slots, self.activation), w2.mT, slots)
        sums = x.new_empty(x.shape[0], w2.shape[1]) if onto is None else onto
        ops.unpermute(outputs, slots, onto, sums, b2)
        return sums, Tape(slots, [x, pre] if keep else [])

    def prepare_backward(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> None:
        if not (tapes := [tape for tape in tapes if not is_empty(tape.slots)]):
            return
        (w1, w2, *_), first, second = weights, any(wanted[0::2]), any(wanted[1::2])
        merging = len(tapes) > 1 and (first or second)
        slots, shifts = merge([tape.slots for tape in tapes]) if merging else (tapes[0].slots, [None] * len(tapes))

        def rows(width: int, needed: bool) -> Tensor | None:
            return w1.new_empty(len(slots), width) if needed else None

        # grouped_mm cannot scale its result, so its operands are scaled. float16's would underflow.
        early = scale if w1.dtype == torch.bfloat16 else 1
        buffers = rows(w1.shape[1], first and merging), rows(w2.shape[1], second and merging), rows(w2.shape[2], second)
        operands = Operands(slots, early, first, *buffers)
        for tape, its_shifts in zip(tapes, shifts):
            tape.notes = Share(operands, its_shifts)

    def input_grad(
        self, weights: Weights, tape: Tape, grad: Tensor, onto: RowGrads | None, out: RowGrads | None = None
    ) -> RowGrads:
        (w1, w2, b1, b2), slots = self.named(weights), tape.slots
        if is_empty(slots):
            return onto or (empty_sums(len(grad), w1.shape[2], grad), empty_sums(len(grad), slots.top_k, grad))
        operands, shifts = tape.notes
        rows = ops.permuted(grad, slots, operands.grad, shifts)
        pre_grad, score_grad = ops.activate_backward(
            *(ops.grouped_gemm(rows, w2, slots), tape.tensors.pop(), b1, slots, self.activation),
            *(operands.hidden, operands.pre_grad, shifts, operands.scale),
        )
        if shifts is None:
            operands.grad = None if operands.hidden is None else rows
            operands.pre_grad = pre_grad if operands.first_wanted else None
        del rows
        if b2 is not None:
            score_grad += (grad @ b2.T)[slots.rows, slots.experts.clamp(max=len(b2) - 1)]
        sums = onto or out or (grad.new_empty(len(grad), w1.shape[2]), score_grad.new_empty(len(grad), slots.top_k))
        x_grad = ops.grouped_gemm(pre_grad, w1, slots)
        ops.unpermute(x_grad, slots, None if onto is None else onto[0], sums[0], None, (score_grad, sums[1]))
        return sums

    def weight_grad(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> Grads:
        if not (tapes := [tape for tape in tapes if not is_empty(tape.slots)]):
            return self.zero_grads(weights, wanted)
        operands, all_shifts = tapes[0].notes.operands, [tape.notes.shifts for tape in tapes]
        slots, inputs = operands.slots, [tape.tensors.pop() for tape in tapes]
        for tape in tapes:
            tape.notes = None
        grads: Grads = [None] * len(weights)

        def layer(index: int, left: Tensor, right: Tensor) -> None:
            if wanted[index] and weights[index].stride(2) != 1:  # transposed; autograd would copy any other layout
                grads[index] = weight_gradient(right, left, slots, scale / operands.scale).mT
            elif wanted[index]:
                grads[index] = weight_gradient(left, right, slots, scale / operands.scale)
            if any(wanted[index + 2 :: 2]):
                factors = left.new_ones(len(slots), BIAS_COLUMNS)
                for tape, shifts in zip(tapes, all_shifts) if index else ():  # the second bias is scored
                    factors[tape.slots.shifted(shifts)] = tape.slots.scores[:, None].to(left.dtype)
                grads[index + 2] = weight_gradient(left, factors, slots, scale)[:, :, 0].contiguous()

        if operands.hidden is not None:  # first, so that its operands are gone before the inputs are permuted again
            layer(1, operands.grad, operands.hidden)
            operands.grad = operands.hidden = None
        if operands.pre_grad is not None:
            rows = inputs[0].new_empty(len(slots), inputs[0].shape[1])
            for tape, shifts in zip(tapes, all_shifts):
                out, merged = (rows, None) if shifts is None else (None, rows)
                ops.permute(inputs.pop(0), tape.slots, out, merged, shifts, operands.scale)
            layer(0, operands.pre_grad, rows)
        return grads


def is_empty(slots: Slots) -> bool:
    return not (len(slots) and slots.num_experts)


def merge(batches: Sequence[Slots]) -> tuple[Slots, Sequence[Tensor | None]]:
    """The slots of all batches, by expert and then by batch, and each batch's shifts. It takes one copy."""
    # The last column counts the slots of no expert.
    counts = np.array([[*slots.counts, len(slots) - sum(slots.counts)] for slots in batches])
    totals = counts.sum(0)
    shifts = totals.cumsum() - totals + counts.cumsum(0) - counts.cumsum(1)
    table = torch.from_numpy(np.vstack([totals.cumsum(), shifts]).astype(np.int32))
    ends, *all_shifts = table.to(batches[0].places.device, non_blocking=True)
    merged = replace(batches[0], places=ends[0].expand(int(totals.sum())), known_counts=totals[:-1].tolist())
    merged.ends = ends[:-1]
    return merged, all_shifts


def weight_gradient(left: Tensor, right: Tensor, slots: Slots, scale: float) -> Tensor:
    grads = ops.grouped_weight_grad(left, right, slots, scale)
    if choice.capability(left.device)[0] == 10 and not all(slots.known_counts or [0]):
        ops.zero_idle(grads, slots.ends)  # a B200's grouped_mm leaves them unwritten
    return grads
