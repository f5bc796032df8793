# mypy: allow-untyped-defs
"""Kernels that route tokens: one pass over the logits forward, and one backward.

A program takes a few whole rows. Within a row, each group of experts is padded to a power of two.
"""

import torch
import triton
import triton.language as tl

from smartmoe.experts import routing
from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.launch import ceil_div, kernel, plain, power_of_two
from smartmoe.experts.kernels.parts import at, get, program, put
from smartmoe.experts.routing import Rule

TILE, MOST_COLUMNS, MOST_CHOICES = 1024, 1024, 32
CLOSED, LOWEST = tl.constexpr(float("-inf")), tl.constexpr(-3e38)


@triton.jit
def chances_of(values, is_expert, SIGMOID: tl.constexpr):
    """The experts' probabilities, and for the z-loss the softmax and the logsumexp."""
    peak = tl.max(tl.where(is_expert, values, CLOSED), 1)[:, None]
    powers = tl.exp(tl.where(is_expert, values - peak, CLOSED))
    total = tl.sum(powers, 1)[:, None]
    softmax = powers / total
    chances = tl.where(is_expert, tl.sigmoid(values), 0) if SIGMOID else softmax
    return chances, softmax, peak + tl.log(total)


@triton.jit
def real_tokens(padding, rows, height):
    is_real = rows < height
    if padding is not None:
        is_real &= tl.load(padding + rows, is_real, 1) == 0
    return is_real[:, None]


@triton.jit
def within_best_groups(
    merit, TOP_GROUPS: tl.constexpr, BY_TWO: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr
):
    grouped = tl.reshape(merit, (ROWS, GROUPS, SPAN))
    best, place = tl.max(grouped, 2, return_indices=True)
    if BY_TWO:
        second = tl.max(tl.where(tl.arange(0, SPAN)[None, None, :] == place[:, :, None], CLOSED, grouped), 2)
        best = tl.where(best > CLOSED, tl.maximum(best + second, LOWEST), CLOSED)
    is_open = tl.zeros((ROWS, GROUPS), tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        is_open |= tl.arange(0, GROUPS)[None, :] == tl.argmax(tl.where(is_open, CLOSED, best), 1)[:, None]
    return tl.reshape(tl.where(is_open[:, :, None], grouped, CLOSED), (ROWS, GROUPS * SPAN))


@program("height")
def route_rows(
    logits, bias, padding, ids, scores, totals, height, scale, mass_weight, z_weight,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, HAS_Z: tl.constexpr,
    TOP_GROUPS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr,
    CHOICES: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, GROUPS * SPAN)
    experts = columns if SIZE == SPAN else columns // SPAN * SIZE + columns % SPAN
    is_expert, inside = (columns % SPAN < SIZE) & (experts < EXPERTS), (rows < height)[:, None]
    values = get(logits, rows, EXPERTS, experts[None, :], inside & is_expert[None, :])
    chances, _, logsumexp = chances_of(values, is_expert[None, :], SIGMOID)

    merit = chances
    if bias is not None:
        merit += tl.load(bias + experts, is_expert, 0).to(tl.float32)[None, :]
    # Whatever the logits and the bias hold, the choices must be distinct experts.
    merit = tl.where(is_expert[None, :], tl.where(merit > LOWEST, merit, LOWEST), CLOSED)
    if GROUPS > 1:
        merit = within_best_groups(merit, TOP_GROUPS, SIGMOID and SIZE > 1, ROWS, GROUPS, SPAN)

    choices, is_chosen = tl.arange(0, CHOICES)[None, :], tl.zeros((ROWS, GROUPS * SPAN), tl.int1)
    its_ids, its_scores = tl.zeros((ROWS, CHOICES), tl.int32), tl.zeros((ROWS, CHOICES), tl.float32)
    for choice in range(TOP_K):
        best = tl.argmax(tl.where(is_chosen, CLOSED, merit), 1)[:, None]
        is_best = columns[None, :] == best
        its_ids = tl.where(choices == choice, best // SPAN * SIZE + best % SPAN, its_ids)
        its_scores = tl.where(choices == choice, tl.sum(tl.where(is_best, chances, 0), 1)[:, None], its_scores)
        is_chosen |= is_best
    if NORMALIZE:
        its_scores /= tl.sum(its_scores, 1)[:, None] + 1e-20
    put(ids, rows, TOP_K, choices, its_ids, inside & (choices < TOP_K))
    put(scores, rows, TOP_K, choices, its_scores * scale, inside & (choices < TOP_K))

    if totals is not None:  # this program's own, so that the sums have a fixed order
        is_real, sums = real_tokens(padding, rows, height), totals + tl.program_id(0).to(tl.int64) * 2 * (EXPERTS + 1)
        if SIGMOID:
            chances /= tl.sum(chances, 1)[:, None] + 1e-20
        load = tl.sum((is_real & is_chosen).to(tl.float32), 0)
        tl.store(sums + experts, mass_weight * tl.sum(tl.where(is_real, chances, 0), 0), is_expert)
        tl.store(sums + EXPERTS, z_weight * tl.sum(tl.where(is_real, logsumexp * logsumexp, 0)) if HAS_Z else 0.0)
        tl.store(sums + EXPERTS + 1 + experts, load, is_expert)
        tl.store(sums + 2 * EXPERTS + 1, tl.sum(load))


@program("height")
def route_rows_backward(
    logits, ids, padding, score_grads, sum_grads, logit_grads, height, scale, mass_weight, z_weight,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, HAS_Z: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    is_expert, inside = experts < EXPERTS, (rows < height)[:, None]
    values = get(logits, rows, EXPERTS, experts, inside & is_expert)
    chances, softmax, logsumexp = chances_of(values, is_expert, SIGMOID)
    grads = tl.zeros((ROWS, COLUMNS), tl.float32)  # of the chances, and in the end of the logits

    if score_grads is not None:
        is_chosen, first = tl.zeros((ROWS, COLUMNS), tl.int1), tl.zeros((1, 1), tl.int32)
        for choice in range(TOP_K):
            is_this = experts == tl.load(at(ids, rows, TOP_K, first + choice), inside, 0).to(tl.int32)
            grads = tl.where(is_this, scale * get(score_grads, rows, TOP_K, first + choice, inside), grads)
            is_chosen |= is_this
        if NORMALIZE:
            chosen = tl.where(is_chosen, chances, 0)
            total = tl.sum(chosen, 1)[:, None] + 1e-20
            grads = tl.where(is_chosen, (grads - tl.sum(grads * chosen, 1)[:, None] / total) / total, 0)

    is_real = real_tokens(padding, rows, height)
    if sum_grads is not None:
        mass_grads = mass_weight * tl.load(sum_grads + experts, is_expert, 0)
        if SIGMOID:
            total = tl.sum(chances, 1)[:, None] + 1e-20
            mass_grads = (mass_grads - tl.sum(mass_grads * chances, 1)[:, None] / total) / total
        grads += tl.where(is_real, mass_grads, 0)

    grads = chances * (grads * (1 - chances) if SIGMOID else grads - tl.sum(grads * chances, 1)[:, None])
    if sum_grads is not None:  # noqa: SIM102, since Triton would compile both operands of an `and`
        if HAS_Z:
            grads += tl.where(is_real, 2 * z_weight * tl.load(sum_grads + EXPERTS) * logsumexp * softmax, 0)
    put(logit_grads, rows, EXPERTS, experts, grads, inside & is_expert)


def columns_for(experts, rule):
    """The size of a group, and the padded number and size of the groups. Groups that are all open count as one."""
    groups = rule.groups if rule.top_groups < rule.groups else 1
    return experts // groups, power_of_two(groups), power_of_two(experts // groups)


def fits(logits, *others):
    _, groups, span = columns_for(logits.shape[1], rule := others[-1])
    return (
        logits.dtype == torch.float32 and len(logits) and groups * span <= MOST_COLUMNS and rule.top_k <= MOST_CHOICES
    )


def shared_values(logits, rule):
    factors = {"scale": float(rule.scale), "mass_weight": float(rule.mass_weight), "z_weight": float(rule.z_weight)}
    switches = {"SIGMOID": rule.sigmoid, "NORMALIZE": bool(rule.normalize), "HAS_Z": bool(rule.z_weight)}
    return {"height": len(logits), "EXPERTS": logits.shape[1], "TOP_K": rule.top_k} | factors | switches


def dense(**tensors):
    return {name: None if tensor is None else plain(tensor.contiguous()) for name, tensor in tensors.items()}


def routing_trials(samples):
    for tokens, experts, rule in (
        (45, 30, Rule(3, True, True, 2.5, 5, 2, True, 0.7, 0.3)),
        (45, 128, Rule(8, False, True, 1, 1, 1, True, 3, 0)),
        (70, 12, Rule(2, False, False, 1.5, 4, 3, True, 0.7, 0.3)),
        (3, 6, Rule(2, True, False, 1, 6, 2, True, 0, 0)),
        (1, 1, Rule(1, False, False, 1, 1, 1, False, 0, 0)),
    ):
        bias = 0.1 * samples.normal(experts, dtype=torch.float32) if rule.sigmoid else None
        padding = samples.integers(0, 3, tokens, 1) == 0 if rule.z_weight else None
        yield samples.normal(tokens, experts, dtype=torch.float32), bias, padding, rule


def routing_backward_trials(samples):
    for number, (logits, bias, padding, rule) in enumerate(routing_trials(samples)):
        ids, scores, sums, _ = routing.route_logits(logits, bias, padding, rule)
        grads = [None if each is None else samples.normal(*each.shape, dtype=torch.float32) for each in (scores, sums)]
        yield logits, ids, padding, None if number == 2 else grads[0], grads[1], rule


@kernel(routing_trials, fits, lambda *arguments: arguments[-1].sigmoid)
def route_logits(logits, bias, padding, rule):
    (height, experts), (size, groups, span) = logits.shape, columns_for(logits.shape[1], rule)
    rows = min(64, TILE // (groups * span))
    ids, scores = logits.new_empty(height, rule.top_k, dtype=torch.int64), logits.new_empty(height, rule.top_k)
    totals = logits.new_empty(ceil_div(height, rows), 2, experts + 1) if rule.counts else None
    launch.start(
        route_rows, ceil_div(height, rows), dense(logits=logits, bias=bias, padding=padding),
        {"ids": ids, "scores": scores, "totals": totals}, **shared_values(logits, rule), TOP_GROUPS=rule.top_groups,
        SIZE=size, ROWS=rows, GROUPS=groups, SPAN=span, CHOICES=power_of_two(rule.top_k),
    )  # fmt: skip
    sums, load = (None, None) if totals is None else totals.sum(0)
    return ids, scores, sums if rule.has_loss else None, load


@kernel(routing_backward_trials, fits, lambda *arguments: arguments[-1].sigmoid)
def route_logits_backward(logits, ids, padding, score_grads, sum_grads, rule):
    columns, logit_grads = power_of_two(logits.shape[1]), logits.new_empty(logits.shape)
    rows = min(64, TILE // columns)
    reads = dense(logits=logits, ids=ids, padding=padding, score_grads=score_grads, sum_grads=sum_grads)
    launch.start(
        route_rows_backward, ceil_div(len(logits), rows), reads, {"logit_grads": logit_grads},
        **shared_values(logits, rule), ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return logit_grads
