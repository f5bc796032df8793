"""Every gate in a layer on two ranks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from every_gate import GATES, assert_gradients_of_one_process, build_layer, by_hand, tokens
from ranks import on_ranks
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import smartmoe
from smartmoe import FMoE, FMoETransformerMLP, gates
from smartmoe.gates.utils import limit_by_capacity


def watched(name, **options):
    """A layer, the list that its gate's answers go to, and the same layer in one process."""
    seen = []
    layer = build_layer(name, gate_hook=lambda ids, scores, _: seen.append((ids, scores)), **options)
    return layer, seen, build_layer(name, 1)


def check_uneven_batches_and_a_rank_that_sends_nothing():
    me = dist.get_rank()
    for name in GATES:
        layer, seen, whole = watched(name)
        for sizes in (7, 1), (2, 9), (6, 0):
            x = tokens(sizes[me], me).requires_grad_()
            y, loss = layer(x), smartmoe.balance_loss(layer)
            ids, scores = seen.pop()
            assert_close(y, by_hand(whole, x, ids, scores), msg=name)
            (y.sum() + loss).backward()
            assert loss.isfinite() and x.grad.shape == x.shape
            assert all(weight.grad.isfinite().all() for weight in layer.parameters()), name
            if sizes[1] == 0 and me == 0 and name in ("gshard", "dc", "switch", "swipe"):
                assert (ids >= 2).any(), f"{name}: the idle rank served no token"


def check_dropless_gates_train_as_one_process():
    for name in "naive", "faster", "mixtral", "deepseek":
        options = {"gated": True, "d_shared": 12, "shared_gate": True}
        layer, whole = build_layer(name, **options), build_layer(name, 1, **options)
        batches = [tokens(7, 0), tokens(1, 1)]
        weight = 0 if name == "faster" else 1  # its loss is of each rank's own tokens
        x = torch.cat(batches)
        ids, scores = whole.gate(x)
        want = by_hand(whole, x, ids, scores) + whole.shared_experts(x)
        (want.square().sum() / 2 + weight * smartmoe.balance_loss(whole)).backward()
        y = layer(batches[dist.get_rank()])
        (y.square().sum() + weight * smartmoe.balance_loss(layer)).backward()
        assert_close(y, want.split([7, 1])[dist.get_rank()])
        if name != "faster":
            assert_gradients_of_one_process(layer, whole)


def check_eval_is_deterministic_and_an_idle_rank_serves():
    me = dist.get_rank()
    for name in GATES:
        layer, seen, whole = watched(name)
        layer.eval()
        with torch.no_grad(), smartmoe.serving(layer):
            for step in range(1 if me == 0 else 4):
                x, outputs = tokens(5, step + 10 * me), []
                for seed in 1, 2:
                    torch.manual_seed(seed)
                    outputs.append(layer(x))
                    assert_close(outputs[-1], by_hand(whole, x, *seen[-1]))
                assert torch.equal(seen[-1][0], seen[-2][0]) and (seen[-1][0] >= 0).any()
                assert_close(*outputs)


def check_one_token_reaches_both_its_experts_in_eval():
    seen = []
    layer = FMoETransformerMLP(8, 8, 16, world_size=2, gate=gates.GShardGate, gate_hook=lambda *a: seen.append(a[0]))
    assert layer.eval()(torch.randn(1, 8)).abs().sum() > 0 and (seen[0] >= 0).all()


def check_one_seed_builds_distinct_experts_and_equal_gates():
    for build in (lambda **k: FMoETransformerMLP(d_hidden=8, **k)), (lambda **k: FMoE(expert=square_linear, **k)):
        torch.manual_seed(0)
        layer, after = build(num_expert=2, d_model=8, world_size=2), torch.nn.Linear(8, 8)
        first = layer.experts.htoh4.weight if layer.experts_fused else [expert.weight for expert in layer.experts]
        everyone = [None, None]
        dist.all_gather_object(
            everyone, ([w.sum().item() for w in first], layer.gate.gate.weight.data, after.weight.data)
        )
        assert len({*everyone[0][0], *everyone[1][0]}) == 4
        assert_close(everyone[0][1:], everyone[1][1:], rtol=0, atol=0)


def square_linear(width):
    return torch.nn.Linear(width, width)


def check_autocast():
    for name in GATES:
        layer, seen, whole = watched(name)
        layer.float()
        for dtypes in (torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float32, torch.bfloat16):
            x = tokens(6, dist.get_rank()).to(dtypes[dist.get_rank()]).requires_grad_()
            with torch.autocast("cpu"):
                y = layer(x)
            (y.float().sum() + smartmoe.balance_loss(layer)).backward()
            assert y.dtype == torch.bfloat16 and x.grad.dtype == x.dtype
            assert {weight.grad.dtype for weight in layer.parameters()} == {torch.float32}
            assert_close(y.double(), by_hand(whole, x.double(), *seen.pop()), rtol=0.03, atol=0.02)
        if name == "zero":
            assert layer.experts.h4toh.weight.grad.any() == (dist.get_rank() == 0)


def check_bad_input_on_one_rank_raises_on_both():
    good = tokens(3, 0)
    bad = [(good[:, :7], "d_model=8"), (good.long(), "floating point"), (good.tolist(), "real tensors")]
    for name in "naive", "switch", "swipe", "deepseek":
        layer = build_layer(name)
        for x, message in *bad, (good.half(), None):
            if name != "deepseek" or message:
                with pytest.raises((ValueError, TypeError, RuntimeError), match=message or "dtype"):
                    layer(x if dist.get_rank() == 1 else good)
        assert layer(good).isfinite().all()


def check_copies_after_a_forward_pass():
    group = dist.new_group()
    for name in GATES:
        layer, x = build_layer(name, moe_group=group, slice_group=group, expert_dp_comm="dp").eval(), tokens(5, 0)
        y = layer(x)
        for clone in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert clone.moe_group is clone.slice_group is group and clone.expert_dp_comm == "dp"
            assert_close(clone(x), y)


def check_compiled_once_whatever_the_routing():
    for name in "switch", "deepseek":
        torch.compiler.reset()
        layer, counter, frames = build_layer(name).eval(), CompileCounter(), []
        model = torch.nn.Sequential(torch.nn.Tanh(), layer, torch.nn.Tanh())
        compiled = torch.compile(lambda x, layer=layer: layer(x.tanh()).tanh(), backend=counter)
        for seed in range(3):
            x = tokens(6, seed + 5 * dist.get_rank())
            assert_close(compiled(x), model(x))
            frames.append(counter.frame_count)
        assert frames[0] == frames[-1] > 0


def check_same_tokens_are_one_sender():
    x = tokens(9, 0) + 3
    layer, whole = build_layer("dc", same_tokens=True).eval(), build_layer("dc", 1).eval()
    assert_close(layer(x), whole(x))
    assert smartmoe.load_statistics(layer)[""].dropped == smartmoe.load_statistics(whole)[""].dropped > 0


def check_statistics():
    layer, seen, _ = watched("gshard")
    model = torch.nn.Sequential(layer, build_layer("zero"))
    for step in range(2):
        model(tokens(5 + dist.get_rank(), step))
    counts = (torch.cat([ids for ids, _ in seen]).flatten() + 1).bincount(minlength=5)
    dist.all_reduce(counts)
    first, second = smartmoe.load_statistics(model).values()
    assert torch.equal(first.experts, counts[1:]) and first.dropped == counts[0] > 0
    assert first.dropped_share == int(counts[0]) / 44
    assert (second.experts.tolist(), second.ranks.tolist(), second.imbalance) == ([44, 0, 0, 0], [44, 0], 4)
    assert [load.imbalance for load in smartmoe.load_statistics(model).values()] == [1, 1]
    assert smartmoe.balance_loss(model, clear=False) == layer.gate.loss == smartmoe.balance_loss(model) > 0
    assert smartmoe.balance_loss(model) == 0


@pytest.mark.parametrize("check", [check for name, check in list(globals().items()) if name.startswith("check_")])
def test_on_two_ranks(check):
    on_ranks(2, check)


class Limited(gates.NaiveGate):
    def forward(self, x):
        ids, scores = super().forward(x)
        return limit_by_capacity(ids, self.num_expert, self.world_size, 1)[2], scores


def each_layer_talks_to_its_own_group():
    me = dist.get_rank()
    for pairs in ([0, 1], [2, 3]), ([0, 2], [1, 3]):
        group, _ = dist.new_subgroups_by_enumeration(pairs)
        layer = FMoETransformerMLP(1, 8, 16, world_size=2, moe_group=group, gate=Limited)
        for _ in range(1 + (me in pairs[0])):
            assert layer(torch.randn(3, 8)).any() == (group.rank() == 0)  # the first rank fills both experts
    with pytest.raises(ValueError, match="outside its layer"):
        layer.gate(torch.randn(3, 8))


def test_each_layer_and_its_gate_talk_to_their_own_group():
    on_ranks(4, each_layer_talks_to_its_own_group)
