"""`smartmoe.record` and the report, on the native transport. The fake's log stands in for the profiler's GPU events."""

import json
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch
from fake.rig import on_fake_gpus
from fake.timeline import HostSync, Record, Wait, Work
from watched_cases import WatchedCase, fix_costs

import smartmoe
from smartmoe.report.runs import load
from smartmoe.report.summary import summarise
from smartmoe.trace import ranges

PROFILED_RANGE = ranges.labelled  # the rig replaces it
MICROSECONDS = {"nccl": 100, "mm": 200, "addmm": 200, "addmm_": 200}
MARK = "log entry "


class MarkedLog(list):
    """Leaves each entry's position in the profiler's trace, where CUPTI would put the call into CUDA."""

    def append(self, entry):
        if isinstance(entry, Work | HostSync):
            with torch.profiler.record_function(f"{MARK}{len(self)}"):
                pass
        super().append(entry)


def gpu_events(log, marks):
    """Play the log on a device whose host is never late."""
    ready, host = defaultdict(int), 0
    for position, entry in enumerate(log):
        call = marks.get(position, {}) | {"cat": "cuda_runtime", "args": {"correlation": position}}
        if isinstance(entry, Record):
            ready[entry.event] = max(ready[entry.stream], host)
        elif isinstance(entry, Wait):
            ready[entry.stream] = max(ready[entry.stream], ready[entry.event])
        elif isinstance(entry, HostSync) and position in marks:
            host = max(host, ready[entry.source])
            yield call | {"name": "cudaStreamSynchronize"}
        elif isinstance(entry, Work) and position in marks:
            start, duration = max(ready[entry.stream], host), MICROSECONDS.get(entry.name, 1)
            ready[entry.stream] = start + duration
            yield call | {"name": "cudaLaunchKernel"}
            yield call | {
                "cat": "kernel",
                "name": entry.name,
                "ts": start,
                "dur": duration,
                "args": {"correlation": position, "device": 0, "stream": 100 + entry.stream},
            }


def record_steps(gpu, folder, layer, case):
    case.train(layer)

    @contextmanager
    def in_both(label):
        with PROFILED_RANGE(label), gpu.in_range(label):
            yield

    with patch.object(ranges, "labelled", in_both), smartmoe.record(folder):
        for turn in range(2):
            case.train(layer, turn)
    path = folder / f"rank{torch.distributed.get_rank()}.json"
    trace = json.loads(path.read_text())
    marks = {int(e["name"].removeprefix(MARK)): e for e in trace["traceEvents"] if e.get("name", "").startswith(MARK)}
    trace["traceEvents"] += gpu_events(gpu.log[:], marks)
    path.write_text(json.dumps(trace))


def look_at_output(module, inputs, output):
    output.sum().item()


def three_jobs(gpu, folder):
    fix_costs()
    gpu.log = MarkedLog(gpu.log)
    for name, settings in ("blocking", {"overlap": False}), ("pipelined", {"chunks": 3}), ("syncing", {"chunks": 3}):
        case = WatchedCase(tokens=(30, 30), kind="modules", settings=settings | {"shadow": False})
        layer = case.layer()
        if name == "syncing":
            layer.experts[0].register_forward_hook(look_at_output)
        record_steps(gpu, folder / name, layer, case)


def test_the_report_tells_the_schedules_and_a_stray_sync_apart(tmp_path):
    on_fake_gpus(2, three_jobs, tmp_path)
    blocking, pipelined, syncing = (summarise(load([tmp_path / name])) for name in ("blocking", "pipelined", "syncing"))
    for summary, chunks in (blocking, 1), (pipelined, 3):
        assert [device["name"] for device in summary["devices"]] == ["rank 0 GPU 0", "rank 1 GPU 0"]
        passes = [(row["pass"], row["calls"], row["chunks"]) for row in summary["layers"]]
        assert passes == [("forward", 2, chunks), ("backward", 2, chunks)] and not summary["other"]
        assert not {"host sync", "default stream"} & {cause["cause"] for cause in summary["causes"]}
    assert blocking["runs"][0]["overlap"] < 0.02 and blocking["causes"][0]["cause"] == "one chunk"
    assert pipelined["runs"][0]["overlap"] > 0.7
    assert any("cudaStreamSynchronize in 'experts'" in cause["finding"] for cause in syncing["causes"])
