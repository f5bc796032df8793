"""Average gradients over ranks, starting during backward, in an order that is the same on every rank.

Sending a bucket when its gradients are ready is not enough: one that is ready on one rank and unused on another would
fall on different sides of an MoE layer's exchange, and two orders of collectives can deadlock. So a step is cut into
intervals by ticks that all ranks share, one before each exchange. At the end of a step the ranks agree on the interval
in which each gradient was last touched, and in the next step its bucket leaves within that interval, ready or not.
This also learns how many backward passes a step has. A gradient that changes after it has left is sent again, so a
wrong guess costs only time.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.dispatch.history import recomputing
from smartmoe.dispatch.inner_graph import at_end_of_backward
from smartmoe.dispatch.micro_batch import MicroBatch, current
from smartmoe.routed import RoutedExperts, Run
from smartmoe.transport.waiting import waiting_for_ranks

BUCKET_BYTES = 25 << 20
AFTER_BACKWARD = 1 << 60  # the interval of a gradient that must not leave early
_LISTENERS: weakref.WeakKeyDictionary[RoutedExperts, weakref.WeakSet["Reducer"]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Averaging:
    """How gradients are combined: they are summed over `group`, and multiplied by `factor`."""

    group: weakref.ref[dist.ProcessGroup]  # gloo can abort at exit if destroy_process_group could not free a group
    factor: float
    scale_after: bool = False
    in_float32: bool = False


def batches(parameters: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of parameters that can share a buffer."""
    for _, alike in groupby(parameters, lambda p: (p.device, p.dtype)):
        batch, size = [], 0
        for parameter in alike:
            batch.append(parameter)
            size += parameter.nbytes
            if size >= BUCKET_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


class Reduction:
    """One all-reduce, which starts when it is made. It works on a copy, so it may start early and be thrown away.

    A missing gradient counts as zero, so all ranks send the same size.
    """

    @torch.no_grad()
    def __init__(self, parameters: list[Tensor], averaging: Averaging, *, early: bool = False) -> None:
        self.parameters, self.averaging = parameters, averaging
        self.flat = torch.cat([_dense_gradient(p).reshape(-1) for p in parameters])
        self.marks = self._marks() if early else None
        if averaging.in_float32:
            self.flat = self.flat.to(torch.promote_types(self.flat.dtype, torch.float32))
        if not averaging.scale_after:
            self.flat.mul_(averaging.factor)
        self.work = dist.all_reduce(self.flat, group=averaging.group(), async_op=True)

    def _marks(self) -> tuple[list[int], Tensor]:
        # The norms catch edits that the version counter misses, such as those through `.data`.
        versions = [-1 if p.grad is None else p.grad._version for p in self.parameters]
        return versions, torch.stack(torch._foreach_norm([_dense_gradient(p) for p in self.parameters]))

    @torch.no_grad()
    def unchanged(self) -> list[Tensor]:
        """The parameters whose gradient is still the one that was sent."""
        if self.marks is None:
            return self.parameters
        (versions_then, norms_then), (versions, norms) = self.marks, self._marks()
        same_norm = norms.isclose(norms_then, rtol=0, atol=0, equal_nan=True).tolist()  # waits for the device
        return [p for p, a, b, same in zip(self.parameters, versions_then, versions, same_norm) if same and a == b]

    @torch.no_grad()
    def deliver(self, wanted: set[Tensor]) -> None:
        self.work.wait()
        if self.averaging.scale_after:
            self.flat.mul_(self.averaging.factor)
        for parameter, mean in zip(self.parameters, self.flat.split([p.numel() for p in self.parameters])):
            if parameter in wanted:
                if parameter.grad is None or parameter.grad.is_sparse:
                    parameter.grad = torch.empty_like(parameter)
                parameter.grad.copy_(mean.view(parameter.shape))


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


@dataclass
class Bucket:
    due: int
    parameters: list[Tensor]
    averaging: Averaging


class Reducer:
    """`after_backward` is called at the end of each backward pass that touches the gradients."""

    def __init__(self, after_backward: Callable[["Reducer"], None] | None = None) -> None:
        self._after_backward = after_backward
        self._now = 0
        self._touched: dict[Tensor, int] = {}
        self._due: dict[Tensor, int] = {}
        self._hooked: set[Tensor] = set()
        self._edited: set[Tensor] = set()  # the program changes these gradients after backward
        self._waiting: deque[Bucket] = deque()
        self._sent: list[Reduction] = []
        self._in_backward: set[MicroBatch | None] = set()  # None outside `interleave`

    def listen_to(self, layer: RoutedExperts) -> None:
        """Tick before each of the layer's exchanges, forward and backward."""
        _LISTENERS.setdefault(layer, weakref.WeakSet()).add(self)

    def tick(self, backward: bool = False) -> None:
        """Start the next interval."""
        self._send_due()
        self._now += 1
        if backward:
            self._await_end_of_backward()
        elif not recomputing():
            self._in_backward.discard(current())  # a backward that failed never reached its end

    def finish(self, parameters_by_averaging: dict[Averaging, list[Tensor]]) -> None:
        """Leave the mean in the gradient of each of these parameters. One that is None on all ranks stays None."""
        sent, self._sent = self._sent, []
        sent += [Reduction(bucket.parameters, bucket.averaging) for bucket in self._waiting]
        plan = []
        for averaging, parameters in parameters_by_averaging.items():
            plan += self._settle(parameters[::-1], averaging, [r for r in sent if r.averaging == averaging])
        for reduction in sent:
            reduction.work.wait()  # those that new tags or options made useless
        self._waiting = deque(sorted(plan, key=lambda bucket: bucket.due))
        self._now, self._touched, self._in_backward = 0, {}, set()

    @waiting_for_ranks("the averaging of gradients")
    def _settle(self, parameters: list[Tensor], averaging: Averaging, sent: list[Reduction]) -> list[Bucket]:
        """Deliver one group's gradients, and plan its next step."""
        fresh = {p for reduction in sent for p in reduction.unchanged()}
        facts = [(p.grad is not None, p not in fresh, self._last_touched(p)) for p in parameters]
        agreed = torch.tensor(facts, device=parameters[0].device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX, averaging.group())
        rows = {p: row for p, row in zip(parameters, agreed.tolist()) if row[0]}  # waits for the device
        stale = [p for p, row in rows.items() if row[1]]
        resent = [Reduction(batch, averaging) for batch in batches(stale)]
        good = set(rows).difference(stale)
        for reduction in sent:
            reduction.deliver(good)
        for reduction in resent:
            reduction.deliver(set(reduction.parameters))

        planned = {p for reduction in sent for p in reduction.parameters}
        self._edited.update(p for p in stale if p in planned and rows[p][2] <= self._due[p])
        self._due.update({p: AFTER_BACKWARD if p in self._edited else row[2] for p, row in rows.items()})
        self._hook(parameters)
        by_interval = groupby(sorted(rows, key=self._due.__getitem__), self._due.__getitem__)
        return [Bucket(due, batch, averaging) for due, alike in by_interval for batch in batches(alike)]

    def _last_touched(self, parameter: Tensor) -> int:
        return self._touched.get(parameter, 0) if parameter in self._hooked else AFTER_BACKWARD

    def _hook(self, parameters: list[Tensor]) -> None:
        reference = weakref.ref(self)  # a wrapper that is dropped stops sending

        def touched(parameter: Tensor) -> None:
            if reducer := reference():
                reducer._touch(parameter)

        for parameter in set(parameters) - self._hooked:
            if parameter.requires_grad:
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(touched).remove)
                self._hooked.add(parameter)

    def _touch(self, parameter: Tensor) -> None:
        self._touched[parameter] = self._now
        self._await_end_of_backward()
        # Gradients mostly arrive in a bucket's order, so its last one is the first to ask for.
        while self._waiting and all(
            self._touched.get(p, -1) >= self._waiting[0].due for p in reversed(self._waiting[0].parameters)
        ):
            self._send_next()

    def _send_due(self) -> None:
        while self._waiting and self._waiting[0].due <= self._now:
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._waiting.popleft()
        self._sent.append(Reduction(bucket.parameters, bucket.averaging, early=True))

    def _await_end_of_backward(self) -> None:
        if current() not in self._in_backward:
            self._in_backward.add(current())
            at_end_of_backward(self.end_of_backward)  # as DDP and FSDP2 do

    def end_of_backward(self) -> None:
        self._in_backward.discard(current())
        self._send_due()  # before any collective of the program's own
        if self._after_backward:
            self._after_backward(self)


def tick_at_exchanges(layer: RoutedExperts, run: Run, x: Tensor, scores: Tensor) -> Tensor:
    if not torch.is_grad_enabled() or layer not in _LISTENERS:
        return run(x, scores)
    _tick(layer, False)
    output = run(x, scores)
    if output.requires_grad:
        output.register_hook(partial(_tick, layer, True))
    return output


def tick_before_gate(layer: RoutedExperts) -> None:
    """Some gates communicate too, and checkpointing runs them in the middle of backward."""
    if torch.is_grad_enabled():
        _tick(layer, False)


def _tick(layer: RoutedExperts, backward: bool, _gradient: Tensor | None = None) -> None:
    for reducer in _LISTENERS.get(layer, ()):
        reducer.tick(backward)
