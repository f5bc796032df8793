"""To torch's dispatch and function modes, a layer's first call looks like any other."""

from functools import partial

import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import KINDS, Case
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.trace.unobserved import unobserved


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator.__name__)
        return operator(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):  # and not a look at a shape or a dtype
            self.seen.append(function.__name__)
        return result


class Device(Operators):
    @classmethod
    def is_infra_mode(cls):
        return True


def test_only_a_mode_that_plays_the_device_sees_hidden_work():
    x = torch.ones(2)
    with Device() as device, Operators() as operators, Functions() as functions:
        with unobserved():
            x.sin()
        x.cos()
    assert (device.seen, operators.seen, functions.seen) == (["sin.default", "cos.default"], ["cos.default"], ["cos"])


def on_a_new_group(case):
    """A layer whose ranks have yet to meet and to measure anything."""
    return RoutedExperts(case.layer().experts, dist.new_group(), num_experts=case.num_experts, **case.settings)


def first_call_equals_the_second():
    for kind in KINDS:
        case = Case(kind=kind, settings={"chunks": 2})
        x, ids, scores, _ = case.inputs(dist.get_rank())
        for mode in Operators, Functions:
            layer = on_a_new_group(case)
            with mode() as first:
                layer(x, ids, scores)
            with mode() as second:
                layer(x, ids, scores)
            assert first.seen and first.seen == second.seen, (kind, mode)


def flops_are_the_models():
    layer = RoutedExperts(StackedMLP(1, 8, 16, bias=False), dist.new_group())
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(10, 8), torch.tensor([[0, 1]] * 10), torch.ones(10, 2))
    assert counter.get_total_flops() == 20 * 2 * (2 * 8 * 16)  # rows, GEMMs, and the FLOPs of each


def selective_checkpoints():
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for kind in KINDS:
        case, larger = Case(kind=kind), Case(kind=kind, experts=200)
        layer = on_a_new_group(case)
        other = RoutedExperts(larger.layer().experts, layer.group)

        def call(layer, x, ids, scores, other=other):
            identity = torch.eye(x.shape[1], dtype=x.dtype)
            y = checkpoint(lambda x: layer(x, ids, scores) @ identity, x, use_reentrant=False, context_fn=keep)
            other(x, ids, scores)  # the recomputed forward finds the handshake sized for this one
            return y

        for step in range(2):
            case.check(layer, step, call)


def test_a_first_call_runs_the_operators_and_functions_of_any_other():
    on_ranks(2, first_call_equals_the_second)


def test_the_flop_counter_counts_no_measurement():
    on_ranks(2, flops_are_the_models)


def test_selective_checkpointing_works_from_the_first_call():
    on_ranks(2, selective_checkpoints)
