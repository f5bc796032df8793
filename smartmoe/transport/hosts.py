"""Lets the CPUs of a group of GPU ranks check that all are about to run the same backward.

NCCL pairs transfers by their order alone, so the check must come first. It cannot travel between the GPUs, because
reading it would make the host wait for all the kernels that it has queued.
"""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from smartmoe.groups import timeout_of
from smartmoe.transport.interface import TransportError

CONNECT_TIMEOUT = timedelta(seconds=60)
NO_MATCH = -1
TAGS = 1 << 31


def open_gloo(group: dist.ProcessGroup, name: str) -> Any:
    """A second connection between the group's ranks, which all call this with the same new `name`."""
    store = dist.PrefixStore(f"smartmoe/{name}", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), CONNECT_TIMEOUT)


class Hosts:
    """It has a gloo connection of its own, since the program's group may have only NCCL. Building one is collective.

    In round r a rank tells the one 2^r places on what it has heard so far, so that all know after log2(ranks) rounds.
    A message's tag is the group's step, so one that nobody asks for is never read.
    """

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        rank, size, self.timeout = group.rank(), group.size(), timeout_of(group)
        self.gloo = open_gloo(group, name)
        distances = [1 << power for power in range((size - 1).bit_length())]
        self.rounds = [((rank + distance) % size, (rank - distance) % size) for distance in distances]
        self._unread: tuple[int, list[dist.Work]] = -1, []  # gloo withdraws a message when its handle is dropped

    def all_have(self, number: int, step: int) -> bool:
        """Whether every rank passes this `number` at this `step`. All who ask get the same answer."""
        sends = []
        with _disable_current_modes():  # even one that plays the device: these tensors are the host's
            heard = torch.empty(1, dtype=torch.int64, device="cpu")
            try:
                for target, peer in self.rounds:
                    receive = self.gloo.recv([heard], peer, step % TAGS)
                    sends.append((target, self.gloo.send([_word(number)], target, step % TAGS)))
                    receive.wait(self.timeout)
                    number = number if heard.item() == number else NO_MATCH
                if number == NO_MATCH:
                    self._unread = step, [send for _, send in sends]
                    return False
                for peer, send in sends:  # noqa: B007 (for the error below)
                    send.wait(self.timeout)
            except RuntimeError as error:
                problem = "did not finish within the group's timeout" if "Timed out" in str(error) else "failed"
                raise TransportError(f"the hosts' agreement {problem}; no word from rank {peer}") from error
        return True

    def decline(self, step: int) -> None:
        """Tell any rank that asks that this one runs no backward at `step`. It does not wait."""
        if self._unread[0] < step:
            with suppress(RuntimeError):  # the rank's own wait will report a lost peer
                self._unread = step, [self.gloo.send([_word(NO_MATCH)], to, step % TAGS) for to, _ in self.rounds]


def _word(value: int) -> Tensor:
    return torch.tensor([value], device="cpu")
