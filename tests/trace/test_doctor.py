"""Doctor passes a sound job, and finds faults that are put in its way."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from smartmoe.cli import main
from smartmoe.cli.doctor import links, machine
from smartmoe.cli.doctor.finding import Level
from smartmoe.dispatch import dispatcher
from smartmoe.transport import c10d


def doctor():
    with redirect_stdout(io.StringIO()) as out:
        code = main(["doctor", "--cpu"])
    return code, [" ".join(line.split()) for line in out.getvalue().splitlines()]


def faults(lines):
    return [line for line in lines if line.startswith("FAULT")]


def test_one_process(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setenv("FMOE_FASTER_SCHEDULE_ENABLE", "OFF")
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    code, lines = doctor()
    assert code == 0 and torch.__version__ in lines[0] and lines[-1].startswith("ok layer")
    warned = [line.split()[2] for line in lines if line.startswith("warning settings")]
    assert warned == ["FMOE_FASTER_SCHEDULE_ENABLE=OFF", "CUDA_DEVICE_MAX_CONNECTIONS=1"]


def test_a_native_transport_that_is_insisted_on_must_load(monkeypatch):
    monkeypatch.setattr(machine.native, "unavailable", lambda: "it was not built")
    code, lines = doctor()
    assert code == 0 and any("does not load: it was not built" in line for line in lines)
    monkeypatch.setenv("SMARTMOE_TRANSPORT", "native")
    code, lines = doctor()
    assert code == 1 and "it was not built" in faults(lines)[0]


@pytest.mark.parametrize("problems, level", [([], Level.OK), (["gather differs"], Level.FAULT)])
def test_on_a_gpu_the_kernels_are_compared_with_their_references(monkeypatch, problems, level):
    pytest.importorskip("triton")
    monkeypatch.setattr("smartmoe.experts.kernels.choice.unavailable", lambda device: None)
    monkeypatch.setattr("smartmoe.experts.kernels.choice.describe", lambda device: "tuned")
    monkeypatch.setattr("smartmoe.experts.kernels.choice.compare_with_references", lambda device: problems)
    assert [finding.level for finding in machine.kernels(torch.device("cuda"))] == [level]


def test_under_torchrun():
    launch = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m smartmoe doctor --cpu"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, *launch.split()], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines()[-4:]] == ["pairs", "pairs", "link", "layer"]


def with_damaged_rows():
    wait = c10d.PointToPoint.wait

    def damaging(transfer):
        rows = wait(transfer)
        if dist.get_rank() == 2 and rows.shape == (1, links.WORDS["cpu"]) and rows[0, 0] == 5 * links.WORDS["cpu"]:
            rows[0, -1] += 1  # of the message from rank 1
        return rows

    with mock.patch.object(c10d.PointToPoint, "wait", damaging):
        return doctor()


def with_lost_rows():
    def lossy(add):
        return (lambda total, at, rows: add(total, at[1:], rows[1:])) if dist.get_rank() else add

    with mock.patch.multiple(dispatcher, add_rows=lossy(dispatcher.add_rows), sum_rows=lossy(dispatcher.sum_rows)):
        return doctor()


def with_a_failing_check():
    failing = mock.Mock(side_effect=OSError("no driver")) if dist.get_rank() else lambda: "no CUDA"
    with mock.patch.object(machine.native, "unavailable", failing):
        return doctor()


@pytest.mark.parametrize(
    "job, fault",
    [
        (with_damaged_rows, "FAULT pairs rank 2: rows from rank 1 arrive damaged"),
        (with_lost_rows, "FAULT layer rank 1: on the pipelined schedule, the output is off by"),
        (with_a_failing_check, "FAULT transport ranks 1-2: OSError: no driver"),
    ],
)
def test_a_fault_on_one_rank_fails_all_and_is_named(job, fault):
    codes, lines = zip(*on_ranks(3, job))
    assert codes == (1, 1, 1) and faults(lines[0])[0].startswith(fault) and lines[1] == lines[2] == []


def test_a_rank_that_never_comes():
    alone = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-m", "smartmoe", "doctor", "--cpu", "--timeout", "1"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | alone)
    assert done.returncode == 1 and "1/2" in faults(done.stdout.splitlines())[0]


def test_a_slow_pair_is_judged_among_its_own_kind():
    nodes = np.array([0, 0, 1, 1])
    rates = np.where(nodes[:, None] == nodes, 100e9, 10e9)
    assert {finding.level for finding in links.odd_pairs(rates, nodes)} == {Level.OK}
    rates[3, 2] = 12e9
    inside, between = links.odd_pairs(rates, nodes)
    assert (inside.level, between.level) == (Level.WARNING, Level.OK) and "rank 2 to rank 3, at 12 GB/s" in inside.text
