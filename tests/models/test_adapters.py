"""PEFT's adapters on split and upcycled MLPs, and experts in `modules_to_save`, against one process."""

import peft
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tiny_models import DENSE, assert_same_outputs, error_of, loss_of, tiny
from torch.nn.parallel import DistributedDataParallel

import smartmoe
from smartmoe.routed import routed_layers


def lora(**targets):
    return peft.LoraConfig(r=2, init_lora_weights=False, **targets)


def adapted(model, config):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config)


# The family, the adapter, and how many of the model's two MLPs stay split.
ON_SPLIT_MLPS = [
    *((family, lora(target_modules="all-linear"), 0) for family in DENSE),
    ("llama", lora(target_modules=["q_proj"]), 2),
    ("llama", lora(target_modules=["down_proj"], layers_to_transform=[1], use_dora=True), 1),
    ("llama", lora(target_modules=r".*0\.mlp\.up_proj"), 1),
    ("llama", lora(target_modules=[], target_parameters=["up_proj.weight"]), 0),
    ("llama", lora(target_modules=["q_proj"], modules_to_save=["mlp"]), 0),
    ("llama", peft.IA3Config(init_ia3_weights=False), 0),
]


def open_on_split_mlps(root):
    for number, (family, _, split) in enumerate(ON_SPLIT_MLPS):
        folder = root / str(number)
        ours = peft.PeftModel.from_pretrained(smartmoe.from_pretrained(folder), folder / "adapter")
        assert len(list(routed_layers(ours))) == split, number
        assert_same_outputs(ours, peft.PeftModel.from_pretrained(tiny(family), folder / "adapter"), dist.get_rank())
    ours, theirs = smartmoe.from_pretrained(folder := root / str(list(DENSE).index("llama"))), tiny("llama")
    for model in ours, theirs:
        model.load_adapter(folder / "adapter")
    assert_same_outputs(ours, theirs, dist.get_rank())

    smartmoe.shard_experts(sharded := smartmoe.from_pretrained(folder))
    assert "before you shard" in error_of(adapted, sharded, lora(target_modules="all-linear"))


def test_an_adapter_from_plain_peft_loses_nothing_on_a_split_model(tmp_path):
    for number, (family, config, _) in enumerate(ON_SPLIT_MLPS):
        tiny(family).save_pretrained(tmp_path / str(number))
        adapted(tiny(family), config).save_pretrained(tmp_path / str(number) / "adapter")
    on_ranks(3, open_on_split_mlps, tmp_path, seconds=120)


def train_whole_experts(folder, targets, options):
    def load(**ranks):
        torch.manual_seed(0)
        return smartmoe.from_pretrained(folder, router_aux_loss_coef=0.0, **options, **ranks)

    rank, reference, model = dist.get_rank(), *(adapted(each, lora(**targets)) for each in (load(world_size=1), load()))
    model.save_pretrained(folder / "untrained", is_main_process=rank == 0)
    ((loss_of(reference, 0) + loss_of(reference, 1)) / 2).backward()
    loss_of(wrapped := DistributedDataParallel(model), rank).backward()
    for each in reference, wrapped:
        torch.optim.SGD(each.parameters(), 0.3).step()
    model.save_pretrained(folder / "trained", is_main_process=rank == 0)
    dist.barrier()
    for ranks in 1, 2:
        for name, expected in ("trained", reference), ("untrained", adapted(load(world_size=1), lora(**targets))):
            assert_same_outputs(peft.PeftModel.from_pretrained(load(world_size=ranks), folder / name), expected, rank)


@pytest.mark.parametrize(
    "family, targets, options",
    [
        ("olmoe", {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate"]}, {}),
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["mlp"]}, {"num_experts": 3}),
        ("llama", {"target_modules": "all-linear"}, {"num_experts": 3}),
    ],
)
def test_an_adapter_holds_all_experts_that_it_trains_in_full(family, targets, options, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    on_ranks(2, train_whole_experts, tmp_path, targets, options)


def test_no_part_of_an_adapter_is_dropped_silently_on_an_upcycled_model():
    model = smartmoe.replace_mlps(tiny("llama"), 3)
    for targets in (
        {"target_modules": ["q_proj", "up_proj"]},
        {"target_parameters": ["experts.htoh4.weight"]},
        {"target_parameters": ["gate_up_proj"]},
    ):
        assert "has been upcycled" in error_of(adapted, model, lora(**targets))
    with pytest.warns(match="leaves the experts of upcycled MLPs frozen"):
        adapted(model, lora(target_modules="all-linear"))
