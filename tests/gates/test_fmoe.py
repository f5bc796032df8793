"""What FMoE adds to a gate and routed experts: custom and fused experts, nests, masks, slices and key layouts."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import assert_gradients_of_one_process, build_layer, by_hand, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close

import smartmoe
from smartmoe import FMoE, FMoELinear, FMoETransformerMLP, gates
from smartmoe.layers import nested


class Narrow(nn.Linear):
    def __init__(self, width):
        super().__init__(width, 3)


class Counted(Narrow):
    def forward(self, x, count):
        assert int(count) == len(x)
        return super().forward(x).tanh()


class Doubled(FMoE):
    def expert_fn(self, inp, fwd_expert_count):
        assert fwd_expert_count.dtype == torch.int64 and fwd_expert_count.sum() == len(inp)
        return 2 * super().expert_fn(inp, fwd_expert_count)


def check_custom_experts_and_expert_fn():
    x = tokens(6, dist.get_rank()).requires_grad_()
    for kind, factor in (FMoE, 1), (Doubled, 2):
        torch.manual_seed(0)
        layer = kind(None, 8, 2, expert=[Narrow, Counted]).double()
        torch.manual_seed(0)
        whole = FMoE(None, 8, expert=[Narrow, Counted] * 2).double()
        y, want = layer(x), factor * by_hand(whole, x, *whole.gate(x))
        assert_close((y, torch.autograd.grad(y.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))
        assert (layer.num_expert, layer.experts_fused, len(layer.experts)) == (2, False, 2)


class FirstLeafGate(gates.NaiveGate):
    def __init__(self, d_model, num_expert, world_size, top_k):
        super().__init__(d_model, num_expert, world_size, top_k)

    def forward(self, inp):
        return super().forward(inp["x"])


class NestedExperts(nn.Module):
    def __init__(self, count, rank):
        super().__init__()
        self.linear = FMoELinear(count, 8, 4, rank=rank)

    def forward(self, inp, counts):
        time, (serial, flag) = inp["time"], inp["more"]
        assert (time.dtype, serial.dtype, flag.dtype) == (torch.float32, torch.int64, torch.bool)
        y = self.linear(inp["x"].mul_(2), counts)
        return {"y": y.view(-1, 2, 2), "echo": [time.double(), (serial % 1000 * flag[:, 0]).double()]}


def nested_layer(world_size, dtype=torch.float64):
    torch.manual_seed(0)
    layer = FMoE(4 // world_size, 8, world_size, gate=FirstLeafGate)
    layer.experts = NestedExperts(layer.num_expert, layer.rank)
    return layer.to(dtype)


def nest(count, seed, dtype=torch.float64):
    steps = torch.arange(count)
    parts = {"x": tokens(count, seed).to(dtype), "time": steps + 1000.001, "more": (steps + 2**60, steps[:, None] > 0)}
    return dict(sorted(parts.items(), reverse=bool(seed)))


def nested_by_hand(whole, inp):
    ids, scores = whole.gate(inp)
    y = torch.einsum("sk,skod,sd->so", scores, whole.experts.linear.weight[ids], 2 * inp["x"])
    y = y + torch.einsum("sk,sko->so", scores, whole.experts.linear.bias[ids])
    echo = inp["time"], inp["more"][0] % 1000 * inp["more"][1][:, 0]
    return {"y": y.view(-1, 2, 2), "echo": [part * scores.double().sum(1) for part in echo]}


def check_nested_inputs_and_outputs():
    me = dist.get_rank()
    for sizes in (5, 2), (4, 0):
        layer, whole = nested_layer(2), nested_layer(1)
        batches = [nest(size, rank) for rank, size in enumerate(sizes)]
        x = batches[me]["x"].requires_grad_()
        wanted, got = [nested_by_hand(whole, batch) for batch in batches], layer(batches[me])
        assert_close(got, wanted[me])
        (sum(want["y"].square().sum() for want in wanted) / 2).backward()
        want_grad, x.grad = 2 * x.grad, None
        got["y"].square().sum().backward()
        assert_close(x.grad, want_grad)
        assert_gradients_of_one_process(layer, whole)


def check_nests_travel_unrounded_under_autocast_and_are_served():
    layer, whole = nested_layer(2, torch.float32), nested_layer(1, torch.float32)
    with torch.no_grad(), smartmoe.serving(layer):
        for step in range(1 + 2 * dist.get_rank()):
            inp = nest(5, step, torch.float32)
            with torch.autocast("cpu"):
                got, want = layer(inp), nested_by_hand(whole, inp)
            assert got["y"].dtype == torch.bfloat16
            assert_close(got["echo"], want["echo"], rtol=1e-7, atol=0)


def check_nests_that_differ_between_ranks_are_refused():
    layer, inp = nested_layer(2), nest(3, 0)
    for bad, message in ({"time": inp["time"][:2]}, "first dimension"), ({"time": 1.0}, "float"):
        with pytest.raises((ValueError, TypeError), match=message):
            layer(inp | bad if dist.get_rank() else inp)


class Forked(FMoELinear):
    def forward(self, inp, counts):
        y = super().forward(inp, counts)
        return y, y.sum(1)


def check_fused_experts_may_return_a_nest_whatever_they_receive():
    for world_size in 1, 2:
        layer = FMoE(2, 8, world_size, gate=gates.ZeroGate)
        layer.experts = Forked(2, 8, 3, rank=layer.rank)
        for batch, grad in itertools.product([(2, 3), (0,), (1 - dist.get_rank(),)] * 2, [True, False]):
            with torch.set_grad_enabled(grad):
                y, total = layer(torch.randn(*batch, 8))
            assert y.shape == (*batch, 3)
            assert_close(total, y.sum(-1))


def masked_by_hand(whole, x, mask, value):
    ids, scores = whole.gate(x)
    whole.gate.get_loss()
    whole.gate(x[mask == 0])  # the loss is that of the real tokens
    y = by_hand(whole, x, ids, scores) * (mask == 0)[:, None]
    return y + (mask == 1)[:, None] * scores.sum(1, keepdim=True) * value + whole.shared_experts(x)


def slices_and_masks(slice_size):
    group, _ = dist.new_subgroups(slice_size)
    batches, mine = dist.get_world_size() // slice_size, dist.get_rank() // slice_size
    for count in 7, 1, 0:
        mask, value = torch.arange(count) % 3, tokens(1, 9)[0]
        options = {"mask": mask[None], "mask_dict": {1: value}, "d_shared": 4}
        layer = build_layer("deepseek", dist.get_world_size(), mp_group=group, **options)
        whole = build_layer("deepseek", 1, d_shared=4)
        x = torch.cat([tokens(count, seed) for seed in range(batches)]).requires_grad_()
        want = masked_by_hand(whole, x, mask.repeat(batches), value)
        (want.square().sum() / batches + smartmoe.balance_loss(whole)).backward()
        own = tokens(count, mine).requires_grad_()
        y = layer(own[None])[0]
        (y.square().sum() + smartmoe.balance_loss(layer)).backward()
        rows = slice(mine * count, (mine + 1) * count)
        assert_close((y, own.grad), (want[rows], batches * x.grad[rows]))
        if count:
            assert_gradients_of_one_process(layer, whole)
    assert (layer.slice_size, layer.slice_rank) == (slice_size, dist.get_rank() % slice_size)
    with pytest.raises(ValueError, match="slice_group must pass the same input"):
        layer(tokens(int(dist.get_rank() == 0), 0))


@pytest.mark.parametrize("ranks", [2, 4])
def test_slices_with_masks_and_shared_experts(ranks):
    on_ranks(ranks, slices_and_masks, 2)


@pytest.mark.parametrize("check", [check for name, check in list(globals().items()) if name.startswith("check_")])
def test_on_two_ranks(check):
    on_ranks(2, check)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_packing_is_exact(dtype, rows):
    whole = torch.randint(-(2**63), 2**63 - 1, (3, rows)).T
    parts = [torch.randn(rows, 3).to(dtype), {"a": whole, "b": whole[:, 0].short(), "c": whole > 0}, whole[:, :0]]
    assert nested.pack(parts).dtype == dtype
    assert_close(nested.unpack(nested.pack(parts), nested.blank(parts)), parts, rtol=0, atol=0)


def test_a_mask_needs_its_dict_and_one_entry_for_each_token():
    x = tokens(4, 0)
    assert_close(build_layer("naive", 1, mask=torch.ones(4))(x), build_layer("naive", 1)(x))
    with pytest.raises(ValueError, match="mask has 3 entries, but there are 4"):
        build_layer("naive", 1, mask=torch.ones(3), mask_dict={})(x)


class Scripted(nn.Module):
    def __init__(self, *_, answer):
        super().__init__()
        self.answer = answer

    def forward(self, _):
        return self.answer


@pytest.mark.parametrize("count", [0, 3])
def test_the_shapes_that_a_gate_may_answer_in(count):
    x, ids, scores = tokens(count, 0), torch.randint(-1, 4, (2, count)).T, torch.rand(count, 2).double()
    layer = FMoETransformerMLP(4, 8, 16, gate=partial(Scripted, answer=None)).double()
    for layer.gate.answer in (
        (ids, scores[:, None]),
        (ids.flatten(), scores[:, None]),
        (ids.flatten(), scores.flatten()),
    ):
        assert_close(layer(x), by_hand(layer, x, ids, scores))
    layer.gate.answer = ids.T, scores.T
    with pytest.raises(ValueError, match="the gate gave ids"):
        layer(x)


@pytest.mark.parametrize(
    "gate, gate_bias, has_bias",
    [
        (gates.TopKGate, True, True),
        (gates.GShardGate, False, False),
        (FirstLeafGate, True, True),
        (partial(gates.NaiveGate, gate_bias=False), True, False),
        (lambda *sizes, **options: gates.NaiveGate(*sizes, **options), False, False),
        (gates.gen_faster_gate(0), False, False),
    ],
)
def test_gate_bias_goes_where_it_is_taken(gate, gate_bias, has_bias):
    assert (FMoE(2, 8, gate=gate, gate_bias=gate_bias).gate.gate.bias is not None) == has_bias


def test_both_key_layouts_load():
    source, target = (nn.Sequential(build_layer("naive", 1, seed)) for seed in (1, 2))
    state = source.state_dict()
    listed = {key: value for key, value in state.items() if ".experts." not in key} | {
        key.replace("experts.", f"experts.{i}."): value[i : i + 1]
        for key, value in state.items()
        for i in range(4 if ".experts." in key else 0)
    }
    target.load_state_dict(listed)
    assert_close(target.state_dict(), state)
    del listed["0.experts.3.h4toh.weight"]
    with pytest.raises(RuntimeError, match="size mismatch for 0.experts.h4toh.weight"):
        target.load_state_dict(listed)


def test_tags_settings_and_any_batch_shape():
    layer = build_layer("naive", 1, expert_dp_comm="dp", chunks=3, overlap=False)
    assert {(name.split(".")[0], p.dp_comm) for name, p in layer.named_parameters()} == {
        ("experts", "dp"),
        ("gate", "gate"),
    }
    assert (layer.settings.chunks, layer.settings.overlap) == (3, False)
    x = tokens(6, 0)
    assert_close(layer(x.view(2, 3, 8).transpose(0, 1)), layer(x).view(2, 3, 8).transpose(0, 1))
    assert_close(layer(x[0]), layer(x)[0])
    assert layer(x[:0].view(2, 0, 8)).shape == (2, 0, 8)


def test_a_qwen2_layer_is_one_call():
    qwen = pytest.importorskip("transformers.models.qwen2_moe.modeling_qwen2_moe")
    sizes = {"moe_intermediate_size": 6, "shared_expert_intermediate_size": 10, "num_experts_per_tok": 2}
    block = qwen.Qwen2MoeSparseMoeBlock(qwen.Qwen2MoeConfig(hidden_size=8, num_experts=4, **sizes))
    for weight in block.parameters():
        nn.init.normal_(weight, std=0.5)
    options = {"gated": True, "bias": False, "gate_bias": False, "d_shared": 10, "shared_gate": True}
    layer = FMoETransformerMLP(4, 8, 6, nn.SiLU(), gate=partial(gates.TopKGate, normalize=False), **options)
    shared = block.shared_expert
    layer.load_state_dict(
        {
            "gate.gate.weight": block.gate.weight,
            "experts.htoh4.weight": block.experts.gate_up_proj,
            "experts.h4toh.weight": block.experts.down_proj,
            "shared_experts.htoh4.weight": torch.cat([shared.gate_proj.weight, shared.up_proj.weight]),
            "shared_experts.h4toh.weight": shared.down_proj.weight,
            "shared_experts.gate.weight": block.shared_expert_gate.weight,
        }
    )
    x = torch.randn(2, 9, 8)
    assert_close(layer(x), block(x))
