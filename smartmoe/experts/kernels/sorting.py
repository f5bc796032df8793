# mypy: allow-untyped-defs
"""A stable counting sort of choices: each program counts its run of them, then places it behind the earlier runs."""

import torch
import triton
import triton.language as tl

from smartmoe.experts.kernels import launch
from smartmoe.experts.kernels.launch import ceil_div, in_rows, kernel, power_of_two, row_stride
from smartmoe.experts.kernels.parts import program
from smartmoe.experts.slots import Slots

STEP = tl.constexpr(128)  # choices that a program handles at once
SHORTEST_RUN, MOST_RUNS, MOST_BINS = 512, 128, 2048
VARYING = "keys height run size nowhere chunks"  # a chunk's keys may start anywhere in a buffer


@triton.jit
def bins_of(
    keys, table, choices, height, size, nowhere, chunks,
    KEYS_ROW: tl.constexpr, TOP_K: tl.constexpr, BY_RANK: tl.constexpr,
):  # fmt: skip
    """Each choice's bin, and whether its key is in the table. The last bin holds the choices that go nowhere."""
    rows, column = choices // TOP_K, choices % TOP_K
    its_keys = keys + rows.to(tl.int64) * KEYS_ROW
    key = tl.load(its_keys + column, rows < height, 0)
    valid = (key >= 0) & (key < size)
    bins = tl.load(table + key, valid & (rows < height), nowhere).to(tl.int32)
    if BY_RANK:
        unneeded = bins == nowhere
        for earlier in range(TOP_K - 1):
            unneeded |= (earlier < column) & (tl.load(table + tl.load(its_keys + earlier, rows < height, 0)) == bins)
        chunk = (rows.to(tl.int64) * chunks // height).to(tl.int32)
        bins = tl.where(unneeded, chunks * nowhere, chunk * nowhere + bins)
    return bins, valid


@triton.jit
def count_run(
    keys, table, height, run, size, nowhere, chunks,
    KEYS_ROW: tl.constexpr, TOP_K: tl.constexpr, BY_RANK: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """The lanes past the end count as choices that go nowhere, which moves no other choice."""
    counts = tl.zeros((BINS,), tl.int32)
    for done in range(0, run, STEP):
        choices = tl.program_id(0) * run + done + tl.arange(0, STEP)
        bins, _ = bins_of(keys, table, choices, height, size, nowhere, chunks, KEYS_ROW, TOP_K, BY_RANK)
        counts += tl.histogram(bins, BINS)
    return counts


@program(VARYING)
def count_runs(
    keys, table, counts, height, run, size, nowhere, chunks,
    KEYS_ROW: tl.constexpr, TOP_K: tl.constexpr, BY_RANK: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    its_counts = count_run(keys, table, height, run, size, nowhere, chunks, KEYS_ROW, TOP_K, BY_RANK, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), its_counts)


@program(f"{VARYING} scores length", debug=True)  # only `debug` keeps a device-side assertion
def place_runs(
    keys, table, scores, counts, experts, places, sorted_scores, by_row, ends,
    height, run, size, nowhere, chunks, length,
    KEYS_ROW: tl.constexpr, SCORES_ROW: tl.constexpr, TOP_K: tl.constexpr, BY_RANK: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    every, lanes, none = tl.arange(0, BINS), tl.arange(0, STEP), chunks * nowhere
    before, totals = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    if counts is None:  # this is the only run
        totals += count_run(keys, table, height, run, size, nowhere, chunks, KEYS_ROW, TOP_K, BY_RANK, BINS)
    else:
        AT_ONCE: tl.constexpr = 2048 // BINS
        for first in range(0, tl.num_programs(0), AT_ONCE):
            runs = first + tl.arange(0, AT_ONCE)[:, None]
            some = tl.load(counts + runs * BINS + every[None, :], runs < tl.num_programs(0), 0)
            totals += tl.sum(some, 0)
            before += tl.sum(tl.where(runs < tl.program_id(0), some, 0), 0)
    stops = tl.cumsum(totals, 0)
    if tl.program_id(0) == 0:
        tl.store(ends + every, stops, every < none)
    free = stops - totals + before  # the next slot in each bin
    for done in range(0, run, STEP):
        choices = tl.program_id(0) * run + done + lanes
        bins, valid = bins_of(keys, table, choices, height, size, nowhere, chunks, KEYS_ROW, TOP_K, BY_RANK)
        tl.device_assert(valid, "an expert id is out of range in an MoE layer")
        ahead = (bins[:, None] == bins[None, :]) & (lanes[None, :] < lanes[:, None])
        slots = tl.gather(free, bins, 0) + tl.sum(ahead.to(tl.int32), 1)
        free += tl.histogram(bins, BINS)
        real = choices < height * TOP_K
        kept = real & (slots < length)
        tl.store(by_row + choices, tl.where(bins == none, -1, slots), real)
        tl.store(experts + slots, bins, kept)
        tl.store(places + slots, choices, kept)
        if scores is not None:
            its_scores = scores + (choices // TOP_K).to(tl.int64) * SCORES_ROW + choices % TOP_K
            tl.store(sorted_scores + slots, tl.load(its_scores, kept, 0), kept)


def sort(keys, scores, table, nowhere, chunks, counts):
    keys, scores, (height, top_k), bins = in_rows(keys), in_rows(scores), keys.shape, chunks * nowhere
    length = height * top_k if counts is None else sum(counts)
    run = min(max(SHORTEST_RUN, ceil_div(height * top_k, MOST_RUNS)), height * top_k)
    run = ceil_div(run, STEP.value) * STEP.value
    runs, padded = ceil_div(height * top_k, run), max(STEP.value, power_of_two(bins + 1))
    shapes = {"experts": length, "places": length, "by_row": (height, top_k), "ends": bins}
    writes = {name: keys.new_empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
    writes["sorted_scores"] = None if scores is None else scores.new_empty(length)
    reads, partial = {"keys": keys, "table": table}, None
    values = {"height": height, "run": run, "size": table.shape[0], "nowhere": nowhere, "chunks": chunks}
    values |= {"KEYS_ROW": keys.stride(0), "TOP_K": top_k, "BY_RANK": scores is None, "BINS": padded}
    if runs > 1:
        partial = keys.new_empty(runs, padded, dtype=torch.int32)
        launch.start(count_runs, runs, reads, {"counts": partial}, **values)
    launch.start(
        place_runs, runs, reads | {"scores": scores, "counts": partial}, writes,
        length=length, SCORES_ROW=row_stride(scores), sanitize_overflow=False, **values,
    )  # fmt: skip
    columns = writes["experts"], writes["places"], writes["places" if scores is None else "sorted_scores"]
    slots = Slots(*columns, height, top_k, bins, None if counts is None else list(counts))
    slots.by_row, slots.ends = writes["by_row"], writes["ends"]
    return slots


def is_one_run(keys, *_):
    return keys.numel() <= SHORTEST_RUN


def by_expert_trials(samples):
    table = torch.tensor([4, 1, 1, 4, 3, 1, 0], device=samples.device)
    for height, top_k in (300, 3), (5, 1):
        keys, scores = samples.integers(0, 7, height, 8).int()[:, :top_k], samples.strided(height, top_k, torch.float32)
        yield keys, scores, table, 4, table[keys].flatten().bincount(minlength=4).tolist()[:4]


@kernel(by_expert_trials, lambda keys, scores, table, count, counts: keys.numel() and count < MOST_BINS, is_one_run)
def sort_by_expert(keys, scores, table, count, counts):
    return sort(keys, scores, table, count, 1, counts)


def by_rank_trials(samples):
    table = torch.tensor([3, 0, 0, 3, 1, 2, 2], device=samples.device)
    for height, top_k, chunks in (300, 3, 4), (2, 1, 3):
        keys = samples.integers(0, 7, height, top_k)
        needs = (table[keys][:, :, None] == torch.arange(3, device=samples.device)).any(1)
        chunk = torch.arange(height, device=samples.device) * chunks // height
        yield keys, table, 3, [count for each in range(chunks) for count in needs[chunk == each].sum(0).tolist()]


@kernel(by_rank_trials, lambda keys, table, ranks, counts: keys.numel() and len(counts) < MOST_BINS, is_one_run)
def sort_by_rank(keys, table, ranks, counts):
    return sort(keys, None, table, ranks, len(counts) // ranks, counts)
