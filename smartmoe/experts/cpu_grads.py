"""Weight gradients on a CPU: one expert at a time, and one band of its hidden units at a time.

Where the weights are large and the slots few, the operands are parked inside the gradient's own memory. That keeps the
step's peak below a blocking layer's, which computes each gradient as soon as it can.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smartmoe.experts.cpu_gemm import LONGEST_RUN, Gemm
from smartmoe.experts.interface import Grads, Weights
from smartmoe.experts.sums import strips

SMALLEST_PARKED = 1 << 18  # elements in one expert's weight
BANDS = 8  # of all experts together; parked values are copied out one band at a time
STRIPE = 128  # parked values lie in stripes of up to this many columns


class Operand(NamedTuple):
    """One block's share of a layer's weight gradient: the products of `values` and the block's rows of `batch`."""

    block: Any
    batch: Tensor  # [R, d] the input for the first layer, the output's gradient for the second
    values: Tensor  # [N, h] the gradient of `pre` for the first layer, the scored hidden rows for the second


@dataclass
class Terms:
    """Slots of one expert that share a GEMM, in parts, without padding."""

    length: int = 0
    sources: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # a batch, and rows of it
    scores: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)  # [m, h], or once parked [m, stripes, columns]
    parked: bool = False
    bands: int = 1


Layer = dict[int, list[Terms]]  # by expert


def by_expert(operands: list[Operand], limit: float) -> Layer:
    """Takes the values out of `operands`."""
    layer: Layer = defaultdict(list)
    for block, batch, values in operands:
        sizes = [size for run in block.runs for size in (run.length, run.size - run.length)]
        columns = (column.split_with_sizes(sizes)[::2] for column in (block.rows, block.scores, values))
        for run, rows, scores, part in zip(block.runs, *columns):
            groups = layer[run.expert]
            if not groups or groups[-1].length + run.length > limit:
                groups.append(Terms())
            groups[-1].length += run.length
            groups[-1].sources.append((batch, rows))
            groups[-1].scores.append(scores)
            groups[-1].values.append(part)
    operands.clear()
    return layer


def park(terms: Terms, space: Tensor) -> Tensor:
    """Move as many values as fit to `space`, and return what is left of it."""
    parts, terms.values, terms.parked = terms.values, [], True
    for part in parts:
        part = part.unflatten(1, (-1, space.shape[2]))
        fits = min(part.shape[0], space.shape[0])
        terms.values.append(space[:fits, : part.shape[1]].copy_(part[:fits]))
        if fits < part.shape[0]:
            terms.values.append(part[fits:].clone())
        space = space[fits:]
    return space


def count_slots(layer: Layer) -> int:
    return sum(terms.length for groups in layer.values() for terms in groups)


def gradients_dominate(layer: Layer, w1: Tensor) -> bool:
    count, units, d_model = w1.shape
    return units * d_model >= SMALLEST_PARKED and count_slots(layer) <= 0.75 * count * d_model


def park_all(firsts: Layer, seconds: Layer, first_grad: Tensor, d_hidden: int) -> Tensor:
    """Let the values wait inside W1's gradient, so that they take no memory beside the two gradients.

    A stripe of hidden units lies in those units' own rows, which are written only after it has been read.
    """
    slots = count_slots(firsts)
    for expert, (terms, *more) in firsts.items():
        if not more:
            space = first_grad[expert].view(-1, first_grad.shape[2], math.gcd(d_hidden, STRIPE)).transpose(0, 1)
            park(seconds[expert][0], park(terms, space))
            terms.bands = seconds[expert][0].bands = max(1, round(BANDS * terms.length / slots))
    return first_grad


def gather(terms: Terms, size: int) -> Tensor:
    """The slots' rows of their batches, and zeros up to `size`."""
    first = terms.sources[0][0]
    gathered = first.new_empty(size, first.shape[1])
    *parts, padding = gathered.split_with_sizes([*(rows.shape[0] for _, rows in terms.sources), size - terms.length])
    for (batch, rows), part in zip(terms.sources, parts):
        torch.index_select(batch, 0, rows, out=part)
    padding.zero_()
    return gathered


def band_of(terms: Terms, start: int, width: int, size: int) -> Tensor:
    """Some columns of the slots' values, and zeros up to `size`. Parked values are always copied."""
    first = terms.values[0]
    stripe = first.shape[2] if terms.parked else 1
    parts = terms.values
    if width < first.shape[1] * stripe:
        parts = [part[:, start // stripe : (start + width) // stripe] for part in parts]
    if size > terms.length:
        parts = [*parts, first.new_zeros(size - terms.length, *parts[0].shape[1:])]
    return parts[0].contiguous() if len(parts) == 1 and not terms.parked else torch.cat(parts).flatten(1)


def add_to_bias(bias: Tensor, rows: Tensor, factors: Tensor) -> None:
    for strip, its_factors in strips(rows, factors):
        bias.addmv_(strip.to(bias.dtype).T, its_factors)


def add_terms(
    gemm: Gemm, terms: Terms, out: Tensor, bias: Tensor | None, second: bool, scale: float, add: bool
) -> None:
    """Set or `add` to one expert's gradients. `bias` is wide, and is left unscaled."""
    units, size = out.shape[second], gemm.padded(terms.length)
    width = min(gemm.band, STRIPE * -(-units // (terms.bands * STRIPE)))
    gathered = gather(terms, size)
    if second:
        if bias is not None:
            add_to_bias(bias, gathered[: terms.length], torch.cat(terms.scores))
        gathered = gemm.transposed(gathered)
    for start in range(0, units, width):
        values, band = band_of(terms, start, width, size), slice(start, start + width)
        if second:
            gemm.product(out[:, band], gathered, values, scale, add)
        else:
            if bias is not None:
                add_to_bias(bias[band], values, bias.new_ones(size))
            values = gemm.transposed(values)
            gemm.product(out[band], values, gathered, scale, add)
        del values


def weight_grad(operands: Sequence[list[Operand]], weights: Weights, wanted: Sequence[bool], scale: float) -> Grads:
    """The gradients of the `wanted` layers' weights, times `scale`. It empties each layer's list of `operands`."""
    (w1, w2, *biases), block = weights, operands[0][0].block
    limit = max(LONGEST_RUN, w1.shape[2]) if w1.itemsize > 2 else math.inf  # 16 bits are too few to accumulate in
    layers = [by_expert(each, limit) for each in operands]
    grads: Grads = [None] * len(weights)
    if all(wanted) and w1.stride(2) == 1 and gradients_dominate(layers[0], w1):
        grads[0] = park_all(layers[0], layers[1], w1.new_empty(w1.shape), w2.shape[2])
    for index in 1, 0:
        layer, weight = layers.pop(), weights[index]
        if not wanted[index]:
            continue
        grads[index] = grad = torch.empty_like(weight) if (made := grads[index]) is None else made
        bias_grad = block.scores.new_zeros(weight.shape[:2])
        for expert, (out, bias) in enumerate(zip(grad, bias_grad)):
            if expert not in layer:
                out.zero_()
            for turn, terms in enumerate(layer.pop(expert, ())):
                add_terms(block.gemm, terms, out, bias if biases else None, index == 1, scale, turn > 0)
        if biases:
            grads[2 + index] = bias_grad.mul_(scale).to(weight.dtype)
    return grads
