"""One all-reduce of several parameters' gradients. It works on a copy, so it may start early and be thrown away."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 25 << 20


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
    """Starts when it is made. A missing gradient counts as zero, so all ranks send the same size."""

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
