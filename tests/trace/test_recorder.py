"""The ranges and the recorder, on real ranks."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from scenes import causes_in, report
from torch import nn

import smartmoe
from smartmoe.trace.ranges import span
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.interface import Transfer, TransportError
from smartmoe.transport.profiled import profiled

NAP = 0.15  # seconds; far longer than anything else in these steps


class Sleepy(nn.Linear):
    def forward(self, x):
        time.sleep(0.02 * bool(len(x)))
        return super().forward(x)


class Broken(Transfer):
    def start(self, outgoing):
        pass

    def wait(self):
        raise TransportError("the link is cut")


def test_with_nothing_listening_nothing_is_made():
    transfer = Broken()
    assert profiled(transfer, "dispatch", chunk=0) is transfer and span("gate") is span("experts", chunk=1)


def test_a_range_does_not_break_a_compiled_graph():
    @torch.compile(backend="eager", fullgraph=True)
    def gate(x):
        with span("gate"):
            return x + 1

    assert gate(torch.ones(1)) == 2


def one_transfer(folder, late):
    """Posted long before it starts, and asked for long after it lands. Rank 1 starts it `late`."""
    ep_group = ExpertGroup.of(dist.group.WORLD, torch.device("cpu"))
    threads = threading.active_count()
    with smartmoe.record(folder):
        dist.barrier()
        with span("forward", layer=0):
            transfer = ep_group.prepare("dispatch", torch.empty(2, 4), [1, 1], [1, 1], chunk=0)
            time.sleep(NAP + late * ep_group.rank)
            transfer.start(torch.full((2, 4), ep_group.rank + 1.0))
            with span("experts"):
                time.sleep(3 * NAP)
            assert transfer.wait()[:, 0].tolist() == [1, 2]
    assert threading.active_count() == threads


@pytest.mark.parametrize("late", [0, 2 * NAP])
def test_time_in_flight_is_from_the_start_to_the_landing(tmp_path, late):
    on_ranks(2, one_transfer, tmp_path, late)
    (layer,) = report(tmp_path / "rank0.json")["layers"]
    assert layer["comm_ms"] / 1e3 == pytest.approx(late, abs=0.9 * NAP)
    assert layer["exposed_ms"] / 1e3 < 0.9 * NAP


def two_schedules(folder):
    x, scores = torch.randn(64, 8, requires_grad=True), torch.rand(64, 1)
    ids = torch.arange(64)[:, None] % 2
    for name, settings in ("blocking", {"overlap": False}), ("pipelined", {"chunks": 4}):
        layer = smartmoe.RoutedExperts([Sleepy(8, 8)], shadow=False, **settings)
        unrecorded = layer(x, ids, scores)
        with smartmoe.record(folder / name):
            for _ in range(2):
                time.sleep(NAP / 2 * dist.get_rank())  # or the transfers are so short that a few small operators count
                output = layer(x, ids, scores)
                output.sum().backward()
        assert torch.equal(output, unrecorded)


def test_a_recording_of_both_schedules(tmp_path):
    on_ranks(2, two_schedules, tmp_path)
    summary = report(tmp_path / "blocking", tmp_path / "pipelined")
    assert [each["name"] for each in summary["devices"]] == ["rank 0", "rank 1"] * 2
    assert [(row["pass"], row["calls"], row["chunks"]) for row in summary["layers"]] == [
        (direction, 2, chunks) for chunks in (1, 4) for direction in ("forward", "backward")
    ]
    assert summary["runs"][0]["overlap"] < 0.02 and "one chunk" in causes_in(summary)
    assert any("Remove overlap=False" in cause["advice"] for cause in summary["causes"])
    assert summary["other"] == summary["notes"] == []
    names = {event["name"] for event in json.loads((tmp_path / "pipelined/rank0.json").read_text())["traceEvents"]}
    assert {"smartmoe: count exchange", "smartmoe: experts chunk=3 slots=8"} <= names


def one_hot_expert(folder):
    layer = smartmoe.RoutedExperts([Sleepy(8, 8)], shadow=False, chunks=8)
    inputs = torch.randn(64, 8), torch.ones(64, 1, dtype=torch.long), torch.rand(64, 1)
    layer(*inputs)
    with smartmoe.record(folder):
        dist.barrier()
        layer(*inputs)


def test_a_recording_of_an_imbalanced_load(tmp_path):
    on_ranks(2, one_hot_expert, tmp_path)
    summary = report(tmp_path)
    assert summary["layers"][0]["slowest"] == "rank 1"
    (finding,) = (cause["finding"] for cause in summary["causes"] if cause["cause"] == "imbalance")
    assert "rank 1" in finding and "2.00 times the mean number of tokens" in finding


def another_program(folder):
    a = torch.randn(300, 300)
    with smartmoe.record(folder):
        dist.barrier()
        time.sleep(NAP * dist.get_rank())
        work = dist.all_reduce(torch.ones(8), async_op=True)
        while not work.is_completed():
            a @ a
        time.sleep(NAP * dist.get_rank())
        dist.all_to_all_single(torch.empty(2), torch.ones(2))


def test_the_gloo_calls_of_a_program_without_our_layers(tmp_path):
    on_ranks(2, another_program, tmp_path)
    overlap = {row["name"]: row["overlap"] for row in report(tmp_path / "rank0.json")["other"]}
    assert overlap["gloo:all_reduce"] > 0.5 and overlap["gloo:all_to_all"] < 0.1


def test_an_error_reaches_the_caller_and_the_trace_is_kept(tmp_path):
    for stale in "rank1.json", "rank2.json", "notes.txt":
        (tmp_path / stale).write_text("old")
    with pytest.raises(TransportError, match="cut"), smartmoe.record(tmp_path):
        transfer = profiled(Broken(), "combine")
        transfer.start(torch.ones(1))
        transfer.wait()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "rank0.json"]
    assert [(row["name"], row["calls"]) for row in report(tmp_path)["other"]] == [("combine", 1)]


def test_what_cannot_be_recorded_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError), smartmoe.record(tmp_path / "file"):
        pytest.fail("the block ran")
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="another profiler"), smartmoe.record(tmp_path):
        pytest.fail("the block ran")


@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_a_real_nsight_profile_of_the_example(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "smart_schedule.py"
    profile = f"nsys profile -t nvtx -s none --cpuctxsw=none -o {tmp_path}/smart".split()
    launch = f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2".split()
    sizes = ["--tokens=256", "--d-model=32", "--d-dense=32", "--d-hidden=64", "--chunks=2", "--warmup=1", "--steps=2"]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*profile, *launch, str(example), *sizes], check=True, env=on_cpu)
    summary = report(tmp_path / "smart.nsys-rep")
    assert [each["name"] for each in summary["devices"]] == ["rank 0", "rank 1"]
    assert [(row["pass"], row["calls"], row["chunks"]) for row in summary["layers"]] == [
        ("forward", 3, 2),
        ("backward", 3, 2),
    ]
