"""Beside pipeline and tensor parallelism, gradients are still those of one process. FSDP2 still prefetches."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from reference import SLOW_LINK, pretend
from small_model import EXPERTS, WIDTH, Model, assert_same_gradients, backward, batch, expert_group, reduce, share, wrap
from torch import nn
from torch.distributed.fsdp import fully_shard

import smartmoe
from smartmoe.transport.group import ExpertGroup


def zero_bubble():
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

    mesh = dist.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("stage", "replica", "expert"))
    me, part = mesh["stage"].get_local_rank(), mesh["expert"].get_local_rank()

    def build(group, number):
        return nn.Sequential(*Model(group, seed=number).blocks)

    stages = {number: build(mesh.get_group("expert"), number) for number in (me, me + 2)}
    for stage in stages.values():
        smartmoe.shard_experts(stage, mesh["replica"])
        for unit in *stage, stage:
            fully_shard(unit, mesh=mesh["expert"])
    parts = [PipelineStage(s, n, 4, torch.device("cpu"), group=mesh.get_group("stage")) for n, s in stages.items()]
    schedule = ScheduleInterleavedZeroBubble(parts, 2, F.mse_loss)
    reference = nn.Sequential(*(build(None, number) for number in range(4)))
    for step in range(2):
        x, target = batch(step).chunk(2)[part], batch(step + 9).chunk(2)[part]
        schedule.step(x) if me == 0 else schedule.step(target=target)
        F.mse_loss(reference(batch(step)), batch(step + 9)).backward()
        for number, stage in stages.items():
            assert_same_gradients(stage, reference[number])
            stage.zero_grad()
        reference.zero_grad()

    # Only the first stage has a layer to rebalance, so it must not wait for the second as for a replica.
    pretend(SLOW_LINK, group=mesh.get_group("expert"))
    crowded = smartmoe.RoutedExperts(smartmoe.StackedMLP(2, 32, 64), mesh.get_group("expert"), shadow=False)
    fully_shard(smartmoe.shard_experts(crowded, mesh["replica"]), mesh=mesh["expert"])
    crowded(torch.randn(24, 32), torch.arange(24)[:, None] % 2, torch.ones(24, 1)).sum().backward()
    moves = smartmoe.rebalance(nn.ModuleList([crowded] if me == 0 else []), steps=10**9)
    assert len(moves) == (me == 0)


def test_a_zero_bubble_schedule_under_fsdp():
    on_ranks(4, zero_bubble, fresh=True)  # DTensor caches meshes for good


def stages_without_a_mesh():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "expert"))
    group, stage = mesh.get_group("expert"), mesh["stage"].get_local_rank()
    for model in Model(group, seed=stage), Model(group).blocks[: 1 + stage], Model(group).blocks[:stage]:
        with pytest.raises(ValueError, match="stages of a pipeline.*Pass shard_experts the mesh"):
            smartmoe.shard_experts(model)
        assert all(type(p) is nn.Parameter for p in model.parameters())
    alike = fully_shard(smartmoe.shard_experts(Model(group)), mesh=mesh["expert"])
    with pytest.raises(ValueError, match="for replicas.*Pass shard_experts the mesh"):
        alike(batch(0))


def test_another_stage_is_not_taken_for_a_replica():
    on_ranks(4, stages_without_a_mesh)


def stages_that_call_unequally_often():
    from torch.distributed.pipelining import PipelineStage

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "expert"))
    group, stage = mesh.get_group("expert"), mesh["stage"].get_local_rank()
    model = Model(group)
    del model.blocks[1 + stage :]
    for block in model.blocks:
        smartmoe.shard_experts(block)
    dist.barrier()
    with pytest.raises(ValueError, match="for replicas.*Pass shard_experts the mesh"):
        fully_shard(model, mesh=mesh["expert"])(batch(0))
    with pytest.raises(ValueError, match="replicas of the MoE layer 'blocks.0.moe' include ranks .* pipeline stages"):
        PipelineStage(model, stage, 2, torch.device("cpu"), group=mesh.get_group("stage"))


def a_stage_that_never_calls():
    from torch.distributed.pipelining import PipelineStage

    model = Model()
    if dist.get_rank() == 0:
        PipelineStage(model.after, 0, 2, torch.device("cpu"))
    else:
        with pytest.raises(ValueError, match="stages of a pipeline. Pass shard_experts the mesh"):
            smartmoe.shard_experts(model)


def test_stages_without_a_mesh_do_not_wait_for_each_other():
    on_ranks(4, stages_that_call_unequally_often)
    on_ranks(2, a_stage_that_never_calls)


def sliced():
    """Ranks 0 and 1 hold the same tokens, as do 2 and 3, and every wrapper reduces only across those pairs."""
    mesh = dist.init_device_mesh("cpu", (1, 2, 2), mesh_dim_names=("alone", "dp", "tp"))
    dp, tp, (alone, _) = mesh.get_group("dp"), mesh.get_group("tp"), dist.new_subgroups(1)

    def build(group, slice_group):
        torch.manual_seed(0)
        ranks = group.size()
        layer = smartmoe.FMoETransformerMLP(
            EXPERTS // ranks, WIDTH, 16, world_size=ranks, moe_group=group, slice_group=slice_group, d_shared=8
        )
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), layer).double()

    def sharded(model, replicas):
        smartmoe.shard_experts(model, mesh[replicas])
        for unit in model[1].gate, model[1].shared_experts, model[1], model:
            fully_shard(unit, mesh=mesh["dp"])
        return model

    for group, replicas in (dist.group.WORLD, "alone"), (tp, "dp"), (dp, "alone"), (alone, "dp"):
        for model in (
            sharded(build(group, tp), replicas),
            wrap(build(group, tp), "ddp", process_group=dp),
            wrap(build(group, tp), "ddp"),
            wrap(build(group, tp), "grouped", dp_group=dp, gate_group=dp),
        ):
            reference = build(alone, None)
            for step in range(2):  # the second accumulates
                backward(model, batch(step).chunk(2)[dp.rank()]), backward(reference, batch(step))
            reduce(model)
            assert_same_gradients(model, reference)


def test_tensor_parallel_ranks_get_one_gradient():
    on_ranks(4, sliced, fresh=True)


def order_of_gathers():
    group, handshake = expert_group(2), ExpertGroup.handshake
    model = Model(group)
    model.blocks.append(Model(group, seed=1).blocks[0])
    backward(wrap(model, "fsdp"), share(batch(0)))

    def marked(*args, **kwargs):
        with torch.profiler.record_function("sync"):
            return handshake(*args, **kwargs)

    with torch.profiler.profile() as profile, patch.object(ExpertGroup, "handshake", marked):
        model(share(batch(1)))
    names = [event.name for event in sorted(profile.events(), key=lambda event: event.time_range.start)]
    return [name.split()[-1] for name in names if name.startswith(("FSDP::all_gather (", "sync"))]


def test_the_next_block_is_being_gathered_before_the_count_exchange_stops_the_host():
    assert on_ranks(4, order_of_gathers)[0] == [
        *("(blocks.0)", "(blocks.0.moe.experts)", "(blocks.1)", "sync"),
        *("(blocks.1.moe.experts)", "(blocks.2)", "sync"),
        *("(blocks.2.moe.experts)", "sync"),
    ]
