"""Pre-train a small Mixture-of-Experts language model with pipeline, tensor, data and expert parallelism at once.

torchrun --nproc-per-node 4 examples/pretrain.py --pipeline 2 --tensor 2
torchrun --nproc-per-node 4 examples/pretrain.py --pipeline 2 --schedule zero-bubble --checkpoint run

The losses do not depend on how the ranks are laid out, and a checkpoint resumes in any other layout.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lm.text import Text
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import smartmoe
from smartmoe.launch import launched

SYMBOLS, HEAD_WIDTH = 256, 16
SCHEDULES = {  # each with the number of stages that a rank runs
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}


class Block(nn.Module):
    def __init__(self, width: int, moe: nn.Module) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.attention_norm, self.moe_norm, self.moe = nn.RMSNorm(width), nn.RMSNorm(width), moe

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        heads = (f(normed).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.moe(self.moe_norm(x))


def build_block(options: argparse.Namespace, mesh: DeviceMesh, experts: dist.ProcessGroup) -> nn.Module:
    moe = smartmoe.FMoETransformerMLP(
        num_expert=options.experts // experts.size(),
        d_model=options.width,
        d_hidden=2 * options.width,
        world_size=experts.size(),
        moe_group=experts,
        slice_group=mesh.get_group("tensor"),  # these ranks pass the same tokens, and each routes a part of them
        gate=smartmoe.gates.TopKGate,
    )
    block = Block(options.width, moe)
    if options.tensor > 1:
        plan = {name: ColwiseParallel() for name in ("query", "key", "value")}
        parallelize_module(block, mesh["tensor"], {**plan, "mix": RowwiseParallel()})
    return smartmoe.shard_experts(checkpoint_wrapper(block), mesh["replica"])


def build_stage(
    stage: int, stages: int, options: argparse.Namespace, mesh: DeviceMesh, experts: dist.ProcessGroup
) -> nn.Sequential:
    """Each part has a name and a seed of its own, so that the model is the same however it is cut into stages."""
    parts: OrderedDict[str, nn.Module] = OrderedDict()
    if stage == 0:
        torch.manual_seed(0)
        parts["embedding"] = nn.Embedding(SYMBOLS, options.width)
    for number in range(options.layers * stage // stages, options.layers * (stage + 1) // stages):
        torch.manual_seed(1 + number)
        parts[f"block{number}"] = build_block(options, mesh, experts)
    if stage == stages - 1:
        torch.manual_seed(1 + options.layers)
        parts["head"] = nn.Sequential(nn.RMSNorm(options.width), nn.Linear(options.width, SYMBOLS, bias=False))
    module = nn.Sequential(parts)
    for unit in *module, module:
        fully_shard(unit, mesh=mesh["data"])
    return module


def train(options: argparse.Namespace, device: torch.device) -> None:
    shape = options.pipeline, 1, dist.get_world_size() // options.pipeline // options.tensor, options.tensor
    mesh = dist.init_device_mesh(device.type, shape, mesh_dim_names=("pipeline", "replica", "data", "tensor"))
    experts = dist.new_subgroups(dist.get_world_size() // options.pipeline)[0]  # all ranks of a stage share them out
    pipeline = mesh.get_group("pipeline")

    kind, stages_per_rank = SCHEDULES[options.schedule]
    count, model, stages = options.pipeline * stages_per_rank, nn.ModuleDict(), []
    for stage in range(pipeline.rank(), count, options.pipeline):
        module = build_stage(stage, count, options, mesh, experts)
        model.update(dict(module.named_children()))  # all that this rank holds, under the whole model's names
        stages.append(pipelining.PipelineStage(module, stage, count, device, group=pipeline))

    def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    schedule = kind(stages if stages_per_rank > 1 else stages[0], options.microbatches, loss_of)
    smartmoe.attach_balance_loss(model, 0.01)  # `loss_of` runs on the last stage only, and cannot reach the other gates
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False)  # the weights lie on several device meshes

    text, done = Text(options.text, options.context), 0
    if options.checkpoint and smartmoe.has_checkpoint(options.checkpoint):
        done = smartmoe.load_checkpoint(options.checkpoint, model, optimizer)["step"]
    for step in range(done + 1, options.steps + 1):
        microbatches = text.batch(options.batch, seed=step).unflatten(0, (options.microbatches, -1))
        mine = microbatches.chunk(mesh["data"].size(), 1)[mesh.get_local_rank("data")].flatten(0, 1).to(device)
        inputs, losses = [mine[:, :-1].contiguous()] if stages[0].is_first else [], list[Tensor]()
        schedule.step(*inputs, target=mine[:, 1:] if stages[-1].is_last else None, losses=losses)
        norm = smartmoe.clip_grad_norm_(model, 1.0, pipeline_group=pipeline)
        optimizer.step()
        optimizer.zero_grad()

        sums = torch.stack([sum(losses, torch.zeros((), device=device)), smartmoe.balance_loss(model)]).detach()
        dist.all_reduce(sums)
        loss, balance = sums / (experts.size() * options.microbatches)  # an even load gives 1 for each layer
        if dist.get_rank() == 0:
            print(f"step {step:4}  loss {loss:.4f}  balance {balance:.4f}  norm {norm:.4f}", flush=True)
        if options.checkpoint and (step % options.save_every == 0 or step == options.steps):
            smartmoe.save_checkpoint(options.checkpoint, model, optimizer, {"step": step})


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pipeline", type=int, default=1, help="ranks in a pipeline")
    parser.add_argument("--tensor", type=int, default=1, help="tensor-parallel ranks; the rest are data-parallel")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default Python's built-in help")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save in, and to resume from")
    sizes = {"layers": 4, "width": 64, "experts": 8, "context": 64, "batch": 16, "microbatches": 4}
    for name, default in (sizes | {"steps": 50, "save-every": 25}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if min(value for value in vars(options).values() if isinstance(value, int)) < 1:
        parser.error("all numbers must be positive")
    return options


def check_layout(options: argparse.Namespace, ranks: int) -> None:
    for name, size, parts in (
        ("the number of ranks", ranks, options.pipeline * options.tensor),
        ("--layers", options.layers, options.pipeline * SCHEDULES[options.schedule][1]),
        ("--width", options.width, HEAD_WIDTH * options.tensor),
        ("--experts", options.experts, ranks // options.pipeline),
        ("--batch", options.batch, options.microbatches * (ranks // options.pipeline // options.tensor)),
    ):
        if size % parts:
            raise SystemExit(f"in this layout {name} must be a multiple of {parts}, not {size}")


if __name__ == "__main__":
    options = parse()
    with launched() as device:
        if not dist.is_initialized():
            raise SystemExit("start this program with torchrun")
        check_layout(options, dist.get_world_size())
        train(options, device)
