"""SWIPE (Ma et al., 2022): every rank gets the same load, and nothing is dropped."""

import torch
from torch import Tensor

from smartmoe.gates.context import gather_demand, padding_of
from smartmoe.gates.naive_gate import NaiveGate
from smartmoe.gates.utils import count, grant, queue_places, real_tokens, round_up, unless_idle, without


class SwipeGate(NaiveGate):
    """In training a rank accepts as many slots as it sends, and the excess moves to other ranks. It communicates."""

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        logits = self.gate(inp)
        ids = logits.topk(self.top_k).indices
        if self.training:
            padding = padding_of(inp)
            choices, slots = without(padding, ids, -1).unbind(1), round_up(real_tokens(padding, inp) * self.top_k)
            wanted = torch.cat([self._by_rank(choice) for choice in choices])
            table, free, me = gather_demand(wanted, self.world_size, unless_idle(slots))
            columns = []
            for slot, (choice, demand) in enumerate(zip(choices, table.chunk(self.top_k, 1))):
                moved, free = self._swipe(choice, demand, free, me, slot % self.num_expert)
                columns.append(moved)
            ids = torch.stack(columns, 1) if padding is None else ids.where(padding, torch.stack(columns, 1))
        return ids, logits.gather(1, ids).softmax(-1)

    def swipe_once(self, idx: Tensor, capacity: Tensor | int, bias: int) -> tuple[Tensor, Tensor]:
        """Move what exceeds each rank's `capacity` to local expert `bias` elsewhere. Also returns what is left."""
        demand, free, me = gather_demand(self._by_rank(idx), self.world_size, capacity)
        moved, free = self._swipe(idx, demand, free, me, bias)
        return moved, free[me]

    def _by_rank(self, ids: Tensor) -> Tensor:
        return count(ids // self.num_expert, self.world_size)

    def _swipe(self, ids: Tensor, demand: Tensor, free: Tensor, me: int, local: int) -> tuple[Tensor, Tensor]:
        """`ids` [S], `demand` [sender, owner], `free` [owner]."""
        granted, owners = grant(demand, free), ids // self.num_expert
        refused = (demand - granted).sum(1)
        free = free - granted.sum(0)
        over = (ids >= 0) & (queue_places(owners) >= granted[me][owners])
        # The refused slots of all senders form one queue, which fills the ranks' remaining capacity in order.
        places = refused[:me].sum() + over.cumsum(0) - 1
        takers = torch.searchsorted(free.cumsum(0), places, right=True)
        moved = torch.where(takers < self.world_size, takers * self.num_expert + local, -1)
        return torch.where(over, moved, ids), free - grant(free, refused.sum())
