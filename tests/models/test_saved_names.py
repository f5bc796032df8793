"""`load_state_dict` takes a saved folder's tensors, one at a time if need be, as `Trainer` passes them."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from safetensors.torch import load_file
from tiny_models import DENSE, SPARSE, assert_same_outputs, error_of, tiny
from transformers import trainer_utils

import smartmoe


def load_each_family(root):
    for family in DENSE | SPARSE:
        model = smartmoe.from_pretrained(root / family)
        for parameter in model.parameters():
            parameter.detach().zero_()
        for key, tensor in load_file(root / family / "model.safetensors").items():
            assert model.load_state_dict({key: tensor}, strict=False).unexpected_keys == [], family
        assert_same_outputs(model, tiny(family), dist.get_rank())
        model.load_state_dict(model.state_dict())
        assert_same_outputs(model, tiny(family), dist.get_rank())


def test_every_family_on_three_ranks(tmp_path):
    for family in DENSE | SPARSE:
        tiny(family).save_pretrained(tmp_path / family)
    on_ranks(3, load_each_family, tmp_path, seconds=120)


def load_shards(folder):
    model = smartmoe.from_pretrained(folder / "whole")
    assert trainer_utils.load_sharded_checkpoint(model, folder / "whole", strict=False) == ([], [])
    found = trainer_utils.load_sharded_checkpoint(model, folder / "other", strict=False)
    assert found == (["model.layers.1.mlp.experts.down_proj", "model.norm.weight"], ["model.scale"])


def test_trainer_is_told_only_of_keys_that_are_really_missing_or_unexpected(tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "whole", max_shard_size="10KB")
    state = model.state_dict()
    state["model.scale"] = state.pop("model.norm.weight")
    del state["model.layers.1.mlp.experts.down_proj"]
    model.save_pretrained(tmp_path / "other", state_dict=state, max_shard_size="10KB")
    on_ranks(2, load_shards, tmp_path)


def test_an_expert_that_does_not_fit_is_named(tmp_path):
    tiny("olmoe").save_pretrained(tmp_path)
    model, key = smartmoe.from_pretrained(tmp_path), "model.layers.0.mlp.experts.{}.up_proj.weight"
    assert key.format(1) in error_of(model.load_state_dict, {key.format(1): torch.ones(1, 16)}, strict=False)
    with pytest.raises(RuntimeError, match=f"Unexpected.*{key.format(12)}"):
        model.load_state_dict(model.state_dict() | {key.format(12): torch.ones(20, 16)})
