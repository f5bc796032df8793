"""A run that is saved and resumed, on whatever ranks, goes on as the unbroken one does."""

import argparse

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from small_model import (
    HIDDEN,
    WIDTH,
    WRAPPERS,
    Model,
    assert_same_weights,
    batch,
    expert_group,
    reduce,
    share,
    train,
    wrap,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import smartmoe
from smartmoe.checkpoint.folder import committed
from smartmoe.sharded import local

KINDS = "stacked", "modules", "fused"


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def unbroken(kind, steps, make_optimizer=adam):
    model = Model(None, kind)
    train(model, make_optimizer(model), range(steps), part=lambda tokens: tokens)
    return model


def save_after_two_steps(folder, replicas):
    group = expert_group(replicas)
    for wrapper, kind in zip(WRAPPERS, (KINDS * 2)[dist.get_world_size() % 3 :]):
        model = wrap(Model(group, kind), wrapper)
        train(model, optimizer := adam(model), range(2))
        smartmoe.save_checkpoint(folder / kind / wrapper, model, optimizer, {"step": 2, "noise": torch.arange(3)})


def resume(folder, replicas, wrappers):
    group = expert_group(replicas) if wrappers else None
    for number, saved in enumerate(sorted(folder.glob("*/*"))):
        kind = saved.parent.name
        model = Model(group, kind, seed=1)
        model = wrap(model, wrappers[number % len(wrappers)]) if wrappers else model
        optimizer = torch.optim.Adam(model.parameters(), 123.0)  # the saved settings replace this
        extra = smartmoe.load_checkpoint(saved, model, optimizer)
        assert extra["noise"].tolist() == [0, 1, 2]
        train(model, optimizer, range(extra["step"], 3))
        assert_same_weights(model, unbroken(kind, 3))
    return number + 1


@pytest.mark.parametrize(("ranks", "replicas"), [(2, 1), (4, 2), (3, 1)])
def test_resuming_on_any_number_of_ranks(tmp_path, ranks, replicas):
    on_ranks(ranks, save_after_two_steps, tmp_path, replicas)
    assert resume(tmp_path, 1, None) == 3
    for other in {2: [(1, 1), (2, 1), (4, 1)], 4: [(3, 1)], 3: [(4, 2)]}[ranks]:
        on_ranks(other[0], resume, tmp_path, other[1], WRAPPERS[::-1])


def permuted(kind, seed):
    """Experts 3 and 0 on rank 0, and 2 and 1 on rank 1."""
    order, model = [3, 0, 2, 1], Model(expert_group(), kind, seed=seed)
    mine, state = order[2 * dist.get_rank() :][:2], Model(None, kind, seed=seed).state_dict()
    moved = {f"blocks.{block}.moe.placement": torch.tensor(order) for block in range(2)}
    for name in dict(model.named_parameters()):
        head, under_experts, rest = name.partition(".experts.")
        if under_experts and kind == "modules":
            moved[name] = state[f"{head}.experts.{mine[int(rest[0])]}{rest[1:]}"]
        else:
            moved[name] = state[name][mine] if under_experts else state[name]
    model.load_state_dict(moved)
    assert list(model.blocks[0].moe.placement.experts_of(dist.get_rank())) == mine
    return model


def placements(folder):
    for kind in "stacked", "modules":
        for first, second in [
            (permuted(kind, 0), Model(expert_group(), kind, seed=1)),
            (Model(expert_group(), kind), permuted(kind, 1)),
        ]:
            first, second = wrap(first, "grouped"), wrap(second, "grouped")
            train(first, optimizer := adam(first), range(2))
            smartmoe.save_checkpoint(folder, first, optimizer)
            smartmoe.load_checkpoint(folder, second, optimizer := adam(second))
            train(second, optimizer, [2])
            assert_same_weights(second, unbroken(kind, 3))


def test_experts_that_have_moved_keep_their_ids(tmp_path):
    on_ranks(2, placements, tmp_path)


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count
        self.register_buffer("nothing", torch.empty(0, 2))

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def other_state(folder):
    def build(seed):
        model = Model(expert_group(), seed=seed)
        model.counting = Counting(seed)
        model.after.bias.requires_grad_(False)
        experts = [p for block in model.blocks for p in block.moe.parameters()]
        dense = [p for p in model.parameters() if p not in set(experts)]
        return model, [torch.optim.Adafactor(experts), torch.optim.SGD(dense, 0.1, momentum=0.9)]

    (model, optimizers), (resumed, new_optimizers) = build(5), build(6)
    model(share(batch(0))).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    smartmoe.save_checkpoint(folder, torch.compile(wrap(model, "grouped"), backend="eager"), optimizers)
    assert smartmoe.load_checkpoint(folder, resumed, new_optimizers) is None
    assert resumed.counting.count == 5
    for old, new in zip(optimizers, new_optimizers):
        old, new = old.state_dict()["state"], new.state_dict()["state"]
        assert old.keys() == new.keys()
        torch.testing.assert_close(
            [s for i, s in new.items() if "momentum_buffer" not in s],
            [s for i, s in old.items() if "momentum_buffer" not in s],
        )


def test_several_optimizers_factored_state_and_wrapped_parts(tmp_path):
    on_ranks(2, other_state, tmp_path)


def with_prelu(folder, load):
    ranks = dist.get_world_size()
    layer = smartmoe.FMoETransformerMLP(
        2 // ranks, WIDTH, HIDDEN, nn.PReLU(init=dist.get_rank() + load), world_size=ranks
    )
    (smartmoe.load_checkpoint if load else smartmoe.save_checkpoint)(folder, layer)
    return layer.experts.activation.weight.item()


def test_a_weight_that_a_ranks_experts_share_needs_the_same_ranks(tmp_path):
    on_ranks(2, with_prelu, tmp_path, False)
    assert on_ranks(2, with_prelu, tmp_path, True) == [0, 1]
    with pytest.raises(AssertionError, match="needs the ranks it was saved on"):
        on_ranks(1, with_prelu, tmp_path, True, fresh=True)


def quantised_run(name, hidden, steps, folder=None, wrapper="grouped", replicas=1):
    """Resumes from `folder` if there are no `steps`, and else saves there. Returns the experts' first moments."""
    import torchao.optim

    group = expert_group(replicas) if dist.is_initialized() else None
    torch.manual_seed(0)
    ranks = group.size() if group else 1
    layer = smartmoe.FMoETransformerMLP(4 // ranks, 64, hidden, world_size=ranks, moe_group=group, bias=False)
    layer.blocks = []
    model = wrap(layer, wrapper)
    optimizer = getattr(torchao.optim, name)(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        for step in range(steps):
            model(share(torch.randn(32, 64, generator=torch.Generator().manual_seed(step)))).square().sum().backward()
            reduce(model), optimizer.step(), optimizer.zero_grad()
    (smartmoe.save_checkpoint if steps else smartmoe.load_checkpoint)(folder, model, optimizer)
    moment = local(optimizer.state[layer.experts.htoh4.weight]["exp_avg"])
    return type(moment).__name__, torch.empty(moment.shape).copy_(moment).tolist()


@pytest.mark.parametrize(("name", "kind"), [("AdamW8bit", "OptimState8bit"), ("AdamW4bit", "OptimState4bit")])
def test_quantised_optimizer_state_comes_back_exactly_on_any_number_of_ranks(tmp_path, name, kind):
    (first, ours), (second, theirs) = saved = on_ranks(2, quantised_run, name, 128, 2, tmp_path)
    assert first == second == kind and torch.tensor(ours).any()
    assert on_ranks(2, quantised_run, name, 128, 0, tmp_path, "fsdp") == saved
    assert quantised_run(name, 128, 0, tmp_path) == (kind, ours + theirs)
    assert on_ranks(4, quantised_run, name, 128, 0, tmp_path) == [(kind, [expert]) for expert in ours + theirs]


def test_quantised_state_whose_blocks_span_experts_is_dequantised_only_if_they_part(tmp_path):
    (_, ours), (_, theirs) = saved = on_ranks(2, quantised_run, "AdamW8bit", 66, 2, tmp_path)
    assert on_ranks(2, quantised_run, "AdamW8bit", 66, 0, tmp_path) == saved
    assert on_ranks(4, quantised_run, "AdamW8bit", 66, 0, tmp_path) == [("Tensor", [each]) for each in ours + theirs]


def stages_with_equal_names(folder):
    """Two pipeline stages of two ranks each. The second has a wider last layer, and a frozen bias."""
    stage, group = dist.get_rank() // 2, expert_group(2)

    def build(kind, seed):
        model = Model(group, kind, seed=seed + stage)
        model.after = nn.Linear(WIDTH, 3 + stage).double()
        model.after.bias.requires_grad_(not stage)
        return model, torch.optim.Adam(model.parameters(), 0.01 * (1 + stage + seed))

    for kind in "stacked", "modules":
        (model, optimizer), (resumed, new_optimizer) = build(kind, 0), build(kind, 2)
        train(wrap(model, "grouped", dp_group=group), optimizer, range(1 + stage))
        smartmoe.save_checkpoint(folder, model, optimizer)
        smartmoe.load_checkpoint(folder, resumed, new_optimizer)
        assert new_optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
        for old, new in zip(model.parameters(), resumed.parameters()):
            assert torch.equal(old, new)
            torch.testing.assert_close(new_optimizer.state[new], optimizer.state[old], rtol=0, atol=0)


def test_pipeline_stages_with_equal_names_come_back_as_they_were(tmp_path):
    on_ranks(4, stages_with_equal_names, tmp_path)
    with pytest.raises(ValueError, match="differs between the ranks .* Load it on 4 ranks"):
        smartmoe.load_checkpoint(tmp_path, Model(None, "modules"))


def shards_and_statistics(folder):
    def build(value):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        torch.manual_seed(0)
        model[0].reset_parameters()
        model[1].running_mean.fill_(value)
        return model

    smartmoe.save_checkpoint(folder / "statistics", build(dist.get_rank() + 1))
    model = build(0)
    smartmoe.load_checkpoint(folder / "statistics", model)
    assert model[1].running_mean.tolist() == [dist.get_rank() + 1] * 4

    model[0].weight.data = shard = torch.eye(4).roll(dist.get_rank(), 0)  # the same values, in another order
    smartmoe.save_checkpoint(folder / "shards", model)
    smartmoe.load_checkpoint(folder / "shards", model := build(0))
    assert torch.equal(model[0].weight, shard)


def test_each_rank_gets_its_own_shards_and_buffers_back_and_buffers_need_not_the_same_ranks(tmp_path):
    on_ranks(2, shards_and_statistics, tmp_path)
    smartmoe.load_checkpoint(tmp_path / "statistics", model := nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    assert model[1].running_mean.tolist() == [1] * 4


def save_untrained(folder):
    smartmoe.save_checkpoint(folder, Model(expert_group()))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_reader_sees_experts_under_their_global_ids(tmp_path):
    on_ranks(2, save_untrained, tmp_path)
    expected = Model().blocks[1].moe.experts.htoh4.weight.detach()
    state = {"model/blocks.1.moe.experts.htoh4.weight": torch.empty_like(expected)}
    dcp.load(state, checkpoint_id=committed(tmp_path)[0], no_dist=True)
    assert torch.equal(*state.values(), expected)


def write_fastmoe_files(folder, layout):
    """As two ranks of FastMoE would, with two experts each."""
    state = Model(None, "modules" if layout == "modules" else "stacked").state_dict()
    for rank in range(2):
        saved = {}
        for name, tensor in state.items():
            head, under_experts, rest = name.partition(".experts.")
            if not under_experts:
                saved[name] = tensor
            elif layout == "stacked":
                saved[name] = tensor[2 * rank : 2 * rank + 2].clone()
            elif layout == "listed":
                saved |= {f"{head}.experts.{i}.{rest}": tensor[2 * rank + i, None].clone() for i in range(2)}
            elif int(rest[0]) // 2 == rank:
                saved[f"{head}.experts.{int(rest[0]) % 2}{rest[1:]}"] = tensor
        saved = {f"module.{name}": tensor for name, tensor in saved.items()}
        torch.save({"model": saved, "args": argparse.Namespace(lr=1)}, folder / f"{layout}.{rank}.pt")


def from_fastmoe(folder, replicas):
    group = expert_group(replicas)
    for layout, wrapper in zip(["stacked", "listed", "modules"], ["grouped", "fsdp", "ddp"]):
        kind = "modules" if layout == "modules" else "stacked"
        for paths in folder / f"{layout}.{{rank}}.pt", [folder / f"{layout}.{rank}.pt" for rank in range(2)]:
            model = wrap(Model(group, kind, seed=1), wrapper)
            smartmoe.load_fastmoe_checkpoint(paths, model, key="model")
            assert_same_weights(model, Model(None, kind))


def fastmoe_file_missing(folder):
    model = Model(expert_group(), seed=1)
    with pytest.raises(Exception, match=r"stacked\.1\.pt' is missing"):
        smartmoe.load_fastmoe_checkpoint(folder / "stacked.{rank}.pt", model, key="model")
    with pytest.raises(ValueError, match="need exactly 2 files"):
        smartmoe.load_fastmoe_checkpoint([folder / "stacked.0.pt"], model, key="model")
    with pytest.raises(ValueError, match="is `key` right"):
        smartmoe.load_fastmoe_checkpoint(folder / "listed.{rank}.pt", model)
    assert_same_weights(model, Model(seed=1))


def test_fastmoes_files_load_on_any_number_of_ranks(tmp_path):
    for layout in "stacked", "listed", "modules":
        write_fastmoe_files(tmp_path, layout)
    for ranks, replicas in (1, 1), (4, 1), (4, 2):
        on_ranks(ranks, from_fastmoe, tmp_path, replicas)
    (tmp_path / "stacked.1.pt").unlink()
    on_ranks(2, fastmoe_file_missing, tmp_path)
