"""Hugging Face models, loaded across ranks, against plain transformers in one process."""

import json

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import SLOW_LINK, pretend
from safetensors.torch import load_file, save_file
from tiny_models import (
    DENSE,
    SPARSE,
    assert_same_outputs,
    auto_class,
    error_of,
    greedy,
    local_experts,
    step_alone,
    step_together,
    tiny,
    tokens_of,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

import smartmoe
from smartmoe.cli import main
from smartmoe.distributed import DistributedGroupedDataParallel
from smartmoe.routed import routed_layers


def keys_in(folder):
    return {key for path in folder.glob("*.safetensors") for key in load_file(path)}


def assert_same_weights(folder, reference, family, **tolerance):
    reopened, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(reopened.state_dict(), reference.state_dict(), **tolerance)


def load_train_save(family, folder, wrapper, **options):
    reference = tiny(family)
    model = smartmoe.from_pretrained(folder / "in", **options)
    assert type(model) is type(reference) and local_experts(model)
    if family in SPARSE:
        ours, theirs = ([(name, p.shape[1:]) for name, p in each.named_parameters()] for each in (model, reference))
        assert ours == theirs
    assert_same_outputs(model, reference, dist.get_rank())
    step_alone(reference)
    step_together(model, wrapper)
    model.save_pretrained(folder / "out")
    if options.get("world_size") == 1:  # nothing is spread, so no rank has waited for the first
        dist.barrier()
    assert_same_weights(folder / "out", reference, family, atol=1e-4, rtol=1e-4)
    return local_experts(model)[0]


@pytest.mark.parametrize("family", [*SPARSE, *DENSE])
def test_outputs_gradients_and_saved_weights_match_transformers(family, tmp_path):
    """Three ranks divide neither the experts nor the hidden units, and one has none of Qwen3's two experts."""
    tiny(family).save_pretrained(tmp_path / "in", max_shard_size="20KB")
    held = on_ranks(3, load_train_save, family, tmp_path, DistributedGroupedDataParallel)
    assert max(held) - min(held) <= 1
    assert keys_in(tmp_path / "out") == keys_in(tmp_path / "in")


@pytest.mark.parametrize(
    "ranks, family, options",
    [
        (1, "gpt_oss", {}),
        (2, "opt", {}),
        (2, "granitemoe", {"overlap": False}),
        (4, "mixtral", {"world_size": 2}),
        (2, "olmoe", {"world_size": 1}),
    ],
)
def test_torch_ddp_with_replicas_from_bin_shards(ranks, family, options, tmp_path):
    model = tiny(family)
    model.config.save_pretrained(tmp_path / "in")
    state = model.state_dict()
    files = {key: f"pytorch_model-{i % 2}.bin" for i, key in enumerate(state)}
    for zipped, name in enumerate(sorted(set(files.values()))):
        shard = {key: tensor for key, tensor in state.items() if files[key] == name}
        torch.save(shard, tmp_path / "in" / name, _use_new_zipfile_serialization=bool(zipped))
    (tmp_path / "in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    on_ranks(ranks, load_train_save, family, tmp_path, DistributedDataParallel, **options)


def with_fsdp(model):
    smartmoe.shard_experts(model)
    for block in model.model.layers:
        fully_shard(block)
    return fully_shard(model)


@pytest.mark.parametrize("family, ranks", [("granitemoe", 4), ("llama with bias", 2)])
def test_fsdp(family, ranks, tmp_path):
    tiny(family).save_pretrained(tmp_path / "in")
    on_ranks(ranks, load_train_save, family, tmp_path, with_fsdp, world_size=2)


def balance_loss_then_move(folder):
    model, reference = smartmoe.from_pretrained(folder / "in"), tiny("olmoe")
    losses = [each(tokens_of(dist.get_rank()), output_router_logits=True).aux_loss for each in (model, reference)]
    torch.testing.assert_close(*losses)
    for name, layer in routed_layers(model):
        order = torch.randperm(12)
        mine, whole = order.chunk(2)[dist.get_rank()], reference.get_submodule(name)
        weights = {"gate_up_proj": whole.gate_up_proj[mine], "down_proj": whole.down_proj[mine]}
        layer.load_state_dict(weights | {"placement": order})
    model.save_pretrained(folder / "out")
    assert_same_weights(folder / "out", reference, "olmoe")


def test_the_balance_loss_is_the_models_own_and_moved_experts_keep_their_ids(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path / "in")
    on_ranks(2, balance_loss_then_move, tmp_path)


def rebalance_then_save(folder):
    pretend(SLOW_LINK)
    model = smartmoe.from_pretrained(folder / "in", shadow=False).train()
    for _, layer in routed_layers(model):  # rank 0 holds both popular experts
        x = torch.randn(80, 16)
        layer(x, torch.arange(80)[:, None] % 2, torch.ones(80, 1)).sum().backward()
    assert len(smartmoe.rebalance(model, steps=10**9)) == 2
    assert_same_outputs(model.eval(), tiny("gpt_oss"), dist.get_rank())
    model.save_pretrained(folder / "out")
    assert_same_weights(folder / "out", tiny("gpt_oss"), "gpt_oss")


def test_rebalancing_moves_the_experts(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path / "in")
    on_ranks(2, rebalance_then_save, tmp_path)


def load_whole_state(family, folder):
    model, reference = smartmoe.from_pretrained(folder), tiny(family)
    step_alone(reference)
    model.load_state_dict(reference.state_dict())
    assert_same_outputs(model, reference, dist.get_rank())


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_rank_takes_its_share_of_a_plain_models_state_dict(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    on_ranks(3, load_whole_state, family, tmp_path)


def load_released_names(family, folder, kind):
    """The first release kept a `StackedMLP` in the layer, as `RoutedExperts` does."""
    reference, model, released = tiny(family), smartmoe.from_pretrained(folder), smartmoe.from_pretrained(folder)
    step_alone(reference)
    reference.zero_grad()
    pairs = {}
    for name, layer in list(routed_layers(released)):
        whole, mine = reference.get_submodule(name), layer.placement.experts_of(layer.rank)
        stack = smartmoe.StackedMLP(len(mine), 16, 20, gated=True, bias=whole.has_bias)
        for old, (new, _) in zip(stack.parameters(), whole.named_parameters()):
            turn = torch.Tensor.mT.__get__ if whole.is_transposed and old.ndim == 3 else torch.clone
            old.data.copy_(turn(getattr(whole, new)[mine]))
            pairs[old] = model.get_parameter(f"{name}.{new}"), turn
        released.set_submodule(name, smartmoe.RoutedExperts(stack, num_experts=layer.placement.num_experts))
    released.load_state_dict({k: v for k, v in reference.state_dict().items() if ".experts." not in k}, strict=False)
    model.load_state_dict(released.state_dict())
    assert_same_outputs(model, reference, dist.get_rank())

    def step(optimizer):
        torch.manual_seed(dist.get_rank())
        for old, (new, turn) in pairs.items():
            old.grad = torch.randn_like(old)
            new.grad = turn(old.grad).contiguous()
        optimizer.step()

    theirs, ours = kind(list(pairs), lr=0.01), kind([new for new, _ in pairs.values()], lr=0.01)
    for old in pairs:
        old.grad = torch.rand_like(old)
    theirs.step()
    smartmoe.save_checkpoint(folder / "checkpoint", released, theirs)
    smartmoe.load_checkpoint(folder / "checkpoint", model, ours)
    step(theirs), step(ours)
    for old, (new, turn) in pairs.items():
        torch.testing.assert_close(new, turn(old))


@pytest.mark.parametrize(
    "family, kind", [("mixtral", torch.optim.Adam), ("gpt_oss", torch.optim.Adam), ("gpt_oss", torch.optim.Adafactor)]
)
def test_state_dicts_and_checkpoints_with_the_released_names_load(family, kind, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    on_ranks(2, load_released_names, family, tmp_path, kind)


def same_prompt(family, folder):
    model, ids = smartmoe.from_pretrained(folder, same_tokens=True), tokens_of(0)
    assert_same_outputs(model, tiny(family), 0)
    assert "different prompts" in error_of(greedy, model, tokens_of(dist.get_rank()), 2)
    torch.manual_seed(dist.get_rank())
    return [model.generate(ids, max_new_tokens=6, do_sample=True).tolist() for _ in range(2)]


@pytest.mark.parametrize("family", ["mixtral", "bloom"])
def test_ranks_with_the_same_tokens_sample_alike_whatever_their_seeds(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    first, second = on_ranks(2, same_prompt, family, tmp_path)
    assert first == second and first[0] != first[1]


def unequal_work(folder):
    model, reference = smartmoe.from_pretrained(folder), tiny("mixtral")
    with smartmoe.serving(model):
        for call in range(2 * dist.get_rank()):
            assert greedy(model, tokens_of(call), 3).equal(greedy(reference, tokens_of(call), 3))


def test_ranks_may_call_generate_unequally_often_while_serving(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    on_ranks(3, unequal_work, tmp_path)


def test_dtype_config_changes_and_a_new_head(tmp_path):
    tiny("deepseek_v3").save_pretrained(tmp_path)
    ours = smartmoe.from_pretrained(tmp_path, "bfloat16", attn_implementation="eager", rms_norm_eps=0.5)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16", rms_norm_eps=0.5)
    assert ours.config._attn_implementation == "eager" and not ours.training
    for name, tensor in theirs.state_dict().items():
        assert ours.state_dict()[name].dtype == tensor.dtype
    torch.testing.assert_close(ours(tokens_of(0)).logits, theirs(tokens_of(0)).logits, atol=0.05, rtol=0.05)
    classifier = smartmoe.from_pretrained(tmp_path, model_class=AutoModelForSequenceClassification, num_labels=3)
    assert classifier(tokens_of(0)).logits.shape == (2, 3)
    with pytest.raises(TypeError, match="ovrlap"):
        smartmoe.from_pretrained(tmp_path, ovrlap=False)
    assert "dtype must be" in error_of(smartmoe.from_pretrained, tmp_path, torch.int8)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "opt"])
def test_convert_writes_what_transformers_would(family, tmp_path):
    tiny(family).save_pretrained(tmp_path / "in")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--dtype", "float16"]) == 0
    assert keys_in(tmp_path / "out") == keys_in(tmp_path / "in")
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype="float16")
    assert_same_weights(tmp_path / "out", reference, family, atol=0, rtol=0)


def test_experts_of_another_layout_are_refused_by_name(tmp_path):
    sizes = {"ffn_hidden_size": 8, "moe_num_experts": 2}
    tiny("dbrx", ffn_config=sizes, attn_config={"kv_n_heads": 2, "rope_theta": 1e4}).save_pretrained(tmp_path)
    assert all("DbrxExperts" in error for error in on_ranks(2, load_error, tmp_path))


def test_experts_that_need_another_conversion_are_left_to_transformers(tmp_path):
    reference = tiny("granitemoe")
    reference.save_pretrained(tmp_path / "in", save_original_format=False)
    path = tmp_path / "in/model.safetensors"
    turn = {key: tensor.mT.contiguous() for key, tensor in load_file(path).items() if "down_proj" in key}
    kept = {key: tensor.clone() for key, tensor in load_file(path).items() if key not in turn}
    save_file(kept | {key.replace("down_proj", "turned"): tensor for key, tensor in turn.items()}, path)
    usual = get_checkpoint_conversion_mapping("granitemoe")
    unusual = WeightConverter("experts.turned", "experts.down_proj", [Transpose(1, 2)])
    register_checkpoint_conversion_mapping("granitemoe", [unusual], overwrite=True)
    try:
        model = smartmoe.from_pretrained(tmp_path / "in")
    finally:
        register_checkpoint_conversion_mapping("granitemoe", usual, overwrite=True)
    assert_same_outputs(model, reference, 0)
    model.save_pretrained(tmp_path / "out")
    assert_same_weights(tmp_path / "out", reference, "granitemoe")


def failing_save(folder):
    model = smartmoe.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    _, last = list(routed_layers(model))[-1]
    last.stored_weights = lambda *_: open(folder / "no/such/folder")  # noqa: SIM115
    return error_of(model.save_pretrained, folder)


def test_saving_over_the_loaded_folder_replaces_it_wholly_or_not_at_all(tmp_path):
    reference = tiny("mixtral")
    reference.save_pretrained(tmp_path)
    before = sorted(tmp_path.iterdir())
    assert all("no/such/folder" in message for message in on_ranks(2, failing_save, tmp_path))
    assert sorted(tmp_path.iterdir()) == before
    assert_same_weights(tmp_path, reference, "mixtral")
    model = smartmoe.from_pretrained(tmp_path)
    for changed in model, reference:
        changed.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    assert_same_weights(tmp_path, reference, "mixtral")
    assert_same_outputs(model, reference, 0)


def load_error(folder):
    return error_of(smartmoe.from_pretrained, folder)


@pytest.mark.parametrize(
    "lost, message",
    [
        ("1.block_sparse_moe.experts.4.w3", "lacks model.layers.1.block_sparse_moe.experts.4.w3.weight"),
        ("1.block_sparse_moe.experts.", "lacks model.layers.1.mlp.experts."),
        ("w3", "lacks"),
        ("0.self_attn.q_proj", "lacks model.layers.0.self_attn.q_proj.weight"),
        ("lm_head", "lacks lm_head.weight"),
    ],
)
def test_a_missing_weight_is_an_error_on_every_rank(lost, message, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if lost not in key}, path)
    assert all(message in error for error in on_ranks(2, load_error, tmp_path))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"num_local_experts": 4}, "more than its config's 4 experts"),
        ({"intermediate_size": 24}, "has shape"),
        ({"vocab_size": 400}, "has shape"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised with gptq"),
        ({"model_type": "mine"}, "no model of type 'mine'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, message, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in load_error(tmp_path)
