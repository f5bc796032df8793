"""A fault on one rank ends on all the others within the group's timeout, and says where."""

import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, free_port, on_ranks
from reference import Case

from smartmoe import RoutedExperts
from smartmoe.transport.interface import TransportError

TIMEOUT = 1.5 * PATIENCE
VICTIM = 1


FAULTS = {
    "stalls": lambda: time.sleep(1.5 * TIMEOUT),
    "raises": lambda: 1 / 0,
    "runs out of memory": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "is interrupted": lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(10),
}


def struck(fault, phase):
    """What each rank's step ends with, and after how many seconds. The victim stays alive, which is the slow case."""
    group, case = dist.new_group(timeout=timedelta(seconds=TIMEOUT)), Case(kind="modules", among=(0, 1, 2, 3, 4, 5))
    dist.barrier()
    layer = case.check(RoutedExperts(case.module(2 * dist.get_rank(), 2), group, chunks=2, shadow=False))
    pending = [FAULTS[fault]]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background ignores it

    def strike(*_):
        if pending:
            pending.pop()()

    if dist.get_rank() == VICTIM:
        expert = layer.experts[0]
        {
            "counts": layer.register_forward_pre_hook,
            "forward": expert.register_forward_pre_hook,
            "backward": expert.register_full_backward_pre_hook,
        }[phase](strike)
    x, ids, scores, grad = case.inputs(dist.get_rank())
    start = time.monotonic()
    with pytest.raises(BaseException) as caught:
        for _ in range(2):
            layer(x, ids, scores).backward(grad)
    seconds = time.monotonic() - start
    with pytest.raises(TransportError, match="out of step"):
        layer(x, ids, scores)
    return caught.type, str(caught.value), seconds


@pytest.mark.parametrize(
    ("fault", "phase", "kind"),
    [
        ("stalls", "counts", TransportError),
        ("raises", "forward", ZeroDivisionError),
        ("runs out of memory", "backward", RuntimeError),
        ("is interrupted", "forward", KeyboardInterrupt),
    ],
)
def test_survivors_raise_within_the_timeout(fault, phase, kind, record_property):
    results = on_ranks(3, struck, fault, phase)
    assert results.pop(VICTIM)[0] is kind
    for survivor, message, seconds in results:
        record_property("seconds to fail", round(seconds, 2))
        assert survivor is TransportError and seconds < TIMEOUT + PATIENCE
        assert "MoE layer 0" in message and phase in message
    assert any(f"from rank {VICTIM}" in message for _, message, _ in results)


JOB = """
import os, sys, time, torch, torch.distributed as dist, smartmoe
from datetime import timedelta
dist.init_process_group("gloo", timeout=timedelta(seconds=float(sys.argv[2])))
expert = torch.nn.Linear(8, 8)
layer = smartmoe.RoutedExperts([expert], chunks=2)
inputs = torch.ones(64, 8), torch.arange(64)[:, None] % 2, torch.ones(64, 1)
layer(*inputs)
def strike(*_):
    os.system(sys.argv[1].format(pid=os.getpid()))
if dist.get_rank() == 1:
    expert.register_forward_pre_hook(strike)
start = time.monotonic()
try:
    layer(*inputs)
except RuntimeError as error:
    print(f"{time.monotonic() - start:.2f} {error}", flush=True)
os._exit(0)
"""


def survivor_of(command, timeout, launch):
    """Rank 1 runs a shell `command` in mid-step. Returns rank 0's seconds to fail."""
    output = launch([sys.executable, "-c", JOB, command, str(timeout)])
    seconds, message = next(line for line in output.splitlines() if " rank 0, " in line).split(" ", 1)
    assert "MoE layer 0, forward" in message and "rank 1" in message
    return float(seconds)


def on_this_host(command):
    port = str(free_port())
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    with subprocess.Popen(command, env=variables | {"RANK": "1"}) as victim:
        try:
            return subprocess.check_output(command, env=variables | {"RANK": "0"}, text=True, timeout=60 * PATIENCE)
        finally:
            victim.kill()


def on_two_hosts(command):
    launcher = Path(__file__).parents[1] / "profiling/slow_link.py"
    return subprocess.check_output([sys.executable, launcher, "none", *command], text=True, timeout=60 * PATIENCE)


def test_a_killed_rank_is_noticed_without_waiting_for_the_timeout(record_property):
    record_property("seconds to fail", survivor_of("kill -9 {pid}", 600, on_this_host))


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="network namespaces need root and iproute2")
def test_a_cut_link(record_property):
    seconds = survivor_of("ip link set wire down", 3 * TIMEOUT, on_two_hosts)
    record_property("seconds to fail", seconds)
    assert seconds < 3 * TIMEOUT + PATIENCE
