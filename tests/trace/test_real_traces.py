"""One job on two CPU ranks, as the PyTorch profiler and Nsight Systems really wrote it. real/make.py records it."""

import gzip
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from scenes import report

REAL = Path(__file__).parent / "real"
TRACES = {"torch": [REAL / "rank0.json.gz", REAL / "rank1.json.gz"], "nsight": [REAL / "nsight.sqlite.gz"]}
TRANSFER = re.compile(r"(smartmoe: )?(start|wait for|in flight) |gloo:(?!send|recv)")


def torch_ranges(rank, folder):
    events = json.loads(gzip.decompress(TRACES["torch"][rank].read_bytes()))["traceEvents"]
    return [(each["name"], each["ts"] / 1e3, (each["ts"] + each["dur"]) / 1e3) for each in events if each["ph"] == "X"]


def nsight_ranges(rank, folder):
    (folder / "export").write_bytes(gzip.decompress(TRACES["nsight"][0].read_bytes()))
    query = """SELECT ifnull(text, value), start / 1e6, "end" / 1e6, globalTid >> 24
        FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId WHERE "end" IS NOT NULL"""
    with closing(sqlite3.connect(folder / "export")) as database:
        rows = database.execute(query).fetchall()
    (process,) = {row[3] for row in rows if row[0].endswith(f"rank={rank}")}
    return [row[:3] for row in rows if row[3] == process]


def covered(spans):
    total, reach = 0, 0
    for start, end in sorted(spans):
        total, reach = total + max(0, end - max(start, reach)), max(reach, end)
    return total


@pytest.mark.parametrize("tool, ranges", [("torch", torch_ranges), ("nsight", nsight_ranges)])
def test_the_report_describes_the_job_that_ran(tool, ranges, tmp_path):
    summary = report(*TRACES[tool])
    assert [each["name"] for each in summary["devices"]] == ["rank 0", "rank 1"]
    assert [(row["layer"], row["pass"], row["calls"], row["chunks"]) for row in summary["layers"]] == [
        (0, "forward", 2, 2),
        (0, "backward", 2, 2),
    ]
    for rank, device in enumerate(summary["devices"]):
        transfers = [(start, end) for name, start, end in ranges(rank, tmp_path) if TRANSFER.match(name)]
        assert device["comm_ms"] == pytest.approx(covered(transfers), abs=0.01)
        assert 0 < device["exposed_ms"] < device["comm_ms"]


def test_both_profilers_find_the_same_exposed_time():
    torch, nsight = ([each["exposed_ms"] for each in report(*paths)["devices"]] for paths in TRACES.values())
    assert torch == pytest.approx(nsight, rel=0.05)
