"""Made-up GPU jobs, written out as either profiler would. Times are in microseconds."""

import json
import sqlite3
from contextlib import closing

from smartmoe.report.runs import load
from smartmoe.report.summary import summarise

NCCL, GEMM = "ncclDevKernel_SendRecv", "sm90_xmma_gemm"
DEFAULT, COMPUTE, COMM = 7, 13, 20
NSYS_SCHEMA = """
CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, correlationId, globalPid, shortName);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid, textId, domainId);
CREATE TABLE TARGET_INFO_CUDA_STREAM (streamId, processId, flag);
"""


class Rank:
    """One process with one GPU and one thread. A range may name another thread, in a fourth field."""

    def __init__(self, rank=0, gpu=None, blocking_streams=False):
        self.rank, self.gpu, self.blocking_streams = rank, rank if gpu is None else gpu, blocking_streams
        self.kernels, self.calls, self.ranges = [], [], []

    def kernel(self, name, start, end, stream, launch=None, inside=None):
        launch = start if launch is None else launch
        self.kernels.append((name, start, end, stream, len(self.calls)))
        self.calls.append(("cudaLaunchKernel", launch, launch + 1))
        if inside:
            self.ranges.append((inside, launch, launch + 1))

    def sync(self, start, end, inside=None):
        self.calls.append(("cudaStreamSynchronize", start, end))
        if inside:
            self.ranges.append((inside, start, end))

    def layer(self, at, *, layer=0, chunks=4, wire=100, work=400, slots=64, own=True, phase="forward", syncs=False):
        """A pass that the host launches in 90 us, and the GPU runs from `at + 100`. Returns the time at which it ends.

        `wire` is one chunk's time in each direction, and `work` one chunk's compute.
        """
        self.ranges.append((f"{phase} layer={layer} rank={self.rank}", at, at + 90))
        self.sync(at + 1, at + 3, inside="wait for counts")
        link = gpu = at + 100
        if own:
            self.kernel(GEMM, gpu, gpu := gpu + min(wire, 50), COMPUTE, at + 4, "own tokens slots=0")
        computed = []
        for chunk in range(chunks):
            self.kernel(
                NCCL, link, link := link + wire, COMM, at + 10 + chunk, f"start dispatch chunk={chunk} bytes=1000"
            )
            gpu = max(gpu, link)
            self.kernel(GEMM, gpu, gpu := gpu + work, COMPUTE, at + 30 + chunk, f"experts chunk={chunk} slots={slots}")
            computed.append(gpu)
            link = gpu if syncs else link
        if syncs:
            self.sync(at + 50, at + 52, inside="shared experts")
        for chunk, ready in enumerate(computed):
            link = max(link, ready)
            self.kernel(
                NCCL, link, link := link + wire, COMM, at + 60 + chunk, f"start combine chunk={chunk} bytes=1000"
            )
        return link

    def events(self):
        host = {"ph": "X", "pid": 1000 + self.rank, "tid": 1000 + self.rank}
        for name, start, end, stream, call in self.kernels:
            args = {"device": self.gpu, "stream": stream, "correlation": call}
            place = {"ph": "X", "pid": self.gpu, "tid": stream}
            yield place | {"cat": "kernel", "name": name, "ts": start, "dur": end - start, "args": args}
        for call, (name, start, end) in enumerate(self.calls):
            args = {"correlation": call}
            yield host | {"cat": "cuda_runtime", "name": name, "ts": start, "dur": end - start, "args": args}
        for name, start, end, *thread in self.ranges:
            name = "Optimizer.step#SGD.step" if name == "optimizer step" else f"smartmoe: {name}"
            place = host | {"tid": host["tid"] + 100 * sum(thread)}
            for category in "user_annotation", "gpu_user_annotation":
                yield place | {"cat": category, "name": name, "ts": start, "dur": end - start}
        if not self.blocking_streams:
            yield host | {"cat": "user_annotation", "name": "nccl:all_to_all", "ts": 0, "dur": 1}


def as_kineto(folder, *ranks):
    folder.mkdir(exist_ok=True)
    for rank in ranks:
        trace = {"distributedInfo": {"rank": rank.rank}, "traceEvents": list(rank.events())}
        (folder / f"rank{rank.rank}.json").write_text(json.dumps(trace, indent=1))
    return folder


def as_nsys(folder, *ranks):
    """One export for all ranks, whose correlation and domain ids repeat, as they do in a real one."""
    folder.mkdir(exist_ok=True)
    path, strings = folder / "report.sqlite", {}

    def string(text):
        return strings.setdefault(text, len(strings))

    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(NSYS_SCHEMA)

        def insert(table, rows):
            if rows := list(rows):
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

        for rank in ranks:
            pid, ours, theirs = 1000 + rank.rank, 1 + rank.rank % 2, 2 - rank.rank % 2
            process = 1 << 48 | pid << 24
            thread = process | pid
            kernels = ((a * 1000, b * 1000, rank.gpu, s, i, process, string(n)) for n, a, b, s, i in rank.kernels)
            insert("CUPTI_ACTIVITY_KIND_KERNEL", kernels)
            calls = ((a * 1000, b * 1000, thread, i, string(f"{n}_v3020")) for i, (n, a, b) in enumerate(rank.calls))
            insert("CUPTI_ACTIVITY_KIND_RUNTIME", calls)
            insert(
                "NVTX_EVENTS", [(0, None, 75, n, thread, None, i) for n, i in (("smartmoe", ours), ("NCCL", theirs))]
            )
            insert("NVTX_EVENTS", [(0, 10**12, 59, "forward layer=9", thread, None, theirs)])
            ranges = ((a * 1000, b * 1000, 59, None, thread + sum(t), string(n), ours) for n, a, b, *t in rank.ranges)
            insert("NVTX_EVENTS", ranges)
            insert("TARGET_INFO_CUDA_STREAM", ((s, pid, 1 if rank.blocking_streams else 2) for s in (COMPUTE, COMM)))
        insert("StringIds", ((index, text) for text, index in strings.items()))
    return path


WRITERS = [as_kineto, as_nsys]


def report(*paths, **options):
    return summarise(load(paths, **options))


def causes_in(summary):
    return [cause["cause"] for cause in summary["causes"]]
