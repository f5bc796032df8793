"""Run a test's function on real gloo ranks. The processes are reused, since starting one costs more than a case."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from smartmoe.parallel import experts

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch.distributed", "torch._dynamo", "smartmoe"])
PATIENCE = float(os.environ.get("SMARTMOE_TEST_PATIENCE", 1))  # stretches every time limit on a busy machine


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve(pipe, rank):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()  # or every collection would walk all that torch has imported
    while True:
        try:
            size, store, seconds, function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            dist.init_process_group(
                "gloo", f"file://{store}", rank=rank, world_size=size, timeout=timedelta(seconds=seconds)
            )
            torch.manual_seed(0)
            result = function(*args, **kwargs)
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        pipe.recv()  # every rank has finished
        dist.destroy_process_group()
        experts._SPREAD.clear()  # in the next job, only some ranks would find what is left of this one's layers
        if "torch.distributed.tensor" in sys.modules:  # it would take the next job's meshes for equal ones of this job
            import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()


class Ranks:
    def __init__(self):
        self.processes, self.pipes = [], []

    def run(self, size, function, args, kwargs, seconds):
        while len(self.processes) < size:
            ours, theirs = CONTEXT.Pipe()
            self.processes.append(CONTEXT.Process(target=serve, args=(theirs, len(self.pipes)), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        try:
            with tempfile.TemporaryDirectory() as folder:
                for pipe in self.pipes[:size]:
                    pipe.send((size, f"{folder}/store", seconds, function, args, kwargs))
                results = self.collect(size, time.monotonic() + seconds)
                for pipe in self.pipes[:size]:
                    pipe.send(None)
                return results
        except BaseException:
            self.close()
            raise

    def collect(self, size, deadline):
        results, pending = [None] * size, {pipe: rank for rank, pipe in enumerate(self.pipes[:size])}
        while pending:
            ready = wait(list(pending), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(pending.values())} did not finish in time"
            for pipe in ready:
                rank = pending.pop(pipe)
                passed, results[rank] = pipe.recv()
                assert passed, f"rank {rank} failed:\n{results[rank]}"
        return results

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


SHARED = Ranks()


def on_ranks(size, function, *args, seconds=60, fresh=False, **kwargs):
    """Call a module-level `function` on `size` ranks of a new default group, and return each rank's result.

    A case that changes its process for good (loads a library, sets a variable) asks for `fresh` processes.
    """
    ranks = Ranks() if fresh else SHARED
    try:
        return ranks.run(size, function, args, kwargs, seconds * PATIENCE)
    finally:
        if fresh:
            ranks.close()
