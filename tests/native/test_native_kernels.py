"""The path that users get on an H100, under the race check: Triton's programs run in its interpreter."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fake.rig import on_fake_gpus
from fake.tensors import tensors_in
from fake.timeline import Allocate, Free, Timeline, Wait, Work
from reference import always_hierarchical
from torch.utils._python_dispatch import _disable_current_modes
from watched_cases import WatchedCase, fix_costs, host_syncs, transfers

from smartmoe.experts.kernels import choice, launch

pytest.importorskip("triton")
GATED = {"kind": "gated", "dtype": torch.bfloat16}


def be_an_h100(gpu):
    real = launch.start

    def start(program, grid, reads, writes, **values):
        written = tensors_in([*writes.values()])
        accesses = [gpu.watcher.access(tensor, False) for tensor in tensors_in([*reads.values()])]
        gpu.work(
            gpu.thread.stream, program.fn.__name__, accesses + [gpu.watcher.access(each, True) for each in written]
        )
        for tensor in written:
            gpu.watcher.block(tensor).known = False
        with _disable_current_modes():
            real(program, grid, reads, writes, **values)

    launch.start, choice.disagreement = start, lambda *_: None
    choice.capability, choice.unavailable = lambda device: (9, 0), lambda device: None


def launched(log):
    return Counter(entry.name for entry in log if isinstance(entry, Work) and entry.spans)


def second_step(gpu, case, check="check", **options):
    layer = getattr(case, check)(**options)
    with gpu.recording() as log:
        getattr(case, check)(layer, 1, **options)
    assert not choice.PROBLEMS
    return log


def every_way(gpu):
    be_an_h100(gpu)
    fix_costs()
    with gpu.on_stream(gpu.new_stream()):
        for settings in {"overlap": False}, {"chunks": 2, "shadow": False}:
            log = second_step(gpu, WatchedCase((20, 14, 0), top_k=3, settings=settings, **GATED))
            assert len(host_syncs(log)) == 1
            references = launched(log).keys() & {"sort", "index_select", "_embedding_bag", "index_put_", "mm", "silu"}
            assert not references or dist.get_rank() == 2  # torch sorts the keys of a rank that has none

        shadowed = WatchedCase((40, 30, 40), top_k=1, h=8, among=(0,), dtype=torch.bfloat16, settings={"chunks": 2})
        with gpu.recording() as log:
            shadowed.check()
        assert "shadow gradients" in {label.name for label in transfers(log)}

        bounded = WatchedCase((2, 0, 3), settings={"token_bound": 3}, **GATED)
        assert not host_syncs(second_step(gpu, bounded, "check_inference"))

        fix_costs((0, 0, 1))
        for bits in None, 8:
            case = WatchedCase((9, 5, 7), top_k=4, d=72, dtype=torch.float16)
            case.settings = {"wire_bits": bits, "chunks": 3, "shadow": False}
            with always_hierarchical():
                case.check(tolerance=0.03)


def a_missing_wait(gpu):
    be_an_h100(gpu)
    fix_costs()
    log = second_step(gpu, WatchedCase((12, 12), settings={"chunks": 2, "shadow": False}, **GATED))
    waits = [position for position, entry in enumerate(log) if isinstance(entry, Wait)]
    races = " ".join(race for position in waits for race in Timeline(log, dropped=position).races)
    assert all(name in races for name in ("pack_rows", "place_runs", "permute_rows", "unpermute_rows"))


def another_user_of_the_callers_stream(gpu):
    """Such as another micro-batch, which allocates after every free. Only autograd holds this input."""
    be_an_h100(gpu)
    fix_costs()
    case = WatchedCase((12, 12), settings={"chunks": 2, "shadow": False}, **GATED)
    layer, (x, ids, scores, grad) = case.layer(), case.inputs(dist.get_rank())
    y = layer(2 * x, ids, scores)
    start = len(gpu.log)
    y.backward(grad)
    busier = gpu.log[:start]
    for entry in gpu.log[start:]:
        busier += [entry, Allocate(gpu.thread.stream, next(gpu.handles))] if isinstance(entry, Free) else [entry]
    assert not Timeline(busier).races


SCENARIOS = {"every_way": 3, "a_missing_wait": 2, "another_user_of_the_callers_stream": 2}


def test_equals_the_reference_without_a_race():
    """The interpreter must be on before Triton is imported, so the ranks come from a process of their own."""
    folders = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    subprocess.run(
        [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": folders}, check=True
    )


if __name__ == "__main__":
    for name, size in SCENARIOS.items():
        on_fake_gpus(size, globals()[name], seconds=120)
