"""Tensors that FSDP2 may have sharded."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the slow import."""
    return hasattr(tensor, "device_mesh")


def is_fsdp_unit(module: object) -> bool:
    """Whether `fully_shard` was applied to it, without the slow import."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def has_shards(module: nn.Module) -> bool:
    return any(is_fsdp_unit(part) for part in module.modules()) or any(is_sharded(p) for p in module.parameters())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP2 may have sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def sharded_like(like: Any, part: Tensor) -> Tensor:
    """The tensor that is sharded as `like` is, if at all, and of which this rank holds `part`."""
    if not is_sharded(like):
        return part
    return like.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


@contextmanager
def edited_whole(tensor: Any) -> Iterator[Tensor]:
    """Yield all of `tensor`, to be changed in place, alike on all ranks that hold a shard of it."""
    if not is_sharded(tensor):
        yield tensor
        return
    from torch.distributed.tensor import distribute_tensor  # slow to import

    whole = tensor.full_tensor()
    yield whole
    tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))
