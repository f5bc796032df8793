"""A loan of hot experts: their weights go to the ranks that need them, and their gradients come back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from smartmoe.dispatch.call import Call
from smartmoe.experts.interface import Grads, Weights
from smartmoe.planner.plan import Loan
from smartmoe.transport.wire import wire_format


class Shadows:
    """One direction of a loan. An expert is one row on the wire."""

    def __init__(self, call: Call, weights: Weights, loan: Loan, backward: bool) -> None:
        ep_group, experts = call.ep_group, call.experts
        assert ep_group is not None
        self.experts, self.weights, self.loan = experts, weights, loan
        self.format = wire_format(*((tuple(stack.shape[1:]), stack.dtype) for stack in experts.stack(weights, [])))
        sends, receives = reversed(loan.hop) if backward else loan.hop
        incoming = self.format.empty(sum(receives), ep_group.device)
        self.transfer = ep_group.prepare(
            "shadow gradients" if backward else "shadow weights", incoming, receives, sends
        )

    def lend(self) -> None:
        self.transfer.start(self.format.pack(*self.experts.stack(self.weights, self.loan.lent)))

    def borrow(self) -> list[Tensor]:
        return self.experts.unstack(self.format.unpack(self.transfer.wait()))

    def repay(self, grads: Sequence[Tensor | None], borrowed: Weights) -> None:
        filled = [torch.zeros_like(weight) if grad is None else grad for grad, weight in zip(grads, borrowed)]
        stacks = self.experts.stack(filled or self.weights, range(len(self.loan.borrowed)))
        self.transfer.start(self.format.pack(*stacks))

    def collect(self, grads: Grads) -> None:
        self.experts.add_stacks(grads, self.loan.lent, self.format.unpack(self.transfer.wait()))
