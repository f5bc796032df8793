"""The schedule's example and the benchmark run as their docs say."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import PATIENCE, free_port

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def test_the_example_on_two_nodes():
    handshake = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = "examples/smart_schedule.py --gate switch --tokens 64 --d-model 16 --d-dense 32 --d-hidden 32".split()
    with subprocess.Popen([*TORCHRUN, *handshake, "--node-rank=1", *job], cwd=ROOT) as other:
        try:
            command = [*TORCHRUN, *handshake, "--node-rank=0", *job]
            assert "2 ranks" in subprocess.check_output(command, cwd=ROOT, text=True, timeout=90 * PATIENCE)
            assert other.wait(30 * PATIENCE) == 0
        finally:
            other.terminate()


def test_the_benchmark_on_three_ranks():
    """It compares the contenders' outputs before it times them."""
    job = "profiling/benchmark.py 4,16,16,2,2 100,16,16,2,3,1 --rounds 1 --modules --bytes --no-deepspeed --json"
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=3", *job.split()]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=90 * PATIENCE).splitlines()
    races = [json.loads(line) for line in lines]
    assert [(race["ranks"], race["shape"][0], len(race["results"])) for race in races] == [(3, 4, 6), (3, 100, 6)]


def test_the_benchmarks_summary_has_the_ratios_of_its_races():
    job = "profiling/benchmark.py 4,16,16,2,2 100,16,16,2,3 --rounds 1 --no-deepspeed --summary --json"
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", *job.split()]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=90 * PATIENCE).splitlines()
    races = [json.loads(line) for line in lines[:4]]
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| the faster blocking")]
    for onednn, (_, *ratios) in zip((False, True), rows, strict=True):
        expected = [race["results"]["smartmoe"]["times as fast"] for race in races if race["onednn"] == onednn]
        assert list(map(float, ratios)) == pytest.approx(expected, abs=0.006)


def test_the_whole_steps_benchmark():
    """It compares the contenders' reduced gradients before it times them."""
    job = "profiling/training_step.py 256,64,16,2,2 --layers 2 --rounds 1 --wrapper fsdp --recompute --bytes --json"
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", *job.split(), "--no-deepspeed"]
    results = json.loads(subprocess.check_output(command, cwd=ROOT, text=True, timeout=90 * PATIENCE))["results"]
    assert (
        len(results) == 4 and results["smartmoe.interleave"]["peak MiB"] > results["smartmoe, plain loop"]["peak MiB"]
    )


def test_every_profiling_script_imports():
    """Most take minutes to run. This catches a name of the package's that has changed under one."""
    names = ", ".join(path.stem for path in (ROOT / "profiling").glob("*.py"))
    program = f"import sys; sys.path[:0] = 'profiling', 'tests'; import {names}"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=90 * PATIENCE)
