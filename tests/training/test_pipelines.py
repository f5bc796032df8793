"""A balanced, clipped and checkpointed model trains in torch's pipelines as it does in one process."""

import math
from collections import OrderedDict
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from small_model import whole
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import smartmoe
from smartmoe.gates import TopKGate
from smartmoe.sharded import local

WIDTH, EXPERTS, BLOCKS, MICROBATCHES, STEPS, BALANCE, CLIP = 8, 4, 4, 2, 2, 0.5, 0.1
CPU = torch.device("cpu")
STAGES_PER_RANK = {"GPipe": 1, "1F1B": 1, "Interleaved1F1B": 2, "InterleavedZeroBubble": 2, "ZBVZeroBubble": 2}
KEEP_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


class Block(nn.Module):
    def __init__(self, number, group=None, slice_group=None, **gate):
        super().__init__()
        torch.manual_seed(number)
        ranks = group.size() if group else 1
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.moe = smartmoe.FMoETransformerMLP(
            EXPERTS // ranks,
            WIDTH,
            16,
            world_size=ranks,
            moe_group=group,
            slice_group=slice_group,
            gate=partial(TopKGate, bias_rate=0.01, z_weight=0.1, **gate),
        )

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        return x + self.moe(x)


def data(step):
    """Inputs and targets, each [microbatch, token, width]."""
    return torch.randn(2, MICROBATCHES, 16, WIDTH, generator=torch.Generator().manual_seed(step))


def loads(model, group=None):
    return {name[0]: load.experts.tolist() for name, load in smartmoe.load_statistics(model, group).items()}


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 1, momentum=0.5, foreach=False)


@cache
def one_process():
    """Each step's norm, loads and balance losses, and the model after the last."""
    model, steps = nn.Sequential(*map(Block, range(BLOCKS))), []
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        balances = torch.zeros(BLOCKS)
        for x, target in zip(*data(step)):
            loss, balance = F.mse_loss(model(x), target), torch.stack(list(map(smartmoe.balance_loss, model)))
            ((loss + BALANCE * balance.sum()) / MICROBATCHES).backward()
            balances += balance.detach()
        steps.append((nn.utils.clip_grad_norm_(model.parameters(), CLIP), loads(model), balances))
        optimizer.step(), optimizer.zero_grad()
    assert all(norm > CLIP for norm, _, _ in steps)
    return steps, model.state_dict(), optimizer.state_dict()["state"]


def build_stage(numbers, mesh, tools):
    tensor = mesh["tp"] if mesh["tp"].size() > 1 else None
    group, replicas = mesh.get_group("tp" if tensor else "dp"), mesh["dp" if tensor else "alone"]
    if "unspread" in tools:
        group, replicas = None, mesh["dp"]
    if "pairs" in tools:
        group, _ = dist.new_subgroups(2)
    blocks = OrderedDict((str(n), Block(n, group, tensor and tensor.get_group())) for n in numbers)
    for name, block in blocks.items():
        if tensor:
            parallelize_module(block, tensor, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "checkpointing" in tools:
            blocks[name] = checkpoint_wrapper(block)
        if "selective" in tools:
            blocks[name] = checkpoint_wrapper(block, context_fn=KEEP_PRODUCTS)
        if "compile" in tools:
            blocks[name].compile(backend="aot_eager")
        if "fsdp" in tools:
            smartmoe.shard_experts(blocks[name], replicas)
            fully_shard(blocks[name], mesh=mesh["dp"])
    stage = nn.Sequential(blocks)
    if "ddp" in tools:
        return blocks, nn.parallel.DistributedDataParallel(stage, process_group=mesh.get_group("dp"))
    return blocks, fully_shard(stage, mesh=mesh["dp"]) if "fsdp" in tools else stage


def train(schedule_name, tools, expected, folder):
    tensor = 2 if "tensor" in tools else 1
    shape = 2, 1, dist.get_world_size() // 2 // tensor, tensor
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("pp", "alone", "dp", "tp"))
    pipeline, me, count = mesh.get_group("pp"), mesh.get_local_rank("pp"), 2 * STAGES_PER_RANK[schedule_name]
    mine = (me, 3 - me) if schedule_name == "ZBVZeroBubble" else range(me, count, 2)
    model, stages, (stage_ranks, _) = nn.ModuleDict(), [], dist.new_subgroups(dist.get_world_size() // 2)
    for number in mine:
        blocks, stage = build_stage(torch.arange(BLOCKS).chunk(count)[number].tolist(), mesh, tools)
        shapes = {}
        if "ddp" in tools:  # with any model, torch 2.13's trial run breaks DDP's reducer
            example = partial(torch.zeros, 16 // mesh["dp"].size(), WIDTH)
            shapes = {"input_args": example(requires_grad=number > 0), "output_args": example(requires_grad=True)}
        model.update(blocks)
        stages.append(pipelining.PipelineStage(stage, number, count, CPU, group=pipeline, **shapes))
    optimizer, scaler = new_optimizer(model), smartmoe.GradScaler("cpu", 1024, enabled="scaler" in tools)
    smartmoe.attach_balance_loss(model, lambda: BALANCE, scaler=scaler)
    schedule = getattr(pipelining, f"Schedule{schedule_name}")(
        stages if len(stages) > 1 else stages[0], MICROBATCHES, lambda *pair: scaler.scale(F.mse_loss(*pair))
    )

    def backward(step):
        x, target = data(step).chunk(mesh["dp"].size(), 2)[mesh.get_local_rank("dp")].flatten(1, 2)
        schedule.step(*[x] * (0 in mine), target=target if count - 1 in mine else None)

    for step, (norm, load, balances) in enumerate(expected):
        backward(step)
        scaler.unscale_(optimizer)
        torch.testing.assert_close(smartmoe.clip_grad_norm_(model, CLIP, pipeline_group=pipeline), norm)
        assert loads(model, stage_ranks) == {name: load[name] for name in model}
        dist.all_reduce(balance := smartmoe.balance_loss(model))
        torch.testing.assert_close(balance / (dist.get_world_size() // 2), balances.sum())
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    if "scaler" in tools:  # one rank's overflow skips the step in every stage
        backward(STEPS)
        if dist.get_rank() == 0:
            local(next(model.parameters()).grad).fill_(math.inf)
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 512
    smartmoe.save_checkpoint(folder, model, optimizer)


CASES = {  # by the number of ranks
    2: ["1F1B unspread"],
    4: [
        *(f"{name} fsdp checkpointing scaler" for name in STAGES_PER_RANK),
        *(f"{name} tensor {'checkpointing' if 'ZeroBubble' in name else 'selective'}" for name in STAGES_PER_RANK),
        *(f"{name} fsdp compile" for name in STAGES_PER_RANK if "ZeroBubble" not in name),
        "InterleavedZeroBubble fsdp",
        "1F1B fsdp unspread",
        "1F1B ddp",
        "GPipe ddp unspread",
    ],
    8: ["1F1B ddp pairs", "ZBVZeroBubble tensor fsdp checkpointing"],
}


def train_each(cases, expected, folder):
    for case in cases:
        schedule, *tools = case.split()
        try:
            train(schedule, tools, expected, folder / case)
        except Exception as error:
            raise AssertionError(case) from error


@pytest.mark.parametrize("ranks", CASES)
def test_training_equals_one_process_and_the_checkpoint_holds_all_stages(ranks, tmp_path):
    steps, weights, momenta = one_process()
    on_ranks(ranks, train_each, CASES[ranks], steps, tmp_path, fresh=True, seconds=120)
    for case in CASES[ranks]:
        model = nn.Sequential(*map(Block, range(BLOCKS)))
        smartmoe.load_checkpoint(tmp_path / case, model, optimizer := new_optimizer(model))
        torch.testing.assert_close(model.state_dict(), weights, msg=f"{case}: {{}}".format)
        torch.testing.assert_close(optimizer.state_dict()["state"], momenta, msg=f"{case}: {{}}".format)


def compiled_zero_bubble():
    mesh = dist.init_device_mesh("cpu", (1, 1, 1), mesh_dim_names=("alone", "dp", "tp"))
    x, target = data(0).flatten(1, 2)
    for schedule in pipelining.ScheduleZBVZeroBubble, pipelining.ScheduleInterleavedZeroBubble:
        stages = [pipelining.PipelineStage(build_stage([n], mesh, ["fsdp", "compile"])[1], n, 2, CPU) for n in range(2)]
        with pytest.raises(RuntimeError, match="splits backward cannot train compiled MoE layers"):
            schedule(stages, MICROBATCHES, F.mse_loss).step(x, target=target)


def test_a_zero_bubble_schedule_refuses_compiled_layers_under_fsdp():
    on_ranks(1, compiled_zero_bubble, fresh=True)


def groups_that_span_stages():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage = partial(pipelining.PipelineStage, stage_index=mesh.get_local_rank("pp"), num_stages=2, device=CPU)
    for block, whose in (
        (Block(0, dist.group.WORLD), "MoE layer 'moe'"),
        (Block(0, balance_group=mesh.get_group("pp")), "moe.gate's balance_group"),
    ):
        with pytest.raises(ValueError, match=f"{whose} include ranks .* different pipeline stages"):
            stage(block, group=mesh.get_group("pp"))
    with pytest.raises(TypeError, match="pipeline_group must be a process group"):
        smartmoe.clip_grad_norm_(block, 1, pipeline_group=mesh["pp"])


def test_groups_that_span_stages_are_refused_on_every_rank():
    on_ranks(4, groups_that_span_stages)


def stages_that_differ():
    model = nn.Linear(1, 1, bias=False, dtype=(torch.float32, torch.float64)[dist.get_rank()])
    clip = partial(smartmoe.clip_grad_norm_, model, 1e9, pipeline_group=dist.group.WORLD)
    model.weight.grad = torch.full_like(model.weight, 3 + dist.get_rank())
    assert (clip(), clip(1), clip(math.inf)) == (5, 7, 4)
    model.weight.grad = None if dist.get_rank() else model.weight.grad * math.nan
    with pytest.raises(RuntimeError, match="total norm is nan"):
        clip(error_if_nonfinite=True)


def test_the_norm_spans_stages_of_any_dtype():
    on_ranks(2, stages_that_differ)


def sequence_parallel():
    mesh, x = dist.init_device_mesh("cpu", (2,)), data(0)[0]
    norm, reference = parallelize_module(nn.LayerNorm(WIDTH), mesh, SequenceParallel()), nn.LayerNorm(WIDTH)
    norm(distribute_tensor(x, mesh, [Shard(1)])).redistribute(mesh, [Replicate()]).to_local().square().sum().backward()
    reference(x).square().sum().backward()
    assert norm.weight.grad.placements[0].is_partial()
    torch.testing.assert_close(smartmoe.clip_grad_norm_(norm, 1), nn.utils.clip_grad_norm_(reference.parameters(), 1))
    torch.testing.assert_close(whole(norm.weight.grad), reference.weight.grad)


def test_the_norm_of_gradients_that_sequence_parallelism_has_not_summed_yet():
    on_ranks(2, sequence_parallel, fresh=True)
