"""Faults under the fake: each ends soon, with the communicator aborted and an error that says why."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fake.rig import LIBRARY, on_fake_gpus
from ranks import PATIENCE
from transfers import exchange_ranks, hasty_group, open_native
from watched_cases import WatchedCase

from smartmoe import RoutedExperts
from smartmoe.transport import watchdog
from smartmoe.transport.interface import TransportError

TIMEOUT = 0.5 * PATIENCE
STALLED = "did not finish within the group's timeout; no word from rank 1$"


@contextmanager
def ending(gpu, error, match=None, after=0.0):
    watchdog.REPORT_SECONDS, began = 0.5 * PATIENCE, time.monotonic()
    with pytest.raises(error, match=match):
        yield
    assert after <= time.monotonic() - began < after + 4 * PATIENCE
    assert gpu.aborted and not gpu.communicators


def read(gpu, transport):
    exchange_ranks(transport).read()


def item(gpu, transport):
    return exchange_ranks(transport).wait().sum().item()


def item_on_another_thread(gpu, transport):
    def watched():
        with type(gpu.watcher)(gpu):
            return item(gpu, transport)

    with ThreadPoolExecutor(1) as pool:
        transport.watchdog.callers.clear()  # so that it is the worker that must raise
        pool.submit(watched).result()


def replay(gpu, transport):
    with gpu.on_stream(gpu.new_stream()):
        with gpu.capturing():
            total = exchange_ranks(transport).wait().sum()
        total.item()


def leave(gpu, transport):
    exchange_ranks(transport).wait()
    transport.watchdog.close()


def stall_everywhere(gpu):
    for place in (read, item, item_on_another_thread, replay, leave):
        gpu.patience, gpu.aborted = 100, 0
        gpu.wire.discard_unread()
        transport = open_native(hasty_group(TIMEOUT))
        gpu.patience = 0.01
        if dist.get_rank() != 1:
            with ending(gpu, TransportError, STALLED, after=TIMEOUT):
                place(gpu, transport)
            with pytest.raises(TransportError, match=STALLED):
                exchange_ranks(transport)
        del transport
        dist.barrier()


def test_a_stalled_peer_is_named_wherever_the_host_waits():
    on_fake_gpus(3, stall_everywhere, in_step=False)


def lose_a_peer(gpu):
    transport = open_native()
    if dist.get_rank() == 1:
        return gpu.wire.cut()
    time.sleep(0.2)
    assert gpu.communicators, "a peer that leaves while nothing travels is no fault"
    with ending(gpu, TransportError, "a transfer failed: .*; no word from rank 1$"):
        item(gpu, transport)


def test_a_dead_peer_ends_the_wait_long_before_the_timeout():
    on_fake_gpus(2, lose_a_peer, in_step=False)


def press_control_c(gpu):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    transport = open_native()
    if dist.get_rank() == 0:
        gpu.patience = 0.01
        transfer = exchange_ranks(transport)
        ctypes.c_bool.in_dll(ctypes.CDLL(LIBRARY), "never_ready").value = True
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with ending(gpu, KeyboardInterrupt):
            transfer.read()
        with pytest.raises(TransportError, match="interrupted"):
            exchange_ranks(transport)
    dist.barrier()


def test_control_c_ends_a_wait():
    on_fake_gpus(2, press_control_c, in_step=False)


def stay_away(gpu):
    group, gpu.patience = hasty_group(TIMEOUT), 0.01
    if dist.get_rank() == 1:  # it joins the communicator, but never answers on it
        ids = torch.zeros(3, 128, dtype=torch.uint8)
        dist.all_gather(list(ids[:2]), ids[2], group)
        gpu.store.set(f"{bytes(ids[0, :8].tolist()).hex()}/1", "1")
    else:
        with ending(gpu, TransportError, "did not connect .*; no word from rank 1$", after=TIMEOUT):
            open_native(group)
    dist.barrier()


def test_a_peer_that_never_connects_is_named():
    on_fake_gpus(2, stay_away, in_step=False)


def stall_in_a_layer(gpu):
    case, rank = WatchedCase(), dist.get_rank()
    x, ids, scores, grad = case.inputs(rank)
    for in_backward in False, True:
        gpu.patience, gpu.aborted = 100, 0
        gpu.wire.discard_unread()
        layer = RoutedExperts(case.module(2 * rank, 2), hasty_group(TIMEOUT), chunks=2)
        y = layer(x, ids, scores)
        gpu.patience = 0.01
        if rank == 0:
            # Backward never waits on the host, so its stall shows only where the program next does.
            with ending(gpu, TransportError, STALLED if in_backward else f"MoE layer 0, counts: .*{STALLED}", TIMEOUT):
                (torch.autograd.grad(y, x, grad)[0] if in_backward else layer(x, ids, scores)).sum().item()
            with pytest.raises(TransportError, match="MoE layer 0"):
                layer(x, ids, scores)
        else:
            layer.ep_group(x.device).transport.abort()
        dist.barrier()


def test_a_stall_inside_a_layer_never_yields_a_number():
    on_fake_gpus(2, stall_in_a_layer, in_step=False)


LEAVING = """
import atexit, sys
atexit.register(lambda: print(len(gpu.communicators), gpu.aborted, gpu.misuse))
import torch.distributed as dist
from fake.rig import Rig
from transfers import exchange_ranks, open_native

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
gpu = Rig()
with gpu.watcher:
    transport = open_native()
    if sys.argv[1] == "interrupted":
        gpu.stuck.add(0)
    exchange_ranks(transport).wait()
if sys.argv[1] == "interrupted":
    raise KeyboardInterrupt
"""


@pytest.mark.parametrize(("how", "code", "aborted"), [("finished", 0, 0), ("interrupted", -signal.SIGINT, 1)])
def test_a_program_that_never_closes_anything_exits_cleanly(how, code, aborted):
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [here, *sys.path])), "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(
        [sys.executable, "-c", LEAVING, how], env=environment, capture_output=True, text=True, timeout=100
    )
    assert (ended.returncode, ended.stdout) == (code, f"0 {aborted} []\n"), ended.stderr
