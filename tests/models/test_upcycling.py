"""Dense models that `replace_mlps` turned into MoEs."""

import copy
import json
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import DENSE, assert_same_outputs, error_of, local_experts, loss_of, step_together, tiny, tokens_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import smartmoe
from smartmoe.cli import main
from smartmoe.distributed import DistributedGroupedDataParallel
from smartmoe.routed import routed_layers


def upcycle_and_train(family, folder):
    rank, dense, model = dist.get_rank(), tiny(family), tiny(family)
    torch.manual_seed(rank)
    smartmoe.replace_mlps(model, num_experts=5)
    assert_same_outputs(model, dense, rank)
    model.save_pretrained(folder / "before")
    step_together(model, DistributedGroupedDataParallel)
    model.save_pretrained(folder / "after")
    return local_experts(model), model(tokens_of(0)).logits.tolist()


@pytest.mark.parametrize("family", DENSE)
def test_starts_as_the_dense_model_trains_as_one_process_and_loads_again(family, tmp_path):
    held, logits = zip(*on_ranks(3, upcycle_and_train, family, tmp_path))
    assert held == ([2, 2], [2, 2], [1, 1])
    alone, dense = smartmoe.from_pretrained(tmp_path / "before"), tiny(family)
    for model in alone, dense:
        (sum(loss_of(model, rank) for rank in range(3)) / 3).backward()
    torch.testing.assert_close(*(model.get_input_embeddings().weight.grad for model in (alone, dense)))
    torch.optim.SGD(alone.parameters(), 1).step()
    trained = smartmoe.from_pretrained(tmp_path / "after")
    torch.testing.assert_close(trained.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-4)
    for of_rank in logits:
        torch.testing.assert_close(trained(tokens_of(0)).logits, torch.tensor(of_rank), atol=1e-4, rtol=1e-4)


def fine_tune(folder, dtype, top_k):
    model = smartmoe.from_pretrained(folder, dtype, num_experts=3, top_k=top_k, layers=[1]).train()
    model.gradient_checkpointing_enable()
    ((_, layer),) = routed_layers(model)
    router, wrapped, losses = layer.gate.gate.weight.clone(), DistributedDataParallel(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(6):
        losses.append(loss_of(wrapped, dist.get_rank()))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert {p.dtype for p in model.parameters()} == {dtype}
    assert losses[-1] < losses[0] - 0.5 and not layer.gate.gate.weight.equal(router)


@pytest.mark.parametrize("dtype, top_k", [(torch.bfloat16, 2), (torch.float16, 1)])
def test_upcycles_while_loading_and_fine_tunes_in_half_precision(dtype, top_k, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    on_ranks(2, fine_tune, tmp_path, dtype, top_k)


def upcycle_parts(family, paths, folder):
    rank, model = dist.get_rank(), tiny(family, num_hidden_layers=3)
    for path in paths:
        smartmoe.replace_mlps(model.get_submodule(path), 3)
    assert_same_outputs(model, tiny(family, num_hidden_layers=3), rank)
    step_together(model, DistributedGroupedDataParallel)
    model.save_pretrained(folder, is_main_process=rank == 0, save_function=torch.save)  # as Accelerate's users do
    assert_same_outputs(smartmoe.from_pretrained(folder), model, rank)


@pytest.mark.parametrize(
    "family, paths",
    [
        ("bert", ["bert"]),
        ("bert", ["bert.encoder.layer.1"]),
        ("gpt2", ["transformer.h.2.mlp", "transformer.h.0"]),
        ("llama", ["model.layers.2"]),
    ],
)
def test_a_model_whose_parts_were_upcycled_generates_and_saves_all_experts(family, paths, tmp_path):
    on_ranks(2, upcycle_parts, family, paths, tmp_path)


def save_what_cannot_be_described(folder):
    uneven, mixed = tiny("gpt2"), smartmoe.replace_mlps(tiny("gpt2"), 2, layers=[0])
    for count, block in enumerate(uneven.transformer.h, 2):
        smartmoe.replace_mlps(block, count)
    mixed.transformer.h[1].mlp = smartmoe.FMoETransformerMLP(1, 16, 8, world_size=2)
    assert all("smartmoe.save_checkpoint" in error_of(model.save_pretrained, folder) for model in (uneven, mixed))


def test_a_model_that_could_not_be_loaded_again_is_not_saved(tmp_path):
    on_ranks(2, save_what_cannot_be_described, tmp_path)
    assert not any(tmp_path.iterdir())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ffn = nn.Sequential(nn.Linear(8, 12), nn.Softplus(), nn.Linear(12, 8, bias=False))

    def forward(self, x):
        return x + self.ffn(x)


def test_another_architecture_needs_only_the_names_of_its_parts():
    model, x = nn.Sequential(Block(), Block().requires_grad_(False)), torch.randn(3, 8)
    expected = model(x)
    assert "MLPParts" in error_of(smartmoe.replace_mlps, model, 4)
    smartmoe.replace_mlps(model, 4, top_k=1, parts=smartmoe.MLPParts("ffn.0", "ffn.1", "ffn.2"))
    torch.testing.assert_close(model(x), expected)
    assert [block.ffn[0].experts.htoh4.weight.requires_grad for block in model] == [True, False]


def test_bad_arguments_are_refused_and_leave_the_model_as_it_was():
    model = tiny("gpt2")
    refusal = partial(error_of, smartmoe.replace_mlps, model)
    assert "torchrun --nproc-per-node 4" in refusal(6, world_size=4)
    assert "num_experts" in refusal(0) and "top_k" in refusal(2, top_k=3) and "0 to 1" in refusal(2, layers=[2])
    assert "chunks" in refusal(2, chunks=-1)
    assert model.state_dict().keys() == tiny("gpt2").state_dict().keys()
    smartmoe.replace_mlps(model, 2)
    assert "already" in refusal(2) and "already" in error_of(smartmoe.replace_mlps, tiny("mixtral"), 2)
    with_norm = tiny("bitnet", intermediate_size=20, num_key_value_heads=2)
    assert "more than a gated MLP" in error_of(smartmoe.replace_mlps, with_norm, 2)


def test_copies_save_and_generate_with_their_own_weights(tmp_path):
    model = smartmoe.replace_mlps(tiny("gpt2"), 3)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.transformer.wpe.weight.data.zero_()
    for each in copies:
        assert_same_outputs(each, tiny("gpt2"), 0)
        each.save_pretrained(tmp_path)
        assert_same_outputs(smartmoe.from_pretrained(tmp_path), tiny("gpt2"), 0)


def test_the_saved_format_has_a_version_and_plain_transformers_does_not_misread_it(tmp_path):
    tiny("opt").save_pretrained(tmp_path / "in")
    smartmoe.replace_mlps(tiny("opt"), 3, layers=[0]).save_pretrained(tmp_path / "in")
    assert "model.safetensors" in error_of(AutoModelForCausalLM.from_pretrained, tmp_path / "in")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert_same_outputs(smartmoe.from_pretrained(tmp_path / "out"), tiny("opt"), 0)
    path = tmp_path / "out/smartmoe.safetensors.index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"metadata": {"smartmoe_format": 2}}))
    assert "format 2" in error_of(smartmoe.from_pretrained, tmp_path / "out")
    tiny("gpt2").save_pretrained(tmp_path / "in")  # which leaves our index there
    assert_same_outputs(smartmoe.from_pretrained(tmp_path / "in"), tiny("gpt2"), 0)
