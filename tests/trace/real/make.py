"""Make the traces in this folder again: python tests/trace/real/make.py. It needs Nsight Systems' `nsys` on the path.

Two CPU ranks run two training steps of a layer in two chunks, while the PyTorch profiler and Nsight both record.
The events stay as the profilers wrote them. What describes the machine (its name, paths and environment) is left out.
"""

import gzip
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch

import smartmoe
from smartmoe.launch import launched

HERE = Path(__file__).parent
KEPT_KEYS = "schemaVersion", "deviceProperties", "distributedInfo", "displayTimeUnit", "traceEvents"
KEPT_TABLES = "NVTX_EVENTS", "StringIds", "ENUM_NSYS_EVENT_TYPE"


def train(folder):
    torch.use_deterministic_algorithms(True)  # the layer then skips measuring the machine, which would fill the trace
    with launched(cpu=True):
        layer = smartmoe.FMoETransformerMLP(2, 256, 512, top_k=2, world_size=2, chunks=2, shadow=False)
        x = torch.randn(1024, 256, requires_grad=True)
        with smartmoe.record(folder):
            for _ in range(2):
                layer(x).sum().backward()


def cleaned_json(path):
    return json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key in KEPT_KEYS}).encode()


def cleaned_export(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if table not in KEPT_TABLES:
                database.execute(f"DROP TABLE {table}")
        database.execute("DELETE FROM StringIds WHERE id NOT IN (SELECT ifnull(textId, -1) FROM NVTX_EVENTS)")
        database.execute("VACUUM")  # or the file would still hold what was deleted
    return path.read_bytes()


def make(scratch):
    profile = "nsys profile -t nvtx -s none --cpuctxsw=none --export sqlite -o".split()
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2".split()
    command = [*profile, scratch / "nsight", sys.executable, *launch, __file__, scratch]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    for name, clean in ("rank0.json", cleaned_json), ("rank1.json", cleaned_json), ("nsight.sqlite", cleaned_export):
        (HERE / f"{name}.gz").write_bytes(gzip.compress(clean(scratch / name), mtime=0))


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch))
