"""`smartmoe generate`, as users run it."""

import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, on_ranks
from tiny_models import MEGATRON, copy_of, greedy, tiny

import smartmoe
from smartmoe.cli import main
from smartmoe.cli.generate.prompts import typed_prompts

TOP2 = MEGATRON / "top2"
PROMPTS = ["the fox", "the small red robot", "the", "the old " * 13 + "horse", "a quiet ship"]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}.{% endfor %}a:"


class Keyboard(io.BytesIO):
    pause = 0

    def readline(self):
        time.sleep(self.pause)
        self.pause = 0
        return super().readline()


def generate(*arguments, typed=b"", pause=0):
    out, err, keyboard = io.StringIO(), io.StringIO(), Keyboard(typed)
    keyboard.pause = pause
    with redirect_stdout(out), redirect_stderr(err), patch("sys.stdin", io.TextIOWrapper(keyboard)):
        status = main(["generate", "--max-new-tokens", "8", *map(str, arguments)])
    return status, out.getvalue(), err.getvalue()


def records(result):
    status, out, err = result
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


@pytest.fixture
def prompt_file(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return tmp_path / "prompts.txt"


@pytest.mark.parametrize("ranks, batch", [(1, 8), (2, 1), (3, 8)])
def test_a_file_of_prompts_gives_each_ones_greedy_text_in_order(ranks, batch, prompt_file):
    first, *others = on_ranks(ranks, generate, TOP2, "--prompt-file", prompt_file, "--json", "--batch-size", batch)
    assert all(result[:2] == (0, "") for result in others)
    model, tokenizer = smartmoe.from_pretrained(TOP2), smartmoe.load_tokenizer(TOP2)
    for prompt, record in zip(PROMPTS, records(first), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        room = min(8, 32 - ids.shape[1])
        tokens = greedy(model, ids, room)[0, ids.shape[1] :].tolist()
        finish = "stop" if 371 in tokens else "length" if room == 8 else "context"
        tokens = tokens[: (tokens + [371]).index(371)]
        assert record == {
            "prompt": prompt,
            "sample": 0,
            "text": tokenizer.decode(tokens),
            "tokens": tokens,
            "finish": finish,
        }
    assert records(first)[3]["finish"] == "context"


def test_samples_depend_on_the_seed_and_not_on_the_ranks():
    options = TOP2, "--json", "--temperature", 3, "--top-k", 50, "--top-p", 0.95, "--seed"
    alone = records(generate(*options, 1, "--num-samples", 5))
    assert [record["sample"] for record in alone] == [0, 1, 2, 3, 4] and len({r["text"] for r in alone}) == 5
    assert records(on_ranks(3, generate, *options, 1, "--num-samples", 5)[0]) == alone
    assert records(on_ranks(2, generate, *options, 1, "--num-samples", 1)[0]) == alone[:1]
    assert records(generate(*options, 2, "--num-samples", 5)) != alone


def test_sampling_options():
    def tokens(*options):
        return records(generate(TOP2, "--json", "--prompt", "the", "--seed", 0, "--temperature", *options))[0]["tokens"]

    assert tokens(0) == tokens(1e-300) == tokens(50, "--top-k", 1) == tokens(50, "--top-p", 0) != tokens(50)
    wild = records(generate(TOP2, "--json", "--temperature", 1000, "--num-samples", 40, "--seed", 0))
    assert max(token for record in wild for token in record["tokens"]) < 371  # never an id that only pads
    assert all(c.isprintable() or c in "\n\t" or c > "\x9f" for c in generate(TOP2, "--prompt", "\x1b[2J")[1])


@pytest.mark.parametrize("family", ["granitemoe", "opt"])
def test_hugging_face_models_with_a_given_tokenizer(family, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    assert "--vocab-file" in generate(tmp_path, "--prompt", "the")[2]
    files = "--vocab-file", TOP2 / "vocab.json", "--merge-file", TOP2 / "merges.txt"
    (record,) = records(on_ranks(2, generate, tmp_path, "--prompt", "the fox", "--json", *files)[0])
    ids = torch.tensor([smartmoe.load_tokenizer(TOP2).encode("the fox")])
    plain = tiny(family).generate(ids, max_new_tokens=8, suppress_tokens=list(range(372, 384)))
    assert record["tokens"] == plain[0, ids.shape[1] :].tolist()


def test_a_chat_remembers_as_many_turns_as_fit(tmp_path):
    model, tokenizer = tiny("mixtral"), smartmoe.load_tokenizer(TOP2)
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    first, second, third = records(generate(tmp_path, "--json", typed=b"the fox\nthe ship\n" + b"the old " * 24))
    for record, text in [(second, f"u:the fox.a:{first['text']}.u:the ship.a:"), (third, f"u:{third['prompt']}.a:")]:
        assert record["tokens"] == records(generate(tmp_path, "--json", "--no-chat", "--prompt", text))[0]["tokens"]


def slow_typist(*arguments, **keyboard):
    """The pause at the prompt is longer than any collective may wait."""

    def impatient(device):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5 * PATIENCE))
        return typed_prompts(device)

    with patch("smartmoe.cli.generate.session.typed_prompts", impatient):
        return generate(*arguments, **keyboard)


def test_the_interactive_loop_outlasts_pauses_and_bad_prompts():
    typed = b"the fox\n\n" + b"fox " * 40 + b"\n\xff\xfe\nthe ship\n"
    first, second = on_ranks(2, slow_typist, TOP2, typed=typed, pause=2 * PATIENCE)
    assert first[:2] == (0, generate(TOP2, "--prompt", "the fox")[1] + generate(TOP2, "--prompt", "the ship")[1])
    assert "context of 32" in first[2] and "not UTF-8" in first[2] and second[:2] == (0, "")


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*torchrun, "-m", "smartmoe", "generate", str(TOP2), "--max-new-tokens", "8"]
    done = subprocess.run(command, input="the fox\n", text=True, capture_output=True, timeout=90 * PATIENCE)
    (record,) = records(generate(TOP2, "--prompt", "the fox", "--json"))
    assert (done.returncode, done.stdout) == (0, f"the fox{record['text']}\n"), done.stderr


def test_prompt_files_as_editors_save_them(prompt_file):
    clean = generate(TOP2, "--prompt-file", prompt_file)[:2]
    prompt_file.write_bytes(("\ufeff" + " \r\n\r\n".join(PROMPTS) + "\r\n\r\n").encode())
    assert generate(TOP2, "--prompt-file", prompt_file)[:2] == clean
    prompt_file.write_text("cafe\u0301", "utf-8")
    assert records(generate(TOP2, "--prompt-file", prompt_file, "--json"))[0]["prompt"] == "caf\u00e9"
    for encoding in "utf-16", "utf-16-le":
        prompt_file.write_text("\n".join(PROMPTS), encoding)
        assert "save it as UTF-8" in generate(TOP2, "--prompt-file", prompt_file)[2]


def test_bad_input_is_a_clear_error_on_every_rank(tmp_path):
    (tmp_path / "empty").write_text("\n \n")
    (tmp_path / "long").write_text("the\n\n" + "fox " * 40)
    vocab = json.loads((TOP2 / "vocab.json").read_text())
    (tmp_path / "vocab.json").write_text(json.dumps(vocab | {"more": 372}))
    next(copy_of("top2", tmp_path / "gap").glob("*/layer_1_expert_2*")).unlink()
    tiny("bert").save_pretrained(tmp_path / "bert")
    for message, arguments in {
        "has no prompts": (TOP2, "--prompt-file", tmp_path / "empty"),
        "is missing": (TOP2, "--prompt-file", tmp_path / "none"),
        "line 3: the prompt has": (TOP2, "--prompt-file", tmp_path / "long"),
        "100000 characters": (TOP2, "--prompt", "x" * 100_000),
        "373 tokens, but the model was made for 372": (TOP2, "--vocab-file", tmp_path / "vocab.json"),
        "layer_1_expert_2": (tmp_path / "gap",),
        "there is no folder": (tmp_path / "nowhere",),
        "chat template": (TOP2, "--chat"),
        "only causal language models": (tmp_path / "bert",),
    }.items():
        for status, out, err in on_ranks(2, generate, *arguments):
            assert (status, out) == (1, "") and message in err
