"""Saves that fail, and files that are damaged: the error names the cause, and nothing is lost."""

import io
import itertools
import json
import os
import pickle
import random
import re
import resource
import shutil
import zlib
from contextlib import nullcontext, redirect_stderr
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from pickles import MakesFolder
from ranks import on_ranks
from small_model import Model, assert_same_weights, expert_group, train

import smartmoe
from smartmoe.checkpoint.folder import committed, new_save_name
from smartmoe.parallel import polling


def damaged_files(folder):
    smartmoe.save_checkpoint(folder, Model(expert_group()))
    save = committed(folder)[0]
    for name in "__0_0.distcp", "__1_0.distcp", ".metadata":
        intact = (save / name).read_bytes()
        for damage in Path.unlink, lambda file: os.truncate(file, 100), lambda file: os.truncate(file, 0):
            dist.barrier()
            if dist.get_rank() == 0:
                damage(save / name)
            dist.barrier()
            with pytest.raises((OSError, ValueError), match=re.escape(str(save / name))):
                smartmoe.load_checkpoint(folder, Model(expert_group()))
            if dist.get_rank() == 0:
                (save / name).write_bytes(intact)


def test_a_missing_or_truncated_file_is_named_on_every_rank(tmp_path):
    on_ranks(2, damaged_files, tmp_path)


def one_flipped_bit(folder):
    saved = Model(expert_group())
    smartmoe.save_checkpoint(folder, saved)
    file = committed(folder)[0] / "__1_0.distcp"
    dist.barrier()
    if dist.get_rank() == 1:  # in an expert that only this rank reads
        content = bytearray(file.read_bytes())
        content[content.index(saved.blocks[1].moe.experts.h4toh.weight.detach().numpy().tobytes())] ^= 1
        file.write_bytes(content)
    dist.barrier()
    model = Model(expert_group(), seed=1)
    with pytest.raises(ValueError, match=r"__1_0.distcp is damaged .*blocks.1.moe.experts.h4toh.weight"):
        smartmoe.load_checkpoint(folder, model)
    assert_same_weights(model, Model(seed=1))


def test_damage_that_one_rank_finds_changes_no_ranks_model(tmp_path):
    on_ranks(2, one_flipped_bit, tmp_path)


def failing_saves(folder):
    smartmoe.save_checkpoint(folder, Model(expert_group()), extra="good")
    for rank, call in (1, "os.fsync"), (0, "pickle.dump"), (0, "pathlib.Path.replace"):
        fault = patch(call, side_effect=OSError("disk full")) if dist.get_rank() == rank else nullcontext()
        with fault, pytest.raises(OSError, match="disk full"):
            smartmoe.save_checkpoint(folder, Model(expert_group(), seed=1), extra="bad")
        model = Model(expert_group(), seed=2)
        assert smartmoe.load_checkpoint(folder, model) == "good"
        assert_same_weights(model, Model())
    with pytest.raises(ValueError, match="extra holds an object"):
        smartmoe.save_checkpoint(folder, model, extra=Path("not plain"))
    with pytest.raises(OSError, match="one shared file system"):
        smartmoe.save_checkpoint(folder / f"disk{dist.get_rank()}", model)
    smartmoe.save_checkpoint(folder, model, extra="next")


def test_a_save_that_fails_leaves_the_last_good_one(tmp_path):
    (tmp_path / "notes").mkdir()
    on_ranks(2, failing_saves, tmp_path)
    assert smartmoe.load_checkpoint(tmp_path, Model()) == "next"
    expected = {"checkpoint.json", committed(tmp_path)[0].name, "notes", "disk0", "disk1"}
    assert {path.name for path in tmp_path.iterdir()} == expected
    assert not smartmoe.has_checkpoint(tmp_path / "disk0")


def test_what_a_killed_save_left_is_gone_before_the_next_one_writes(tmp_path):
    smartmoe.save_checkpoint(tmp_path, Model(), extra="good")
    dead = shutil.copytree(committed(tmp_path)[0], tmp_path / new_save_name())
    seen = []
    with patch("os.fsync", lambda _: seen.append(dead.exists())):
        smartmoe.save_checkpoint(tmp_path, Model(), extra="next")
    assert seen and not any(seen)


def test_an_interrupted_save_leaves_one_whole_checkpoint_and_nothing_else(tmp_path):
    smartmoe.save_checkpoint(tmp_path, Model(), extra=0)
    loaded = []
    for flushes in itertools.count(1):
        try:
            with patch("os.fsync", side_effect=[None] * (flushes - 1) + [KeyboardInterrupt]):
                smartmoe.save_checkpoint(tmp_path, Model(), extra=flushes)
            break
        except KeyboardInterrupt:
            loaded.append(smartmoe.load_checkpoint(tmp_path, Model()))
            assert len(list(tmp_path.iterdir())) == 2
    assert len(loaded) > 3 and loaded == [0] * (len(loaded) - 1) + [len(loaded)]  # the last flush follows the commit


def out_of_space(folder):
    smartmoe.save_checkpoint(folder, model := Model(expert_group()), extra="good")
    model.after.weight.data = torch.zeros(256, 256)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            smartmoe.save_checkpoint(folder, model, extra="bad")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert smartmoe.load_checkpoint(folder, Model(expert_group())) == "good"


def test_a_write_that_finds_no_room_says_so_on_every_rank(tmp_path):
    on_ranks(2, out_of_space, tmp_path)


def first_rank_alone(folder):
    model = Model(expert_group())
    if dist.get_rank() == 0:
        impatient = patch.multiple(polling, SPEAK_UP_SECONDS=0, timeout_of=lambda _: timedelta(seconds=0.1))
        for call in smartmoe.save_checkpoint, smartmoe.load_checkpoint:
            news = f"only 1 of 2 ranks have called {call.__name__}"
            with impatient, redirect_stderr(io.StringIO()) as said, pytest.raises(TimeoutError, match=news):
                call(folder, model)
            assert news in said.getvalue()
    dist.barrier()
    smartmoe.save_checkpoint(folder, model, extra="together")
    assert smartmoe.load_checkpoint(folder, model) == "together"


def test_a_rank_that_comes_alone_says_so_and_the_ranks_stay_in_step(tmp_path):
    on_ranks(2, first_rank_alone, tmp_path)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no save"):
        smartmoe.load_checkpoint(tmp_path, Model())
    smartmoe.save_checkpoint(tmp_path, Model())
    shorter = Model()
    del shorter.blocks[1]
    for model, message in [
        (Model(experts=8), r"gate.weight' is \[4, 8\] .* but \[8, 8\]"),
        (Model(kind="modules"), "has no 'model/blocks.0.moe.experts.0.0.weight'"),
        (shorter, "entries that the model lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            smartmoe.load_checkpoint(tmp_path, model)
    with pytest.raises(ValueError, match="has no 'optimizer0'"):
        smartmoe.load_checkpoint(tmp_path, model := Model(), torch.optim.Adam(model.parameters()))


def rewrite_manifest(folder, **fields):
    manifest = folder / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


def test_a_later_format_is_refused(tmp_path):
    smartmoe.save_checkpoint(tmp_path, Model())
    rewrite_manifest(tmp_path, version=2)
    with pytest.raises(ValueError, match="format version 2"):
        smartmoe.load_checkpoint(tmp_path, Model())


def test_loading_runs_no_code(tmp_path):
    code = MakesFolder(tmp_path / "ran")
    with patch("torch.load"):  # lets the object past the check at saving
        smartmoe.save_checkpoint(tmp_path, Model(), extra=code)
    with pytest.raises(ValueError, match="'extra'"):
        smartmoe.load_checkpoint(tmp_path, Model())

    (committed(tmp_path)[0] / ".metadata").write_bytes(pickled := pickle.dumps(code))
    rewrite_manifest(tmp_path, bytes={}, metadata_crc32=zlib.crc32(pickled))
    with pytest.raises(ValueError, match="mkdir, which has no place"):
        smartmoe.load_checkpoint(tmp_path, Model())

    torch.save({"weight": code}, tmp_path / "fastmoe.pt")
    with pytest.raises(ValueError, match="fastmoe.pt"):
        smartmoe.load_fastmoe_checkpoint(tmp_path / "fastmoe.pt", Model())
    assert not (tmp_path / "ran").exists()


def mutated(content, rng):
    at, length = rng.randrange(len(content)), rng.choice([1, 1, 4, 64])
    end = min(at + length, len(content))
    replacement = rng.choice(
        [rng.randbytes(end - at), bytes(end - at), bytes([content[at] ^ 1]) + content[at + 1 : end], b""]
    )
    return content[:at] + replacement + content[end:]


def test_fuzzed_files_load_exactly_or_are_refused_by_name(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = smartmoe.FMoETransformerMLP(2, 8, 8, bias=False, gate_bias=False).double()
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    saved, optimizer = build(0)
    train(saved, optimizer, [0])
    smartmoe.save_checkpoint(tmp_path, saved, optimizer, "extra")
    files, rng, refused = sorted(path for path in tmp_path.rglob("*") if path.is_file()), random.Random(0), 0
    for file in rng.choices(sorted(files, key=lambda path: path.name), k=300):
        intact, (model, new_optimizer) = file.read_bytes(), build(1)
        file.write_bytes(mutated(intact, rng))
        try:
            assert smartmoe.load_checkpoint(tmp_path, model, new_optimizer) == "extra"
        except (ValueError, OSError) as error:
            assert str(tmp_path) in str(error)
            torch.testing.assert_close(model.state_dict(), build(1)[0].state_dict(), rtol=0, atol=0)
            refused += 1
        else:
            torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
            torch.testing.assert_close(
                new_optimizer.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
            )
        file.write_bytes(intact)
    assert refused > 200


def other_optimizers(folder):
    model = Model(expert_group(), "modules")
    dense, experts = (
        [p for name, p in model.named_parameters() if (".experts." in name) == wanted] for wanted in (False, True)
    )
    groups = [{"params": dense, "lr": 0.1}, {"params": experts, "lr": 0.2}]
    smartmoe.save_checkpoint(folder, model, torch.optim.Adam(groups))
    with pytest.raises(ValueError, match="saved optimizer is 'Adam', but this one is 'SGD'"):
        smartmoe.load_checkpoint(folder, model, torch.optim.SGD(groups))
    with pytest.raises(ValueError, match="group 0, but was in 1"):
        smartmoe.load_checkpoint(folder, model, torch.optim.Adam(groups[::-1]))


def test_another_optimizer_or_order_of_its_groups_is_refused(tmp_path):
    on_ranks(2, other_optimizers, tmp_path)
