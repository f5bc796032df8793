"""Stacked MLPs on a CPU, in blocks of slots that stay in the cache from the permutation to the sum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smartmoe.experts import cpu_grads
from smartmoe.experts.cpu_gemm import LONGEST_RUN, Gemm, gemm_for
from smartmoe.experts.cpu_grads import Operand
from smartmoe.experts.interface import Grads, RowGrads, Tape, Weights
from smartmoe.experts.slots import Slots, empty_sums
from smartmoe.experts.stacked import Stacked
from smartmoe.experts.sums import add_rows, scale_rows, sum_rows

SHARED_BLOCK = 256  # slots; experts with fewer share their elementwise work


class Run(NamedTuple):
    """Consecutive slots of one expert. Its last slot is repeated, with a score of 0, to fill `size`."""

    expert: int
    start: int
    length: int
    size: int


@dataclass
class Block:
    """Slots that are computed together."""

    runs: list[Run]
    slots: Tensor  # [N] places among the batch's slots
    rows: Tensor
    scores: Tensor
    gemm: Gemm

    def linear(self, values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = [
            self.gemm.linear(part, weight[run.expert], None if bias is None else bias[run.expert])
            for run, part in zip(self.runs, values.split_with_sizes([run.size for run in self.runs]))
        ]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def neighbours(runs: list[Run]) -> Iterator[list[Run]]:
    group, total = runs[:1], runs[0].size
    for run in runs[1:]:
        if total + run.size > SHARED_BLOCK:
            yield group
            group, total = [], 0
        group.append(run)
        total += run.size
    yield group


def blocks_of(slots: Slots, gemm: Gemm) -> list[Block]:
    runs = [
        Run(expert, start, length := min(LONGEST_RUN, stop - start), gemm.padded(length))
        for expert, first, stop in slots.runs()
        for start in range(first, stop, LONGEST_RUN)
    ]
    if not runs:
        return []
    _, starts, lengths, sizes = np.array(runs).T
    within = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    last = (lengths - 1).repeat(sizes)
    index = torch.from_numpy(starts.repeat(sizes) + np.minimum(within, last))
    scores = slots.scores.index_select(0, index).masked_fill_(torch.from_numpy(within > last), 0)
    groups = list(neighbours(runs))
    totals = [sum(run.size for run in group) for group in groups]
    columns = (column.split_with_sizes(totals) for column in (index, slots.rows.index_select(0, index), scores))
    return [Block(group, at, rows, scores, gemm) for group, at, rows, scores in zip(groups, *columns)]


class Sums:
    """Each row of `x` gets the sum of its slots' values, which come one block at a time.

    16-bit values wait for a single pass at the end. Widening them to add them as they come takes three times as long.
    """

    def __init__(self, blocks: list[Block], x: Tensor, width: int, onto: Tensor | None) -> None:
        self.blocks, self.height, self.waiting = blocks, len(x), 0
        self.at_the_end = bool(blocks) and onto is None and x.itemsize == 2
        if self.at_the_end:
            self.values = x.new_empty(sum(len(block.rows) for block in blocks), width)
        else:
            self.values = empty_sums(len(x), width, x) if onto is None else onto

    def add(self, block: Block, values: Tensor, scores: Tensor | None = None) -> None:
        if not self.at_the_end:
            add_rows(self.values, block.rows, values, scores)
            return
        place = self.values.narrow(0, self.waiting, len(values))
        self.waiting += len(values)
        if scores is None:
            place.copy_(values)
        else:
            scale_rows(values, scores, place)

    def result(self) -> Tensor:
        if not self.at_the_end:
            return self.values
        return sum_rows(self.height, torch.cat([block.rows for block in self.blocks]), self.values)


class Notes(NamedTuple):
    blocks: list[Block]
    operands: tuple[list[Operand], list[Operand]]  # of each layer's weight gradient, left by `input_grad`


class CpuMLP(Stacked):
    def forward(
        self, weights: Weights, x: Tensor, slots: Slots, onto: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tape]:
        (w1, w2, b1, b2), blocks = self.named(weights), blocks_of(slots, gemm_for(weights))
        tape = Tape(slots, [x], Notes(blocks, ([], []))) if keep else Tape(slots)
        sums = Sums(blocks, x, w2.shape[1], onto)
        for block in blocks:
            pre = block.linear(x.index_select(0, block.rows), w1, b1)
            hidden = self.activation(pre)
            tape.tensors += [pre] if keep else []
            if b2 is None and hidden.shape[1] < w2.shape[1]:  # the scores go on the narrower side
                sums.add(block, block.linear(scale_rows(hidden, block.scores, torch.empty_like(hidden)), w2))
            else:
                sums.add(block, block.linear(hidden, w2, b2), block.scores)
        return sums.result(), tape

    def input_grad(
        self, weights: Weights, tape: Tape, grad: Tensor, onto: RowGrads | None, out: RowGrads | None = None
    ) -> RowGrads:
        (w1, w2, _, b2), slots, x = self.named(weights), tape.slots, tape.tensors.pop(0)
        blocks, (firsts, seconds) = tape.notes
        firsts.clear()  # an earlier backward through a retained graph may have been cut short
        seconds.clear()
        x_grad, score_grad = Sums(blocks, x, x.shape[1], onto[0] if onto else None), torch.zeros_like(slots.scores)
        for block in blocks:
            pre_grad, hidden, its_score_grad = self.activation.backward(
                block.linear(grad.index_select(0, block.rows), w2.mT), tape.tensors.pop(0), block.scores
            )
            x_grad.add(block, block.linear(pre_grad, w1.mT))
            score_grad.index_copy_(0, block.slots, its_score_grad)
            firsts.append(Operand(block, x, pre_grad))
            seconds.append(Operand(block, grad, hidden))
        if b2 is not None and blocks:
            score_grad += (grad @ b2.T)[slots.rows, slots.experts]
        return x_grad.result(), slots.spread(score_grad, onto[1] if onto else None)

    def weight_grad(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> Grads:
        operands: tuple[list[Operand], ...] = [], []
        for tape in tapes:
            for all_batches, its_own in zip(operands, tape.notes.operands):
                all_batches += its_own
                its_own.clear()
        if not operands[0] or not any(wanted):
            return self.zero_grads(weights, wanted)
        grads = cpu_grads.weight_grad(operands, weights, [any(wanted[0::2]), any(wanted[1::2])], scale)
        return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted)]
