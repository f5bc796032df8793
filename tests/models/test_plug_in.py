"""transformers' own expert parallelism with `ep_implementation="smartmoe"`, against one process."""

import subprocess
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import error_of, greedy, loss_of, tiny, tokens_of
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import smartmoe

pytest.importorskip("transformers.distributed.expert_parallel")
from transformers.distributed import DistributedConfig

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def launched():
    """As torchrun would describe the ranks, which transformers reads."""
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    return mock.patch.dict("os.environ", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)


def load(folder, **sizes):
    config = DistributedConfig(**sizes, ep_implementation="smartmoe")
    with launched():
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train_generate_save(family, folder, sizes):
    model, reference = load(folder, **sizes), tiny(family)
    batches, batch = (each // sizes.get("tp_size", 1) for each in (dist.get_world_size(), dist.get_rank()))
    route = smartmoe.RoutedExperts.route
    with mock.patch.object(smartmoe.RoutedExperts, "route", autospec=True, side_effect=route) as ours:
        loss_of(model.train(), batch).backward()
    assert ours.call_count == sum(name.endswith(".experts") for name, _ in reference.named_modules())
    (sum(loss_of(reference, each) for each in range(batches)) / batches).backward()
    grads = [{name: whole(p.grad) for name, p in each.named_parameters()} for each in (model, reference)]
    torch.testing.assert_close(*grads, **CLOSE)
    assert greedy(model.eval(), tokens_of(batch), 2 + batch).equal(greedy(reference, tokens_of(batch), 2 + batch))
    model.save_pretrained(folder / "out")
    dist.barrier()
    saved = AutoModelForCausalLM.from_pretrained(folder / "out")
    torch.testing.assert_close(saved.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    "ranks, family, sizes",
    [
        (2, "gpt_oss", {"fsdp_size": 2, "ep_size": 2}),
        (2, "qwen3_moe", {"tp_size": 2, "ep_size": 2}),
        (4, "deepseek_v3", {"fsdp_size": 4, "ep_size": 2}),
        (4, "qwen2_moe", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}),
        (4, "granitemoe", {"fsdp_size": 2, "tp_size": 2, "ep_size": 2}),
    ],
)
def test_gradients_text_and_saved_weights_match_one_process(ranks, family, sizes, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    on_ranks(ranks, train_generate_save, family, tmp_path, sizes)


def compiled_and_adapted(folder):
    def compiled(model, fullgraph):
        torch.compiler.reset()
        for block in model.model.layers:
            block.compile(backend="aot_eager", fullgraph=fullgraph)
        return model

    def adapted(model, **targets):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))

    def assert_same_gradients(model, reference, batches):
        loss_of(model.train(), dist.get_rank() % batches).backward()
        (sum(loss_of(reference, each) for each in range(batches)) / batches).backward()
        trained = [[whole(p.grad) for p in each.parameters() if p.requires_grad] for each in (model, reference)]
        torch.testing.assert_close(*trained, **CLOSE)

    for sizes, batches in ({"tp_size": 2, "ep_size": 2}, 1), ({"fsdp_size": 2, "ep_size": 2}, 2):
        assert_same_gradients(compiled(load(folder, **sizes), fullgraph=batches == 1), tiny("olmoe"), batches)
        with pytest.raises(RuntimeError, match="DTensor"):  # PEFT's own error
            loss_of(adapted(load(folder, **sizes), target_parameters=["experts.down_proj"]), 0)
    pair = load(folder, tp_size=2, ep_size=2), tiny("olmoe")
    assert_same_gradients(*(adapted(each, target_modules=["q_proj"]) for each in pair), 1)


def test_it_compiles_and_takes_lora_on_attention(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path)
    on_ranks(2, compiled_and_adapted, tmp_path, seconds=120)


def under_trainer(folder):
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 372, (8, 6))]
    options = {"per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.5}
    options |= {"save_only_model": True}  # transformers cannot save such a model's optimizer
    for name in "all_to_all", "smartmoe":
        config = DistributedConfig(fsdp_size=2, ep_size=2, ep_implementation=name)
        with launched():
            model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
            arguments = TrainingArguments(folder / name, num_train_epochs=1, use_cpu=True, disable_tqdm=True, **options)
            trainer = Trainer(model, arguments, train_dataset=data)
            trainer.train()
            trainer.save_model()
    dist.barrier()
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("smartmoe", "all_to_all"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **CLOSE)
    stacks = [each.model.layers[0].mlp.experts.down_proj for each in (ours, tiny("olmoe"))]
    assert not torch.allclose(*stacks, **CLOSE)


def test_trainer_trains_and_saves_as_with_transformers_own_dispatch(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path)
    on_ranks(2, under_trainer, tmp_path, fresh=True)


def other_experts(folder):
    kind = type(tiny("olmoe").model.layers[0].mlp.experts)
    build = kind.__init__

    def with_a_scale(self, config):
        build(self, config)
        self.register_buffer("scale", torch.ones(1))

    with mock.patch.object(kind, "__init__", with_a_scale):
        return error_of(load, folder, fsdp_size=2, ep_size=2)


def test_experts_that_are_more_than_mlps_are_refused(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path)
    assert all("more than a stack of MLPs (scale)" in error for error in on_ranks(2, other_experts, tmp_path))


def test_it_is_registered_if_smartmoe_is_imported_first():
    program = """
import sys, smartmoe, torch
assert "transformers" not in sys.modules
from transformers.distributed.expert_parallel import EPImplementationInterface
torch.nn.Sequential(torch.nn.ReLU())
assert "smartmoe" in EPImplementationInterface() and "smartmoe.models" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
