"""Multiplying rows by their scores and summing them, in at least float32 and in the same order on every run."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from smartmoe.experts.slots import empty_sums, stable_order

STRIP = 1 << 18  # values that one CPU thread works on at a time


def strips(rows: Tensor, *others: Tensor) -> Iterable[Sequence[Tensor]]:
    """The same few rows of each tensor at a time on a CPU, and all at once on a GPU.

    A product or a float32 copy of all rows would miss the cache, and cost fresh pages of memory in every step.
    """
    if not rows.is_cpu or rows.numel() <= (most := STRIP * torch.get_num_threads()):
        return [(rows, *others)]
    count = -(-rows.numel() // most)
    return zip(*(each.chunk(count) for each in (rows, *others)))


def scale_rows(rows: Tensor, scores: Tensor, out: Tensor) -> Tensor:
    """`out = rows * scores[:, None]`, rounded once."""
    for strip, its_scores, its_out in strips(rows, scores[:, None], out):
        torch.mul(strip, its_scores, out=its_out)
    return out


def add_rows(sums: Tensor, index: Tensor, rows: Tensor, scores: Tensor | None = None) -> Tensor:
    """`sums[index] += rows`, times their `scores` if there are any. `index` may repeat."""
    if scores is not None:
        for strip, its_index, its_scores in strips(rows, index, scores[:, None]):
            add_rows(sums, its_index, strip * its_scores)
    elif sums.is_cpu:
        for strip, its_index in strips(rows, index):
            sums.index_add_(0, its_index, strip.to(sums.dtype))
    else:  # CUDA's index_add_ adds atomically, in any order; this one sorts first
        sums.index_put_((index,), rows.to(sums.dtype), accumulate=True)
    return sums


def sum_rows(height: int, index: Tensor, rows: Tensor, scores: Tensor | None = None) -> Tensor:
    """`add_rows` onto that many rows of zeros. The result may have been rounded to the dtype of `rows`.

    A CPU gathers the terms of each sum and adds them in its registers, so that it writes each sum only once.
    """
    if not rows.is_cpu or not rows.numel():
        return add_rows(empty_sums(height, rows.shape[1], rows), index, rows, scores)
    if scores is not None and scores.dtype != rows.dtype:  # `embedding_bag` would need them rounded
        rows, scores = scale_rows(rows, scores, torch.empty_like(rows)), None
    order, ends = stable_order(index, height), F.pad(index.bincount(minlength=height).cumsum(0), (1, 0))
    weights = None if scores is None else scores.index_select(0, order)
    return F.embedding_bag(order, rows, ends, mode="sum", per_sample_weights=weights, include_last_offset=True)
