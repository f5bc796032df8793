"""Ranks that hold the same tokens, as under tensor parallelism, each route one share of them.

Between `take` and `join`, gradients are as many times larger as there are ranks. Each rank's share then counts like a
whole batch, so the usual mean over all ranks is right for the gate, the experts and the shared experts alike.
"""

import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smartmoe.dispatch.same_tokens import request_checksum
from smartmoe.layers.nested import Nest, describe, leaves
from smartmoe.transport.connection import GroupLock
from smartmoe.transport.waiting import waiting_for_ranks

_LOCKS: "weakref.WeakKeyDictionary[dist.ProcessGroup, GroupLock]" = weakref.WeakKeyDictionary()


def lock_of(group: dist.ProcessGroup) -> GroupLock:
    """One thread at a time goes from `agree` to `join`."""
    return _LOCKS.setdefault(group, GroupLock())


@waiting_for_ranks("an MoE layer with a slice_group")
def agree(tokens: Nest, group: dist.ProcessGroup, device: torch.device) -> None:
    """Raise on all ranks of the group unless their inputs have one shape and dtype, and belong to one request."""
    form = describe(tokens)
    request = next((request_checksum(part) for part in leaves(tokens) if isinstance(part, Tensor)), 0)
    words = torch.empty(group.size(), 1, dtype=torch.int64, device=device)
    dist.all_gather(list(words), words.new_full((1,), request << 32 | zlib.crc32(form.encode())), group)
    requests, forms = zip(*(divmod(word, 1 << 32) for (word,) in words.tolist()))  # host sync
    if len(set(forms)) > 1:
        raise ValueError(f"the ranks of slice_group must pass the same input, but differ; this one has {form}")
    if len(set(requests) - {0}) > 1:
        raise ValueError("the ranks of slice_group must pass the same input, but their threads brought different ones")


def take(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Take.apply(whole, group)


def join(share: Tensor, rows: int, group: dist.ProcessGroup) -> Tensor:
    return _Join.apply(share, rows, group)


def _share(whole: Tensor, group: dist.ProcessGroup) -> Tensor:
    size = -(-len(whole) // group.size())
    return whole[group.rank() * size : (group.rank() + 1) * size]


def _whole(share: Tensor, rows: int, group: dist.ProcessGroup) -> Tensor:
    size = -(-rows // group.size())
    whole = share.new_empty(group.size() * size, *share.shape[1:])
    if size:
        padded = torch.cat([share, share.new_zeros(size - len(share), *share.shape[1:])])
        dist.all_gather(list(whole.split(size)), padded, group)
    return whole.resize_(rows, *share.shape[1:])  # not a view, which autograd would forbid changing in place


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.rows, ctx.group = len(whole), group
        return _share(whole, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _whole(grad / ctx.group.size(), ctx.rows, ctx.group), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, rows: int, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _whole(share, rows, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _share(grad, ctx.group) * ctx.group.size(), None, None
