"""Small seeded inputs on which a kernel is compared with its reference."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from smartmoe.experts.slots import Slots

EXPERTS = 5
IDLE_AND_HOT = 1, 1, 1, 1, 1, 1, 3, EXPERTS  # the first, third and last expert get no slots, and some choices no expert


class Samples:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.device, dtype or self.dtype)

    def coarse(self, *shape: int) -> Tensor:
        """Values that TF32 holds exactly, so that a product does not depend on whether the user has allowed it."""
        return self.normal(*shape, dtype=torch.bfloat16).to(self.dtype)

    def strided(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Rows that lie apart, as in a wire buffer."""
        return self.normal(rows, width + 16, dtype=dtype)[:, :width]

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu").to(self.device)

    def shifts(self) -> Tensor:
        return torch.arange(0, 3 * EXPERTS, 3, dtype=torch.int32, device=self.device)

    def slots(self, rows: int, top_k: int, among: tuple[int, ...] = IDLE_AND_HOT) -> Slots:
        choices = torch.tensor(among, device=self.device)[self.integers(0, len(among), rows, top_k)]
        counts = [int((choices == expert).sum()) for expert in range(EXPERTS)]
        return Slots.sort(choices, self.normal(rows, top_k, dtype=torch.float32), EXPERTS, counts)


def gemm_trials(samples: Samples) -> Iterator[tuple[Any, ...]]:
    for rows, terms, width in (150, 320, 192), (150, 77, 35), (3, 64, 48):
        slots = samples.slots(rows, 2)
        for weight in samples.coarse(EXPERTS, width, terms).mT, samples.coarse(EXPERTS, terms, width):
            # float32 has a kernel only for counts that the host does not know.
            yield samples.coarse(len(slots), terms), weight, replace(slots, known_counts=None)


def weight_grad_trials(samples: Samples, among: tuple[int, ...] = IDLE_AND_HOT) -> Iterator[tuple[Any, ...]]:
    for rows, height, width in (150, 320, 192), (150, 77, 35), (40, 64, 8):
        slots = samples.slots(rows, 2, among)
        yield samples.normal(len(slots), height), samples.normal(len(slots), width), slots, 0.5
