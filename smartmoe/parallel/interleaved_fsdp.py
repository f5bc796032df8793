"""FSDP2 under `interleave`.

Each micro-batch has its own record of where it is in the model (see `patches.py`), so FSDP2's hooks run as in the plain
loop. What the micro-batches share is each unit's gathered parameters and their gradients. A micro-batch *holds* a unit
from when it asks for those parameters until it would shard them again, and they are freed when nobody holds them.
FSDP2 keeps a unit's parameters in one or more *groups*.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from smartmoe.dispatch.micro_batch import MicroBatch, Switch, current
from smartmoe.parallel.fsdp import parameter_groups, state_of
from smartmoe.sharded import is_fsdp_unit


class InterleavedFSDP(Switch):
    """The units in `model` reduce their gradients once. `patches.py` sends the methods of all groups here."""

    def __init__(self, model: nn.Module | None) -> None:
        units = filter(is_fsdp_unit, () if model is None else model.modules())
        self.reduced_once = {group for unit in units for group in parameter_groups(state_of(unit))}
        self.unreduced: dict[Any, None] = {}  # groups, in an order that is the same on all ranks
        self.holders: dict[Any, set[MicroBatch | None]] = defaultdict(set)
        self.to_be_sharded: set[Any] = set()  # one micro-batch has asked for it, but another held the group
        self.of_several_modules: set[Any] = set()  # the states of such units
        self.has_gradients = self.defers_all_reduce = False
        self.oldest: MicroBatch | None = None  # the latest to have waited for all before it

    def hold(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        self.holders[group].add(current())
        if len(group.modules) > 1:
            self.of_several_modules.add(state_of(group.modules[0]))
        before = group._all_gather_result
        result = original(group, *args, **kwargs)
        self.collectives += group._all_gather_result is not before
        return result

    def release(self, original: Callable[..., None], group: Any) -> None:
        if self._held_by_others(group):
            self.to_be_sharded.add(group)
        else:
            self.to_be_sharded.discard(group)
            original(group)

    def _held_by_others(self, group: Any) -> bool:
        """This micro-batch lets go of it."""
        holders = self.holders.get(group, set())
        holders.discard(current())
        return bool(holders)

    def pre_backward(self, original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
        # HSDP then sums whole buffers, so no micro-batch may take along a part of another's gradients.
        self.defers_all_reduce |= group.reduce_grads and not group.all_reduce_grads
        if self.defers_all_reduce and (micro_batch := current()) and micro_batch is not self.oldest:
            micro_batch.wait_for_earlier()
            self.oldest = micro_batch
        self.has_gradients = True
        original(group, *args, **kwargs)

    def post_backward(self, original: Callable[..., None], group: Any, *args: Any) -> None:
        micro_batch = current()
        if micro_batch and group.reduce_grads and group in self.reduced_once and _can_accumulate(group):
            if not micro_batch.is_last or group in self.unreduced:
                with _accumulating(group):
                    original(group, *args)
            if not micro_batch.is_last:
                self.unreduced[group] = None
                return
            self.unreduced.pop(group, None)
        self.collectives += group.reduce_grads
        original(group, *args)

    def finalize_backward(self, original: Callable[..., None], group: Any) -> None:
        """It discards prefetched parameters as unused, but another micro-batch may be about to use them."""
        prefetched = None
        if group._all_gather_result is not None and self._held_by_others(group):
            prefetched, group._all_gather_result = group._all_gather_result, None
        original(group)
        group._all_gather_result = prefetched

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        yield
        for group in self.holders:
            if not self._held_by_others(group) and group in self.to_be_sharded:
                group._to_sharded()

    def pause(self) -> dict[Any, set[nn.Module]]:
        """The hooks of a unit of several modules refer to the set of those yet to run, so it cannot be replaced."""
        sets = {state: state._modules_to_run_forward.copy() for state in self.of_several_modules}
        for state in sets:
            state._modules_to_run_forward.clear()
        return sets

    def resume(self, saved: dict[Any, set[nn.Module]]) -> None:
        for state, modules in saved.items():
            state._modules_to_run_forward.clear()
            state._modules_to_run_forward.update(modules)

    @contextmanager
    def around_all(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for state in (state for root in _roots(self.holders) for state in root._state_ctx.all_states):
                self._reset(state)
            raise
        for root in _roots(self.unreduced):  # the last micro-batch had no backward through these, or it came first
            root._root_post_backward_final_callback()

    def _reset(self, state: Any) -> None:
        """Leave nothing of a failed step that `zero_grad` does not reach."""
        state._modules_to_run_forward.clear()
        for group in parameter_groups(state):
            group.finalize_backward()
            group._to_sharded()
            if self.has_gradients:
                group._partial_reduce_output = None
                for parameter in group.fsdp_params:
                    parameter.unsharded_accumulated_grad = None
                    if hasattr(parameter, "_unsharded_param"):
                        parameter._unsharded_param.grad = None


def _can_accumulate(group: Any) -> bool:
    """torch cannot for a group that was never gathered, nor reduce the sums together with zeros of another dtype."""
    adds_zeros = getattr(group, "reduce_scatter_unused_params", False) and group.mp_policy.param_dtype
    return not adds_zeros and all(hasattr(each, "_unsharded_param") for each in group.fsdp_params)


@contextmanager
def _accumulating(group: Any) -> Iterator[None]:
    """Sum the gradients without reducing them, and in no less precision than the plain loop's sum of the shards has."""
    dtypes = {each: each.reduce_dtype for each in group.fsdp_params}
    group.reduce_grads = False
    for each, dtype in dtypes.items():
        each.reduce_dtype = torch.promote_types(dtype or each.orig_dtype, each.orig_dtype)
    try:
        yield
    finally:
        group.reduce_grads = True
        for each, dtype in dtypes.items():
            each.reduce_dtype = dtype


def _roots(groups: Iterable[Any]) -> list[Any]:
    """The states of the outermost units that these groups are part of."""
    contexts = dict.fromkeys(state_of(group.modules[0])._state_ctx for group in groups)
    return [context.all_states[0] for context in contexts if context.all_states]
