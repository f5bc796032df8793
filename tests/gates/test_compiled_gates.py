"""Gates, their losses and their padding in `torch.compile(fullgraph=True)`. Eager code is the reference."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import GATES, build_gate, build_layer, tokens
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.gates import NaiveGate
from smartmoe.layers.padding import follow_attention_mask

FULL, REENTRANT = partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def directly(function, *args):
    return function(*args)


def results_of(model, step):
    """Everything that two steps of `step(x)`, which returns a loss, leave behind."""
    results, optimizer = [], torch.optim.SGD(model.parameters(), 0.1)
    for index in range(2):
        torch.manual_seed(index)
        x = tokens(12, index + 5 * (dist.get_rank() if dist.is_initialized() else 0)).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            (loss := step(x)).backward()
        optimizer.step(), optimizer.zero_grad()
        loads = [(load.experts, load.dropped) for load in smartmoe.load_statistics(model).values()]
        results.append((loss.detach(), x.grad, deepcopy(model.state_dict()), loads))
    return results


def assert_as_eager(model, make_step):
    """`make_step(model, compile)` builds a step, and calls `compile` on the part that is to be compiled."""
    copy = deepcopy(model)
    assert_close(results_of(copy, make_step(copy, compiled)), results_of(model, make_step(model, lambda same: same)))


def loss_in_the_graph(layer, compile):
    return compile(lambda x: FULL(lambda x: layer(x.sin()).cos(), x).sum() + 0.3 * smartmoe.balance_loss(layer))


def layers_on_ranks():
    for name in "switch", "deepseek":  # one is random and communicates, and the other moves a bias
        assert_as_eager(build_layer(name, d_shared=4), loss_in_the_graph)


def test_a_checkpointed_layer_and_its_loss_are_one_graph():
    on_ranks(2, layers_on_ranks)


def layer_under_fsdp():
    results, policy = [], MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for compile in compiled, lambda same: same:
        block = nn.Sequential(build_layer("mixtral", d_shared=4).float(), nn.Tanh())
        block.forward = compile(partial(FULL, block.forward))
        fully_shard(smartmoe.shard_experts(block, mp_policy=policy), mp_policy=policy)
        for step in range(2):  # the gradients accumulate
            x = tokens(5 + dist.get_rank(), step).float().requires_grad_()
            (block(x).float().sum() + smartmoe.balance_loss(block)).backward()
        results.append([x.grad, *(weight.grad.to_local() for weight in block.parameters())])
    assert_close(*results)


def test_a_layer_and_its_loss_under_fsdp_in_mixed_precision():
    on_ranks(2, layer_under_fsdp)


@pytest.mark.parametrize("name", GATES)
def test_a_gate_compiles_by_itself(name):
    def make_step(gate, compile):
        fast = compile(gate)

        def step(x):
            ids, scores = fast(x)
            return (ids * scores * x[:, :1]).sum() + 0.3 * smartmoe.balance_loss(gate)

        return step

    gate = nn.ModuleList([build_gate(name).double(), nn.Linear(1, 1)])  # ZeroGate has nothing to optimize
    assert_as_eager(gate, lambda model, compile: make_step(model[0], compile))


@pytest.mark.parametrize("outside", [directly, FULL, REENTRANT], ids=["plain", "checkpoint", "reentrant"])
def test_each_call_of_a_shared_layer_gets_its_own_gradient(outside):
    def make_step(layer, compile):
        twice = compile(lambda x: layer(x + layer(x)))

        def step(x):
            first, weighed = outside(lambda x: twice(x).sin(), x), 0.3 * smartmoe.balance_loss(layer)
            second = outside(lambda x: twice(x).sin(), (2 * x).clone())
            return (first * second).sum() + weighed + 2 * smartmoe.balance_loss(layer)

        return step

    assert_as_eager(build_layer("mixtral", 1), make_step)


def test_an_attached_loss():
    def make_step(layer, compile):
        smartmoe.attach_balance_loss(layer, 0.3)
        return compile(lambda x: FULL(layer, x).square().sum())

    assert_as_eager(build_layer("mixtral", 1), make_step)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = build_layer("mixtral", 1)
        follow_attention_mask(self)

    def forward(self, x, attention_mask):
        return FULL(self.layer, x)


def test_padding_is_read_when_the_graph_runs():
    def make_step(model, compile):
        both = compile(lambda x: model(x, x[None, :, 0] > 0) * model(x, attention_mask=x[None, :, 1] > 0))
        return lambda x: both(x).sum() + smartmoe.balance_loss(model)

    assert_as_eager(Padded(), make_step)


class Remembering(NaiveGate):
    shift = 0

    def forward(self, x):
        ids, scores, self.logits = super().forward(x + self.shift, return_all_scores=True)
        self.set_loss(self.logits.square().mean())
        return ids, scores


def remembering_layer():
    return smartmoe.FMoETransformerMLP(4, 8, 16, gate=Remembering).double()


def test_the_programs_own_gate_compiles():
    assert_as_eager(remembering_layer(), loss_in_the_graph)


def test_what_the_programs_own_gate_stores_stays_right_or_is_refused():
    def make_step(layer, compile):
        if compile is compiled:
            compile = partial(compiled, fullgraph=False)
        return compile(lambda x: layer(x).sum() + layer.gate.logits.exp().mean() + smartmoe.balance_loss(layer))

    assert_as_eager(remembering_layer(), make_step)
    layer = remembering_layer()
    output = compiled(layer)(tokens(5, 0).requires_grad_())
    with pytest.raises(RuntimeError, match="give it to the gate's set_loss"):
        (output.sum() + layer.gate.logits.sum()).backward()


def test_a_change_that_compiled_code_makes_to_the_layer_counts():
    def changing(layer, x):
        layer.gate.scale = 3.0
        return layer(x)

    x = tokens(5, 0)
    fast = compiled(changing, fullgraph=False)
    assert_close(fast(build_layer("mixtral", 1), x), changing(build_layer("mixtral", 1), x))


def test_a_mask_with_a_stand_in_that_trains():
    layer, x, results = build_layer("naive", 1), tokens(6, 0), []
    for function in layer, compiled(layer):
        layer.mask, layer.mask_dict = torch.tensor([0, 1, 0, 0, 1, 0]), {1: tokens(1, 1)[0].requires_grad_()}
        function(x).square().sum().backward()
        results.append(layer.mask_dict[1].grad)
    assert results[0].any()
    assert_close(*results)


def test_a_loss_without_its_output_is_refused():
    layer = build_layer("mixtral", 1)
    compiled(layer)(tokens(5, 0))
    with pytest.raises(RuntimeError, match="add the loss to the model's loss"):
        smartmoe.balance_loss(layer).backward()
