"""Puts a module's method into a `torch.compile` graph as one operator, which the compiler does not look into.

A layer plans from its data, talks to other ranks and keeps state in Python, and none of that can be traced. So when the
graph runs, an operator calls the eager method, and keeps the autograd graph that this builds. A second operator, in the
compiled backward, walks that inner graph. Both have an effect, so they are never dropped, merged or reordered.

    smartmoe::call      what Dynamo sees. It is traced further, into these two:
    smartmoe::forward   runs the method, and leaves its `InnerGraph` on the compiled graph's autograd node
    smartmoe::backward  finds it there, and returns the gradients of the inputs and the parameters

The module reaches the operators as a number in a tensor. That is an input of the graph, so equal blocks share a graph.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._library.effects import EffectType
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import checkpoint

from smartmoe.dispatch.inner_graph import ANCHOR, InnerGraph, enclosing_nodes
from smartmoe.sharded import has_shards

Function = TypeVar("Function", bound=Callable[..., Any])

MODULES: "weakref.WeakValueDictionary[int, OpaqueModule]" = weakref.WeakValueDictionary()
TRAINED_COMPILED: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # those that have been in a compiled backward graph
MODULE_NUMBERS, CALL_SITES = itertools.count(), itertools.count()

with torch.inference_mode(False):
    EAGER_KEYS = torch._C._dispatch_tls_local_exclude_set()  # an operator's kernel runs with autograd's keys excluded


# While Dynamo traces.


class OpaqueModule(nn.Module):
    """A module with methods that compiled code calls through `call_opaquely`."""

    def __init__(self) -> None:
        super().__init__()
        self._take_number()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_number()

    def _take_number(self) -> None:
        MODULES[number := next(MODULE_NUMBERS)] = self
        self._operator_number = torch.tensor([number], device="cpu")

    def call_opaquely(
        self, method: str, inputs: Sequence[Tensor], results: Sequence[Tensor] = (), uses_parameters: bool = True
    ) -> list[Tensor]:
        """`self.method(*inputs)`, whose results look as `results` say (see `like`).

        The compiler may overwrite the results, so the method must return tensors that nothing else holds.
        """
        # FSDP2 swaps its parameters in during the call, and reduces what backward has accumulated in them. So where
        # there are shards, the inner graph accumulates the module's gradients itself, as a reentrant checkpoint does.
        weights: list[Tensor] = list(self.parameters()) if uses_parameters and not has_shards(self) else []
        # Without weights to go by, as on a rank that holds no expert, the call always takes part in backward.
        trains = not weights or any(each.requires_grad or not each.numel() for each in (*weights, *inputs))
        anchor = ANCHOR if trains and results and torch.is_grad_enabled() else None
        trained = [weight for weight in weights if weight.requires_grad]
        return torch.ops.smartmoe.call(self._operator_number, method, list(inputs), trained, anchor, list(results))

    def can_be_opaque(self, runs_foreign_code: bool = False) -> bool:
        """Whether a graph break here can be spared.

        Compiled code reads attributes before its graph runs, and assigns them afterwards. So the break stays if that
        code has just changed this module. It also stays for the program's own code, which may store something for
        the rest of the model to read, unless the program has forbidden breaks.
        """
        return _can_be_opaque(self._operator_number, runs_foreign_code)

    def ask_while_tracing(self, method: str, *constants: Any) -> Any:
        """`self.method(*constants)`, run once and for real. The answer must hold for all modules that look alike."""
        return _ask(self._operator_number, method, *constants)


def like(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Describes a tensor, and takes no memory."""
    return torch.empty(0, *shape, dtype=dtype, device=device)


def constant_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its slow import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_while_tracing
def _ask(number: Tensor, method: str, *constants: Any) -> Any:
    return getattr(MODULES[int(number)], method)(*constants)


@constant_while_tracing
def _can_be_opaque(number: Tensor, runs_foreign_code: bool) -> bool:
    if torch.compiler.is_exporting():  # the graph would mean nothing in another process
        return False
    tracer: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    changes = tracer.output.side_effects
    state = [each for part in MODULES[int(number)].modules() for each in (part, vars(part), *vars(part).values())]
    if any(each in changes and changes.is_modified(changes[each]) for each in state):
        return False
    return not runs_foreign_code or tracer.one_graph or tracer.error_on_graph_break


# While forward and backward are traced together.


def _call(
    number: Tensor, method: str, inputs: list[Tensor], parameters: list[Tensor], anchor: Any, results: list[Tensor]
) -> list[Tensor]:
    if type(number) is Tensor:  # a backend that runs Dynamo's graph as it is
        return _run(number, method, results, *inputs)
    device = (results[0] if results else number).device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return list(Traced.apply(number, method, autocast, results, len(inputs), anchor, *inputs, *parameters))


class Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, number: Tensor, method: str, autocast: Any, results: Any, count: int, anchor: Any, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.site = None if anchor is None else next(CALL_SITES)
        ctx.wanted = [source.requires_grad for source in sources]
        ctx.grads = [(source.shape, source.dtype, source.device) for source in sources if source.requires_grad]
        ctx.set_materialize_grads(False)
        with _never_recomputed(number) as checkpointed:
            arguments = sources[:count], sources[count:], ctx.wanted[:count], autocast, checkpointed, ctx.site
            return tuple(torch.ops.smartmoe.forward(results, number, method, *arguments)[: len(results)])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [index for index, grad in enumerate(output_grads) if grad is not None]
        results = [like(*each) for each in ctx.grads]
        grads = iter(torch.ops.smartmoe.backward(results, [output_grads[index] for index in given], given, ctx.site))
        return *[None] * 6, *(next(grads) if is_wanted else None for is_wanted in ctx.wanted)


@contextmanager
def _never_recomputed(any_tensor: Tensor) -> Iterator[bool]:
    """Take the operators that are traced in here out of a checkpoint, and tell whether there is one.

    A checkpoint only marks the graph's nodes, for the compiler to repeat them. That would repeat a call with other
    random numbers, and with inputs that were rounded differently. So the call checkpoints itself, as eager code does.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    any_tensor.new_empty(0)  # some versions set the mark only when an operator runs
    mode = get_proxy_mode()
    nodes: Any = mode.tracer.graph.nodes if mode else []
    before = len(nodes)
    yield "ac_graph_id" in get_current_meta()
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None), node.meta.pop("ac_graph_id", None)


def _fake(results: Sequence[Tensor], *_: object) -> list[Tensor]:
    """An operator has at least one output, by which Inductor keeps it in order."""
    return [result.new_empty(result.shape[1:]) for result in results] or [torch.empty(0, device="cpu")]


# When the graph runs.


def _forward(
    results: list[Tensor],
    number: Tensor,
    method: str,
    inputs: list[Tensor],
    parameters: list[Tensor],
    wanted: list[bool],
    autocast: torch.dtype | None,
    checkpointed: bool,
    site: int | None,
) -> list[Tensor]:
    module, device = MODULES[int(number)], (results[0] if results else number).device.type
    own: list[Tensor] = [each for each in module.parameters() if each.requires_grad] if parameters else []
    if len(own) != len(parameters) or not all(map(_same, own, parameters)):
        raise RuntimeError(f"compiled code has changed parameters of a {type(module).__name__}: do that outside it")
    node = next(enclosing_nodes(), None)
    node = node if type(node).__name__ == "CompiledFunctionBackward" else None
    # With forward-mode gradients off, as they are in that node, `no_grad` would look like a reentrant checkpoint.
    as_if_outside = torch.autograd.forward_ad._set_fwd_grad_enabled(True) if node else nullcontext()
    run = partial(_run, number, method, results)
    with _eager_dispatch(), as_if_outside, torch.autocast(device, autocast, enabled=autocast is not None):
        if site is None:
            with torch.no_grad():  # a method without results is there to keep its inputs
                return run(*(inputs if results else map(torch.clone, inputs))) or _fake([])
        graph = InnerGraph(own)
        outputs = graph.forward(partial(checkpoint, run, use_reentrant=False) if checkpointed else run, inputs, wanted)
    if node:
        node.metadata["smartmoe", site] = graph
        TRAINED_COMPILED.add(module)
    return outputs


def _backward(results: list[Tensor], output_grads: list[Tensor], given: list[int], site: int) -> list[Tensor]:
    node: Any = torch._C._current_autograd_node()
    retain = torch._C._autograd._get_current_graph_task_keep_graph()
    if node is None or ("smartmoe", site) not in node.metadata:
        raise RuntimeError("a compiled MoE layer has freed its graph: give the earlier backward retain_graph=True")
    graph: InnerGraph = node.metadata["smartmoe", site] if retain else node.metadata.pop(("smartmoe", site))
    with _eager_dispatch():
        found = graph.backward(dict(zip(given, output_grads)), retain)
    grads = [result.new_zeros(result.shape[1:]) if grad is None else grad for grad, result in zip(found, results)]
    return _as_promised(grads, results) or _fake([])


def _same(parameter: Tensor, passed: Tensor) -> bool:
    """Inductor passes a copy of a parameter that is badly aligned."""
    return parameter.data_ptr() == passed.data_ptr() or torch.equal(parameter, passed)


def _run(number: Tensor, method: str, results: list[Tensor], *inputs: Tensor) -> list[Tensor]:
    outputs = getattr(MODULES[int(number)], method)(*inputs)
    return _as_promised([outputs] if isinstance(outputs, Tensor) else outputs or [], results)


def _as_promised(outputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The compiled code relies on the shapes, dtypes and layouts that it was traced with."""
    shapes, promised = [list(each.shape) for each in outputs], [list(each.shape[1:]) for each in results]
    if shapes != promised:
        raise RuntimeError(
            f"an MoE layer or gate was compiled to return the shapes {promised}, but returned {shapes}: "
            "call it under torch.compiler.disable"
        )
    outputs = [each.to(result, non_blocking=each.is_cpu).contiguous() for each, result in zip(outputs, results)]
    return [output.clone() if output.storage_offset() else output for output in outputs]


def _eager_dispatch() -> AbstractContextManager[object]:
    if torch.is_inference_mode_enabled():
        return nullcontext()
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), EAGER_KEYS)


LIBRARY = torch.library.Library("smartmoe", "FRAGMENT")


def _define(name: str, arguments: str, kernel: Callable[..., list[Tensor]], opaque: bool) -> None:
    LIBRARY.define(f"{name}({arguments}) -> Tensor[]", tags=(torch.Tag.cudagraph_unsafe,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd" if opaque else "CompositeImplicitAutograd")
    if opaque:
        torch.library.register_fake(f"smartmoe::{name}", _fake, lib=LIBRARY)
        LIBRARY._register_effectful_op(f"smartmoe::{name}", EffectType.ORDERED)


CALL = "Tensor number, str method, Tensor[] inputs, Tensor[] parameters"
MODES = "bool[] wanted, ScalarType? autocast, bool checkpointed"
_define("call", f"{CALL}, Tensor? anchor, Tensor[] results", _call, opaque=False)
_define("forward", f"Tensor[] results, {CALL}, {MODES}, int? site", _forward, opaque=True)
_define("backward", "Tensor[] results, Tensor[] output_grads, int[] given, int site", _backward, opaque=True)
