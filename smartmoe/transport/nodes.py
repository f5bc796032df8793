"""Which node holds which rank."""

from collections.abc import Collection, Hashable

import numpy as np


class Nodes:
    """Ranks with equal labels share a node."""

    def __init__(self, labels: Collection[Hashable]) -> None:
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        self.of_rank = np.array([numbers[label] for label in labels])
        self.members = [np.flatnonzero(self.of_rank == node) for node in range(len(numbers))]
        self.sizes = np.bincount(self.of_rank)
        self.membership = (self.of_rank[:, None] == np.arange(len(numbers))).astype(float)  # [W, nodes]
        local_rank = np.empty_like(self.of_rank)
        for members in self.members:
            local_rank[members] = np.arange(len(members))
        # [W, nodes] the rank through which each sender reaches each node; for its own node that is itself
        self.gateway = np.stack([members[local_rank % len(members)] for members in self.members], axis=1)
        self.near_pairs = np.nonzero(self.of_rank[:, None] == self.of_rank)  # senders and receivers in one node

    def __len__(self) -> int:
        return len(self.members)

    def beside(self, rank: int) -> list[int]:
        """The ranks of the node that holds `rank`, itself included."""
        return self.members[self.of_rank[rank]].tolist()

    @property
    def hierarchical(self) -> bool:
        """Whether there are links both inside and between nodes."""
        return 1 < len(self) < len(self.of_rank)
