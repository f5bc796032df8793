"""What the pipeline asks of experts.

Every method takes the weights as an argument, so the same object also computes with weights borrowed from other ranks.
All of them run with autograd off.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from smartmoe.experts.slots import Slots

Weights = Sequence[Tensor]
Grads = list[Tensor | None]
RowGrads = Sequence[Tensor]  # the gradients of a batch's rows `[R, d]` and of their scores `[R, k]`


@dataclass
class Tape:
    """What one batch's forward leaves for its backward.

    The pipeline takes `tensors` away in between and has autograd keep them, so that checkpointing and offloading work.
    `input_grad` may empty or refill the list, for `weight_grad` to read.
    """

    slots: Slots
    tensors: list[Tensor] = field(default_factory=list)
    notes: Any = None


class Experts(ABC):
    parameters: Weights
    count: int  # of local experts
    dtype: torch.dtype  # of the rows that they take
    row_wise = True  # or else all rows must come in one batch
    mixes_rows = False  # known to, so that not even `max_rows` may split the batch
    defers_weight_grad = False
    grad_factor: float = 1  # on the weights' gradients, for a framework that averages them in its own way
    adapters: tuple[str, ...] = ()  # the names of those that are folded into the weights, on which ranks must agree

    @abstractmethod
    def weights(self) -> list[Tensor]:
        """The tensors that autograd differentiates."""

    @abstractmethod
    def signature(self) -> Hashable:
        """What must be equal on all ranks, in a form that reads well in an error."""

    @abstractmethod
    def output(self, x: Tensor) -> tuple[int, torch.dtype] | None:
        """The width and dtype of the output, if this rank can tell. Raises if the experts cannot take such rows."""

    @abstractmethod
    def forward(
        self, weights: Weights, x: Tensor, slots: Slots, onto: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tape]:
        """Each row's sum of its experts' outputs times their scores, added `onto` a wide tensor if there is one.

        The rows of `x` may be strided. Without `keep` there will be no backward.
        """

    def prepare_backward(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> None:  # noqa: B027
        """Called before these batches' `input_grad`, with what `weight_grad` will be given after it."""

    @abstractmethod
    def input_grad(
        self, weights: Weights, tape: Tape, grad: Tensor, onto: RowGrads | None, out: RowGrads | None = None
    ) -> RowGrads:
        """Added `onto` wide tensors if there are any. Otherwise they may go to `out`, which is then returned."""

    @abstractmethod
    def weight_grad(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> Grads:
        """The `wanted` weights' gradients over all batches, times `scale`. An idle expert's are zero."""

    @abstractmethod
    def stand_in(self, x: Tensor) -> tuple["Experts", Weights]:
        """Experts that cost what these do and have no side effects, to be timed."""

    # Shadowing. A stack holds one kind of weight for several experts: [m, ...].

    @abstractmethod
    def interchangeable(self) -> Hashable | None:
        """Equal on all ranks if any rank can compute any expert from its weights alone; None if it cannot."""

    @abstractmethod
    def stack(self, weights: Weights, experts: Sequence[int]) -> list[Tensor]:
        """Stacks of some experts' weights, or of their gradients."""

    @abstractmethod
    def unstack(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        """The weights of the experts in `stacks`."""

    @abstractmethod
    def add_stacks(self, grads: Grads, experts: Sequence[int], stacks: Sequence[Tensor]) -> None:
        """Add stacked gradients to those of `experts`, which may repeat."""
