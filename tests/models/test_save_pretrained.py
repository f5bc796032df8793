"""`save_pretrained`: who waits for whom, transformers' keywords, and saves that do not finish."""

import copy
import itertools
import json
import os
import pickle
import resource
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import assert_same_outputs, error_of, step_alone, step_together, tiny
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import smartmoe
from smartmoe.cli import main


def assert_saved(folder, reference, **options):
    reopened = AutoModelForCausalLM.from_pretrained(folder, **options)
    torch.testing.assert_close(reopened.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-4)


def who_waits(folder):
    first = dist.get_rank() == 0
    for number, wrapper in enumerate([None, smartmoe.DistributedGroupedDataParallel, DistributedDataParallel]):
        model, reference, out = smartmoe.from_pretrained(folder / "in"), tiny("mixtral"), folder / str(number)
        if wrapper:
            step_together(model, wrapper), step_alone(reference)
        if first:
            model.save_pretrained(out / "alone", state_dict=model.state_dict() if wrapper else None)
            assert_saved(out / "alone", reference)
        dist.barrier()

        time.sleep(0.2 * (number % 2 == first))  # either may come late
        for parameter in *model.parameters(), *reference.parameters():
            parameter.data += 0.5
        model.save_pretrained(out / "all", is_main_process=first)
        assert_saved(out / "all", reference)
    assert "Not a directory" in error_of(model.save_pretrained, folder / "in/config.json/x")


def test_the_first_rank_may_save_alone_and_any_other_caller_waits_for_its_write(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    on_ranks(2, who_waits, tmp_path)


@patch("smartmoe.models.saving.WriteLog.OTHER_FOLDER_SECONDS", 0.5)
def folders_that_differ(folder):
    model, rank = smartmoe.from_pretrained(folder / "in"), dist.get_rank()
    for name in "alone", "together":
        if rank:
            assert f"nothing was saved to {folder / name}1" in error_of(model.save_pretrained, folder / f"{name}1")
        else:
            model.save_pretrained(folder / name)
        assert_saved(folder / name, tiny("mixtral"))
        model.save_pretrained(folder / f"{name} again {rank}", is_main_process=rank == 0)
        if name == "alone":
            fully_shard(smartmoe.shard_experts(model))


def test_a_rank_that_names_another_folder_hears_that_nothing_is_there(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    on_ranks(2, folders_that_differ, tmp_path)


def without_gloo(folder):
    with patch.object(dist, "ProcessGroupGloo", side_effect=RuntimeError("no route")), pytest.warns(match="no route"):
        model = smartmoe.from_pretrained(folder / "in")
    step_together(model, DistributedDataParallel), step_alone(reference := tiny("mixtral"))
    model.save_pretrained(folder / "out")
    assert_saved(folder / "out", reference)


def test_ranks_that_gloo_does_not_connect_save_together(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    on_ranks(2, without_gloo, tmp_path)


def states_that_need_all_ranks(folder):
    model, reference = smartmoe.from_pretrained(folder / "in"), tiny("mixtral")
    pickle.loads(pickle.dumps(model)).save_pretrained(folder / "unpickled")
    assert_saved(folder / "unpickled", reference)

    kept = copy.deepcopy(model.state_dict())
    step_together(model, smartmoe.DistributedGroupedDataParallel)
    model.save_pretrained(folder / "kept", state_dict=kept)
    assert_saved(folder / "kept", reference)

    step_alone(reference), fully_shard(smartmoe.shard_experts(model))
    full = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(folder / "full", state_dict=full)  # only the first rank's has entries
    assert_saved(folder / "full", reference)


def test_unpickled_models_and_states_that_the_program_passes(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    on_ranks(2, states_that_need_all_ranks, tmp_path)


def test_transformers_keywords_and_the_usual_permissions(tmp_path):
    (reference := tiny("mixtral")).save_pretrained(tmp_path / "in")
    model, out, mask = smartmoe.from_pretrained(tmp_path / "in"), tmp_path / "out", os.umask(0o027)
    try:
        model.save_pretrained(out, True, None, False, "10KB", safe_serialization=True, save_original_format=False)
        smartmoe.save_checkpoint(tmp_path / "run", model)
    finally:
        os.umask(mask)
    files = [path for path in (*out.iterdir(), *(tmp_path / "run").rglob("*")) if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o640}
    shards = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({shards[f"model.layers.0.mlp.experts.{name}"] for name in ("gate_up_proj", "down_proj")}) == 2

    changed = copy.deepcopy(reference)
    for each in model, changed:
        each.lm_head.weight.data.mul_(2)
    model.save_pretrained(out, variant="tuned")
    assert_saved(out, reference), assert_saved(out, changed, variant="tuned")
    assert_same_outputs(smartmoe.from_pretrained(out, variant="tuned"), changed, 0)
    assert "smartmoe.save_checkpoint" in error_of(model.save_pretrained, out, distributed_checkpoint=True)

    with patch("smartmoe.models.saving.HfApi", autospec=True) as hub:
        model.save_pretrained(out, push_to_hub=True, token="t", repo_id="me/model", private=True, commit_message="m")
    hub.assert_called_once_with(token="t")
    hub.return_value.create_repo.assert_called_once_with("me/model", private=True, exist_ok=True)
    sent = hub.return_value.upload_folder.call_args.kwargs
    assert (sent["folder_path"], sent["commit_message"]) == (out, "m")


def test_of_a_model_with_adapters_only_they_are_saved(tmp_path):
    from peft import LoraConfig

    tiny("mixtral").save_pretrained(tmp_path / "in")
    model, reference = smartmoe.from_pretrained(tmp_path / "in"), tiny("mixtral")
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "out")
    reference.load_adapter(str(tmp_path / "out"))
    assert_same_outputs(model.eval(), reference.eval(), 0)


def shifted(model, shift):
    for parameter in model.parameters():
        parameter.data = parameter.data + shift
    return model


@pytest.mark.parametrize("old_kind", ["plain", "ours", "upcycled", "counterpart"])
def test_at_every_moment_of_a_save_the_folder_opens_as_the_old_model_or_the_new(tmp_path, old_kind):
    """Before each rename and removal the folder is copied, as a kill would leave it. The two configs differ."""
    folder, upcycled = tmp_path / "model", old_kind == "upcycled"

    def build(experts):
        if upcycled:
            return shifted(smartmoe.replace_mlps(tiny("gpt2"), experts), experts)
        if old_kind == "counterpart":
            return shifted(smartmoe.replace_mlps(tiny("llama"), experts), experts)
        tiny("mixtral", num_local_experts=experts).save_pretrained(source := tmp_path / str(experts))
        return (AutoModelForCausalLM if (old_kind, experts) == ("plain", 3) else smartmoe).from_pretrained(source)

    def weights(load, path):
        return sum(p.double().sum().item() for p in load(path).parameters())

    (old := build(3)).save_pretrained(folder)
    new, copies = build(4), []

    def copying(function):
        def call(path, *args, **kwargs):
            if folder in (Path(each).parent for each in (path, *args) if isinstance(each, Path)):
                copies.append(shutil.copytree(folder, tmp_path / f"killed{len(copies)}"))
            return function(path, *args, **kwargs)

        return call

    with patch.multiple(Path, replace=copying(Path.replace), unlink=copying(Path.unlink)):
        new.save_pretrained(folder)
    wanted = [pytest.approx(weights(lambda model: model, each)) for each in (old, new)]
    for load in [smartmoe.from_pretrained] + [AutoModelForCausalLM.from_pretrained] * (not upcycled):
        found = [wanted.index(weights(load, killed)) for killed in copies]
        assert [key for key, _ in itertools.groupby(found)] == [0, 1]
    for killed in copies:
        new.save_pretrained(killed)
        assert len(list(killed.iterdir())) == len(list(folder.iterdir()))


def out_of_space(folder):
    model = smartmoe.from_pretrained(folder / "in")
    before, limits = sorted((folder / "in").iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        assert "File too large" in error_of(model.save_pretrained, folder / "in")
        assert main(["convert", str(folder / "in"), str(folder / "out")]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted((folder / "in").iterdir()) == before
    (folder / "out/.saving-killed").mkdir()
    assert main(["convert", str(folder / "in"), str(folder / "out")]) == 0
    assert not any((folder / "out").glob(".*"))


def test_a_save_that_finds_no_room_says_so_and_blocks_nothing(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "in")
    on_ranks(1, out_of_space, tmp_path)
