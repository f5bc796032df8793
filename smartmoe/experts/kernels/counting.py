# mypy: allow-untyped-defs
"""Kernels that count tokens. Their atomics add integers, so every order gives the same result."""

import torch
import triton
import triton.language as tl

from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.launch import ceil_div, in_rows, kernel, power_of_two
from smartmoe.experts.kernels.parts import program

STEP = tl.constexpr(512)  # choices that a program handles at once
MOST_PROGRAMS, MOST_BINS = 128, 2048


def bins_for(count):
    return max(128, power_of_two(count + 1))


@program("total size")
def make_keys(ids, keys, loads, total, size, IDS_ROW: tl.constexpr, TOP_K: tl.constexpr, BINS: tl.constexpr):
    counts, every = tl.zeros((BINS,), tl.int32), tl.arange(0, BINS)
    for done in range(tl.program_id(0) * STEP, total, tl.num_programs(0) * STEP):
        choices = done + tl.arange(0, STEP)
        its_ids = tl.load(ids + (choices // TOP_K).to(tl.int64) * IDS_ROW + choices % TOP_K, choices < total, 0)
        its_keys = tl.minimum(tl.maximum(its_ids.to(tl.int64) + 1, -(2**31)), 2**31 - 1)
        tl.store(keys + choices, its_keys, choices < total)
        if loads is not None:
            counts += tl.histogram(tl.minimum(tl.maximum(its_keys, 0), size - 1).to(tl.int32), BINS, choices < total)
    if loads is not None:
        tl.atomic_add(loads + every, counts.to(tl.int64), (every < size) & (counts > 0), "relaxed")


def to_keys_trials(samples):
    yield samples.integers(-3, 12, 300, 4)[:, :3], samples.integers(0, 9, 10)
    yield samples.integers(-(2**40), 2**40, 7, 2), None
    yield samples.integers(-1, 9, 7, 1).int(), samples.integers(0, 9, 10)


@kernel(to_keys_trials, lambda ids, loads: ids.numel() and (loads is None or len(loads) <= MOST_BINS))
def to_keys(ids, loads):
    ids, keys, size = in_rows(ids), ids.new_empty(ids.shape, dtype=torch.int64), 1 if loads is None else len(loads)
    launch.start(
        make_keys, min(MOST_PROGRAMS, ceil_div(ids.numel(), STEP.value)), {"ids": ids}, {"keys": keys, "loads": loads},
        total=ids.numel(), size=size, IDS_ROW=ids.stride(0), TOP_K=ids.shape[1], BINS=bins_for(size - 1),
    )  # fmt: skip
    return keys


@triton.jit
def choices_of(height, slices, TOP_K: tl.constexpr):
    """Several programs share a slice. Returns this one's slice, and its choices' start, stop and step."""
    sharers = tl.num_programs(0) // slices
    its_slice = tl.program_id(0) // sharers
    start = tl.cdiv(its_slice.to(tl.int64) * height, slices).to(tl.int32) * TOP_K
    stop = tl.cdiv((its_slice.to(tl.int64) + 1) * height, slices).to(tl.int32) * TOP_K
    return its_slice, start + tl.program_id(0) % sharers * STEP, stop, sharers * STEP


@triton.jit
def add_from(its_slice, slices, goal, stride, counts, mask):
    """The table is cumulative, so a slice's counts also go to every later slice."""
    for later in range(its_slice, slices):
        tl.atomic_add(goal + later * stride, counts, mask & (counts > 0), "relaxed")


@program("height slices stride experts most")
def count_loads(keys, row, height, slices, stride, experts, most, TOP_K: tl.constexpr, BINS: tl.constexpr):
    its_slice, start, stop, step = choices_of(height, slices, TOP_K)
    counts, every = tl.zeros((BINS,), tl.int32), tl.arange(0, BINS)
    lowest, highest = tl.zeros((STEP,), tl.int32), tl.zeros((STEP,), tl.int32)
    for done in range(start, stop, step):
        choices = done + tl.arange(0, STEP)
        its_keys = tl.load(keys + choices, choices < stop, 0).to(tl.int32)
        lowest, highest = tl.minimum(lowest, its_keys), tl.maximum(highest, its_keys)
        counts += tl.histogram(tl.minimum(tl.maximum(its_keys, 0), experts), BINS)
    tl.atomic_min(row, tl.min(lowest, 0), sem="relaxed")
    tl.atomic_max(row + 1, tl.max(highest, 0), sem="relaxed")
    add_from(its_slice, slices, row + 2 + most + every - 1, stride, counts, (every > 0) & (every <= experts))


@triton.jit
def ranked(keys, mask, destination, heat, experts, most):
    """Each choice's destination, and its expert's place among the candidates."""
    its_keys = tl.minimum(tl.maximum(tl.load(keys, mask, 0).to(tl.int32), 0), experts)
    return tl.load(destination + its_keys).to(tl.int32), tl.gather(heat, its_keys, 0)


@program("height slices stride experts most rank count offset")
def count_rows(
    keys, holder, destination, row, height, slices, stride, experts, most, rank, count, offset,
    TOP_K: tl.constexpr, BINS: tl.constexpr, GOALS: tl.constexpr,
):  # fmt: skip
    every, goals, places = tl.arange(0, BINS), tl.arange(0, GOALS), tl.arange(0, 32)
    is_expert = (every > 0) & (every <= experts)
    loads = tl.load(row + 2 + most + (slices - 1) * stride + every - 1, is_expert, -1)
    loads = tl.where(is_expert & (tl.load(holder + every, is_expert, 0) == rank), 0, loads)
    heat = tl.zeros((BINS,), tl.int32) + most
    for place in range(most):
        hottest = every == tl.argmax(loads, 0)
        heat, loads = tl.where(hottest, place, heat), tl.where(hottest, -1, loads)
    if tl.program_id(0) == 0:
        tl.store(row + 2 + heat, every - 1, heat < most)

    its_slice, start, stop, step = choices_of(height, slices, TOP_K)
    rows, saved = tl.zeros((GOALS,), tl.int32), tl.zeros((32,), tl.int32)
    for done in range(start, stop, step):
        choices = done + tl.arange(0, STEP)
        goal, its_heat = ranked(keys + choices, choices < stop, destination, heat, experts, most)
        stands_for_row = goal < count  # of a row's choices with one destination, the coolest does
        for other in range(TOP_K):
            its_row = keys + choices // TOP_K * TOP_K
            other_goal, other_heat = ranked(its_row + other, choices < stop, destination, heat, experts, most)
            cooler = (other_heat > its_heat) | ((other_heat == its_heat) & (other > choices % TOP_K))
            stands_for_row &= (other_goal != goal) | ~cooler
        rows += tl.histogram(goal, GOALS, stands_for_row)
        saved += tl.histogram(its_heat, 32, stands_for_row)
    add_from(its_slice, slices, row + 2 + most + offset + goals, stride, rows, goals < count)
    add_from(its_slice, slices, row + 2 + most + offset + count + places, stride, saved, places < most)


def count_trials(samples):
    holder = torch.cat([samples.integers(4, 5, 1), samples.integers(0, 4, 20)])
    yield samples.integers(0, 21, 500, 3) ** 2 // 20, [(holder, 4), ((holder + 1) // 2, 2)], 1, 2, 16
    yield samples.integers(-2, 6, 2, 1), [(holder[:4], 4)], 0, 3, 3


def can_count(keys, destinations, rank, slices, most):
    return keys.numel() and max(len(destinations[0][0]), destinations[0][1] + 1) <= MOST_BINS and most < 32


@kernel(count_trials, can_count)
def count_keys(keys, destinations, rank, slices, most):
    keys, holder, (height, top_k) = keys.contiguous(), destinations[0][0], keys.shape
    offset = experts = len(holder) - 1
    stride = experts + sum(count + most for _, count in destinations)
    writes = {"row": keys.new_zeros(2 + most + slices * stride, dtype=torch.int32)}
    grid = slices * max(1, min(MOST_PROGRAMS // slices, ceil_div(keys.numel(), slices * STEP.value)))
    values = {"height": height, "slices": slices, "stride": stride, "experts": experts, "most": most}
    values |= {"TOP_K": top_k, "BINS": bins_for(experts)}
    launch.start(count_loads, grid, {"keys": keys}, writes, **values)
    for destination, count in destinations:
        reads = {"keys": keys, "holder": holder, "destination": destination}
        launch.start(
            count_rows, grid, reads, writes, rank=rank, count=count, offset=offset, GOALS=bins_for(count), **values
        )
        offset += count + most
    return writes["row"]
