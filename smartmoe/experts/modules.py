"""Experts that are the user's own modules. Autograd differentiates them, one batch at a time."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from smartmoe.experts.activations import KNOWN, Activation
from smartmoe.experts.anatomy import anatomy_of
from smartmoe.experts.interface import Experts, Grads, RowGrads, Tape, Weights
from smartmoe.experts.mixing import watching_rows
from smartmoe.experts.mlp import stacked_mlps
from smartmoe.experts.slots import Slots
from smartmoe.experts.stand_ins import StandIns
from smartmoe.experts.sums import add_rows, strips, sum_rows
from smartmoe.trace.unobserved import unobserved

Fused = Callable[[Tensor, Tensor], Tensor]


class Entry(torch.autograd.Function):
    """Starts a graph at `rows`. A leaf would do, but its graph would keep it alive through checkpointing."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, arrived: list[Tensor]) -> Tensor:
        ctx.mark_dirty(rows)
        ctx.arrived = arrived
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.arrived.append(grad)
        return None, None, None


class Graph(NamedTuple):
    anchor: Tensor
    arrived: list[Tensor]  # where backward leaves the rows' gradient
    output: GradientEdge | None
    leaves: list[Tensor]
    width: int


def refuse_strangers(output: Tensor, known: Sequence[Tensor]) -> None:
    """A gradient for any other leaf would be lost without a word."""
    ours, seen, pending = {id(leaf) for leaf in known}, set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in ours:
            raise ValueError(
                f"an expert uses a tensor of shape {list(leaf.shape)} that needs a gradient but is not one of its "
                "parameters: register it on the expert, pass it in with the input, or detach it"
            )
        pending += [parent for parent, _ in node.next_functions]


class Differentiated(Experts):
    """The part common to experts whose backward is autograd's."""

    def __init__(
        self, modules: Sequence[nn.Module], count: int, dtype: torch.dtype, outputs: dict[Hashable, Any]
    ) -> None:
        self.modules, self.stand_ins = modules, StandIns(modules)
        self.parameters, self.count, self.dtype, self.outputs = self.stand_ins.parameters, count, dtype, outputs
        self.scaled = len(self.parameters)  # the leading ones that belong to experts

    @abstractmethod
    def apply(self, rows: Tensor, counts: list[int]) -> Tensor:
        """The experts' outputs for rows grouped by expert."""

    def checked(self, weights: Weights, rows: Tensor, counts: list[int]) -> Tensor:
        with self.stand_ins.using(weights):
            output = self.apply(rows, counts)
        if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != len(rows):
            got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"experts must return one row for each of their {len(rows)} rows, but returned {got}")
        return output

    def weights(self) -> list[Tensor]:
        return list(self.parameters)

    def signature(self) -> Hashable:
        return "modules"

    def output(self, x: Tensor) -> tuple[int, torch.dtype] | None:
        """The call that tells the output's shape also settles `row_wise` and `mixes_rows`."""
        if not self.count:
            return None
        modes = torch.is_autocast_enabled(x.device.type), *(part.training for part in self.stand_ins.parts)
        key = x.shape[1], x.dtype, x.device, modes, *map(id, self.parameters[:1])
        if (found := self.outputs.get(key)) is None:
            found = self._try_without_rows(x)
            self.outputs.clear()
            self.outputs[key] = found
        width, dtype, self.mixes_rows = found
        self.row_wise = self.row_wise and not self.mixes_rows
        return width, dtype

    def _try_without_rows(self, x: Tensor) -> tuple[int, torch.dtype, bool]:
        gpus = [] if x.device.type == "cpu" else [x.device]
        try:
            # A recomputed forward skips this, and must still draw the same random numbers and run the same operators.
            with unobserved(), torch.no_grad(), torch.random.fork_rng(gpus, device_type=x.device.type):
                weights = [weight.detach() for weight in self.parameters]
                with watching_rows(self.stand_ins.parts) as detector:
                    output = self.checked(weights, x[:0], [0] * self.count)
        except RuntimeError as error:
            raise ValueError(f"the experts cannot take rows of width {x.shape[1]}, {x.dtype}: {error}") from error
        return output.shape[1], output.dtype, detector.mixes

    def forward(
        self, weights: Weights, x: Tensor, slots: Slots, onto: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tape]:
        tape = Tape(slots)
        index = slots.rows[: sum(slots.counts)]
        rows = x.index_select(0, index)
        output = self._record(rows, tape) if keep else self.checked(weights, rows, slots.counts)
        output, scores = output.to(torch.promote_types(output.dtype, x.dtype)), slots.scores[: len(index)]
        return sum_rows(len(x), index, output, scores) if onto is None else add_rows(onto, index, output, scores), tape

    @cached_property
    def _leaves(self) -> list[Tensor]:
        """Stand-ins that sum the batches' gradients, so that the parameters' own hooks fire only once."""
        return [weight.detach().requires_grad_(weight.requires_grad) for weight in self.parameters]

    def _record(self, rows: Tensor, tape: Tape) -> Tensor:
        saved = tape.tensors  # the hooks must not refer to the tape, which refers to their graph

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        leaves, anchor, arrived = self._leaves, rows.new_empty(0).requires_grad_(), list[Tensor]()
        with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
            output = self.checked(leaves, Entry.apply(rows, anchor, arrived), tape.slots.counts)
        refuse_strangers(output, [anchor, *leaves])
        end = get_gradient_edge(output) if output.requires_grad else None
        tape.notes = Graph(anchor, arrived, end, leaves, rows.shape[1])
        saved.append(output.detach())
        return saved[-1]

    def input_grad(
        self, weights: Weights, tape: Tape, grad: Tensor, onto: RowGrads | None, out: RowGrads | None = None
    ) -> RowGrads:
        slots, graph, output = tape.slots, tape.notes, tape.tensors[-1]
        index, scores = slots.rows[: len(output)], slots.scores[: len(output)]
        upstream = grad.index_select(0, index).to(torch.promote_types(grad.dtype, output.dtype))
        score_grad = torch.zeros_like(slots.scores)
        for its_grad, strip, its_scores, its_score_grad in strips(upstream, output, scores, score_grad[: len(output)]):
            wide_grad = its_grad.to(scores.dtype)
            its_score_grad.copy_((wide_grad * strip).sum(1))
            its_grad.copy_(wide_grad.mul_(its_scores[:, None]))
        if graph.output is not None:
            torch.autograd.backward(
                [graph.output],
                [upstream.to(output.dtype)],
                retain_graph=True,  # it holds no tensors, and the caller's graph may be retained
                inputs=[graph.anchor, *(leaf for leaf in graph.leaves if leaf.requires_grad)],
            )
        tape.tensors.clear()
        index, rows = (index, graph.arrived.pop()) if graph.arrived else (index[:0], grad.new_empty(0, graph.width))
        x_grad = sum_rows(len(grad), index, rows) if onto is None else add_rows(onto[0], index, rows)
        return x_grad, slots.spread(score_grad, onto[1] if onto else None)

    def weight_grad(self, weights: Weights, tapes: Sequence[Tape], wanted: Sequence[bool], scale: float) -> Grads:
        grads: Grads = []
        unscaled = []
        leaves = tapes[0].notes.leaves if tapes else self._leaves
        for index, (weight, leaf, is_wanted) in enumerate(zip(weights, leaves, wanted)):
            grad, leaf.grad = leaf.grad, None
            if is_wanted and index % len(self.parameters) < self.scaled:  # borrowed weights repeat the pattern
                if grad is None:
                    grad = torch.zeros_like(weight)
                else:
                    unscaled.append(grad)
            grads.append(grad if is_wanted else None)
        if unscaled and scale != 1:
            torch._foreach_mul_(unscaled, scale)
        return grads

    def stand_in(self, x: Tensor) -> tuple[Experts, Weights]:
        each = sum(parameter.numel() for parameter in self.parameters[: self.scaled]) // max(1, self.count)
        weight = x.new_zeros(min(1, self.count), max(1, each // (2 * x.shape[1])), x.shape[1])
        weights = [weight, weight.view(len(weight), *weight.mT.shape[1:])]
        return stacked_mlps(weights, Activation(F.gelu, False, KNOWN["gelu"]), x.dtype), weights

    def interchangeable(self) -> Hashable | None:
        return None

    def stack(self, weights: Weights, experts: Sequence[int]) -> list[Tensor]:
        each = len(self.parameters) // self.count
        if not experts:
            return [parameter.new_empty(0, *parameter.shape) for parameter in self.parameters[:each]]
        return [torch.stack([weights[expert * each + kind] for expert in experts]) for kind in range(each)]

    def unstack(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        return [weight for weights in zip(*stacks) for weight in weights]

    def add_stacks(self, grads: Grads, experts: Sequence[int], stacks: Sequence[Tensor]) -> None:
        for kind, stack in enumerate(stacks):
            for expert, part in zip(experts, stack):
                if (grad := grads[expert * len(stacks) + kind]) is not None:
                    grad += part


@cache
def takes_count(kind: type[nn.Module]) -> bool:
    """Whether a module's forward is `(x, count)` rather than `(x)`."""
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    extra = [p for p in inspect.signature(kind.forward).parameters.values() if p.kind in positional][2:]
    return bool(extra) and (extra[0].default is inspect.Parameter.empty or "count" in extra[0].name)


def call_expert(expert: nn.Module, rows: Tensor) -> Tensor:
    kind: Any = type(expert)
    return expert(rows, torch.tensor([len(rows)], device="cpu")) if takes_count(kind) else expert(rows)


class Modules(Differentiated):
    """One module for each expert. As in FastMoE, it is called even with no rows."""

    def __init__(self, modules: Sequence[nn.Module], dtype: torch.dtype, outputs: dict[Hashable, Any]) -> None:
        super().__init__(modules, len(modules), dtype, outputs)

    def apply(self, rows: Tensor, counts: list[int]) -> Tensor:
        # An expert may work in place, which autograd forbids on split()'s views. It is safe, as nobody reads `rows`.
        parts = rows.unsafe_split_with_sizes(counts)
        return torch.cat(list(map(call_expert, self.modules, parts)))

    def forward(
        self, weights: Weights, x: Tensor, slots: Slots, onto: Tensor | None, keep: bool
    ) -> tuple[Tensor, Tape]:
        if not weights or weights[0] is self.parameters[0]:
            return super().forward(weights, x, slots, onto, keep)
        shadows = Modules(self._rebuilt(weights), self.dtype, self.outputs)
        return shadows.forward(shadows.parameters, x, slots, onto, keep)

    def _rebuilt(self, borrowed: Weights) -> list[nn.Module]:
        """Shadows get modules of their own, since an expert that checkpoints reads its module again in backward."""
        model, remaining = self.modules[0], iter(borrowed)
        return [
            deepcopy(model, {id(p): nn.Parameter(next(remaining), p.requires_grad) for p in model.parameters()})
            for _ in range(len(borrowed) * self.count // len(self.parameters))
        ]

    def interchangeable(self) -> Hashable | None:
        return anatomy_of(self.modules)


class FusedModule(Differentiated):
    """All local experts in one `function(rows, counts)`, which reads the parameters of `experts` and of its `owner`."""

    def __init__(
        self,
        function: Fused,
        experts: nn.Module | None,
        owner: nn.Module,
        count: int,
        dtype: torch.dtype,
        outputs: dict[Hashable, Any],
        row_wise: bool,
    ) -> None:
        super().__init__([owner] if experts is None else [experts, owner], count, dtype, outputs)
        self.function, self.row_wise = function, row_wise
        self.scaled = 0 if experts is None else len(list(experts.parameters()))

    def apply(self, rows: Tensor, counts: list[int]) -> Tensor:
        return self.function(rows, torch.tensor(counts, dtype=torch.int64, device="cpu"))
