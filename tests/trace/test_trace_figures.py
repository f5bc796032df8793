"""The report's figures, against published ones and against counting microseconds one by one."""

import random
from pathlib import Path

import numpy as np
import pytest
from scenes import COMM, COMPUTE, GEMM, NCCL, WRITERS, Rank, as_kineto, causes_in, report

from smartmoe.report.events import NONE, no_events
from smartmoe.report.intervals import Intervals, Nesting

REAL = Path(__file__).parents[3] / "shared" / "traces"
needs_real_traces = pytest.mark.skipif(
    not REAL.is_dir(), reason="these GPU traces of other projects are not in this repository"
)


@needs_real_traces
def test_a_real_pytorch_profiler_trace():
    (device,) = report(REAL / "kineto_sendrecv.json.gz")["devices"]
    assert (device["comm_ms"], device["hidden_ms"], round(device["overlap"], 4)) == (396.199, 59.216, 0.1495)


@needs_real_traces
def test_a_real_nsight_export():
    summary = report(REAL / "nsys_2gpu.sqlite.gz")
    assert [(each["comm_ms"], each["overlap"]) for each in summary["devices"]] == [(17.172652, 0), (8.2291, 0)]
    assert [round(summary["runs"][0][key], 2) for key in ("kernel_ms", "exposed_ms")] == [535.20, 25.40]
    assert [(each["name"], each["calls"]) for each in summary["other"]] == [(NCCL, 33)]
    assert summary["causes"][0]["cause"] == "default stream"


def ticks(spans):
    return {tick for start, end in spans for tick in range(start, end)}


def random_spans(rng, count):
    return [(start := rng.randrange(200), start + rng.randrange(1, 30)) for _ in range(count)]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(8))
def test_each_gpu_has_the_overlap_that_counting_gives(tmp_path, write, seed):
    rng, ranks, expected = random.Random(seed), [Rank(rank, gpu=rank * (seed % 2)) for rank in range(3)], []
    for rank in ranks:
        comm, compute = random_spans(rng, rng.randrange(1, 9)), random_spans(rng, rng.randrange(9))
        for name, spans in (NCCL, comm), (GEMM, compute):
            for start, end in spans:
                rank.kernel(name, start, end, rng.choice([COMM, COMPUTE]))
        expected.append((len(ticks(comm)) / 1000, len(ticks(comm) - ticks(compute)) / 1000))
    devices = report(write(tmp_path, *ranks))["devices"]
    assert [(each["comm_ms"], each["exposed_ms"]) for each in devices] == expected
    assert [each["overlap"] for each in devices] == pytest.approx([1 - exposed / comm for comm, exposed in expected])
    assert len({each["name"] for each in devices}) == 3


@pytest.mark.parametrize("seed", range(20))
def test_one_set_of_intervals_without_another(seed):
    rng = random.Random(seed)
    kept, cut = random_spans(rng, rng.randrange(8)), random_spans(rng, rng.randrange(8))
    a, b = (Intervals.union(*np.array(spans, int).reshape(-1, 2).T) for spans in (kept, cut))
    left = a.without(b)
    assert ticks(zip(left.start, left.end)) == ticks(kept) - ticks(cut)


@pytest.mark.parametrize("seed", range(20))
def test_each_event_keeps_its_pieces_outside_a_set(seed):
    rng, events = random.Random(seed), no_events(8)
    spans, cut = random_spans(rng, 8), random_spans(rng, rng.randrange(12))
    events["name"], (events["start"], events["end"]) = range(8), zip(*spans)
    pieces = Intervals.union(*np.array(cut, int).reshape(-1, 2).T).cut_out_of(events)
    for name, span in enumerate(spans):
        assert ticks(pieces[pieces["name"] == name][["start", "end"]].tolist()) == ticks([span]) - ticks(cut)


@pytest.mark.parametrize("seed", range(20))
def test_the_innermost_range_is_the_last_to_start_on_that_thread(seed):
    rng, ranges = random.Random(seed), no_events(12)
    ranges["start"] = rng.sample(range(60), 12)
    ranges["end"] = ranges["start"] + [rng.randrange(25) for _ in ranges]
    ranges["thread"] = [rng.randrange(2) for _ in ranges]
    for thread in range(3):
        holders = (
            [i for i, r in enumerate(ranges) if r["thread"] == thread and r["start"] <= time < r["end"]]
            for time in range(90)
        )
        expected = [max(each, key=lambda i: ranges["start"][i], default=NONE) for each in holders]
        events = no_events(90)
        events["thread"], events["launch"] = thread, np.arange(90)
        assert Nesting(ranges).innermost(events).tolist() == expected


@pytest.mark.parametrize("write", WRITERS)
def test_kernels_belong_to_the_layer_that_launched_them(tmp_path, write):
    ranks = [Rank(0), Rank(1)]
    for rank in ranks:
        end = rank.layer(0, layer=0, work=400 + 10 * rank.rank)
        end = rank.layer(end, layer=1, chunks=1, own=False, work=400 - 10 * rank.rank)
        end = rank.layer(end, layer=1, chunks=1, own=False, work=400 - 10 * rank.rank)
        end = rank.layer(end, layer=0, chunks=2, phase="backward")
        rank.kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)", end, end + 30, COMM)
    summary = report(write(tmp_path, *ranks))
    keys = "layer", "pass", "calls", "chunks", "comm_ms", "exposed_ms", "slowest"
    assert [tuple(row[key] for key in keys) for row in summary["layers"]] == [
        (0, "forward", 1, 4, 0.8, 0.15, "rank 1 GPU 1"),  # half of the first dispatch, and the last combine
        (0, "backward", 1, 2, 0.4, 0.15, "rank 0 GPU 0"),
        (1, "forward", 2, 1, 0.4, 0.4, "rank 0 GPU 0"),
    ]
    assert [(row["name"], row["exposed_ms"]) for row in summary["other"]] == [("ncclDevKernel_AllReduce", 0.03)]


def test_a_chunk_that_takes_two_hops_counts_once(tmp_path):
    rank = Rank()
    rank.layer(0, chunks=2)
    for launch, transfer in enumerate(["dispatch chunk=0", "dispatch chunk=1", "combine chunk=0", "combine chunk=1"]):
        rank.kernel(NCCL, 500, 510, COMM + 1, 70 + launch, f"start {transfer}")
    assert report(as_kineto(tmp_path, rank))["layers"][0]["chunks"] == 2


def test_a_rank_that_comes_again_is_another_run(tmp_path):
    for name, work in ("before", 400), ("after", 4000):
        ranks = [Rank(0), Rank(1)]
        for rank in ranks:
            rank.layer(0, work=work)
        as_kineto(tmp_path / name, *ranks)
    summary = report(tmp_path / "before", tmp_path / "after", tmp_path / "after" / "rank0.json")
    assert [Path(run["name"]).name for run in summary["runs"]] == ["before", "after"]
    assert [(each["run"], each["rank"]) for each in summary["devices"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert causes_in(summary) == ["ramp", "ramp"]  # and no imbalance between the runs


def test_a_second_run_may_have_more_ranks(tmp_path):
    ranks = [Rank(rank) for rank in range(3)]
    for rank in ranks:
        rank.layer(0)
    summary = report(as_kineto(tmp_path / "two", *ranks[:2]), as_kineto(tmp_path / "three", *ranks))
    assert [each["run"] for each in summary["devices"]] == [0, 0, 1, 1, 1]
