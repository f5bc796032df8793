"""Which rank holds which expert."""

import zlib
from collections.abc import Sequence

import numpy as np


class Placement:
    """`order` lists the global expert ids rank by rank. The first `E % W` ranks hold one more than the others."""

    def __init__(self, order: Sequence[int], world_size: int) -> None:
        self.order = np.array(order, dtype=np.int64)
        self.num_experts, self.world_size = len(self.order), world_size
        if not np.array_equal(np.sort(self.order), np.arange(self.num_experts)):
            raise ValueError(f"a placement must list each of the experts 0 to {self.num_experts - 1} once")
        self.sizes = self.num_experts // world_size + (np.arange(world_size) < self.num_experts % world_size)
        self.starts = np.cumsum(self.sizes) - self.sizes
        position = np.argsort(self.order)
        self.holder = np.repeat(np.arange(world_size), self.sizes)[position]  # [E] each expert's rank
        self.local = position - self.starts[self.holder]  # [E] and its index there
        self.checksum = zlib.crc32(self.order.tobytes())

    @staticmethod
    def contiguous(num_experts: int, world_size: int) -> "Placement":
        return Placement(range(num_experts), world_size)

    @property
    def is_contiguous(self) -> bool:
        return bool((np.diff(self.order) == 1).all())

    def experts_of(self, rank: int) -> list[int]:
        """The global ids of a rank's experts, in their local order."""
        return self.order[self.starts[rank] : self.starts[rank] + self.sizes[rank]].tolist()
