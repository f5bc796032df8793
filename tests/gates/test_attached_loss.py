"""An attached loss gives the gradients of one that is collected and added by hand."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import smartmoe
from smartmoe.gates import GShardGate, NaiveGate, NoisyGate, SwitchGate, TopKGate

KEEP_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
CALLS = {
    "plain": lambda model, x: model(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS),
}


class ForeignGate(nn.Module):
    def __init__(self, d_model, num_expert, world_size, top_k):
        super().__init__()
        self.gate = nn.Linear(d_model, num_expert)

    def forward(self, x):
        scores, ids = (logits := self.gate(x)).softmax(1).topk(2)
        self.loss = logits.logsumexp(1).square()
        return ids, scores

    def get_loss(self):
        return self.loss


class DoubledLoss(TopKGate):
    def get_loss(self, clear=True):
        return 2 * super().get_loss(clear)


def build(gate=TopKGate):
    torch.manual_seed(0)
    layers = (smartmoe.FMoETransformerMLP(4, 8, 16, gate=gate, top_k=1 + (gate is not SwitchGate)) for _ in range(2))
    return nn.Sequential(nn.Linear(8, 8), *layers)


def output_loss(model, seed, call=CALLS["plain"]):
    torch.manual_seed(seed)
    return call(model, torch.randn(12, 8, requires_grad=True)).square().mean()


def gradients(model):
    return [p.grad for p in model.parameters()]


def collected(weights, gate=TopKGate):
    """The model after a backward pass for each weight, and the sum of its gates' losses."""
    model, value = build(gate), 0
    for seed, weight in enumerate(weights):
        loss, balance = output_loss(model, seed), smartmoe.balance_loss(model)
        (loss + weight * balance).backward()
        value += balance.detach()
    return model, value


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("gate", [TopKGate, GShardGate, SwitchGate, NoisyGate, NaiveGate, ForeignGate, DoubledLoss])
def test_gradients_equal_those_of_a_collected_loss(gate, call):
    model = build(gate)
    smartmoe.attach_balance_loss(model, 7)
    smartmoe.attach_balance_loss(model, 0.3)
    for loss in [output_loss(model, seed, CALLS[call]) for seed in range(2)]:  # two are in flight, as in a pipeline
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(collected([0.3, 0.3], gate)[0]))


@pytest.mark.parametrize("call", CALLS)
def test_a_callable_weight_is_asked_each_time_and_the_value_can_be_logged(call):
    model, (reference, value) = build(), collected([0.5, 2.0])
    smartmoe.attach_balance_loss(model, lambda: weight)
    output_loss(model, 9)
    torch.optim.SGD(model.parameters(), 0).step()  # at which an unlogged value lapses
    for seed, weight in enumerate([0.5, torch.tensor(2.0)]):  # noqa: B007
        output_loss(model, seed, CALLS[call]).backward()
        with torch.no_grad():
            output_loss(model, 9)
    torch.testing.assert_close(smartmoe.balance_loss(model), value)
    torch.testing.assert_close(gradients(model), gradients(reference))


def test_a_loss_that_is_also_collected_counts_once_and_a_copy_stays_attached():
    smartmoe.attach_balance_loss(original := build(), 0.3)
    model = copy.deepcopy(original)
    (output_loss(model, 0) + smartmoe.balance_loss(model)).backward()
    torch.testing.assert_close(gradients(model), gradients(collected([0.3])[0]))


def test_the_loss_follows_the_scaler():
    model, scaler = build(), torch.amp.GradScaler("cpu", 64, growth_interval=1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    smartmoe.attach_balance_loss(model, 0.3, scaler=scaler)
    for _ in range(2):
        optimizer.zero_grad(), scaler.scale(output_loss(model, 0)).backward(), scaler.step(optimizer), scaler.update()
        torch.testing.assert_close(gradients(model), gradients(collected([0.3])[0]))
    assert scaler.get_scale() == 256


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("passed", [None, torch.amp.GradScaler("cpu")])
def test_a_scaler_that_was_not_passed_is_refused_before_the_step(passed, fused):
    model, other, scaler = build(), nn.Linear(8, 8), torch.amp.GradScaler("cpu")
    smartmoe.attach_balance_loss(model, 0.3, scaler=passed)
    scaler.scale(output_loss(model, 0) + output_loss(other, 0)).backward()
    with pytest.raises(ValueError, match="scaler=scaler"):
        scaler.step(torch.optim.SGD(model.parameters(), 1, fused=fused))
    torch.testing.assert_close(model.state_dict(), build().state_dict())
    scaler.step(torch.optim.SGD(other.parameters(), 1))
    torch.amp.GradScaler("cpu", enabled=False).step(torch.optim.SGD(model.parameters(), 1))


def test_an_attached_model_is_freed():
    smartmoe.attach_balance_loss(model := build(), 0.3)
    output_loss(model, 0).backward(), output_loss(model, 1, CALLS["non-reentrant"])
    gate = weakref.ref(model[1].gate)
    del model
    gc.collect()
    assert gate() is None


def test_bad_arguments():
    with pytest.raises(TypeError, match="weight must be a number"):
        smartmoe.attach_balance_loss(build(), "0.1")
    with pytest.raises(TypeError, match="scaler must be"):
        smartmoe.attach_balance_loss(build(), 0.1, scaler=1024.0)
    with pytest.raises(ValueError, match="no gate with a loss"):
        smartmoe.attach_balance_loss(smartmoe.RoutedExperts(smartmoe.StackedMLP(2, 8, 8)), 0.1)
    smartmoe.attach_balance_loss(nn.Linear(8, 8), 0.1)
