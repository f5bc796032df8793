"""Each cell of the fine-tuning table in docs/stacks.md, against the real library on two ranks."""

import gc
import io
import os
import runpy
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import jobs
import peft
import pytest
import torch
import torch.distributed as dist
import trl
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from tiny_models import tiny
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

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


def run_and_resume(stack, load, folder):
    figures = run(stack, load(), folder / "ours")
    run(stack, load(), folder / "resumed", folder / "ours")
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
    if DENSE[stack] == "llama":  # the other families' folders need their code, which tests/models runs
        last = tmp_path / "ours/last"
        torch.testing.assert_close(*(load(last)(jobs.HELD_OUT).logits for load in (plain, smartmoe.from_pretrained)))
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


def with_a_moving_reference(folder):
    loaders = {"reference": plain, "ours": smartmoe.from_pretrained}
    expected, figures = (run("dpo", load(folder / "base"), folder / name, sync=True) for name, load in loaders.items())
    assert figures == pytest.approx(expected, rel=1e-3)


def test_dpo_blends_all_experts_into_the_reference_that_it_has_opened(on_two_ranks, tmp_path):
    save_tiny("qwen3_moe", tmp_path / "base")  # one expert a rank, which would be broadcast without an error
    on_two_ranks(with_a_moving_reference, tmp_path)


def with_a_spread_reference(folder):
    policy, reference = (smartmoe.from_pretrained(folder / "upcycled") for _ in range(2))
    return run("dpo", policy, folder / str(dist.is_initialized()), ref_model=reference)


def test_dpo_takes_a_saved_upcycled_model_as_its_reference(on_two_ranks, tmp_path):
    save_tiny("llama", tmp_path / "base")
    upcycled(tmp_path).save_pretrained(tmp_path / "upcycled")
    expected = with_a_spread_reference(tmp_path)
    assert on_two_ranks(with_a_spread_reference, tmp_path)[0] == pytest.approx(expected, rel=1e-3)
    assert on_two_ranks(with_the_reference_that_trl_opens, tmp_path)[0] == pytest.approx(expected, rel=1e-3)


def with_the_reference_that_trl_opens(folder):
    return run("dpo", smartmoe.from_pretrained(folder / "upcycled"), folder / "opened")


def run_example(*arguments):
    script = str(Path(__file__).parents[2] / "examples/finetune.py")
    with launched(), redirect_stdout(io.StringIO()) as out, patch("sys.argv", [script, *map(str, arguments)]):
        runpy.run_path(script)
    return out.getvalue()


def test_the_example_trains_an_adapter_for_plain_peft(on_two_ranks, tmp_path):
    save_tiny("granitemoe", base := tmp_path / "base")
    tokenizer = jobs.tokenizer()
    tokenizer.chat_template = "{% for each in messages %} w2 {{ each.content }} w3{% endfor %}"
    tokenizer.save_pretrained(base)
    printed = on_two_ranks(run_example, "--model", base, "--output", tmp_path / "out", "--steps", 2)
    assert "The capital of Italy?" in printed[0]
    adapter = peft.PeftModel.from_pretrained(plain(base), tmp_path / "out")
    updates = [weight for name, weight in adapter.named_parameters() if "experts" in name and "lora_B" in name]
    assert len(updates) == 4 and all(weight.any() for weight in updates)


def test_trl_adds_the_balance_loss_once(tmp_path):
    """An upcycled model gets the same gradients from TRL's `aux_loss` as from its own `loss`, attached or not."""
    rows = Dataset.from_dict({"input_ids": jobs.ROWS.tolist(), "labels": jobs.ROWS.tolist()})

    def first_norm(model, kind=trl.SFTTrainer, config=trl.SFTConfig, attach=None):
        if attach:
            smartmoe.attach_balance_loss(model, attach)
        with launched():
            args = jobs.arguments(config, tmp_path / "out")
            args.max_steps, args.eval_strategy, args.save_strategy = 1, "no", "no"
            (trainer := kind(model, args, train_dataset=rows, processing_class=jobs.tokenizer())).train()
        return trainer.state.log_history[0]["grad_norm"]

    save_tiny("llama", tmp_path / "base")
    expected = pytest.approx(first_norm(upcycled(tmp_path, router_aux_loss_coef=2), Trainer, TrainingArguments), 1e-5)
    assert first_norm(upcycled(tmp_path, router_aux_loss_coef=2)) == expected
    assert first_norm(upcycled(tmp_path, router_aux_loss_coef=2), attach=5) == expected
    assert first_norm(upcycled(tmp_path, router_aux_loss_coef=4)) != expected
    save_tiny("mixtral", moe := tmp_path / "moe")
    assert first_norm(smartmoe.from_pretrained(moe), attach=5) == pytest.approx(first_norm(plain(moe)), 1e-5)
