"""GShard's gate with a dynamic capacity."""

from torch import Tensor

from smartmoe.gates.gshard_gate import GShardGate
from smartmoe.gates.utils import share_capacity, unless_idle


class DCGate(GShardGate):
    """All senders draw on one capacity at each expert, so the gate communicates."""

    def _quota(self, wanted: Tensor, slots: Tensor | int) -> Tensor:
        return share_capacity(wanted, self.world_size, unless_idle(slots))[0]
