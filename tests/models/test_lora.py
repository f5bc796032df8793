"""PEFT's LoRA on spread experts, against plain PEFT in one process."""

import copy
import time
from itertools import product
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
from peft.tuners.lora.layer import ParamWrapper
from ranks import on_ranks
from safetensors.torch import save_file
from tiny_models import DENSE, assert_same_outputs, error_of, greedy, loss_of, tiny, tokens_of
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import smartmoe
from smartmoe.routed import routed_layers

BOTH = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BIASES = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj_bias"]}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def adapted(model, targets=BOTH):
    """With the same adapter whatever the model's ranks, and one that changes its outputs."""
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets))


def optimizer_for(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3, momentum=0.9)


def step(model, optimizer, batches):
    (sum(loss_of(model, batch) for batch in batches) / len(batches)).backward()
    if hasattr(model, "allreduce_params"):
        model.allreduce_params()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def with_fsdp(model):
    smartmoe.shard_experts(model)
    for block in model.get_base_model().model.layers:
        fully_shard(block)
    return fully_shard(model)


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return DistributedDataParallel(model.train())


def compiled(model):
    torch.compiler.reset()
    for block in model.get_base_model().model.layers:
        block.compile(backend="aot_eager", fullgraph=True)
    return DistributedDataParallel(model)


def without_wrapper(model):
    return model


def assert_same_adapters(model, reference):
    ours, theirs = map(peft.get_peft_model_state_dict, (model, reference))
    assert any(".experts." in key for key in theirs) or not any(".experts" in key for key in reference.state_dict())
    whole = {key: t.full_tensor() if hasattr(t, "full_tensor") else t for key, t in ours.items()}
    torch.testing.assert_close(whole, theirs, **CLOSE)
    return whole


def train_resume_merge(family, folder, targets, wrapper, options):
    everyone = [0] if options.get("same_tokens") else range(dist.get_world_size())
    mine = everyone[dist.get_rank() % len(everyone)]

    def start():
        model = adapted(smartmoe.from_pretrained(folder, **options), targets)
        return model, wrapper(model), optimizer_for(model)

    reference, (model, wrapped, optimizer) = adapted(tiny(family), targets), start()
    its_optimizer = optimizer_for(reference)
    assert_same_adapters(model, reference)
    step(reference, its_optimizer, everyone)
    step(wrapped, optimizer, [mine])
    smartmoe.save_checkpoint(folder / "checkpoint", wrapped, optimizer)
    model, wrapped, optimizer = start()
    smartmoe.load_checkpoint(folder / "checkpoint", wrapped, optimizer)
    step(reference, its_optimizer, everyone)
    step(wrapped, optimizer, [mine])
    assert_same_adapters(model, reference)

    if wrapper is with_fsdp:  # PEFT saves no DTensors
        state = {key: t.full_tensor() for key, t in model.state_dict().items() if "lora_" in key}
        model.save_pretrained(folder / "adapter", is_main_process=dist.get_rank() == 0, state_dict=state)
    elif dist.get_rank() == 0:
        model.save_pretrained(folder / "adapter")
    dist.barrier()
    assert_same_adapters(peft.PeftModel.from_pretrained(tiny(family), folder / "adapter"), reference)
    reopened = peft.PeftModel.from_pretrained(smartmoe.from_pretrained(folder, **options), folder / "adapter")
    assert_same_outputs(reopened, reference, mine)
    model.merge_and_unload().save_pretrained(folder / "merged")
    if family in DENSE:  # it is a plain model now, whose other ranks do not wait for the save
        dist.barrier()
    merged = AutoModelForCausalLM.from_pretrained(folder / "merged")
    torch.testing.assert_close(merged.state_dict(), reference.merge_and_unload().state_dict(), **CLOSE)


@pytest.mark.parametrize(
    "ranks, family, targets, wrapper, options",
    [
        (3, "qwen3_moe", BOTH, DistributedDataParallel, {}),  # the ranks hold 1, 1 and 0 experts
        (3, "mixtral", {"target_modules": "all-linear"}, with_checkpointing, {}),
        (3, "gpt_oss", BIASES, smartmoe.DistributedGroupedDataParallel, {}),
        (4, "granitemoe", BOTH, with_fsdp, {"world_size": 2}),
        (2, "llama4_text", BOTH, compiled, {}),
        (2, "olmoe", BOTH, without_wrapper, {"same_tokens": True}),
        (3, "llama", {"target_modules": "all-linear"}, DistributedDataParallel, {}),
        (1, "deepseek_v3", {"target_modules": "all-linear"}, without_wrapper, {}),
    ],
)
def test_trains_resumes_saves_and_merges_as_plain_peft_does(ranks, family, targets, wrapper, options, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    on_ranks(ranks, train_resume_merge, family, tmp_path, targets, wrapper, options)


def switch_adapters(folder):
    rank, (model, reference) = dist.get_rank(), map(adapted, (smartmoe.from_pretrained(folder), tiny("olmoe")))
    for name, layer in routed_layers(model):
        order, whole = torch.randperm(12), reference.get_submodule(name).state_dict()
        layer.load_state_dict({key: t[order.chunk(2)[rank]] for key, t in whole.items()} | {"placement": order})
    for each in model, reference:
        torch.manual_seed(2)
        each.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False, **BOTH))
        each.base_model.set_adapter(["default", "other"])
    assert_same_outputs(copy.deepcopy(model), reference, rank)
    with model.disable_adapter():
        assert_same_outputs(model, tiny("olmoe"), rank)
    model.merge_adapter(safe_merge=True)
    assert_same_outputs(model, reference, rank)
    model.unmerge_adapter()
    with smartmoe.serving(model):
        if rank == 1:
            assert greedy(model, tokens_of(0), 3).equal(greedy(reference, tokens_of(0), 3))
    with pytest.raises(ValueError, match="with other adapters"), smartmoe.serving(model):
        if rank == 1:
            with model.disable_adapter(), torch.no_grad():
                model(tokens_of(0))
    model.base_model.set_adapter(["default", "other"][rank])
    assert "the active adapters" in error_of(model, tokens_of(rank))
    assert_same_outputs(model.unload(), tiny("olmoe"), rank)


def test_several_adapters_on_moved_experts_and_on_ranks_that_only_serve(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path)
    on_ranks(2, switch_adapters, tmp_path)


def through_transformers(folder):
    model, reference = smartmoe.from_pretrained(folder), adapted(tiny("qwen2_moe"))
    reference.save_pretrained(folder / f"theirs{dist.get_rank()}")
    model.load_adapter(folder / f"theirs{dist.get_rank()}")
    assert_same_outputs(model, reference, dist.get_rank())
    model.save_pretrained(folder / "ours")
    assert_same_adapters(peft.PeftModel.from_pretrained(tiny("qwen2_moe"), folder / "ours"), reference)


def test_transformers_loads_and_saves_adapters_too(tmp_path):
    tiny("qwen2_moe").save_pretrained(tmp_path)
    on_ranks(3, through_transformers, tmp_path)


def open_adapter(folder):
    ours = peft.PeftModel.from_pretrained(smartmoe.from_pretrained(folder), folder / "adapter")
    theirs = peft.PeftModel.from_pretrained(tiny("mixtral"), folder / "adapter")
    assert_same_outputs(ours, theirs, dist.get_rank())
    assert not torch.allclose(theirs(tokens_of(0)).logits, tiny("mixtral")(tokens_of(0)).logits, **CLOSE)


def test_an_adapter_from_when_each_expert_had_its_own_linear_layers(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "adapter")
    weights = {}
    for layer, expert in product(range(2), range(5)):
        for name, inputs, outputs in ("w1", 16, 20), ("w2", 20, 16), ("w3", 16, 20):
            key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
            weights[f"{key}.lora_A.weight"] = torch.randn(2, inputs) / 8
            weights[f"{key}.lora_B.weight"] = torch.randn(outputs, 2) / 8
    save_file(weights, tmp_path / "adapter/adapter_model.safetensors")
    on_ranks(3, open_adapter, tmp_path)


def merge_at_different_times(folder):
    late, alone = (adapted(smartmoe.from_pretrained(folder)) for _ in range(2))
    time.sleep(0.5 * dist.get_rank())
    late.merge_and_unload().save_pretrained(folder / "merged")
    merged, expected = AutoModelForCausalLM.from_pretrained(folder / "merged"), adapted(tiny("mixtral"))
    torch.testing.assert_close(merged.state_dict(), expected.merge_and_unload().state_dict(), **CLOSE)
    with patch("smartmoe.parallel.state.readers.BLOCKED_SECONDS", 0.1):  # the other rank will never merge
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="merged adapters"):
                alone.merge_and_unload().save_pretrained(folder / "half")
        dist.barrier()
    assert not (folder / "half/config.json").exists()


def test_a_model_is_never_saved_with_only_some_ranks_experts_merged(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    on_ranks(2, merge_at_different_times, tmp_path)


def changed_peft(folder):
    del ParamWrapper.get_delta_factors
    with pytest.raises(RuntimeError, match="update_layer cannot be used with experts on several ranks"):
        adapted(smartmoe.from_pretrained(folder))
    adapted(smartmoe.from_pretrained(folder), {"target_modules": ["q_proj"]})(tokens_of(0))


def test_a_peft_that_has_changed_is_refused(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    on_ranks(2, changed_peft, tmp_path, fresh=True)
