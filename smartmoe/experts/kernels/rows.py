# mypy: allow-untyped-defs
"""Kernels that move rows. Each goes through the rows, not the slots, so that it touches a row once, without atomics."""

import torch
import triton
import triton.language as tl

from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.launch import ceil_div, in_rows, kernel, power_of_two, row_stride
from smartmoe.experts.kernels.parts import at, get, program, put, shifted, span_of, tile, tiling
from smartmoe.experts.kernels.samples import EXPERTS


@triton.jit
def slot_of(by_row, rows, choice, height, first, count, TOP_K: tl.constexpr):
    """The slot of one choice of each row, and whether it has one. Without a table, a row is its own slot."""
    if by_row is None:
        slots = rows
    else:
        slots = tl.load(by_row + rows.to(tl.int64) * TOP_K + choice, rows < height, -1).to(tl.int32) - first
    return slots, (slots >= 0) & (slots < count)


@triton.jit
def has_slots(by_row, rows, height, first, count, TOP_K: tl.constexpr):
    found = rows < 0
    for choice in range(TOP_K):
        _, used = slot_of(by_row, rows, choice, height, first, count, TOP_K)
        found |= used
    return found[:, None]


def numbering(slots):
    return {"height": slots.height, "first": slots.first, "count": len(slots), "TOP_K": slots.top_k}


@program("experts shifts height first count")
def permute_rows(
    x, by_row, experts, shifts, out, merged, scale, height, first, count, X_ROW: tl.constexpr, OUT_ROW: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, real = tile(height, WIDTH, PIECES, COLUMNS)
    values = tl.load(at(x, rows, X_ROW, columns), real & has_slots(by_row, rows, height, first, count, TOP_K), 0)
    if scale is not None:
        values = (values.to(tl.float32) * scale).to(x.dtype.element_ty)
    for choice in range(TOP_K):
        slots, used = slot_of(by_row, rows, choice, height, first, count, TOP_K)
        if out is not None:
            put(out, slots, OUT_ROW, columns, values, real & used[:, None])
        if merged is not None:
            put(merged, shifted(slots, used, experts, shifts), OUT_ROW, columns, values, real & used[:, None])


def permute_trials(samples):
    slots = samples.slots(70, 3).part(9, 140)
    out, merged = samples.normal(len(slots), 272), samples.normal(len(slots) + 3 * EXPERTS, 272)
    yield samples.strided(70, 272), slots, out, merged, samples.shifts(), 0.25
    slots = samples.slots(9, 1)
    yield samples.normal(35, 9).T, slots, samples.normal(len(slots), 35), None, None
    yield samples.integers(-(2**62), 2**62, 9, 5), slots, samples.integers(0, 1, len(slots), 5), None, None


@kernel(permute_trials)
def permute(x, slots, out, merged, shifts, scale=1):
    x, (grid, constants) = in_rows(x), tiling(*x.shape)
    reads = {"x": x, "by_row": slots.by_row, "experts": None if shifts is None else slots.experts, "shifts": shifts}
    if len(slots):
        launch.start(
            permute_rows, grid, reads, {"out": out, "merged": merged},
            scale=None if scale == 1 else float(scale), X_ROW=x.stride(0),
            OUT_ROW=row_stride(merged if out is None else out), **numbering(slots), **constants,
        )  # fmt: skip


@program("scores experts height first count")
def unpermute_rows(
    values, by_row, onto, bias, scores, experts, per_slot, out, per_choice, height, first, count,
    VALUES_ROW: tl.constexpr, ONTO_ROW: tl.constexpr, BIAS_ROW: tl.constexpr, OUT_ROW: tl.constexpr,
    CHOICE_ROW: tl.constexpr, IN_PLACE: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, columns, real = tile(height, WIDTH, PIECES, COLUMNS)
    if IN_PLACE:
        real &= has_slots(by_row, rows, height, first, count, TOP_K)
    total = tl.zeros((PIECES, COLUMNS), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(4, TOP_K)):
        slots, used = slot_of(by_row, rows, choice, height, first, count, TOP_K)
        total += get(values, slots, VALUES_ROW, columns, real & used[:, None])
        if bias is not None:
            its_bias = get(bias, tl.load(experts + slots, used, 0), BIAS_ROW, columns, real & used[:, None])
            total += tl.load(scores + slots, used, 0)[:, None] * its_bias
        if per_slot is not None:
            leads = (rows < height) & (tl.min(columns, 1) == 0)  # one piece of each row does this
            goal, grad = per_choice + rows.to(tl.int64) * CHOICE_ROW + choice, tl.load(per_slot + slots, used, 0)
            if onto is None:
                tl.store(goal, grad, leads)
            else:
                tl.atomic_add(goal, grad, leads & used, "relaxed")  # the only addend; threads may share a piece
    if onto is not None:
        total += get(onto, rows, ONTO_ROW, columns, real)
    put(out, rows, OUT_ROW, columns, total, real)


def unpermute_trials(samples):
    slots, wide = samples.slots(70, 3).part(9, 140), torch.float32
    values, sums = samples.strided(len(slots), 272), samples.normal(70, 272, dtype=wide)
    score_grads = samples.normal(len(slots), dtype=wide), samples.strided(70, 3, wide)
    yield values, slots, sums, sums, samples.normal(EXPERTS, 272), score_grads
    yield values, slots, None, samples.strided(70, 272), None, score_grads
    yield values[:, :35], slots, sums[:, :35], samples.normal(70, 35)
    yield values[:0], slots.part(0, 0), None, samples.normal(70, 272)


@kernel(unpermute_trials)
def unpermute(values, slots, onto, out, bias=None, score_grads=None):
    values, bias, (per_slot, per_choice) = in_rows(values), in_rows(bias), score_grads or (None, None)
    reads = {"values": values, "by_row": slots.by_row, "onto": onto, "bias": bias, "per_slot": per_slot}
    reads |= {"scores": None, "experts": None} if bias is None else {"scores": slots.scores, "experts": slots.experts}
    grid, constants = tiling(*out.shape)
    if grid:
        launch.start(
            unpermute_rows, grid, reads, {"out": out, "per_choice": per_choice},
            VALUES_ROW=values.stride(0), ONTO_ROW=row_stride(onto), BIAS_ROW=row_stride(bias), OUT_ROW=out.stride(0),
            CHOICE_ROW=row_stride(per_choice), IN_PLACE=out is onto, **numbering(slots), **constants,
        )  # fmt: skip


@triton.jit
def quantized(values):
    """Each piece as whole numbers up to 127, and its scale. A piece with an inf or NaN gets one as its scale."""
    largest = tl.max(tl.abs(values), 1) + tl.sum(tl.where(values != values, values, 0.0), 1)
    scales = tl.where(largest < 127 * 1.1754944e-38, 1.1754944e-38, largest / 127)
    return (values / scales[:, None] + 12582912.0) - 12582912.0, scales  # float32 has no fractions at 1.5 * 2^23


@triton.jit
def copy_tail(part, column, rows, slots, leads, PART_ROW: tl.constexpr, COLUMN_ROW: tl.constexpr, WIDTH, PADDED):
    """The few values, such as scores, that travel behind a row."""
    if part is not None:
        across = tl.arange(0, PADDED)[None, :]
        mask = leads[:, None] & (across < WIDTH)
        put(column, slots, COLUMN_ROW, across, tl.load(at(part, rows, PART_ROW, across), mask, 0), mask)


@program("height first count")
def pack_rows(
    x, second, third, by_row, out, second_out, third_out, scales, height, first, count,
    X_ROW: tl.constexpr, SECOND_ROW: tl.constexpr, THIRD_ROW: tl.constexpr, BYTES: tl.constexpr,
    TAIL: tl.constexpr, PADDED_TAIL: tl.constexpr,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """All columns lie in one buffer, whose rows are `BYTES` long. The tails and scales are four bytes wide."""
    rows, columns, real = tile(height, WIDTH, PIECES, COLUMNS)
    values = tl.load(at(x, rows, X_ROW, columns), real & has_slots(by_row, rows, height, first, count, TOP_K), 0)
    piece = tl.min(columns, 1) // COLUMNS
    if scales is not None:
        values, its_scales = quantized(values.to(tl.float32))
        real = (rows < height)[:, None]  # the last block is filled with zeros
    OUT_ROW: tl.constexpr = BYTES * 8 // out.dtype.element_ty.primitive_bitwidth
    for choice in range(TOP_K):
        slots, used = slot_of(by_row, rows, choice, height, first, count, TOP_K)
        put(out, slots, OUT_ROW, columns, values, real & used[:, None])
        if scales is not None:
            tl.store(scales + slots.to(tl.int64) * (BYTES // 4) + piece, its_scales, used)
        copy_tail(second, second_out, rows, slots, used & (piece == 0), SECOND_ROW, BYTES // 4, TAIL, PADDED_TAIL)
        copy_tail(third, third_out, rows, slots, used & (piece == 0), THIRD_ROW, BYTES // 4, TAIL, PADDED_TAIL)


def pack_trials(samples):
    slots = samples.slots(40, 3)
    parts = [samples.strided(40, 100), samples.normal(40, 3, dtype=torch.float32), samples.integers(0, 99, 40, 3)]

    def columns(rows, dtype, width):
        buffer = torch.zeros(rows, 128, dtype=torch.int32, device=samples.device)
        floats = buffer.view(torch.float32)
        return [buffer.view(dtype)[:, :width], floats[:, 104:107], buffer[:, 108:111]], floats[:, 112:114]

    yield parts, slots, columns(len(slots), samples.dtype, 100)[0], None
    yield parts, slots, *columns(len(slots), torch.int8, 128)
    yield parts[:1], None, columns(40, samples.dtype, 100)[0][:1], None


def packs_rows(parts, slots, columns, scales):
    """Not, for one, experts' weights."""
    tails = zip(parts[1:], columns[1:])
    tails_fit = all(
        part.shape == parts[-1].shape and part.shape[-1] <= 64 and column.itemsize == 4 for part, column in tails
    )
    return len(parts) <= 3 and all(part.ndim == 2 for part in parts) and tails_fit


@kernel(pack_trials, packs_rows, lambda parts, slots, columns, scales: scales is None)
def pack(parts, slots, columns, scales):
    x, second, third, *_ = [in_rows(part) for part in parts] + [None, None]
    writes = dict(zip(("out", "second_out", "third_out"), (*columns, None, None)), scales=scales)
    height, tail, out = x.shape[0], 1 if second is None else second.shape[1], columns[0]
    grid, constants = tiling(*x.shape, 256 if scales is None else out.shape[1] // scales.shape[1])
    order = {"height": height, "first": 0, "count": height, "TOP_K": 1} if slots is None else numbering(slots)
    if out.numel():
        launch.start(
            pack_rows, grid, {"x": x, "second": second, "third": third, "by_row": slots and slots.by_row}, writes,
            X_ROW=x.stride(0), SECOND_ROW=row_stride(second), THIRD_ROW=row_stride(third),
            BYTES=out.stride(0) * out.itemsize, TAIL=tail, PADDED_TAIL=power_of_two(tail), **order, **constants,
        )  # fmt: skip


@program("height")
def dequantize_rows(
    values, scales, out, height, BYTES: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns, real = tile(height, WIDTH, PIECES, COLUMNS)
    its_scales = tl.load(scales + rows.to(tl.int64) * (BYTES // 4) + tl.min(columns, 1) // COLUMNS, rows < height, 0)
    put(out, rows, WIDTH, columns, get(values, rows, BYTES, columns, real) * its_scales[:, None], real)


def dequantize_trials(samples):
    buffer = samples.integers(-127, 128, 40, 144).to(torch.int8)
    scales = buffer.view(torch.float32)[:, 32:34].copy_(samples.normal(40, 2))
    yield buffer[:, :128], scales, 100, samples.dtype


@kernel(dequantize_trials, lambda values, scales, width, dtype: dtype != torch.float64)
def dequantize(values, scales, width, dtype):
    out = values.new_empty(values.shape[0], width, dtype=dtype)
    grid, constants = tiling(*out.shape, values.shape[1] // scales.shape[1])
    if grid:
        reads = {"values": values, "scales": scales}
        launch.start(dequantize_rows, grid, reads, {"out": out}, height=len(out), BYTES=values.stride(0), **constants)
    return out


@program("")
def zero_idle_experts(ends, grads, SIZE: tl.constexpr, SHARES: tl.constexpr, STEP: tl.constexpr):
    expert = tl.program_id(0) // SHARES
    start, stop = span_of(ends, expert)
    if start == stop:
        for done in range(tl.program_id(0) % SHARES * STEP, SIZE, SHARES * STEP):
            places = done + tl.arange(0, STEP)
            tl.store(
                grads + expert.to(tl.int64) * SIZE + places, tl.zeros((STEP,), grads.dtype.element_ty), places < SIZE
            )


def zero_idle_trials(samples):
    yield samples.normal(EXPERTS, 70, 48), samples.slots(9, 2).ends


@kernel(zero_idle_trials, lambda grads, ends: grads.is_contiguous())
def zero_idle(grads, ends):
    size = grads.shape[1] * grads.shape[2]
    shares = min(32, ceil_div(size, 2048))
    launch.start(
        zero_idle_experts, len(grads) * shares, {"ends": ends}, {"grads": grads}, SIZE=size, SHARES=shares, STEP=2048
    )
    return grads
