# mypy: allow-untyped-defs
"""Grouped GEMMs in Triton, for the GPUs and dtypes that torch's `grouped_mm` has no kernel for.

The programs take turns at the tiles, so that a GEMM can be launched on any number of SMs. Sizes are not constants here,
so that layers of different shapes share what has been compiled.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.choice import is_capturing
from smartmoe.experts.kernels.launch import ceil_div, in_rows, is_plain, kernel, power_of_two
from smartmoe.experts.kernels.parts import at, program, put, span_of
from smartmoe.experts.kernels.samples import Samples, gemm_trials, weight_grad_trials
from smartmoe.experts.kernels.verify import is_close
from smartmoe.experts.reserved_sms import all_sms, reserved_sms
from smartmoe.trace.unobserved import unobserved

BAND = tl.constexpr(8)  # rows of tiles that are worked through together, so that their operands stay in the L2 cache
FEW_SLOTS = 32  # for each expert; such batches wait for the weights
WORTH_TUNING = 1 << 32  # multiplications in one GEMM


class Tile(NamedTuple):
    """A program computes `ROWS x COLUMNS` of a product, `DEPTH` terms at a time."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int
    num_stages: int


# The first of each needs under 99 KiB of shared memory, which every GPU from sm_80 on has.
TILES = [Tile(128, 128, 32, 4, 4), Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 3)]
FEW_ROWS_TILE, FEW_TERMS_TILE = Tile(16, 64, 64, 4, 4), Tile(64, 128, 16, 4, 2)
ODD_TILE = Tile(64, 64, 32, 4, 2)  # unaligned rows need an address for each element, and a larger tile would spill


@triton.jit
def in_bands(tile, down, across):
    return tl.swizzle2d(tile // across, tile % across, down, across, BAND)


@program("count")
def multiply(
    x, weight, ends, out, count, terms, width, x_row, out_row, w_expert, w_in, w_out,
    PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    experts, across = tl.arange(0, PADDED), tl.cdiv(width, COLUMNS)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < count), 0)
    tiles = tl.cdiv(tl.load(ends + experts, experts < count, 0) - starts, ROWS) * across
    tile_ends = tl.cumsum(tiles, 0)
    for tile in range(tl.program_id(0), tl.sum(tiles, 0), tl.num_programs(0)):
        before = tile_ends <= tile
        expert = tl.sum(before.to(tl.int32), 0)
        start, stop = span_of(ends, expert)
        down, over = in_bands(tile - tl.max(tl.where(before, tile_ends, 0), 0), tl.cdiv(stop - start, ROWS), across)
        slots, columns = start + down * ROWS + tl.arange(0, ROWS), over * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        depth = tl.arange(0, DEPTH)
        left = at(x, tl.minimum(slots, stop - 1), x_row, depth[None, :])
        right = at(weight + expert.to(tl.int64) * w_expert, depth, w_in, columns.to(tl.int64) * w_out)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, terms, DEPTH):
            real = depth < terms - done
            lefts, rights = tl.load(left, real[None, :], 0), tl.load(right, real[:, None] & (columns < width), 0)
            total = tl.dot(lefts, rights, total, input_precision="ieee")
            left += DEPTH
            right += DEPTH * w_in
        put(out, slots, out_row, columns, total, (slots < stop)[:, None] & (columns < width))


@program("count")
def multiply_transposed(
    left, right, ends, out, scale, count, terms, width, left_row, right_row, out_expert,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Each expert's result is `terms x width`, like the weight whose gradient it is."""
    tiles_down, across = tl.cdiv(terms, ROWS), tl.cdiv(width, COLUMNS)
    for tile in range(tl.program_id(0), count * tiles_down * across, tl.num_programs(0)):
        expert = tl.cast(tile // (tiles_down * across), tl.int64)
        start, stop = span_of(ends, expert)
        down, over = in_bands(tl.cast(tile, tl.int32) % (tiles_down * across), tiles_down, across)
        units, columns = down * ROWS + tl.arange(0, ROWS), over * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(start, stop, DEPTH):
            slots = first + tl.arange(0, DEPTH)
            real, offsets = slots < stop, slots.to(tl.int64)[None, :] * left_row
            # Loaded as its transpose: on an A100, a load that passes through `tl.trans` is not pipelined.
            lefts = tl.load(at(left, units, 1, offsets), (units < terms)[:, None] & real[None, :], 0)
            rights = tl.load(at(right, slots, right_row, columns), real[:, None] & (columns < width), 0)
            total = tl.dot(lefts, rights, total)
        put(
            out + expert * out_expert,
            units,
            width,
            columns,
            total * scale,
            (units < terms)[:, None] & (columns < width),
        )


def autotuned(gemm, *key):
    configs = [triton.Config(dict(zip(Tile._fields[:3], tile)), *tile[3:]) for tile in TILES]
    return triton.autotune(configs, ["terms", "width", *key], cache_results=True)(gemm)


TUNED = {multiply: autotuned(multiply, "w_in"), multiply_transposed: autotuned(multiply_transposed)}
_tuned_shapes: set[tuple] = set()


def kind_of_tile(rows, width, slots):
    if len(slots) <= FEW_SLOTS * slots.num_experts or rows.itemsize > 2:
        return "few"
    return "odd" if rows.shape[1] % 16 or width % 16 else "large"


@cache
@unobserved()
def require_tiles_to_agree(gemm, device, dtype):
    """First use has compared only the first tile with the reference. The autotuner skips those that do not fit."""
    its_kernel = grouped_gemm if gemm is multiply else grouped_weight_grad
    arguments = next(its_kernel.trials(Samples(device, dtype)))
    want = its_kernel.run(*arguments, tile=TILES[0])
    for tile in TILES[1:]:
        try:
            got = its_kernel.run(*arguments, tile=tile)
        except launch.LaunchError as error:
            if isinstance(error.__cause__, triton.OutOfResources):
                continue
            raise
        if not is_close(got, want, dtype):
            raise launch.LaunchError(f"{tile} gives other results than {TILES[0]}")


def run_gemm(gemm, kind, few_tile, tiles_for, slots, reads, out, **values):
    """The autotuner times a few tiles once for each weight's shape, never for a number of tokens."""
    shape = gemm, out.dtype, values["terms"], values["width"], values.get("w_in")
    may_tune = len(slots) * values["terms"] * values["width"] >= WORTH_TUNING and not is_capturing(out)
    if isinstance(kind, Tile):
        values |= kind._asdict()
    elif kind != "large":
        values |= (few_tile if kind == "few" else ODD_TILE)._asdict()
    elif torch.are_deterministic_algorithms_enabled() or not (may_tune or shape in _tuned_shapes):
        values |= TILES[0]._asdict()
    else:
        require_tiles_to_agree(gemm, out.device, out.dtype)
        _tuned_shapes.add(shape)
        gemm = TUNED[gemm]

    def grid(arguments):
        """One program for each tile that there may be; or, beside an exchange, one for each SM that is not NCCL's."""
        tiles, reserved = tiles_for(arguments["ROWS"]) * ceil_div(values["width"], arguments["COLUMNS"]), reserved_sms()
        return (min(tiles, max(1, all_sms(out.device) - reserved)) if reserved else tiles,)

    launch.start(gemm, grid, reads | {"ends": slots.ends}, {"out": out}, count=slots.num_experts, **values)
    return out


def is_worthwhile(values, weight, slots):
    """float32 has no tensor cores here, so cuBLAS wins unless its loop would have to wait for the counts."""
    few = len(slots) <= FEW_SLOTS * slots.num_experts
    spares_a_wait = slots.known_counts is None and (few or not slots.may_wait or is_capturing(values))
    return is_plain(weight) and (values.itemsize == 2 or spares_a_wait)


@kernel(gemm_trials, is_worthwhile, lambda values, weight, slots: kind_of_tile(values, weight.shape[2], slots))
def grouped_gemm(values, weight, slots, tile=None):
    x, (count, terms, width), size = in_rows(values), weight.shape, len(slots)
    out = x.new_empty(size, width)
    return run_gemm(
        multiply, tile or kind_of_tile(x, width, slots), FEW_ROWS_TILE,
        lambda rows: size // rows + min(count, size), slots,
        {"x": x, "weight": weight}, out, terms=terms, width=width, x_row=x.stride(0), out_row=out.stride(0),
        **dict(zip(("w_expert", "w_in", "w_out"), weight.stride())),
        PADDED=max(32, power_of_two(count)),  # shadows vary in number
    )  # fmt: skip


@kernel(
    weight_grad_trials,
    lambda left, right, slots, scale: left.itemsize == 2,
    lambda left, right, slots, scale: kind_of_tile(left, right.shape[1], slots),
)
def grouped_weight_grad(left, right, slots, scale, tile=None):
    left, right, count, terms, width = in_rows(left), in_rows(right), slots.num_experts, left.shape[1], right.shape[1]
    out = left.new_empty(count, terms, width)
    return run_gemm(
        multiply_transposed, tile or kind_of_tile(left, width, slots), FEW_TERMS_TILE,
        lambda rows: count * ceil_div(terms, rows), slots,
        {"left": left, "right": right}, out, scale=float(scale), terms=terms, width=width,
        left_row=left.stride(0), right_row=right.stride(0), out_expert=out.stride(0),
    )  # fmt: skip
