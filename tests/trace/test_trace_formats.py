"""Traces as other versions and tools write them, and files that are damaged or are no traces."""

import gzip
import json
import random
import sqlite3
from contextlib import closing

import pytest
from scenes import COMM, COMPUTE, GEMM, NCCL, Rank, as_kineto, as_nsys, report

from smartmoe.report.events import TraceError


@pytest.fixture
def rank():
    rank = Rank()
    rank.layer(0)
    return rank


def figures(path, **options):
    return [(each["comm_ms"], each["exposed_ms"]) for each in report(path, **options)["devices"]]


def saved(tmp_path, data, name="trace"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return tmp_path / name


def altered(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def kernel(name, ts, dur, **more):
    return {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": dur} | more


@pytest.mark.parametrize(
    "resave",
    [
        gzip.compress,
        lambda data: b"\xef\xbb\xbf\r\n\r\n" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(GEMM.encode(), b"gemm \xff\x01"),
        lambda data: json.dumps(json.loads(data)["traceEvents"][::-1]).encode(),
        lambda data: json.dumps(json.loads(data, parse_int=float)).encode(),
    ],
    ids=["gzipped", "windows", "bytes that are not text", "a bare list, reversed", "ids with a point"],
)
def test_json_as_it_gets_saved(tmp_path, rank, resave):
    assert figures(saved(tmp_path, resave((as_kineto(tmp_path, rank) / "rank0.json").read_bytes()))) == [(0.8, 0.15)]


def test_a_gzipped_export_with_an_awkward_name(tmp_path, rank):
    data = as_nsys(tmp_path, rank).read_bytes()
    assert figures(saved(tmp_path, gzip.compress(data))) == figures(saved(tmp_path, data, "a?b#c %41")) == [(0.8, 0.15)]


def test_the_categories_of_torch_1(tmp_path):
    old = {"cat": "Kernel", "args": {"device": 0}}
    events = [kernel(NCCL, 0, 100, tid="stream 20", **old), kernel(GEMM, 60, 100, tid="stream 7", **old)]
    assert figures(saved(tmp_path, {"traceEvents": events})) == [(0.1, 0.06)]


def test_nanoseconds_survive_a_time_since_1970(tmp_path):
    text = json.dumps([kernel(NCCL, "A", 1.001), kernel(GEMM, "B", 5)])
    text = text.replace('"A"', "1712195495505582.988").replace('"B"', "1712195495505582.991")
    assert figures(saved(tmp_path, text.encode())) == [(0.001001, 0.000003)]


def test_copies_syncs_and_annotations_on_the_gpu_hide_nothing(tmp_path):
    others = [kernel("x", 0, 100, cat=cat) for cat in ("gpu_memcpy", "gpu_memset", "cuda_sync", "gpu_user_annotation")]
    others += [kernel("__amd_rocclr_copyBuffer", 0, 100), kernel("nccl:all_reduce", 0, 900, cat="gpu_user_annotation")]
    assert figures(saved(tmp_path, [kernel(NCCL, 0, 100), *others])) == [(0.1, 0.1)]


@pytest.mark.parametrize(
    "name",
    [
        "ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclWorkElem)",
        "ncclAllReduceRingLLKernel_sum_f32(ncclColl)",
        "ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16",
        "_Z22ncclDevKernel_SendRecv24ncclDevKernelArgsStorageILm4096EE",
        "void rcclGenericKernel<2, false>(ncclDevComm*, channelMasks, ncclWork*)",
        "rccl_main_kernel(ncclDevComm*, unsigned long, ncclWork*)",
        "mscclKernel_Sum_hip_bfloat16_Simple_false",
    ],
)
def test_names_of_communication_kernels(tmp_path, name):
    assert figures(saved(tmp_path, [kernel(name, 0, 100), kernel("pack_for_nccl", 50, 100)])) == [(0.1, 0.05)]


def test_other_kernels_can_be_named_as_communication(tmp_path):
    path = saved(tmp_path, [kernel("void deep_ep::intranode::dispatch<8>()", 0, 100), kernel(GEMM, 50, 100)])
    assert figures(path, comm_kernels="dispatch|combine") == [(0.1, 0.05)]


@pytest.mark.parametrize(
    "script",
    [
        "DROP TABLE NVTX_EVENTS; DROP TABLE CUPTI_ACTIVITY_KIND_RUNTIME; DROP TABLE TARGET_INFO_CUDA_STREAM",
        "ALTER TABLE NVTX_EVENTS DROP COLUMN textId; ALTER TABLE TARGET_INFO_CUDA_STREAM DROP COLUMN flag",
        "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET correlationId = NULL, globalPid = NULL",
        "DELETE FROM CUPTI_ACTIVITY_KIND_RUNTIME WHERE correlationId % 2; UPDATE NVTX_EVENTS SET end = NULL",
    ],
)
def test_exports_with_less_in_them(tmp_path, rank, script):
    assert figures(altered(as_nsys(tmp_path, rank), script)) == [(0.8, 0.15)]


def test_a_folder_counts_a_trace_once_and_notes_a_silent_one(tmp_path, rank):
    folder = as_kineto(tmp_path, rank)
    saved(folder, gzip.compress((folder / "rank0.json").read_bytes()), "rank0.json.gz")
    saved(folder, [kernel(GEMM, 0, 1)], "front.json")
    summary = report(folder)
    assert len(summary["devices"]) == 1 and "front.json: no communication" in summary["notes"][0]["note"]


APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X" + bytes(200)
NOT_TRACES = {
    "._rank0.json": APPLE_DOUBLE,
    "._report.nsys-rep": APPLE_DOUBLE,
    "config.json": b'{"lr": 0.1}',
    "soil.json": b'{"ph": 7}',
    "losses.json": b"[2.5, 1.5]",
    "metrics.json": b'{"step": 1}\n{"step": 2}\n',
    "rank0_metrics.json": b'{"step": ',
    "windows.json": '{"lr": 0.1}'.encode("utf-16"),
    "data.json.gz": gzip.compress(b'{"text": "a"}'),
    "out.json": b"",  # the shell has made it for this report's own output
    "report.json": b'{"seed": 1}',  # named like the export
}


@pytest.mark.parametrize("write", [as_kineto, as_nsys])
def test_other_files_in_a_folder_are_passed_over_with_a_note(tmp_path, rank, write):
    write(tmp_path, rank)
    for name, data in NOT_TRACES.items():
        saved(tmp_path, data, name)
    altered(tmp_path / "study.sqlite", "CREATE TABLE trials (a)")
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "latest.json").symlink_to("gone.json")
    notes = [row["note"] for row in report(tmp_path)["notes"]]
    assert figures(tmp_path) == [(0.8, 0.15)]
    for name in *NOT_TRACES, "study.sqlite", "folder.json", "latest.json":
        assert sum(f"/{name}:" in note for note in notes) == 1, name


def test_a_folder_of_other_files_alone_is_refused(tmp_path):
    saved(tmp_path, {"lr": 0.1}, "config.json")
    with pytest.raises(TraceError, match="holds no trace.*config.json"):
        report(tmp_path)


@pytest.mark.parametrize("name", ["rank1.json", "host_7.123.pt.trace.json", "worker-12.json"])
@pytest.mark.parametrize("data", [b"", bytes(4096), b'{\n "sche', b"{}"], ids=["empty", "zeros", "cut", "no events"])
def test_what_is_left_of_a_ranks_trace_is_known_by_its_name(tmp_path, rank, name, data):
    (as_kineto(tmp_path, rank) / "rank0.json").rename(tmp_path / "worker-0.json")
    saved(tmp_path, data, name)
    with pytest.raises(TraceError, match=name):
        report(tmp_path)


def test_a_damaged_trace_in_a_folder_is_known_by_its_content(tmp_path, rank):
    text, export = (as_kineto(tmp_path, rank) / "rank0.json").read_bytes(), as_nsys(tmp_path / "a", rank).read_bytes()
    for name, data in {
        "x.json": text[:-200],
        "x.json.gz": gzip.compress(text)[:-50],
        "x.sqlite": export[:-5000],
    }.items():
        damaged = saved(tmp_path, data, name)
        with pytest.raises(TraceError, match=f"{name}: .*truncated"):
            report(tmp_path)
        damaged.unlink()


def test_files_that_cannot_be_reported_on(tmp_path, rank):
    text, export = (as_kineto(tmp_path, rank) / "rank0.json").read_bytes(), as_nsys(tmp_path, rank).read_bytes()
    alone = Rank()
    alone.kernel(GEMM, 0, 10, COMPUTE)
    for data, why in [
        (b"", "empty"),
        (text[:-200], "JSON is truncated"),
        (gzip.compress(text)[:-50], "gzip file is truncated"),
        (export[:-5000], "export is truncated"),
        (b"name,ms\nnccl,3\n", "neither"),
        (b'{"hidden_size": 8}', "not a PyTorch profiler trace"),
        (b"[" * 100_000, "not as the PyTorch profiler writes"),
        (json.dumps([kernel(NCCL, "soon", 1)]).encode(), "not as the PyTorch profiler writes"),
        (altered(tmp_path / "other.db", "CREATE TABLE t (a)").read_bytes(), "not an export of Nsight"),
        (b'{"traceEvents": []}', "no communication"),
        (as_nsys(tmp_path / "alone", alone).read_bytes(), "none of its 1 kernels is NCCL's"),
    ]:
        with pytest.raises(TraceError, match=why):
            report(saved(tmp_path, data))


ODD = [None, -1, 0, 2**63 - 1, -(2**63), 2**70, 1e300, float("nan"), 0.5, "", "x", NCCL, "gloo:send", [], {}, [1], True]
ODD += [f"smartmoe: {name}" for name in ("forward", "in flight x", f"forward layer=-{'9' * 18}", "start dispatch")]


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 3, 30])):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 9])] = rng.randbytes(rng.choice([1, 1, 1, 0]))
    return bytes(data)


def damaged_events(rng, rank):
    events = list(rank.events())
    if rng.random() < 0.5:  # as a CPU rank
        events = [event | {"name": event["name"].replace("start", "in flight")} for event in events if event["pid"]]
    for event in rng.sample(events, rng.choice([1, 2, 8])):
        target = rng.choice([event, event.get("args", event)])
        key = rng.choice(list(target))
        target[key] = rng.choice(ODD)
        if rng.random() < 0.1:
            del target[key]
    return {"traceEvents": events, "distributedInfo": rng.choice([{"rank": 0}] * 9 + [{"rank": rng.choice(ODD)}])}


def damaged_rows(rng, path):
    with closing(sqlite3.connect(path)) as database, database:
        table = rng.choice(database.execute("SELECT name FROM sqlite_master").fetchall())[0]
        column = rng.choice([row[1] for row in database.execute(f"PRAGMA table_info({table})") if row[1] != "id"])
        value = rng.choice([None, -1, 0, 2**63 - 1, -(2**63), 1e300, 0.5, "x", b"\xff", COMM])
        database.execute(f'UPDATE {table} SET "{column}" = ? WHERE rowid % ? = 0', (value, rng.choice([1, 2, 7])))
    return path.read_bytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_trace_gives_a_sane_report_or_a_trace_error(tmp_path, rank, seed):
    rng, outcomes = random.Random(seed), set()
    text, export = (as_kineto(tmp_path, rank) / "rank0.json").read_bytes(), as_nsys(tmp_path, rank).read_bytes()
    for _ in range(30):
        cases = [damaged_bytes(rng, data) for data in (text, gzip.compress(text, mtime=0), export)]
        for data in *cases, damaged_events(rng, rank), damaged_rows(rng, saved(tmp_path, export, "rows")):
            try:
                summary = report(saved(tmp_path, data))
            except TraceError:
                outcomes.add("refused")
                continue
            outcomes.add("read")
            json.dumps(summary, allow_nan=False)
            assert all(0 <= each["exposed_ms"] <= each["comm_ms"] for each in summary["devices"] + summary["layers"])
    assert outcomes == {"read", "refused"}
