"""A padded batch balances exactly as its real tokens alone do."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import GATES, build_layer, tokens
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.groups import rank_and_size


def noiseless(layer):
    """Noise is drawn for each row, so padding would shift it."""
    layer.gate.random_routing, layer.gate.switch_eps = False, 0
    return layer.train(not isinstance(layer.gate, smartmoe.gates.NoisyGate))


def step(model, objective):
    (loss := objective + 0.7 * smartmoe.balance_loss(model)).backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    loads = [tuple(load) for load in smartmoe.load_statistics(model).values()]
    return loss, [weight.grad for weight in model.parameters()], list(model.buffers()), loads


def masked_rows_change_nothing():
    rank, size = rank_and_size()
    for name in GATES:
        for count in 20, 5 * (rank == 0):
            real, (plain, padded) = tokens(count, rank), (noiseless(build_layer(name, size, d_shared=4)) for _ in "ab")
            keep = torch.randperm(count + 30) < count
            x = torch.full((count + 30, 8), 3.0, dtype=torch.float64)
            x[::3], x[1::7] = torch.nan, torch.inf
            x[keep], padded.mask, padded.mask_dict = real, ~keep, {1: torch.ones(8)}
            output, expected = padded(x), plain(real)
            assert output.isfinite().all()
            got, want = step(padded, output[keep].square().sum()), step(plain, expected.square().sum())
            assert_close((output[keep], got), (expected, want), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("size", [1, 2])
def test_masked_rows_change_nothing_for_any_gate(size):
    on_ranks(size, masked_rows_change_nothing)


def test_padding_takes_no_place_among_the_tokens_that_may_leave_a_node(monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "1")
    layer, x = build_layer("naive", 1), tokens(60, 0)
    layer.gate, seen = smartmoe.gates.FasterGate(8, 2, 2, 0).double(), []
    layer.mask, layer.mask_dict, layer.gate_hook = torch.arange(60) >= 30, {}, lambda ids, *_: seen.append(ids)
    layer(x)
    assert torch.equal(seen[0][:30], layer.gate(x[:30])[0]) and (seen[0][:30] >= 2).sum() == 4


REENTRANT, PLAIN = (partial(checkpoint, use_reentrant=kind) for kind in (True, False))
WRAPS = [REENTRANT, PLAIN]
WRAPS += [lambda block, x, a=a, b=b: a(partial(b, block), x) for a in WRAPS for b in WRAPS]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("inside", [False, True], ids=["set before", "set inside"])
def test_a_recomputed_call_has_the_mask_of_its_first_run(inside):
    def train(wrap):
        layer, objective = build_layer("deepseek", 1, mask_dict={}), 0

        def block(mask, x):
            if inside:
                layer.mask = mask
            return layer(x)

        for count, mask in (9, torch.arange(9) < 3), (9, torch.arange(9) > 4), (5, None):
            layer.mask = None if inside else mask
            objective = objective + wrap(partial(block, mask), tokens(count, count).requires_grad_()).square().sum()
        return step(layer, objective)

    for wrap in WRAPS:
        assert_close(train(wrap), train(lambda block, x: block(x)))


def tiny_model(kind, folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if kind == "mixtral":
        if rank_and_size()[0] == 0:
            transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained(folder)
        dist.barrier()
        return smartmoe.from_pretrained(folder).train()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    if kind == "upcycled":
        return smartmoe.replace_mlps(model, 4).train()
    for block in model.model.layers:
        gate = partial(smartmoe.gates.TopKGate, bias_rate=0.1)
        block.mlp = smartmoe.FMoETransformerMLP(2, 16, 16, world_size=2, gate=gate)
    smartmoe.follow_attention_mask(model)
    return model.train()


def attention_masks(kind, folder):
    def train(width, reentrant=None):
        model, objective = tiny_model(kind, folder), 0
        if reentrant is not None:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
        for length in 3 + dist.get_rank(), 6:  # two calls before one backward, as in DPO
            ids = nn.functional.pad(torch.arange(2 * length).view(2, -1) + 1, (0, max(0, width - length)))
            output = model(ids, (ids > 0).long() if width else None)
            objective = objective + output.logits[:, :length].square().mean()
        return step(model, objective)

    for reentrant in None, False, True:
        assert_close(train(9, reentrant), train(0))

    model, ids = tiny_model(kind, folder).eval(), torch.tensor([[0, 0, 5, 6]])
    with torch.no_grad():
        prefill = model(ids, attention_mask=ids > 0, use_cache=True)
        assert_close(
            prefill.logits,
            model(ids, attention_mask=(ids > 0).view(1, 1, 1, 4) & torch.ones(4, 4).tril().bool()).logits,
        )
        smartmoe.load_statistics(model)
        model.generate(ids, attention_mask=(ids > 0).long(), min_new_tokens=3, max_new_tokens=3)
    assert {int(load.experts.sum()) for load in smartmoe.load_statistics(model).values()} == {(2 + 2) * 2 * 2}


@pytest.mark.parametrize("kind", ["upcycled", "mixtral", "by hand"])
def test_a_transformers_models_attention_mask_counts(kind, tmp_path):
    pytest.importorskip("transformers")
    on_ranks(2, attention_masks, kind, tmp_path)
