# mypy: allow-untyped-defs
"""What the Triton programs share.

An argument of None switches its part of a program off. Widths and strides are constants, so that the compiler knows
how rows are aligned. Whatever changes from call to call is named as varying, so that it causes no new compilation.
"""

import triton
import triton.language as tl

from smartmoe.experts.kernels.launch import ceil_div


def program(varying: str, **options):
    return triton.jit(do_not_specialize=varying.split(), **options)


@triton.jit
def at(base, rows, stride, columns):
    """Pointers to `columns [1 or m, c]` of `rows [m]`. Every offset is made here, in 64 bits."""
    return base + rows.to(tl.int64)[:, None] * stride + columns


@triton.jit
def get(base, rows, stride, columns, mask):
    return tl.load(at(base, rows, stride, columns), mask, 0).to(tl.float32)


@triton.jit
def put(base, rows, stride, columns, values, mask):
    tl.store(at(base, rows, stride, columns), values.to(base.dtype.element_ty), mask)


@triton.jit
def tile(height, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr):
    """Rows are cut into pieces of `COLUMNS`, and a program takes `PIECES` of them: their rows, columns and mask."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    pieces = tl.program_id(0) * PIECES + tl.arange(0, PIECES)
    rows, columns = pieces // ACROSS, (pieces % ACROSS * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < height)[:, None] & (columns < WIDTH)


def tiling(height: int, width: int, columns: int = 256) -> tuple[int, dict[str, int]]:
    """The number of programs, and the constants of `tile`."""
    pieces = 2048 // columns
    return ceil_div(height * ceil_div(width, columns), pieces), {"WIDTH": width, "PIECES": pieces, "COLUMNS": columns}


@triton.jit
def span_of(ends, expert):
    return tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)


@triton.jit
def shifted(slots, real, experts, shifts):
    return slots + tl.load(shifts + tl.load(experts + slots, real, 0))
