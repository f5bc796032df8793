"""Ask other ranks for something, whatever they are doing. Threads answer, over a gloo group of their own."""

import io
import json
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from functools import partial
from multiprocessing.util import Finalize
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from smartmoe.groups import FOREVER, timeout_of
from smartmoe.parallel import polling
from smartmoe.transport.hosts import CONNECT_TIMEOUT, open_gloo
from smartmoe.transport.waiting import speak_up

MESSAGE, LENGTH, REPLY = range(3)  # gloo tags
MESSAGE_BYTES = 2048
BLOCKED_SECONDS = 3  # after which a rank is taken to be waiting for the one that asks
COMMUNICATING = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.fsdp",
    "torch.nn.parallel.distributed",
    "torch.autograd.graph",
    "smartmoe.transport",
    polling.__name__,
)


def connect(group: dist.ProcessGroup) -> Any:
    """All ranks call it. All get None if any cannot connect, as happens on hosts that were set up only for NCCL."""
    number = polling.roll_call("DDP or from_pretrained", "All ranks have to build the model.", group)
    store = dist.PrefixStore(f"smartmoe/state/{number}", group.get_group_store())  # it may outlast a restart
    try:
        gloo, problem = open_gloo(group, f"state/{number}"), ""
    except RuntimeError as error:
        gloo, problem = None, repr(error)
    store.set(f"problem/{group.rank()}", json.dumps(problem))
    store.wait(keys := [f"problem/{rank}" for rank in range(group.size())], (group.size() + 1) * CONNECT_TIMEOUT)
    if not (problems := [text for key in keys if (text := json.loads(store.get(key)))]):
        return gloo
    warnings.warn(
        f"gloo does not connect the ranks ({'; '.join(list(dict.fromkeys(problems))[:3])}), so they cannot read "
        "each other's experts. Each rank's state_dict() holds only its own, and all ranks have to call "
        "save_pretrained. Set GLOO_SOCKET_IFNAME to a network interface that joins the hosts.",
        stacklevel=1,
    )
    return None


class Server:
    """`handle(peer, message)` runs in one thread for each peer. All ranks of `group` build their server together.

    A rank whose program has ended goes on answering, since another may still be saving. So the last message each way
    is a goodbye, and a rank returns it when it ends too, or when it turns out to be waiting for the one that has ended.
    """

    def __init__(self, group: dist.ProcessGroup, gloo: Any, handle: Callable[[int, dict[str, Any]], Any]) -> None:
        self.rank, self.handle, self.timeout = group.rank(), handle, timeout_of(group).total_seconds()
        self.ranks, self.process = dist.get_process_group_ranks(group), os.getpid()
        self.peers = [peer for peer in range(group.size()) if peer != self.rank]
        self.gloo, self.leaving = gloo, False
        self._said_goodbye: set[int] = set()
        self._tasks: SimpleQueue[Callable[[], object] | None] = SimpleQueue()  # safe to use in `__del__`
        self._sender = _started(self._send_all)
        self._listeners = [_started(partial(self._listen, peer)) for peer in self.peers]
        Finalize(None, self._outlast_peers, exitpriority=0)  # unlike atexit, it also runs in forked ranks

    def ask(self, peers: Iterable[int], message: dict[str, Any]) -> dict[int, Any]:
        """Each peer's answer, which may hold tensors and plain values."""
        if self.leaving or os.getpid() != self.process:
            raise RuntimeError("the other ranks' experts cannot be read from a forked process, or from an earlier job")
        peers, answers = list(peers), futures.Future[dict[int, Any]]()

        def exchange() -> None:
            try:
                answers.set_result(self._exchange(peers, message))
            except Exception as error:
                answers.set_exception(error)

        self._tasks.put(exchange)
        if futures.wait([answers], polling.SPEAK_UP_SECONDS).not_done:
            ranks = [self.ranks[peer] for peer in peers]
            speak_up(f"rank {self.ranks[self.rank]} is reading the experts of ranks {ranks}.")
        return answers.result(2 * self.timeout)

    def tell(self, message: dict[str, Any]) -> None:
        """Send all peers a message that needs no answer."""
        for peer in self.peers:
            self._tasks.put(partial(self._send, peer, message))

    def leave(self, at_once: bool = False) -> None:
        """Ask nothing more. The threads end when the peers have left too, or `at_once`."""
        self.leaving = True
        self.tell({"goodbye": at_once})
        self._tasks.put(None)

    def _outlast_peers(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        failed = bool(error.code if isinstance(error, SystemExit) else error is not None)
        self.leave(at_once=failed)
        deadline = time.monotonic() + BLOCKED_SECONDS
        for thread in self._sender, *self._listeners:
            thread.join(max(0, deadline - time.monotonic()) if failed else None)

    def _send_all(self) -> None:
        while task := self._tasks.get():
            with suppress(RuntimeError):  # that peer has gone
                task()
            del task

    def _send(self, peer: int, message: dict[str, Any]) -> None:
        if peer in self._said_goodbye:
            raise RuntimeError("it has ended")
        if "goodbye" in message:
            self._said_goodbye.add(peer)
        text = bytearray(json.dumps(message).encode().ljust(MESSAGE_BYTES))
        self.gloo.send([torch.frombuffer(text, dtype=torch.uint8)], peer, MESSAGE).wait(FOREVER)

    def _exchange(self, peers: list[int], message: dict[str, Any]) -> dict[int, Any]:
        """Every reply is collected even after a failure, or it would be taken for the next one."""
        replies, lost = {}, {}
        for peer in peers:
            try:
                self._send(peer, message | {"answer": True})
            except RuntimeError as error:
                lost[peer] = error
        for peer in sorted(set(peers) - set(lost)):
            try:
                length = int.from_bytes(self._receive(peer, LENGTH, 8), "little")
                replies[peer] = torch.load(io.BytesIO(self._receive(peer, REPLY, length)), "cpu", weights_only=True)
            except RuntimeError as error:
                lost[peer] = error
        for peer, cause in lost.items():
            raise RuntimeError(f"the experts of rank {self.ranks[peer]} can no longer be read: {cause}")
        for peer, (failure, _) in replies.items():
            if failure:
                raise RuntimeError(f"the experts of rank {self.ranks[peer]} cannot be read: {failure}")
        return {peer: answer for peer, (_, answer) in replies.items()}

    def _receive(self, peer: int, tag: int, length: int) -> bytearray:
        buffer = bytearray(length)
        self.gloo.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, tag).wait(FOREVER)
        return buffer

    def _listen(self, peer: int) -> None:
        with suppress(RuntimeError):  # the peer has died
            while "goodbye" not in (message := json.loads(self._receive(peer, MESSAGE, MESSAGE_BYTES))):
                if message.get("answer"):
                    self._answer(peer, message)
                else:
                    self.handle(peer, message)
            main = MainThread()
            polling.wait_until(lambda: message["goodbye"] or self.leaving or main.blocked() > BLOCKED_SECONDS, 1e9)
            self._tasks.put(partial(self._send, peer, {"goodbye": True}))

    def _answer(self, peer: int, message: dict[str, Any]) -> None:
        try:
            torch.save((None, self.handle(peer, message)), reply := io.BytesIO())
        except Exception as error:
            torch.save((str(error) or repr(error), None), reply := io.BytesIO())
        data = torch.frombuffer(reply.getbuffer(), dtype=torch.uint8)
        for tag, part in (LENGTH, torch.tensor([len(data)])), (REPLY, data):
            self.gloo.send([part], peer, tag).wait(FOREVER)


def is_communicating() -> bool:
    """Whether the program's main thread is, at this moment, inside a call that may wait for other ranks."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = traceback.walk_stack(frame) if frame else ()
    return any(each.f_globals.get("__name__", "").startswith(COMMUNICATING) for each, _ in frames)


class MainThread:
    """Watches the program from another thread. Each method has to be called again and again, and returns seconds."""

    def __init__(self) -> None:
        self.last_free = self.last_busy = time.monotonic()
        self.work = time.process_time()

    def blocked(self) -> float:
        """For how long it has been found inside communication."""
        if not is_communicating():
            self.last_free = time.monotonic()
        return time.monotonic() - self.last_free

    def idle(self) -> float:
        """For how long the process has computed next to nothing."""
        if time.process_time() - self.work > 0.05:
            self.work, self.last_busy = time.process_time(), time.monotonic()
        return time.monotonic() - self.last_busy


def _started(run: Callable[[], None]) -> threading.Thread:
    def unprofiled() -> None:
        # A profiler of all threads crashes on a receive that began in one recording and ends in a later one.
        torch.autograd._enable_record_function(False)
        run()

    thread = threading.Thread(target=unprofiled, name="smartmoe-state", daemon=True)
    thread.start()
    return thread
