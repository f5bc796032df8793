# mypy: allow-untyped-defs
"""The activation with its bias and scores, forward and backward, each in one pass."""

import triton
import triton.language as tl

from smartmoe.experts.activations import KNOWN, Activation
from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.launch import ceil_div, in_rows, kernel, row_stride
from smartmoe.experts.kernels.parts import get, program, put, shifted, tile, tiling
from smartmoe.experts.kernels.samples import EXPERTS


@triton.jit
def value_and_slope(x, NAME: tl.constexpr):
    """Of an activation in `activations.KNOWN`. The compiler drops the slope where it is not used."""
    if NAME == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "gelu":
        share = 0.5 + 0.5 * tl.math.erf(x * 0.7071067811865476)
        value, slope = x * share, share + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif NAME == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        share = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        value, slope = x * share, share + x * share * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    else:
        tl.static_assert(NAME == "silu")
        share = tl.sigmoid(x)
        value, slope = x * share, share + x * share * (1 - share)
    return value, slope


@triton.jit
def biased(pre, bias, experts, slots, live, columns, real, PRE_ROW: tl.constexpr, BIAS_ROW: tl.constexpr):
    values = get(pre, slots, PRE_ROW, columns, real)
    if bias is not None:
        values += get(bias, tl.load(experts + slots, slots < live, 0), BIAS_ROW, columns, real)
    return values


@program("experts scores count")
def activate_rows(
    pre, bias, experts, scores, ends, out, count, PRE_ROW: tl.constexpr, BIAS_ROW: tl.constexpr,
    NAME: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    live = tl.load(ends + count - 1)  # the slots that have an expert
    slots, columns, real = tile(live, WIDTH, PIECES, COLUMNS)
    hidden, _ = value_and_slope(biased(pre, bias, experts, slots, live, columns, real, PRE_ROW, BIAS_ROW), NAME)
    if GATED:
        hidden *= biased(pre, bias, experts, slots, live, columns + WIDTH, real, PRE_ROW, BIAS_ROW)
    put(out, slots, WIDTH, columns, hidden * tl.load(scores + slots, slots < live, 0)[:, None], real)


@program("experts scores shifts count")
def activate_rows_backward(
    hidden_grad, pre, bias, experts, scores, ends, shifts, pre_grad, score_grad, hidden, merged, scale, count,
    PRE_ROW: tl.constexpr, BIAS_ROW: tl.constexpr, NAME: tl.constexpr, GATED: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    UNITS: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    live, slots = tl.load(ends + count - 1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    score = tl.load(scores + slots, slots < live, 0)[:, None]
    goals = slots if shifts is None else shifted(slots, slots < live, experts, shifts)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, WIDTH, COLUMNS):
        columns = done + tl.arange(0, COLUMNS)[None, :]
        real = (slots < live)[:, None] & (columns < WIDTH)
        grad = get(hidden_grad, slots, WIDTH, columns, real)
        value, slope = value_and_slope(biased(pre, bias, experts, slots, live, columns, real, PRE_ROW, BIAS_ROW), NAME)
        if GATED:
            put(pre_grad, slots, UNITS, columns + WIDTH, grad * score * value, real)
            if merged is not None:
                put(merged, goals, UNITS, columns + WIDTH, grad * score * value, real)
            up = biased(pre, bias, experts, slots, live, columns + WIDTH, real, PRE_ROW, BIAS_ROW)
            value, slope = value * up, slope * up
        put(pre_grad, slots, UNITS, columns, grad * score * slope, real)
        if merged is not None:
            put(merged, goals, UNITS, columns, grad * score * slope, real)
        if hidden is not None:
            put(hidden, goals, WIDTH, columns, value * score * scale, real)
        products += grad * value
    tl.store(score_grad + slots, tl.sum(products, 1), slots < live)


def shared_arguments(pre, bias, slots, activation):
    pre, bias = in_rows(pre), in_rows(bias)
    reads = {"pre": pre, "bias": bias, "experts": slots.experts, "scores": slots.scores, "ends": slots.ends}
    constants = {"PRE_ROW": pre.stride(0), "BIAS_ROW": row_stride(bias), "GATED": activation.gated}
    return reads, constants | {"NAME": activation.name, "count": slots.num_experts}


def activate_trials(samples):
    slots = samples.slots(20, 2)
    for name, gated, width in ("silu", True, 272), ("gelu", False, 35), ("gelu_tanh", True, 35), ("relu", False, 16):
        units = width * (1 + gated)
        bias = None if name == "relu" else samples.normal(EXPERTS, units)
        yield samples.normal(len(slots), units), bias, slots, Activation(KNOWN[name].function, gated, KNOWN[name])


@kernel(
    activate_trials,
    lambda pre, bias, slots, activation: activation.known,
    lambda pre, bias, slots, activation: activation.name,
)
def activate(pre, bias, slots, activation):
    out = pre.new_empty(pre.shape[0], pre.shape[1] // (1 + activation.gated))
    (reads, constants), (grid, tiles) = shared_arguments(pre, bias, slots, activation), tiling(*out.shape)
    launch.start(activate_rows, grid, reads, {"out": out}, **constants, **tiles)
    return out


def backward_trials(samples):
    for pre, bias, slots, activation in activate_trials(samples):
        count, width = len(slots), pre.shape[1] // (1 + activation.gated)
        merging = samples.normal(60, width), samples.normal(60, pre.shape[1]), samples.shifts()
        kept = merging if activation.gated else (None if bias is None else samples.normal(count, width), None, None)
        yield samples.normal(count, width), pre, bias, slots, activation, *kept, 0.25


@kernel(
    backward_trials,
    lambda hidden_grad, pre, bias, slots, activation, *_: activation.known,
    lambda hidden_grad, pre, bias, slots, activation, *_: activation.name,
)
def activate_backward(hidden_grad, pre, bias, slots, activation, hidden, merged, shifts, scale):
    pre_grad, score_grad = pre.new_empty(pre.shape), slots.scores.new_empty(len(slots))
    reads, constants = shared_arguments(pre, bias, slots, activation)
    launch.start(
        activate_rows_backward, ceil_div(len(slots), 4),
        reads | {"hidden_grad": hidden_grad.contiguous(), "shifts": shifts},
        {"pre_grad": pre_grad, "score_grad": score_grad, "hidden": hidden, "merged": merged},
        scale=float(scale), WIDTH=hidden_grad.shape[1], ROWS=4, COLUMNS=256, **constants,
    )  # fmt: skip
    return pre_grad, score_grad
