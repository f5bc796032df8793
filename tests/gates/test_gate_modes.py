"""Every gate on its own, in the ways that programs run modules."""

import copy
import pickle

import pytest
import torch
from every_gate import GATES, build_gate
from torch._dynamo.testing import CompileCounter
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

pytestmark = pytest.mark.parametrize("name", GATES)


def seeded(gate, x, seed=0):
    torch.manual_seed(seed)
    return gate(x)


def test_dtypes_autocast_and_no_tokens(name):
    plain = [(dtype, dtype, False) for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)]
    for weights, inputs, autocast in (
        *plain,
        (torch.float32, torch.float32, True),
        (torch.float32, torch.bfloat16, True),
    ):
        for tokens in 0, 1, 700:
            gate, x = build_gate(name).to(weights), torch.randn(tokens, 8, dtype=inputs, requires_grad=True)
            with torch.autocast("cpu", enabled=autocast):
                ids, scores = gate(x)
            assert ids.shape == scores.shape == (tokens, gate.top_k) and ids.dtype == torch.int64
            assert ((ids >= -1) & (ids < 4)).all() and scores.isfinite().all()
            assert autocast or scores.dtype in (inputs, torch.float32)
            total = scores.square().mean(1).sum() + x.sum() + (gate.get_loss() if gate.has_loss else 0)
            total.backward()
            assert total.isfinite() and all(weight.grad.isfinite().all() for weight in gate.parameters())


def test_eval_is_deterministic(name):
    gate, x = build_gate(name).eval(), torch.randn(64, 8)
    assert_close(seeded(gate, x, 1), seeded(gate, x, 2), rtol=0, atol=0)


def test_copies_made_after_a_forward_pass_route_alike_and_hold_no_loss(name):
    gate, x = build_gate(name), torch.randn(16, 8)
    want, had_loss = seeded(gate, x), gate.has_loss
    for clone in copy.deepcopy(gate), pickle.loads(pickle.dumps(gate)):
        assert not clone.has_loss and gate.has_loss == had_loss
        assert_close(seeded(clone, x), want)


def test_built_on_the_meta_device(name):
    with torch.device("meta"):
        gate = build_gate(name).bfloat16()
        assert gate(torch.empty(5, 8).bfloat16())[0].shape == (5, gate.top_k)
    for value in gate.to_empty(device="cpu").state_dict().values():
        value.fill_(torch.nan)
    gate.apply(lambda module: hasattr(module, "reset_parameters") and module.reset_parameters())
    assert all(value.isfinite().all() for value in gate.state_dict().values())
    assert gate(torch.randn(5, 8).bfloat16())[1].isfinite().all()


def test_no_value_is_read_on_the_host(name):
    """A fake tensor has no values, so `item`, `nonzero`, `bincount` and the like raise."""
    with FakeTensorMode():
        gate = build_gate(name, 2, 2)
        assert gate(torch.randn(9, 8))[0].shape == (9, gate.top_k)
        gate.get_loss()


def test_compiled_once_whatever_the_routing(name):
    torch.compiler.reset()
    gate, counter = build_gate(name), CompileCounter()
    compiled, frames = torch.compile(gate, backend=counter), []
    for shift in 0, 5, -5:
        x = torch.randn(16, 8) + shift
        assert_close((seeded(compiled, x), gate.get_loss()), (seeded(gate, x), gate.get_loss()))
        frames.append(counter.frame_count)
    assert frames[0] == frames[-1] > 0
