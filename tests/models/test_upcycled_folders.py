"""The folder of an upcycled model, in plain transformers and back in smartmoe."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from tiny_models import DENSE, LLAMA, assert_same_outputs, auto_class, error_of, greedy, tiny, tokens_of
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import fully_shard
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GPT2LMHeadModel,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.trainer_utils import load_sharded_checkpoint

import smartmoe
from smartmoe.cli import main
from smartmoe.routed import routed_layers

SLIDING = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}
ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"embedding_multiplier": 2.0, "logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3}
# The class that transformers must open, the changes to the dense config, and the arguments of replace_mlps.
CASES = {
    "llama": ("MixtralForCausalLM", {"rope_parameters": ROPE | {"original_max_position_embeddings": 8}}, {}),
    "llama tied": ("MixtralForCausalLM", {"tie_word_embeddings": True, "head_dim": 4}, {"top_k": 1}),
    "llama base": ("MixtralModel", {}, {}),
    "llama classifier": ("MixtralForSequenceClassification", {}, {}),
    "mistral": ("MixtralForCausalLM", {"sliding_window": 2, "num_key_value_heads": 1, "router_aux_loss_coef": 0}, {}),
    "qwen2": ("Qwen2MoeForCausalLM", {}, {"layers": [1]}),
    "qwen3": ("Qwen3MoeForCausalLM", {"head_dim": 4, "attention_bias": True}, {"layers": [0]}),
    "olmo2": ("FlexOlmoForCausalLM", {}, {}),
    "granite": ("GraniteMoeForCausalLM", FACTORS, {}),
    "llama in part": ("UpcycledLlamaForCausalLM", {}, {"layers": [1], "top_k": 1}),
    "llama with bias": ("UpcycledLlamaForCausalLM", {}, {}),
    "llama attention bias": ("UpcycledLlamaForCausalLM", {"attention_bias": True}, {}),
    "llama odd config": ("UpcycledLlamaForCausalLM", {"attention_dropout": None}, {}),
    "qwen3 sliding": ("UpcycledQwen3ForCausalLM", SLIDING | {"head_dim": 4}, {}),
    "phi3": ("UpcycledPhi3ForCausalLM", {}, {}),
    "bert": ("UpcycledBertForMaskedLM", {}, {}),
    "gpt2": ("UpcycledGPT2LMHeadModel", {}, {"parts": smartmoe.MLPParts("c_fc", "act", "c_proj")}),
    "gpt_neox": ("UpcycledGPTNeoXForCausalLM", {}, {}),
    "opt post-norm": ("UpcycledOPTForCausalLM", {}, {}),
    "bloom slow": ("UpcycledBloomForCausalLM", {}, {}),
}
IDS = tokens_of(0)


def upcycled(case, seed=1):
    """Its experts differ, as after training."""
    _, changes, recipe = CASES[case]
    model = tiny(case, **({} if case in DENSE else LLAMA) | changes)
    if case == "llama classifier":
        model = AutoModelForSequenceClassification.from_config(model.config).eval()
    model = smartmoe.replace_mlps(model.model if case == "llama base" else model, 3, **recipe)
    torch.manual_seed(seed)
    for _, layer in routed_layers(model):
        for parameter in layer.parameters():
            parameter.data.normal_(std=0.3)
    return model


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Saves every case, and has one process without smartmoe open them all."""
    root = tmp_path_factory.mktemp("cases")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(384)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for case in CASES:
        (model := upcycled(case)).save_pretrained(root / case / "saved")
        if case in ("llama", "gpt2"):
            PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / case / "saved")
        other = {"llama base": "AutoModel", "llama classifier": "AutoModelForSequenceClassification"}
        job = {"auto": other.get(case, auto_class(case).__name__), "dense": type(model).__name__, "ids": IDS}
        torch.save(job, root / case / "job.pt")
    variables = os.environ | {"HF_MODULES_CACHE": str(tmp_path_factory.mktemp("code")), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, Path(__file__).with_name("without_smartmoe.py"), root]
    subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, check=True)
    return root


@pytest.mark.parametrize("case", CASES)
def test_plain_transformers_opens_trains_and_saves_the_same_model(case, opened):
    model, results = upcycled(case), torch.load(opened / case / "results.pt")
    assert (results["class"], results["problems"]) == (CASES[case][0], [])
    assert results.get("refusals") == ([True] * 4 if results["class"].startswith("Upcycled") else None)
    assert_close(results["logits"], model(IDS)[0])
    if model.can_generate():
        assert results["text"].equal(greedy(model, IDS, 3))
    if case in ("llama", "gpt2"):
        assert results["tokens"] == smartmoe.load_tokenizer(opened / case / "saved")("w3 w5").input_ids == [3, 5]
    assert not torch.allclose(results["tuned"], results["logits"], atol=1e-3)
    assert_close(results["again"], results["tuned"])
    again = smartmoe.from_pretrained(opened / case / "again")
    assert type(again) is type(model)
    assert_close(again(IDS)[0], results["tuned"])


@pytest.mark.parametrize("case", CASES)
def test_smartmoe_opens_the_model_that_it_saved_and_runs_no_code_of_the_folder(case, opened, tmp_path):
    folder, model = shutil.copytree(opened / case / "saved", tmp_path / "saved"), upcycled(case)
    for path in folder.glob("*.py"):
        path.write_text("raise SystemExit('the code ran')")
    reopened = smartmoe.from_pretrained(folder)
    assert type(reopened) is type(model)
    torch.testing.assert_close(reopened.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert reopened.config.router_aux_loss_coef == model.config.router_aux_loss_coef


@pytest.mark.parametrize("case", ["llama", "qwen2", "granite", "gpt2"])
def test_saving_again_and_converting_give_the_same_folder(case, opened, tmp_path):
    folder, model = opened / case / "saved", upcycled(case)
    smartmoe.from_pretrained(folder).save_pretrained(tmp_path / "second")
    assert main(["convert", str(folder), str(tmp_path / "converted")]) == 0
    for each in tmp_path / "second", tmp_path / "converted":
        assert json.loads((each / "config.json").read_text()) == json.loads((folder / "config.json").read_text())
        assert_close(smartmoe.from_pretrained(each)(IDS)[0], model(IDS)[0])


def resume_and_save(root, out, cases):
    for case in cases:
        model, reference = upcycled(case, seed=2), smartmoe.from_pretrained(root / case / "saved", world_size=1)
        load_sharded_checkpoint(model, root / case / "saved", strict=False)  # as `Trainer` does
        assert_same_outputs(model, reference, dist.get_rank())
        if case == "qwen2":
            fully_shard(smartmoe.shard_experts(model))
        model.save_pretrained(out / case, max_shard_size="2KB")
        assert_same_outputs(AutoModelForCausalLM.from_pretrained(out / case), reference, 0)
        assert_same_outputs(smartmoe.from_pretrained(out / case), reference, dist.get_rank())


def test_two_ranks_resume_from_a_counterparts_names_and_save_under_them(opened, tmp_path):
    on_ranks(2, resume_and_save, opened, tmp_path, ["llama", "qwen2", "granite"])


def test_a_model_that_was_upcycled_block_by_block_resumes(tmp_path):
    (saved := upcycled("llama tied")).save_pretrained(tmp_path)
    model = tiny("llama", **CASES["llama tied"][1])
    for block in model.model.layers:
        smartmoe.replace_mlps(block, 3, top_k=1)
    load_sharded_checkpoint(model, tmp_path, strict=False)
    assert_same_outputs(model, saved, 0)


def test_the_tokenizer_stays_that_of_the_dense_model(tmp_path):
    """Transformers would give a Mixtral another class, which pads on the other side."""
    vocab = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}
    (tokenizer := LlamaTokenizer(vocab=vocab, merges=[], pad_token="</s>")).save_pretrained(tmp_path)
    upcycled("llama").save_pretrained(tmp_path)
    assert smartmoe.load_tokenizer(tmp_path)(["a", "a a"], padding=True) == tokenizer(["a", "a a"], padding=True)


def test_a_counterpart_that_has_become_another_model_opens_as_that(tmp_path):
    upcycled("qwen3").save_pretrained(tmp_path / "saved")
    (edited := AutoModelForCausalLM.from_pretrained(tmp_path / "saved", norm_topk_prob=False)).save_pretrained(tmp_path)
    assert_same_outputs(smartmoe.from_pretrained(tmp_path), edited, 0)
    stacked = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    stacked.save_pretrained(tmp_path, save_original_format=False)
    assert_same_outputs(smartmoe.from_pretrained(tmp_path), stacked, 0)


@pytest.mark.parametrize("key", ["gate.weight", "experts.2.w3.weight"])
def test_a_missing_weight_is_named(key, tmp_path):
    upcycled("llama").save_pretrained(tmp_path)
    for shard in tmp_path.glob("*.safetensors"):
        kept = {name: tensor.clone() for name, tensor in load_file(shard).items() if not name.endswith(f"moe.{key}")}
        save_file(kept, shard)
    message = error_of(smartmoe.from_pretrained, tmp_path)
    assert "lacks" in message and key in message


def test_what_transformers_could_not_rebuild_it_refuses(tmp_path):
    class Custom(GPT2LMHeadModel):
        pass

    rerouted = upcycled("llama")
    rerouted.model.layers[0].mlp.gate.scale = 2.0
    for name, model in ("rerouted", rerouted), ("custom", smartmoe.replace_mlps(Custom(tiny("gpt2").config), 3)):
        model.save_pretrained(tmp_path / name)
        assert "smartmoe" in error_of(AutoModelForCausalLM.from_pretrained, tmp_path / name, trust_remote_code=True)
