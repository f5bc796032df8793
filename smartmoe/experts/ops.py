"""The operations that a layer is made of, in plain torch.

Each is the reference implementation of a kernel of the same name in `kernels/`, which takes its place on a GPU.
The letters are those of `slots.py`, and E is the number of experts on all ranks.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from smartmoe.experts.activations import Activation
from smartmoe.experts.kernels.choice import accelerated, is_capturing
from smartmoe.experts.slots import Slots

# Counting and sorting.


@accelerated("counting")
def to_keys(ids: Tensor, loads: Tensor | None) -> Tensor:
    """Expert ids plus one, held within int32's range. Each is also counted in `loads [E + 1]`."""
    keys = (ids.long() + 1).clamp_(-(2**31), 2**31 - 1)
    if loads is not None:
        loads.scatter_add_(0, keys.clamp(0, len(loads) - 1).flatten(), keys.new_ones(keys.numel()))
    return keys


def slice_of_rows(rows: int, slices: int, device: torch.device) -> Tensor:
    return torch.arange(0, rows * slices, slices, device=device) // max(1, rows)


@accelerated("counting")
def count_keys(keys: Tensor, destinations: Sequence[tuple[Tensor, int]], rank: int, slices: int, most: int) -> Tensor:
    """One sender's row of the table that `planner/counts.py` describes, as int32, with `most` candidates.

    Each of `destinations` is a table from keys to ranks or nodes, with their number. The ranks come first.
    """
    holder, experts = destinations[0][0], len(destinations[0][0]) - 1
    extremes = torch.stack(F.pad(keys.flatten(), (0, 1)).aminmax())
    keys, in_slice = keys.clamp(0, experts), slice_of_rows(len(keys), slices, keys.device)

    def histogram(bins: Tensor, weights: Tensor, size: int) -> Tensor:
        places = torch.add(bins, in_slice[:, None], alpha=size).flatten()
        return bins.new_zeros(slices * size).scatter_add_(0, places, weights.flatten()).view(slices, size)

    loads = histogram(keys, torch.ones_like(keys), experts + 1)
    candidates = (loads.sum(0) * (holder != rank))[1:].argsort(descending=True, stable=True)[:most]
    heat = keys.new_full((experts + 1,), most).scatter_(0, candidates + 1, torch.arange(most, device=keys.device))
    columns = [loads[:, 1:]]
    for destination, count in destinations:
        # A row is saved along with the coolest expert that it travels for, which sorts last among those.
        ranked = (destination * (most + 1) + heat).take(keys).sort(dim=1).values
        where, is_last = ranked // (most + 1), torch.ones_like(ranked)
        is_last[:, :-1] = where[:, 1:] != where[:, :-1]
        rows = histogram(ranked, is_last, (count + 1) * (most + 1)).view(slices, count + 1, -1)
        columns += [rows[:, :count].sum(2), rows[:, :count, :most].sum(1)]
    return torch.cat([extremes, candidates, torch.cat(columns, dim=1).cumsum(0).flatten()]).int()


@accelerated("sorting")
def sort_by_expert(keys: Tensor, scores: Tensor, table: Tensor, count: int, counts: Sequence[int] | None) -> Slots:
    """The slots of the `count` experts that `table` maps keys to. On a GPU, a key outside it stops the device."""
    if counts is None and not keys.is_cpu:  # with counts, the host has seen the keys
        torch._assert_async(((keys >= 0) & (keys < len(table))).all(), "an expert id is out of range in an MoE layer")
    return Slots.sort(table[keys], scores, count, counts)


@accelerated("sorting")
def sort_by_rank(keys: Tensor, table: Tensor, ranks: int, counts: Sequence[int]) -> Slots:
    """One slot for each row and each rank that `table` maps its keys to. `counts` has those of each chunk and rank."""
    goals = table[keys]
    unneeded = (goals[:, :, None] == goals[:, None]).tril_(-1).any(2).logical_or_(goals == ranks)
    if (chunks := len(counts) // ranks) > 1:
        goals.add_(slice_of_rows(len(keys), chunks, keys.device)[:, None], alpha=ranks)
    return Slots.sort(goals.masked_fill_(unneeded, len(counts)), keys, len(counts), counts)


# Moving rows.


@accelerated("rows")
def permute(
    x: Tensor, slots: Slots, out: Tensor | None, merged: Tensor | None, shifts: Tensor | None, scale: float = 1
) -> None:
    """Each slot's row of `x`, times `scale`, goes to `out [N, d]`, and to `merged`, moved by its expert's shift."""
    rows = torch.index_select(x, 0, slots.rows, out=out)
    if scale != 1:
        rows.mul_(scale)
    if merged is not None:
        merged[slots.shifted(shifts)] = rows


def permuted(x: Tensor, slots: Slots, merged: Tensor | None = None, shifts: Tensor | None = None) -> Tensor:
    """`permute` into a new tensor."""
    rows = x.new_empty(len(slots), x.shape[1])
    permute(x, slots, rows, merged, shifts)
    return rows


@accelerated("rows")
def unpermute(
    values: Tensor,
    slots: Slots,
    onto: Tensor | None,
    out: Tensor,
    bias: Tensor | None = None,
    score_grads: tuple[Tensor, Tensor] | None = None,
) -> None:
    """`out = onto +` the sum of each row's slots, in at least float32 and in the order of the row's choices.

    A slot also adds its score times its expert's `bias`. With `score_grads`, the first, which has one value for each
    slot, goes to the second, `[R, k]`: it is added if there is an `onto`, and fills all of it otherwise.
    """
    if bias is not None:
        values = values + slots.scores[:, None] * _per_slot(bias, slots)
    index = slots.by_row - slots.first
    index.masked_fill_((index < 0) | (index > len(slots)), len(slots))
    sums = F.embedding_bag(index, F.pad(values, (0, 0, 0, 1)), mode="sum", padding_idx=-1)
    out.copy_(sums if onto is None else onto + sums)
    if score_grads:
        per_slot, per_choice = score_grads
        (per_choice.copy_ if onto is None else per_choice.add_)(F.pad(per_slot, (0, 1))[index])


@accelerated("rows")
def pack(parts: Sequence[Tensor], slots: Slots | None, columns: Sequence[Tensor], scales: Tensor | None) -> None:
    """Copy each part to its column of a wire buffer: every row in order, or that of each slot.

    With `scales [N, blocks]`, the first part becomes int8, in blocks of which each has a scale.
    """
    parts = [part if slots is None else part.index_select(0, slots.rows) for part in parts]
    if scales is not None:
        padding = columns[0].shape[1] - parts[0].shape[1]
        blocks = (F.pad(parts[0], (0, padding)) if padding else parts[0]).unflatten(1, (scales.shape[1], -1))
        scales.copy_((blocks.abs().amax(2).float() / 127).clamp_(min=torch.finfo(torch.float32).tiny))
        parts[0] = (blocks / scales[:, :, None]).round_().flatten(1)
    for column, part in zip(columns, parts):
        column.copy_(part)


@accelerated("rows")
def dequantize(values: Tensor, scales: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """The rows that `pack` turned into int8."""
    blocks = values.unflatten(1, (scales.shape[1], -1)).float().mul_(scales[:, :, None])
    return blocks.flatten(1)[:, :width].to(dtype)


# The activation.


@accelerated("activation")
def activate(pre: Tensor, bias: Tensor | None, slots: Slots, activation: Activation) -> Tensor:
    """The hidden rows times their scores, from the first GEMM's output."""
    hidden = activation(pre if bias is None else pre + _per_slot(bias, slots))
    return torch.mul(hidden, slots.scores[:, None], out=torch.empty_like(hidden))


@accelerated("activation")
def activate_backward(
    hidden_grad: Tensor,
    pre: Tensor,
    bias: Tensor | None,
    slots: Slots,
    activation: Activation,
    hidden: Tensor | None,
    merged: Tensor | None,
    shifts: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of `pre` and of the scores. It may overwrite `hidden_grad`.

    For the weight gradients, `hidden` receives what `activate` returned, times `scale`, and `merged` the gradient of
    `pre`. In both, each expert's rows are moved by its entry of `shifts`, if given.
    """
    biased = pre if bias is None else pre + _per_slot(bias, slots)
    pre_grad, scored, score_grad = activation.backward(hidden_grad, biased, slots.scores)
    if hidden is not None:
        hidden[slots.shifted(shifts)] = scored if scale == 1 else scored.mul_(scale)
    if merged is not None:
        merged[slots.shifted(shifts)] = pre_grad
    return pre_grad, score_grad


def _per_slot(bias: Tensor, slots: Slots) -> Tensor:
    return bias.index_select(0, slots.experts.clamp(max=len(bias) - 1))


# Grouped GEMMs.


@accelerated("grouped_mm", "gemm")
def grouped_gemm(values: Tensor, weight: Tensor, slots: Slots) -> Tensor:
    """Each slot's `values [N, in]` times its expert's `weight [n, in, out]`. Slots of no expert get garbage."""
    if slots.known_counts is None and (not slots.may_wait or is_capturing(values)):
        chosen = slots.experts.clamp(max=len(weight) - 1)  # every expert on every slot needs no counts
        return (values @ weight)[chosen, torch.arange(len(slots), device=values.device)]
    out = values.new_empty(len(slots), weight.shape[2])
    for expert, start, stop in slots.runs():
        torch.mm(values[start:stop], weight[expert], out=out[start:stop])
    return out


@accelerated("grouped_mm", "gemm")
def grouped_weight_grad(left: Tensor, right: Tensor, slots: Slots, scale: float) -> Tensor:
    """`[n, p, q]`: `scale * left.T @ right` over each expert's slots, and zero for an expert that has none."""
    out = left.new_zeros(slots.num_experts, left.shape[1], right.shape[1])
    for expert, start, stop in slots.runs():
        out[expert].addmm_(left[start:stop].T, right[start:stop], beta=0, alpha=scale)
    return out


@accelerated("rows")
def zero_idle(grads: Tensor, ends: Tensor) -> Tensor:
    """Set the gradients of the experts that have no slots to zero."""
    return grads.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
