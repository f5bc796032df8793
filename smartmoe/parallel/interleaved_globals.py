"""What torch sets for the whole process while a block runs, and a micro-batch of `interleave` may pause in.

If two such blocks overlapped, each would see the other's setting, and the one that ends last would leave it for good.
Few of these have a public way to be saved. A variable that a version lacks is skipped.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import _device, _python_dispatch, checkpoint

from smartmoe.dispatch.turns import Attributes, Switch
from smartmoe.layers.interleaved import Copied
from smartmoe.parallel.experts import model_of
from smartmoe.routed import RoutedExperts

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


def global_switches(model: nn.Module | None, layers: Sequence[RoutedExperts]) -> list[Switch]:
    places = [(module, name) for module, names in GLOBALS.items() for name in names]
    return [Copied(places), Settings(()), UnchangedModel(model, layers)]


class Settings(Attributes):
    """Those that torch keeps in C++, and autocast's copies of the weights."""

    def _get(self) -> list[Any]:
        return [get() for get, _ in SETTINGS]

    def _set(self, values: list[Any]) -> None:
        for (get, set_to), value in zip(SETTINGS, values):
            if get() != value:
                set_to(value)
        # With another micro-batch's copy a cast would be left out, which selective checkpointing expects to repeat.
        torch.clear_autocast_cache()


class UnchangedModel(Switch):
    """Refuses a step in which one micro-batch switches the model's mode or adapters while another is using it.

    Both are spread over every module, which is too much to save at each turn. The error waits for the step's end, where
    it leaves the ranks in step.
    """

    def __init__(self, model: nn.Module | None, layers: Sequence[RoutedExperts]) -> None:
        self.layers, self.was_changed = layers, False
        self.adapted: list[Any] = []  # one module of each model
        if peft := sys.modules.get("peft.tuners.tuners_utils"):
            for each in set(map(model_of, layers)) if model is None else [model]:
                self.adapted += islice((part for part in each.modules() if isinstance(part, peft.BaseTunerLayer)), 1)

    def _get(self) -> object:
        adapters = [(each.disable_adapters, each.active_adapters) for each in self.adapted]
        return [layer.training for layer in self.layers], adapters

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.was_changed:
                raise RuntimeError(
                    "a micro_step called train() or eval(), or switched adapters, while another micro-batch was using "
                    "the model, so this step's results are wrong: do that outside interleave, or pass in_flight=1"
                )

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self._get()
        yield
        self.was_changed |= before != self._get()
