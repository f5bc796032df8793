"""What a real loop leaves in a trace without the user's help: names, steps and recomputation."""

import copy
import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest
import torch
from ranks import on_ranks
from scenes import report
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.launch import launched
from smartmoe.report.events import TraceError
from smartmoe.trace import cores, ranges

ODD_NAME = 'a "b"\\ [red] 100%41 é\n'


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        moe = smartmoe.FMoETransformerMLP(1, 8, 8, world_size=2, chunks=1, shadow=False)
        self.blocks = nn.ModuleDict({ODD_NAME: moe, "last": checkpoint_wrapper(nn.Sequential(copy.deepcopy(moe)))})

    def forward(self, x):
        return self.blocks["last"](checkpoint(self.blocks[ODD_NAME], x, use_reentrant=True))


def passes(calls):
    names = f"blocks.{ODD_NAME}", "blocks.last.0"
    return [(name, kind, calls) for name in names for kind in ("forward", "recompute", "backward")]


def three_loops(folder):
    model = Model()
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(16, 8, requires_grad=True)
    model(x).sum().backward()
    for name, update in ("optimizer", optimizer.step), ("none", lambda: None):
        with smartmoe.record(folder / name):
            for _ in range(2):
                model.zero_grad(set_to_none=name == "none")
                for _ in range(3):
                    model(x).sum().backward()
                update()
    with smartmoe.record(folder / "inference"), torch.no_grad():
        for _ in range(4):
            model(x)


def test_names_steps_and_recomputation(tmp_path):
    on_ranks(2, three_loops, tmp_path)
    summary = report(*(tmp_path / name for name in ("optimizer", "none", "inference")))
    assert [(row["steps"], row["micro_batches"]) for row in summary["steps"]] == [(2, 3), (2, 3), (4, 1)]
    assert [(row["module"], row["pass"], row["calls"]) for row in summary["layers"] if row["run"] == 0] == passes(6)
    assert summary["notes"] == summary["other"] == []


def interleaved_steps(folder):
    model, batches = Model(), [torch.randn(16, 8, requires_grad=True) for _ in range(3)]

    def two_steps():
        for _ in range(2):
            smartmoe.interleave(lambda x: model(x).sum().backward(), batches, model)

    two_steps()
    name = f"rank{torch.distributed.get_rank()}.json"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*profile_all_threads")
        with smartmoe.record(folder / "record"):
            two_steps()
        all_threads = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(experimental_config=all_threads) as profiler:
            two_steps()
    profiler.export_chrome_trace(str(folder / "all" / name))
    with pytest.warns(match="profile_all_threads=True"), torch.profiler.profile() as profiler:
        two_steps()
    profiler.export_chrome_trace(str(folder / "one" / name))


def test_interleaved_micro_batches_are_recorded_or_the_user_is_told_how(tmp_path):
    for name in "all", "one":
        (tmp_path / name).mkdir()
    on_ranks(2, interleaved_steps, tmp_path)
    for name in "record", "all":
        summary = report(tmp_path / name)
        assert [(row["steps"], row["micro_batches"], row["interleaved"]) for row in summary["steps"]] == [(2, 3, True)]
        assert [(row["module"], row["pass"], row["calls"]) for row in summary["layers"]] == passes(6)
        assert summary["notes"] == []
    with pytest.raises(TraceError, match="profile_all_threads=True"):
        report(tmp_path / "one")


def test_with_no_profiler_a_layer_looks_up_nothing(monkeypatch):
    for owner, name in (ranges, "module_name"), (cores, "is_due"):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("looked up"))
    nn.Sequential(smartmoe.FMoETransformerMLP(2, 8, 8, world_size=1))(torch.randn(4, 8))


@pytest.mark.skipif(not cores.read(), reason="this system does not say how long a thread waits for a core")
def test_the_cpu_clocks_are_in_nanoseconds():
    before, clocks, after = time.thread_time_ns(), cores.read(), time.thread_time_ns()
    assert before <= clocks["running"] <= after and clocks.keys() == {"running", "queued", "idle"}


def job_for_nsight():
    with launched(cpu=True):
        model, batches = Model(), [torch.randn(16, 8, requires_grad=True) for _ in range(3)]
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            smartmoe.interleave(lambda x: model(x).sum().backward(), batches[:2], model)
            model(batches[2]).sum().backward()
            optimizer.step()


@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_nsight_shows_the_same(tmp_path):
    profile = f"nsys profile -t nvtx -s none --cpuctxsw=none -o {tmp_path}/job".split()
    launch = f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2".split()
    variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*profile, *launch, __file__], check=True, env=os.environ | variables)
    summary = report(tmp_path / "job.nsys-rep")
    assert [(row["steps"], row["micro_batches"], row["interleaved"]) for row in summary["steps"]] == [(3, 3, True)]
    assert [(row["module"], row["pass"], row["calls"]) for row in summary["layers"]] == passes(9)


if __name__ == "__main__":
    job_for_nsight()
