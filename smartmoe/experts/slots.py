"""Which rows of a batch go to which expert.

R rows, k choices per row, n experts, N slots. A slot is one pair of a row and an expert.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and scores for rows of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_sums(rows: int, width: int, like: Tensor) -> Tensor:
    return like.new_zeros(rows, width, dtype=wide(like.dtype))


def stable_order(keys: Tensor, bound: int) -> Tensor:
    """`keys.argsort(stable=True)` for a vector of keys in `range(bound)`. A radix sort is quick on narrow keys."""
    narrow = keys.to(torch.uint8 if bound <= 1 << 8 else torch.int16 if bound <= 1 << 15 else keys.dtype)
    if keys.is_cpu:  # torch's own sort compares, up to tens of thousands of keys
        return torch.from_numpy(narrow.numpy().argsort(kind="stable"))
    return narrow.argsort(stable=True)


@dataclass
class Slots:
    """A batch's slots, sorted by expert and then by row. The dispatcher sorts by chunk and rank in the same way.

    If the host does not know the counts, the R * k choices are all here, and those for no expert (n) come last.
    """

    experts: Tensor  # [N] the local expert of each slot
    places: Tensor  # [N] its place among the R * k choices
    scores: Tensor  # [N] at least float32
    height: int  # R
    top_k: int
    num_experts: int
    known_counts: list[int] | None
    first: int = 0  # the number that `by_row` gives to the first slot
    may_wait: bool = True  # whether the host may wait for the device to learn the counts

    @staticmethod
    def sort(experts: Tensor, scores: Tensor, num_experts: int, counts: Sequence[int] | None = None) -> "Slots":
        """Sort choices `[R, k]`, where `num_experts` stands for none. `counts` spares a GPU's host a wait."""
        (height, top_k), experts = experts.shape, experts.flatten()
        places = stable_order(experts, num_experts + 1)
        if counts is None and experts.is_cpu:
            counts = experts.bincount(minlength=num_experts).tolist()[:num_experts]
        if counts is not None:
            counts = list(counts)
            places = places[: sum(counts)]
        return Slots(experts.index_select(0, places), places, scores.take(places), height, top_k, num_experts, counts)

    def __len__(self) -> int:
        return self.places.shape[0]

    @cached_property
    def rows(self) -> Tensor:
        """`[N]` each slot's row."""
        return self.places // self.top_k

    @cached_property
    def by_row(self) -> Tensor:
        """`[R, k]` each choice's slot, counted from `first`. A number outside this batch's slots stands for none."""
        numbers = torch.arange(self.first, self.first + len(self), device=self.places.device)
        numbers.masked_fill_(self.experts == self.num_experts, -1)
        table = numbers.new_full((self.height * self.top_k,), -1)
        return table.scatter_(0, self.places.long(), numbers).view(self.height, self.top_k)

    @cached_property
    def ends(self) -> Tensor:
        """Where each expert's slots end: int32 `[n]`, on the device."""
        if self.known_counts is not None:
            ends = torch.tensor(list(accumulate(self.known_counts)), dtype=torch.int32, device="cpu")
            return ends.to(self.places.device, non_blocking=True)
        every = torch.arange(self.num_experts, device=self.experts.device)
        return torch.searchsorted(self.experts, every, right=True, out_int32=True)

    @property
    def counts(self) -> list[int]:
        """Slots per expert."""
        if self.known_counts is None:
            ends = self.ends.tolist()  # host sync
            self.known_counts = [end - start for start, end in zip([0, *ends], ends)]
        return self.known_counts

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Each expert that has slots, with their start and stop."""
        for expert, (count, end) in enumerate(zip(self.counts, accumulate(self.counts))):
            if count:
                yield expert, end - count, end

    def shifted(self, shifts: Tensor | None) -> Tensor | slice:
        """An index that moves each slot by its expert's entry of `shifts`, if there are any."""
        return slice(None) if shifts is None else shifts[self.experts] + torch.arange(len(self), device=shifts.device)

    def spread(self, per_slot: Tensor, onto: Tensor | None) -> Tensor:
        """`[R, k]` with each slot's value at its choice, and zeros or `onto` elsewhere."""
        per_choice = per_slot.new_zeros(self.height, self.top_k) if onto is None else onto
        per_choice.view(-1)[self.places] = per_slot
        return per_choice

    def part(self, start: int, stop: int) -> "Slots":
        """The slots from `start` to `stop`. At most two experts are cut, so GEMMs keep their size."""
        counts = [0] * self.num_experts
        for expert, first, last in self.runs():
            counts[expert] = max(0, min(last, stop) - max(first, start))
        columns = {name: getattr(self, name)[start:stop] for name in ("experts", "places", "scores")}
        part = replace(self, **columns, known_counts=counts, first=self.first + start)
        if "by_row" in vars(self):
            part.by_row = self.by_row
        return part
