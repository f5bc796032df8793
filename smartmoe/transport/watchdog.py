"""Turns a fault of the stream manager into a TransportError, wherever the host is when it happens."""

import ctypes
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from smartmoe.transport.caller import THIS_THREAD
from smartmoe.transport.interface import TransportError

REPORT_SECONDS = 1.5


class Watchdog:
    def __init__(
        self, manager: Any, fault: type[Exception], gpu: int, group: dist.ProcessGroup, communicator: bytes
    ) -> None:
        self.manager, self.fault, self.gpu = manager, fault, gpu
        self.silent_ranks = SilentRanks(group, hashlib.sha256(communicator).hexdigest())
        self.callers: set[int | None] = set()
        self.process = os.getpid()
        self.thread = threading.Thread(target=self._watch, name="smartmoe watchdog", daemon=True)
        self.thread.start()

    def call(self, method: Callable[..., Any], *arguments: object) -> Any:
        """Call a method of the stream manager."""
        self.callers.add(THIS_THREAD.caller.thread)
        try:
            return method(*arguments)
        except self.fault as fault:
            raise TransportError(self.silent_ranks.explain(str(fault))) from None

    def close(self) -> None:
        if os.getpid() != self.process:  # a forked child has neither the GPU nor the thread
            return
        if hasattr(sys, "last_value") and not threading.main_thread().is_alive():
            self.manager.abort("the program has ended with an exception")  # so the peers may never come
        try:
            # Any thread may collect the transport. The manager would put a new one back on GPU 0, and open a context.
            with torch.cuda.device(self.gpu):
                self.call(self.manager.close)
        finally:
            if threading.current_thread() is not self.thread:
                self.thread.join()

    def _watch(self) -> None:
        """The host may be stuck in any CUDA call, such as `loss.item()`. The abort frees it, but with garbage as the
        result, so the error is planted first: the thread raises it as soon as it is back in Python."""
        unheard = self.manager.watch()
        if unheard is None:
            return
        explain = self.silent_ranks.explain

        class Interrupted(TransportError):
            def __init__(self) -> None:  # only a class can be planted
                super().__init__(explain(unheard))

        for thread in threading.enumerate():
            if thread.ident in self.callers:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Interrupted)
                )
        self.manager.abort(unheard)


class SilentRanks:
    """NCCL cannot say whom a transfer waits for. So the ranks that wait report to the store, and it names the rest."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self.store = dist.PrefixStore(f"smartmoe/{name}", group.get_group_store())
        self.rank = group.rank()
        self.silent = [rank for rank in range(group.size()) if rank != self.rank]
        self.reported = self.reached_store = False

    def explain(self, fault: str) -> str:
        if not self.reported:
            self.reported = True
            thread = threading.Thread(target=self._report, daemon=True)  # the store may live in the rank that stalled
            thread.start()
            thread.join(REPORT_SECONDS)
        if not (self.reached_store and self.silent):
            return fault
        return f"{fault}; no word from rank {', '.join(map(str, self.silent))}"

    def _report(self) -> None:
        deadline = time.monotonic() + REPORT_SECONDS
        with suppress(RuntimeError):  # the store is gone too
            self.store.set(str(self.rank), "")
            while self.silent and time.monotonic() < deadline:
                self.silent = [rank for rank in self.silent if not self.store.check([str(rank)])]
                self.reached_store = True
                time.sleep(0.02)
