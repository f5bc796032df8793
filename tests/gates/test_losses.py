"""A gate sums the losses of its calls, and those that nobody collects do no harm."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import build_gate, build_layer, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.gates import GShardGate, TopKGate
from smartmoe.gates.losses import MOST_ABANDONED
from smartmoe.gates.top_k_gate import SUMMED_CALLS

WRAPS = {
    "plain": lambda block, x: block(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
}
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")


def with_gradient(loss, gate):
    return loss, torch.autograd.grad(loss, gate.gate.weight)[0]


@pytest.mark.parametrize("name", ["gshard", "deepseek"])
def test_calls_are_summed_with_gradients_and_without(name):
    gate, batches = build_gate(name).double(), [tokens(count, count) for count in (5, 9, 3)]
    separate = sum((gate(x), gate.get_loss())[1] for x in batches)
    for x in batches:
        gate(x)
    assert_close(with_gradient(gate.get_loss(), gate), with_gradient(separate, gate))
    with torch.no_grad():
        for x in batches:
            gate(x)
    assert_close(gate.get_loss(), separate.detach())


def sums_over_ranks():
    rank, gate = dist.get_rank(), TopKGate(8, 2, 2, z_weight=0.1).double()
    alone = TopKGate(8, 2, 2, z_weight=0.1, balance_group=dist.new_subgroups(1)[0]).double()
    alone.load_state_dict(gate.state_dict())
    for call in range(3):
        batches = [tokens(4, call), tokens(7 * (call < 2), call + 5)]
        outputs = alone(torch.cat(batches)), len(batches[rank]) and gate(batches[rank])  # one rank makes fewer calls
    got = with_gradient(gate.get_loss(), gate)
    for each in got:
        dist.all_reduce(each.detach())
    assert_close([each / 2 for each in got], list(with_gradient(alone.get_loss(), alone)))
    outputs = [(gate(tokens(4, call)), alone(tokens(4, call))) for call in range(SUMMED_CALLS + 2)]
    assert_close(gate.get_loss(), alone.get_loss())
    del outputs


def test_each_call_is_balanced_over_all_ranks():
    on_ranks(2, sums_over_ranks)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("name", ["switch", "deepseek"])
def test_other_calls_leave_a_step_alone(name, wrap):
    def train(disturb):
        layer = build_layer(name, 1)
        layer.gate.switch_eps = 0
        optimizer = torch.optim.SGD(layer.parameters(), lr=0)

        def reference_pass():
            with torch.no_grad():
                wrap(layer, tokens(7, 1))

        if disturb:
            kept = wrap(layer, tokens(5, 2).requires_grad_())
            optimizer.step()
            wrap(layer, tokens(5, 3).requires_grad_()).sum().backward()
            optimizer.zero_grad()
            reference_pass()
            del kept
        output = wrap(layer, tokens(6, 0).requires_grad_())
        if disturb:
            reference_pass()
        (loss := output.sum() + smartmoe.balance_loss(layer)).backward()
        return loss, layer.gate.gate.weight.grad

    assert_close(train(True), train(False))


def test_a_loss_that_was_only_looked_at_lapses_after_its_backward():
    gate, x = build_gate("gshard"), torch.randn(6, 8)
    for _ in range(2):
        routing = gate(x), gate.loss.backward()
    assert_close(gate.get_loss(), (gate(x), gate.get_loss())[1])
    del routing


def test_a_loss_that_comes_too_late_for_backward_is_refused():
    gate = build_gate("gshard")
    gate(torch.randn(6, 8))[1].square().sum().backward(retain_graph=True)
    gate.get_loss().backward()
    gate(torch.randn(6, 8))[1].square().sum().backward()
    with pytest.raises(RuntimeError, match="before backward"):
        gate.get_loss().backward()


def test_a_naive_gate_has_a_loss_after_each_call_in_inference():
    gate, optimizer = build_gate("naive").eval(), torch.optim.SGD(nn.Linear(1, 1).parameters())
    with torch.no_grad():
        for between in gate.get_loss, optimizer.step, lambda: None:
            gate(torch.randn(2, 8)), between(), gate(torch.randn(2, 8))
            assert gate.get_loss().tolist() == [0]


class Doubled(GShardGate):
    def forward(self, x):
        routing = super().forward(x)
        self.set_loss(2 * self.loss)
        return routing


def test_inside_forward_a_gate_sees_and_replaces_only_that_calls_loss():
    gate, x = Doubled(8, 4, 1), torch.randn(6, 8)
    GShardGate.forward(gate, x)
    once = gate.get_loss()
    gate(x), gate(x)
    assert_close(gate.get_loss(), 4 * once)


@pytest.mark.parametrize("mode, most", [("backward", 0), ("no_grad", 0), ("forward", MOST_ABANDONED + 2)])
def test_uncollected_losses_do_not_pile_up(mode, most):
    model, inputs = nn.Sequential(*(build_layer("mixtral", 1, seed) for seed in range(4))), []
    for seed in range(50):
        x = tokens(4, seed)
        inputs.append(weakref.ref(x.untyped_storage()))
        with torch.set_grad_enabled(mode != "no_grad"):
            output = model(x)
        if mode == "backward":
            output.sum().backward()
    del x, output
    assert sum(alive() is not None for alive in inputs) <= most
    assert all(len(layer.gate._losses.waiting()) <= max(most, 2) for layer in model)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("backward", [True, False])
def test_a_dropped_model_is_freed(wrap, backward):
    model = nn.Sequential(build_layer("deepseek", 1), build_layer("deepseek", 1))
    output, alive = wrap(model, tokens(4, 0).requires_grad_()), weakref.ref(model[0].gate)
    if backward:
        output.sum().backward()
    del model, output
    if not backward:
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
    gc.collect()
    assert alive() is None
