"""Counting, padding and capacities for gates. Nothing here reads a device tensor on the host."""

import math
from typing import Any

import torch
from torch import Tensor

from smartmoe.gates.context import gather_demand, padding_of


def limit_by_capacity(
    topk_idx: Tensor, num_expert: int, world_size: int, capacity: Tensor | int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Let each of this rank's experts take `capacity` slots from all senders together. Every rank must call it.

    Returns the slots kept for each global expert [E], those kept for each local expert by sender [W * n], and the
    ids with -1 for drops. Lower ranks go first, then earlier columns, then earlier tokens. A rank that passes `None`
    takes the largest capacity of the others. Padding is dropped, and takes no capacity.
    """
    topk_idx = without(padding_of(topk_idx), topk_idx, -1)
    sent, received = share_capacity(count(topk_idx, num_expert * world_size), world_size, capacity)
    return sent, received, keep_first(topk_idx, sent)


def share_capacity(wanted: Tensor, world_size: int, capacity: Tensor | int | None) -> tuple[Tensor, Tensor]:
    """The two counts of `limit_by_capacity`, from the slots `wanted` at each expert."""
    demand, capacities, me = gather_demand(wanted, world_size, capacity)
    granted = grant(demand.view(world_size, world_size, -1), capacities[:, None])  # [sender, owner, local expert]
    return granted[me].flatten(), granted[:, me].flatten()


def grant(demand: Tensor, capacity: Tensor) -> Tensor:
    """Serve the rows of `demand` in turn while the `capacity` lasts."""
    ahead = demand.cumsum(0) - demand
    return torch.minimum(demand, (capacity - ahead).clamp(min=0))


def keep_first(ids: Tensor, quota: Tensor) -> Tensor:
    """Drop all but the first `quota[e]` slots of each expert e, going through `ids` column by column."""
    columns = ids.transpose(0, -1)
    queue = columns.flatten().long()
    over = queue_places(queue) >= quota[queue]
    return ids.masked_fill(over.view(columns.shape).transpose(0, -1), -1)


def queue_places(ids: Tensor) -> Tensor:
    """How many equal entries come before each of the flat `ids`."""
    ordered, order = ids.sort(stable=True)
    places = torch.arange(len(ids), device=ids.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter(0, order, places)


def count(ids: Tensor, size: int) -> Tensor:
    """How often each of 0 .. size - 1 occurs; -1 is not counted."""
    shifted = ids.flatten().long() + 1
    return shifted.new_zeros(size + 1).scatter_add(0, shifted, torch.ones_like(shifted))[1:]


def precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without(padding: Tensor | None, values: Tensor, filler: float = 0) -> Tensor:
    """`values [S, ...]` with `filler` in the rows of padding."""
    return values if padding is None else values.masked_fill(padding.view(-1, *[1] * (values.ndim - 1)), filler)


def real_tokens(padding: Tensor | None, tokens: Tensor) -> Any:
    """How many are not padding: a number, or a float64 tensor, with which arithmetic rounds just the same."""
    return len(tokens) if padding is None else (~padding).sum(dtype=torch.float64)


def round_up(slots: Tensor | float) -> Any:
    return slots.ceil().long() if isinstance(slots, Tensor) else math.ceil(slots)


def at_least_one(number: Tensor | int) -> Any:
    return number.clamp(min=1) if isinstance(number, Tensor) else max(number, 1)


def unless_idle(capacity: Tensor | int) -> Tensor | int | None:
    """A capacity that follows from the number of tokens, as `gather_demand` takes it."""
    return capacity.where(capacity > 0, -1) if isinstance(capacity, Tensor) else capacity or None


def first_choice_loss(logits: Tensor, first: Tensor, num_expert: int, padding: Tensor | None) -> Tensor:
    """GShard's loss: n^2 times the mean over experts of (share of first choices) * (mean probability)."""
    mass = without(padding, precise(logits).softmax(-1)).sum(0)
    product = count(without(padding, first, -1), logits.shape[1]) * mass
    return (product.mean() * (num_expert / at_least_one(real_tokens(padding, logits))) ** 2).to(mass.dtype)


def check_top_k(top_k: int, experts: int) -> int:
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k is {top_k}, but must be from 1 to the {experts} experts that a token can choose from")
    return top_k


def require_top_k(gate: type, top_k: int, supported: int) -> int:
    if top_k != supported:
        raise ValueError(f"{gate.__name__} needs top_k={supported}, not {top_k}")
    return top_k


def check_capacity(capacity: tuple[float, float]) -> tuple[float, float]:
    if isinstance(capacity, int | float) or len(capacity) != 2 or not all(0 < c < math.inf for c in capacity):
        raise ValueError(f"capacity must be two positive factors, for training and for eval, not {capacity!r}")
    return capacity
