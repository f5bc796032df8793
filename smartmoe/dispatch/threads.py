"""Runs a function in another thread as if the caller's own thread ran it."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _python_dispatch as dispatch_modes


class ThreadState:
    """What torch keeps for each thread, as the one that builds this has it. torch has no public way to copy it."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        kinds = {"cpu", *([accelerator.type] if accelerator else [])}
        self.autocast = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)]
        self.caches_casts = torch.is_autocast_cache_enabled()
        self.inference, self.grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self.stream = current_stream()
        self.saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[call-arg]
        self.function_modes = _get_current_function_mode_stack()
        self.dispatch_modes = dispatch_modes._get_current_dispatch_mode_stack()
        self.cpu_threads, self.context = torch.get_num_threads(), contextvars.copy_context()

    @contextmanager
    def applied(self) -> Iterator[None]:
        if torch.get_num_threads() != self.cpu_threads:
            torch.set_num_threads(self.cpu_threads)
        with ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self.caches_casts))
            if self.stream:
                torch.cuda.set_stream(self.stream)  # and its device
            if self.saved_tensors_hooks:
                stack.enter_context(saved_tensors_hooks(*self.saved_tensors_hooks))
            for mode in self.function_modes:  # entering a mode again would reset it, such as a FLOP counter
                _push_mode(mode)
                stack.callback(_pop_mode)
            for mode in self.dispatch_modes:
                dispatch_modes._push_mode(mode)
                stack.callback(dispatch_modes._pop_mode, getattr(mode, "_mode_key", None))
            yield


def current_stream() -> torch.cuda.Stream | None:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


class Worker:
    """A thread that outlasts its job, because cuDNN and oneDNN keep what they have compiled for each thread."""

    _idle: list["Worker"] = []

    @classmethod
    def idle_or_new(cls) -> "Worker":
        try:
            return cls._idle.pop()
        except IndexError:
            return cls()

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # A daemon, so that one that waits for a lost rank does not keep the program from ending.
        threading.Thread(target=self._work, name="smartmoe micro-batch", daemon=True).start()

    def start(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def release(self) -> None:
        """It may be given its next job while the present one is ending."""
        self._idle.append(self)

    def _work(self) -> None:
        while True:
            self._jobs.get()()


os.register_at_fork(after_in_child=Worker._idle.clear)
