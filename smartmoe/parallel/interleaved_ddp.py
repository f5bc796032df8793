"""torch's DDP under `interleave`.

DDP's forward prepares its reducer, which then takes the next gradient of each parameter for the final one. So all
micro-batches but the last run as under `no_sync()`, and the last waits for the others between its model's forward and
that preparation. Its backward then reduces the sum of all their gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from smartmoe.dispatch.micro_batch import MicroBatch, Switch, current
from smartmoe.parallel.ddp import AWAITING_BACKWARD, average_experts, await_backward


@dataclass
class Reduction:
    """How far one wrapper has come in this `interleave`."""

    takes_turns: bool
    held_back: set[MicroBatch] = field(default_factory=set)  # those that would have reduced in the plain loop
    prepared: bool = False  # by the last micro-batch
    unreduced: bool = False  # there are gradients from before that
    awaited: tuple[MicroBatch, Any] | None = None  # the latest forward that would reduce and its output, until backward


class InterleavedDDP(Switch):
    """It acts on the wrappers that the micro-batches call. `patches.py` sends their methods here."""

    def __init__(self) -> None:
        self.progress: dict[Any, Reduction] = {}
        self.hooks = ExitStack()

    def pre_forward(self, original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        progress = self.progress.get(ddp)
        if current() and progress and progress.takes_turns:
            ddp.require_forward_param_sync = False  # it would overwrite buffers that an earlier forward has saved
        if (micro_batch := current()) and torch.is_grad_enabled():
            progress = progress or self._watch(ddp)
            if not progress.takes_turns:
                micro_batch.wait_for_earlier()
            elif ddp.require_backward_grad_sync and not micro_batch.is_last:
                progress.held_back.add(micro_batch)
                ddp.require_backward_grad_sync = False  # each micro-batch has its own
        return original(ddp, *args, **kwargs)

    def post_forward(self, original: Callable[..., Any], ddp: Any, output: Any) -> Any:
        progress = self.progress.get(ddp)
        if (micro_batch := current()) and torch.is_grad_enabled() and progress and progress.takes_turns:
            if ddp.require_backward_grad_sync:
                micro_batch.wait_for_earlier()
                progress.prepared = True
            if progress.held_back and (ddp.require_backward_grad_sync or micro_batch in progress.held_back):
                progress.awaited = micro_batch, output
        return original(ddp, output)

    def _watch(self, ddp: Any) -> Reduction:
        self.progress[ddp] = progress = Reduction(_can_take_turns(ddp))
        on_gradient = partial(self._on_gradient, progress)
        for parameter in () if ddp._use_python_reducer else _reduced_parameters(ddp):  # that would compile the hooks
            self.hooks.callback(parameter.register_post_accumulate_grad_hook(on_gradient).remove)
        return progress

    def _on_gradient(self, progress: Reduction, _: Tensor) -> None:
        self.collectives += progress.prepared or not progress.takes_turns  # it may complete a bucket
        progress.unreduced = bool(progress.held_back) and not progress.prepared
        if progress.awaited and progress.awaited[0] is current():
            progress.awaited = None

    def pause(self) -> Any:
        """The compiler asks which wrapper's forward is running."""
        active, DistributedDataParallel._active_ddp_module = DistributedDataParallel._active_ddp_module, None
        return active

    def resume(self, saved: Any) -> None:
        DistributedDataParallel._active_ddp_module = saved

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            with self.hooks:
                yield
        except BaseException:
            for ddp in (ddp for ddp, progress in self.progress.items() if progress.takes_turns):
                ddp.reducer._reset_state()  # or it would wait for the rest of a backward that will never come
            raise
        for ddp, progress in self.progress.items():
            if progress.unreduced:
                _reduce(ddp)
            if progress.awaited:  # the program may call that backward after `interleave`
                _prepare(ddp, progress.awaited[1])


def _can_take_turns(ddp: Any) -> bool:
    """Whether `no_sync()` keeps the wrapper from communicating in backward. A static graph's first pass is learned."""
    learning = ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
    own_hooks = ddp._delay_all_reduce_params or ddp.mixed_precision or ddp._use_python_reducer
    return not (learning or own_hooks or ddp in AWAITING_BACKWARD)


def _reduced_parameters(ddp: Any) -> list[Tensor]:
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


@torch.enable_grad()
def _prepare(ddp: Any, output: Any) -> Any:
    """Have the next backward reduce, as the end of a forward outside `no_sync()` does."""
    syncing, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, True
    try:
        await_backward(ddp, output := ddp._post_forward(output))
        return output
    finally:
        ddp.require_backward_grad_sync = syncing


@torch.enable_grad()
def _reduce(ddp: Any) -> None:
    """The last micro-batch did not. A backward that adds zeros goes through DDP's own buckets and hooks."""
    if ddp.static_graph:
        raise RuntimeError(
            "the last micro-batch of interleave ran no backward through DistributedDataParallel outside no_sync(), so "
            "the gradients are not averaged. With static_graph=True, every micro-batch must run the same graph."
        )
    nothing = 0 * sum(parameter.sum() for parameter in _reduced_parameters(ddp) if parameter.grad is not None)
    _prepare(ddp, nothing).backward()
    average_experts(ddp)
