"""Each cell of the fine-tuning table in docs/stacks.md, against the real library on two ranks."""

import gc
import os
from contextlib import contextmanager
from unittest.mock import patch

import jobs
import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from tiny_models import tiny
from transformers import AutoModelForCausalLM

import smartmoe

STACKS = ["trainer", "sft", "dpo", "accelerate", "lightning"]
# The families differ in what they call their weights on disk.
FAMILIES = dict(zip(STACKS, ["mixtral", "granitemoe", "qwen3_moe", "gpt_oss", "olmoe"]))
DENSE = dict(zip(STACKS, ["gpt2", "llama", "llama", "opt", "phi3"]))
NO_DROPOUT = {"gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, "opt": {"dropout": 0}}

plain = AutoModelForCausalLM.from_pretrained


@contextmanager
def launched():
    """What torchrun would tell the libraries."""
    variables = {}
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": "0"}
        variables |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "test", "OMP_NUM_THREADS": "1"}
    with patch.dict(os.environ, variables):
        gc.freeze()  # `Trainer` collects garbage again and again, which would take most of these tests' time
        try:
            yield
        finally:
            gc.unfreeze()
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def run(stack, model, folder, resume=None, **parts):
    with launched():
        figures = getattr(jobs, f"with_{stack}")(model, folder, resume, **parts)
    if dist.is_initialized():
        dist.barrier()
    return figures


def save_tiny(family, folder):
    tiny(family, vocab_size=jobs.WORDS, router_aux_loss_coef=0.1, **NO_DROPOUT.get(family, {})).save_pretrained(folder)


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=3e-4, rtol=0)


def run_and_resume(stack, load, folder, **parts):
    figures = run(stack, load(), folder / "ours", **parts)
    run(stack, load(), folder / "resumed", folder / "ours", **parts)
    return figures


def assert_alike(folder, reopen):
    """The reference has to be opened anew: plain `Trainer` itself skips most experts when it loads its best model."""
    for name in "ours", "resumed":
        assert_same_weights(reopen(folder / name / "last"), reopen(folder / "reference/last"))
    if (folder / "ours/best").exists():
        assert_same_weights(reopen(folder / "ours/best"), reopen(folder / "reference/checkpoint-2"))


def beside_the_plain_model(stack, folder):
    expected = run(stack, plain(folder / "base"), folder / "reference")
    figures = run_and_resume(stack, lambda: smartmoe.from_pretrained(folder / "base"), folder)
    assert figures == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("families", [FAMILIES, DENSE], ids=["moe", "dense"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_pretrained_model_trains_as_the_plain_one_does(stack, families, on_two_ranks, tmp_path):
    save_tiny(families[stack], tmp_path / "base")
    on_two_ranks(beside_the_plain_model, stack, tmp_path)
    assert_alike(tmp_path, plain)


def upcycled(folder, **options):
    torch.manual_seed(0)
    return smartmoe.from_pretrained(folder / "base", num_experts=3, **options)


def train_upcycled(stack, folder):
    return run_and_resume(stack, lambda: upcycled(folder), folder)


@pytest.mark.parametrize("stack", STACKS)
def test_an_upcycled_model_trains_as_in_one_process_and_is_balanced(stack, on_two_ranks, tmp_path):
    save_tiny(DENSE[stack], tmp_path / "base")
    expected = run(stack, upcycled(tmp_path), tmp_path / "reference")
    assert on_two_ranks(train_upcycled, stack, tmp_path)[0] == pytest.approx(expected, rel=1e-3)
    assert_alike(tmp_path, smartmoe.from_pretrained)
    run(stack, upcycled(tmp_path, router_aux_loss_coef=0), tmp_path / "unbalanced")
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(*(smartmoe.from_pretrained(tmp_path / name / "last") for name in ("ours", "unbalanced")))


def with_adapters(stack, folder):
    def adapted(load):
        return peft.PeftModel.from_pretrained(load(folder / "base"), folder / "adapter", is_trainable=True)

    expected = run(stack, adapted(plain), folder / "reference")
    figures = run_and_resume(stack, lambda: adapted(smartmoe.from_pretrained), folder)
    assert figures == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("stack", STACKS)
def test_lora_on_the_experts_trains_as_on_the_plain_model(stack, on_two_ranks, tmp_path):
    save_tiny(FAMILIES[stack], tmp_path / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], target_parameters=stacks)
    peft.get_peft_model(plain(tmp_path / "base"), config).save_pretrained(tmp_path / "adapter")
    on_two_ranks(with_adapters, stack, tmp_path)
    assert_alike(tmp_path, lambda folder: peft.PeftModel.from_pretrained(plain(tmp_path / "base"), folder))
