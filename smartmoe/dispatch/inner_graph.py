"""An autograd graph that is built inside one of the operators of `custom_ops.py`, and walked inside another."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from smartmoe.dispatch.micro_batch import Switch

with torch.inference_mode(False):
    ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # gives a function a backward, whatever its other inputs


class Running(threading.local):
    graph: "InnerGraph | None" = None  # while it is built
    callbacks: list[Callable[[], None]] | None = None  # while one is walked
    muted_hooks: "Mapping[Tensor, Any]" = MappingProxyType({})  # of its parameters, meanwhile

    @contextmanager
    def setting(self, name: str, value: object) -> Iterator[None]:
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)


RUNNING = Running()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call it when the program's backward pass ends, which is later than the end of an inner graph's."""
    if RUNNING.callbacks is None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    else:
        RUNNING.callbacks.append(callback)


def enclosing_nodes() -> Iterator[Any]:
    """The nodes of the autograd functions whose forward is running, from the inside out. Torch has no way to ask."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("ctx",) and isinstance(ctx := frame.f_locals.get("ctx"), BackwardCFunction):
            yield ctx


class Input(torch.autograd.Function):
    """Starts a graph at a copy of `tensor`. A leaf would do, but its graph would keep it alive through a checkpoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor, arrived: list[Tensor]) -> Tensor:
        ctx.arrived = arrived
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        if RUNNING.callbacks is None:
            raise RuntimeError(
                "a tensor from inside a compiled MoE layer or gate got a gradient, which cannot reach the layers in "
                "front: give it to the gate's set_loss, or call the layer under torch.compiler.disable"
            )
        ctx.arrived.append(grad)
        return None, None, None


@dataclass
class Packed:
    """A saved tensor, in the form that the program's saved-tensor hooks gave it."""

    packed: Any
    unpack: Callable[[Any], Tensor]
    tensor: Tensor | None = None

    def take(self) -> Tensor:
        tensor, self.tensor = self.tensor, None
        return self.unpack(self.packed) if tensor is None else tensor


class InnerGraph:
    """Its backward returns the gradients of the inputs and of `parameters`, and accumulates those of other leaves."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.input_grads: list[list[Tensor]] = []
        self.outputs: list[GradientEdge | None] = []
        # What left the call another way, such as a gate's loss, and how to ask for the gradient that it has received.
        self.side_outputs: list[tuple[Tensor, Callable[[], Tensor | None]]] = []
        self.packed: list[weakref.ref[Packed]] = []

    def forward(self, function: Callable[..., list[Tensor]], inputs: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        """The function gets copies, since the compiler may put something else in the memory of the `inputs`."""
        with torch.enable_grad(), RUNNING.setting("graph", self), self._through_outer_hooks():
            outputs = function(*map(self._copy, inputs, wanted))
            self.outputs = [get_gradient_edge(output) if output.requires_grad else None for output in outputs]
        return [output.detach() for output in outputs]

    def _copy(self, tensor: Tensor, is_wanted: bool) -> Tensor:
        if not is_wanted:
            return tensor.detach().clone()
        self.input_grads.append([])
        return Input.apply(tensor.detach(), ANCHOR, self.input_grads[-1])

    def _through_outer_hooks(self) -> AbstractContextManager[object]:
        """A checkpoint or an offloader round the compiled code also gets the tensors that this graph saves."""
        if not (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)):
            return nullcontext()
        references = self.packed  # the hooks must not refer to this object, which refers to their graph

        def pack(tensor: Tensor) -> Packed:
            references.append(weakref.ref(packed := Packed(hooks[0](tensor), hooks[1])))
            return packed

        return saved_tensors_hooks(pack, Packed.take)

    def backward(self, output_grads: dict[int, Tensor], retain: bool) -> list[Tensor | None]:
        pairs: list[tuple[Any, Any]] = [(self.outputs[index], grad) for index, grad in output_grads.items()]
        pairs += [(value, gradient()) for value, gradient in self.side_outputs]
        pairs = [(root, grad) for root, grad in pairs if root is not None and grad is not None]
        self._unpack()
        callbacks: list[Callable[[], None]] = []
        with RUNNING.setting("callbacks", callbacks):
            grads = self._walk(pairs, retain) if pairs else [None] * len(self.parameters)
        for callback in callbacks:
            at_end_of_backward(callback)
        return [*(arrived.pop() if arrived else None for arrived in self.input_grads), *grads]

    def _unpack(self) -> None:
        """Before the walk, since a checkpoint recomputes its function anew for each backward pass that asks."""
        for reference in self.packed:
            if packed := reference():
                packed.tensor = packed.take()

    def _walk(self, pairs: list[tuple[Any, Tensor]], retain: bool) -> Sequence[Tensor | None]:
        roots, grads = zip(*pairs)
        if not self.parameters:
            torch.autograd.backward(roots, grads, retain)
            return []
        others = _leaves(roots, but=set(self.parameters))
        hooks = {parameter: parameter._backward_hooks for parameter in self.parameters if parameter._backward_hooks}
        # The hooks run when the compiled graph delivers the gradient.
        with RUNNING.setting("muted_hooks", {**RUNNING.muted_hooks, **hooks}):
            _swap_hooks(dict.fromkeys(hooks))
            try:
                found = torch.autograd.grad(roots, [*others, *self.parameters], grads, retain, allow_unused=True)
            finally:
                _swap_hooks(hooks)
        for leaf, grad in zip(others, found):
            if grad is not None:
                leaf.backward(grad)
        return found[len(others) :]


def _swap_hooks(hooks: Mapping[Tensor, Any]) -> dict[Tensor, Any]:
    """Returns those that the parameters had."""
    before = {parameter: parameter._backward_hooks for parameter in hooks}
    for parameter, its_hooks in hooks.items():
        parameter._backward_hooks = its_hooks
    return before


class MutedHooks(Switch):
    """The other micro-batches find the parameters' hooks in place while this one walks an inner graph."""

    def pause(self) -> dict[Tensor, Any]:
        return _swap_hooks(RUNNING.muted_hooks)

    def resume(self, saved: dict[Tensor, Any]) -> None:
        _swap_hooks(saved)


def _leaves(roots: Sequence[Tensor | GradientEdge], but: set[Tensor]) -> list[Tensor]:
    """In an order that is the same on all ranks, since a leaf's hooks may communicate."""
    seen: dict[Any, None] = {}
    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [parent for parent, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable") and node.variable not in but]
