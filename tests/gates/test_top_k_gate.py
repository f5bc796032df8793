"""The modern gate: routing against transformers' routers, balancing against one process on the whole batch."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from smartmoe.gates import TopKGate

GROUPED = {"groups": 4, "top_groups": 2, "scale": 2.5}
ROUTERS = [
    ("mixtral", "MixtralTopKRouter", {}),
    ("qwen2_moe", "Qwen2MoeTopKRouter", {"normalize": False}),
    ("qwen3_moe", "Qwen3MoeTopKRouter", {}),
    ("deepseek_v2", "DeepseekV2TopkRouter", {"normalize": False} | GROUPED),
    ("deepseek_v3", "DeepseekV3TopkRouter", {"score": "sigmoid", "bias_rate": 0} | GROUPED),
]


def spread(ids, scores):
    return scores.new_zeros(len(ids), 16).scatter(1, ids, scores)


@pytest.mark.parametrize("family, name, options", ROUTERS)
def test_routes_as_transformers_does(family, name, options):
    pytest.importorskip("transformers")
    config = SimpleNamespace(
        hidden_size=8,
        num_experts=16,
        num_local_experts=16,
        num_experts_per_tok=3,
        norm_topk_prob=options.get("normalize", True),
        routed_scaling_factor=2.5,
        topk_method="group_limited_greedy",
        n_group=4,
        topk_group=2,
    )
    torch.manual_seed(0)
    router = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    gate, x = TopKGate(8, 16, 1, 3, **options), torch.randn(200, 8)
    router.weight.data = gate.gate.weight.data
    if gate.selection_bias is not None:
        router.e_score_correction_bias = gate.selection_bias.normal_(std=0.2)
    with torch.no_grad():
        _, scores, ids = router(x)
        assert_close(spread(*gate(x)), spread(ids, scores))


def test_routing_and_bias_stay_in_float32():
    gate, x = TopKGate(8, 16, 1, bias_rate=0.001), torch.randn(50, 8).bfloat16()
    bias = gate.selection_bias.normal_(std=0.01).clone()
    low = gate.bfloat16()(x)
    assert torch.equal(gate.selection_bias, bias)
    want = gate.float()(x.float())
    assert_close(low, want, rtol=0, atol=0)
    with torch.autocast("cpu"):
        assert_close(gate(x), want, rtol=0, atol=0)


def check_loss_of_the_whole_batch():
    for score, sizes in ("softmax", [7, 2]), ("sigmoid", [0, 5]):
        gate = TopKGate(8, 2, 2, score=score, balance_weight=0.3, z_weight=0.05).double()
        x = torch.randn(sum(sizes), 8).double()
        logits = gate.gate(x)
        chances = logits.softmax(1) if score == "softmax" else F.normalize(logits.sigmoid(), p=1)
        share = logits.topk(2).indices.flatten().bincount(minlength=4).double() / (2 * len(x))
        want = 0.3 * 4 * (share * chances.mean(0)).sum() + 0.05 * logits.logsumexp(1).square().mean()
        gate(x.split(sizes)[dist.get_rank()])
        with torch.no_grad():
            logged = gate.get_loss(clear=False)
        loss = gate.get_loss()
        assert loss == logged
        got, right = (torch.cat([v[None], torch.autograd.grad(v, gate.gate.weight)[0].flatten()]) for v in (loss, want))
        dist.all_reduce(got := got.detach())
        assert_close(got / 2, right)


def check_bias_moves_once_a_step():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    for group in None, alone:
        gate = TopKGate(8, 2, 2, bias_rate=0.25, balance_group=group)
        optimizers = [torch.optim.SGD(gate.parameters(), lr=0) for _ in range(2)]
        batches = torch.randn(2, 3, 5, 8)  # rank, micro-batch
        for x in batches[dist.get_rank()]:
            gate(x)[1].sum().backward()
        with torch.no_grad():
            gate(torch.ones(99, 8))
        assert not gate.selection_bias.any()
        counted = batches if group is None else batches[dist.get_rank()]
        load = gate.gate(counted).topk(2).indices.flatten().bincount(minlength=4).float()
        for optimizer in optimizers:
            optimizer.step()
            assert_close(gate.selection_bias, 0.25 * (load.mean() - load).sign())
        assert gate.selection_bias.any()


@pytest.mark.parametrize("check", [check_loss_of_the_whole_batch, check_bias_moves_once_a_step])
def test_balances_over_all_ranks(check):
    on_ranks(2, check)


def test_the_bias_alone_evens_out_the_load():
    torch.manual_seed(0)
    gate = TopKGate(8, 8, 1, score="sigmoid", bias_rate=0.01, balance_weight=0)
    optimizer, worst = torch.optim.SGD(gate.parameters(), lr=0), []
    for _ in range(60):
        ids, scores = gate(torch.randn(1024, 8) + 1)
        scores.sum().backward()
        optimizer.step()
        worst.append(ids.flatten().bincount().max() / 256)
    assert worst[0] > 2 and worst[-1] < 1.3 and not gate.has_loss


def backward_without_a_step():
    TopKGate(8, 2, 2, bias_rate=0.1)(torch.randn(4, 8))[1].square().sum().backward()


def step_on_one_rank():
    if dist.get_rank() == 0:
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()
    dist.all_reduce(ranks := torch.ones(1))
    return ranks.item()


def test_an_update_left_waiting_ends_with_its_process_group():
    on_ranks(2, backward_without_a_step)
    assert on_ranks(2, step_on_one_rank, seconds=20) == [2, 2]


def drop_on_one_rank():
    dropped, kept = (TopKGate(8, 2, 2, bias_rate=0.5) for _ in range(2))
    batches = torch.randn(2, 9, 8)
    for gate in dropped, kept:
        gate(batches[dist.get_rank()])[1].square().sum().backward()
    if dist.get_rank() == 0:
        del dropped
    torch.optim.SGD(kept.parameters(), lr=0).step()
    assert_close(kept.selection_bias, 0.5 * direction(kept, batches))


def test_ranks_may_free_a_gate_at_different_times():
    on_ranks(2, drop_on_one_rank, seconds=20)


def direction(gate, x):
    load = gate.gate(x).topk(2).indices.flatten().bincount(minlength=gate.tot_expert).float()
    return (load.mean() - load).sign()


@pytest.mark.parametrize("fused", [False, True])
def test_the_bias_ignores_a_step_that_the_scaler_skipped(fused):
    torch.manual_seed(0)
    gate, scaler = TopKGate(8, 8, 1, bias_rate=0.5), torch.amp.GradScaler("cpu")
    optimizer, x = torch.optim.Adam(gate.parameters(), lr=0, fused=fused), torch.randn(9, 8)
    for batch, factor, moves in (torch.ones(99, 8), torch.inf, 0), (x, 1, 1):
        optimizer.zero_grad()
        scaler.scale(gate(batch)[1].square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_close(gate.selection_bias, 0.5 * moves * direction(gate, x))


@pytest.mark.parametrize("input_trains", [False, True])
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_frozen_routers_bias_moves_whatever_trains(input_trains, recomputed):
    gate, x = TopKGate(8, 8, 1, bias_rate=0.5).requires_grad_(False), torch.randn(9, 8, requires_grad=input_trains)
    weight = torch.ones(2, requires_grad=True)

    def block(x):
        return (gate(x)[1] * weight).square().sum()

    (checkpoint(block, x, use_reentrant=False) if recomputed else block(x)).backward()
    with torch.no_grad():
        gate(torch.ones(99, 8))
    torch.optim.SGD([weight], lr=0).step()
    assert_close(gate.selection_bias, 0.5 * direction(gate, x))


@pytest.mark.parametrize("way", ["assign", "data"])
def test_the_bias_moves_after_a_16_bit_load(way):
    gate = TopKGate(8, 8, 1, bias_rate=0.001)
    state = {"gate.weight": gate.gate.weight.bfloat16(), "selection_bias": torch.full((8,), 1.5).bfloat16()}
    gate.load_state_dict(state, assign=True)
    assert gate.selection_bias.dtype == torch.float32
    if way == "data":
        gate.selection_bias.data = state["selection_bias"]
    gate(torch.ones(3, 8).bfloat16())[1].square().sum().backward()
    gate.update_bias()
    assert_close((gate.selection_bias - 1.5).abs(), torch.full((8,), 0.001))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_adapter_and_a_hook_take_part_in_float32(dtype):
    peft = pytest.importorskip("peft")
    gate, x = TopKGate(8, 16, 1).to(dtype), torch.randn(30, 8).to(dtype)
    exact = x.float() @ gate.gate.weight.float().T
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["gate"], init_lora_weights=False), gate
    )
    first, second = gate.gate.lora_A.default.weight, gate.gate.lora_B.default.weight
    adapted = exact + x.float() @ first.float().T @ second.float().T
    ids, scores = gate(x)
    assert_close((scores, ids), (adapted.topk(2).values.softmax(1), adapted.topk(2).indices))
    scores.square().sum().backward()
    assert first.grad.any() and second.grad.any()
    gate.gate = gate.gate.base_layer
    gate.gate.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_close(gate(x)[1], (-exact).topk(2).values.softmax(1))
