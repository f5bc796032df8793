"""What torch keeps for the whole process: its random generators, and what a `with` block sets while it runs.

If two micro-batches' blocks overlapped, each would see the other's setting, and the later would leave it for good.
Few of these have a public way to be saved. A variable that a version lacks is skipped, and a test notices.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils import _device, _python_dispatch, checkpoint

from smartmoe.dispatch.micro_batch import MicroBatch, Switch, Variables
from smartmoe.trace.unobserved import unobserved

GLOBALS = {
    # Selective checkpointing's modes set these, and the compiler reads them.
    _python_dispatch: (
        "_is_in_torch_dispatch_mode",
        "_is_in_non_infra_torch_dispatch_mode",
        "_is_in_any_mode_without_ignore_compile_internals",
    ),
    _device: ("CURRENT_DEVICE",),
    checkpoint: ("_enable_checkpoint_early_stop", "_checkpoint_debug_enabled"),
    parametrize: ("_cache_enabled", "_cache"),
}
SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [
    *(  # those of `sdpa_kernel`
        (getattr(torch._C, f"_get_{kernel}_sdp_enabled"), getattr(torch._C, f"_set_sdp_use_{kernel}"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    (torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda both: torch.set_anomaly_enabled(*both),
    ),
]


def global_switches() -> list[Switch]:
    return [
        RandomStreams(),
        Variables((module, name) for module, names in GLOBALS.items() for name in names),
        Flags(),
    ]


class RandomStreams(Switch):
    """A micro-batch's random numbers follow from the caller's generators and its index, whatever the order of turns.

    Checkpointing replays dropout from the generator's state, so nobody else may draw from it in between.
    """

    def __init__(self) -> None:
        self.generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            self.generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self.drawn: set[torch.Generator] = set()

    def pause(self) -> list[Tensor]:
        with unobserved():
            return [generator.get_state() for generator in self.generators]

    def resume(self, saved: list[Tensor]) -> None:
        with unobserved():
            for generator, state in zip(self.generators, saved):
                generator.set_state(state)

    @contextmanager
    def around_all(self) -> Iterator[None]:
        """A generator moves on only if a micro-batch has used it, as in the plain loop."""
        states = self.pause()
        with unobserved():
            self.hashes = [hashlib.sha256(state.numpy().tobytes()).digest() for state in states]
        try:
            yield
        finally:
            self.resume(states)
            with unobserved():
                for generator in self.drawn:
                    torch.rand(1, generator=generator, device=generator.device)

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        for generator, start in zip(self.generators, self.hashes):
            generator.manual_seed(int.from_bytes(start[:7], "little") + micro_batch.index)
        seeded = self.pause()
        yield
        with unobserved():
            states = zip(self.generators, seeded, self.pause())
            self.drawn |= {generator for generator, before, after in states if not before.equal(after)}


class Flags(Switch):
    """Those that torch keeps in C++, and autocast's copies of the weights."""

    def __init__(self) -> None:
        self.initial = self.pause()

    def running(self, micro_batch: MicroBatch) -> AbstractContextManager[object]:
        self.resume(self.initial)
        return nullcontext()

    def pause(self) -> list[Any]:
        return [get() for get, _ in SETTINGS]

    def resume(self, saved: list[Any]) -> None:
        for (get, set_to), value in zip(SETTINGS, saved):
            if get() != value:
                set_to(value)
        # With another micro-batch's copy a cast would be left out, which selective checkpointing expects to repeat.
        torch.clear_autocast_cache()
