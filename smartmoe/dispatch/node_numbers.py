"""Make the graphs that micro-batches leave to a later backward look as if the caller's thread had built them.

Of the nodes that are ready, autograd runs the one with the highest number, and each thread counts its own. A backward
through several threads' graphs would take them in another order on each rank, or have two inside one FSDP2 unit.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import _get_sequence_nr as next_number
from torch.utils._pytree import tree_leaves

from smartmoe.dispatch.inner_graph import ANCHOR
from smartmoe.dispatch.micro_batch import Switch, current
from smartmoe.trace.unobserved import unobserved


class NodeNumbers(Switch):
    """It finds a graph through what `micro_step` returns, and through the tensors that `kept()` has gained."""

    def __init__(self, micro_step: Callable[[Any], Any], kept: Callable[[], list[Tensor]]) -> None:
        self._micro_step, self.kept = micro_step, kept
        self.free = next_number()  # in the caller's thread

    def micro_step(self, item: Any) -> Any:
        first, older = next_number(), set(self.kept())
        result = self._micro_step(item)
        if (micro_batch := current()) and micro_batch.in_forward:  # it has run no backward
            returned = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            self._renumber({*returned, *self.kept()} - older, range(first, next_number()))
        return result

    def _renumber(self, roots: set[Tensor], numbers: range) -> None:
        seen, pending = set(), list[Any](root.grad_fn for root in roots)
        while pending:
            if (node := pending.pop()) is not None and node not in seen and node._sequence_nr() in numbers:
                seen.add(node)
                node._set_sequence_nr(self.free + numbers.index(node._sequence_nr()))
                pending += [parent for parent, _ in node.next_functions]
        self.free += len(numbers) if seen else 0

    @contextmanager
    def around_all(self) -> Iterator[None]:
        yield
        if next_number() < self.free:
            with unobserved(), torch.inference_mode(False), torch.enable_grad():
                for _ in range(next_number(), self.free):
                    ANCHOR.view(0)  # a thread's count cannot be set, and each new node adds one
