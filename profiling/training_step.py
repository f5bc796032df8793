"""Time a whole training step of a small transformer: with blocking layers, with smartmoe's, and under `interleave`.

    torchrun --nproc-per-node=8 profiling/training_step.py 8192,2048,768,16,8 --layers 8 --dtype bfloat16
    python profiling/slow_link.py none python profiling/training_step.py --wire 1 --no-onednn    # the README's table

A step is forward and backward for each micro-batch, the gradients' reduction and AdamW. All contenders get the same
tokens, weights and link, and take turns. Times are medians of the slowest rank's.
"""

import argparse
import copy
import importlib.util
import json
import statistics
import weakref
from collections.abc import Callable
from functools import partial

import slow_link
import torch
import torch.distributed as dist
import torch.nn.functional as F
from baselines import Blocking, deepspeed_layer
from benchmark import BLOCKING, Contender, Shape, limit_link, rows_to_the_other_host
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.launch import launched

SHAPES = {"top2": Shape(1024, 384, 512, 4, 2), "fine": Shape(1024, 384, 128, 16, 8)}
SEQUENCE, HEAD_WIDTH = 256, 64
LOOP, INTERLEAVE = "smartmoe, plain loop", "smartmoe.interleave"

Layer = tuple[nn.Module, Callable[[Tensor], Tensor]]  # what holds the weights, and what to call


class Block(nn.Module):
    def __init__(self, width: int, layer: Layer, recompute: bool) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        (self.moe, self.call_moe), self.recompute = layer, recompute

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.compute, x, use_reentrant=False) if self.recompute else self.compute(x)

    def compute(self, x: Tensor) -> Tensor:
        heads = self.qkv(F.layer_norm(x, x.shape[1:])).view(-1, SEQUENCE, 3, x.shape[1] // HEAD_WIDTH, HEAD_WIDTH)
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape_as(x))
        return x + self.call_moe(F.layer_norm(x, x.shape[1:]))


def wrapped(model: nn.Sequential, wrapper: str, device: torch.device) -> nn.Module:
    """smartmoe's experts are found by the wrappers. The rivals' have to be named."""
    is_ours = isinstance(model[0].moe, smartmoe.FMoE)
    experts = {} if is_ours else {name: p for name, p in model.named_parameters() if ".experts." in name}
    if wrapper == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(experts))
        return DistributedDataParallel(model, bucket_cap_mb=1)  # as in a real model, early buckets overlap backward
    if is_ours:
        smartmoe.shard_experts(model)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in *model, model:
        fully_shard(unit, mesh=mesh, ignored_params=set(experts.values()))
    return model


def plain_loop(micro_step: Callable[[Tensor], Tensor], batches: list[Tensor], model: nn.Module) -> list[Tensor]:
    """It reduces once, as `interleave` does."""
    losses = []
    for batch in batches:
        if isinstance(model, FSDPModule):
            model.set_requires_gradient_sync(batch is batches[-1])
        else:
            model.require_backward_grad_sync = batch is batches[-1]
        losses.append(micro_step(batch))
    return losses


class LiveTensors(TorchDispatchMode):
    """The peak bytes of the tensors that operators make. The profiler cannot count memory in several threads."""

    def __init__(self) -> None:
        super().__init__()
        self.storages, self.peak = weakref.WeakSet[torch.UntypedStorage](), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not any(each.alias_info for each in operator._schema.returns):
            parts = result if isinstance(result, tuple | list) else [result]
            self.storages.update(part.untyped_storage() for part in parts if type(part) is Tensor)
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


class Job(Contender):
    def __init__(self, model: nn.Module, loop: Callable[..., list[Tensor]], batches: list[Tensor], training: bool):
        super().__init__(model, model, batches, training)
        # Two groups, since DTensors and plain tensors cannot share a kernel. The weights stay as they are.
        kinds = dict.fromkeys(type(p) for p in model.parameters())
        groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
        self.loop, self.optimizer = loop, torch.optim.AdamW(groups, lr=0.0, fused=True)

    def micro_step(self, batch: Tensor) -> Tensor:
        loss = self.module(batch).float().square().mean() / len(self.batches)
        if self.training:
            loss.backward()
        return loss.detach()

    def step(self, turn: int = 0) -> Tensor:
        self.optimizer.zero_grad()
        with torch.set_grad_enabled(self.training):
            losses = self.loop(self.micro_step, self.batches, self.module)
        if self.training:
            self.optimizer.step()
        return torch.stack(losses)

    def peak_bytes(self) -> int:
        if self.batches[0].is_cuda:
            return super().peak_bytes()
        with LiveTensors() as live:
            self.step()
        return live.peak

    def outcome(self) -> Tensor:
        """The losses or, in training, the reduced gradient of the first weight, which depends on all the others."""
        losses, grad = self.step(), next(self.module.parameters()).grad
        return losses if grad is None else (grad.full_tensor() if hasattr(grad, "full_tensor") else grad).float()


def build(shape: Shape, args: argparse.Namespace, device: torch.device) -> tuple[dict[str, Job], float]:
    """The contenders, and about how many rows a host sends to the other in all the layers' dispatches."""
    dtype, size = getattr(torch, args.dtype), dist.get_world_size()
    torch.manual_seed(0)
    options = {"top_k": shape.top_k, "gate_bias": False, "world_size": size, "moe_group": dist.new_group()}
    sizes = shape.local_experts, shape.d_model, shape.d_hidden
    ours = [smartmoe.FMoETransformerMLP(*sizes, **options).to(device, dtype) for _ in range(args.layers)]
    for layer in ours:
        layer.gate.gate.weight.data = F.normalize(torch.randn_like(layer.gate.gate.weight))
    layers: dict[str, list[Layer]] = {
        name: [(each, getattr(each, name)) for each in map(Blocking, ours)] for name in BLOCKING
    }
    if not args.no_deepspeed and importlib.util.find_spec("deepspeed"):
        layers["deepspeed"] = [deepspeed_layer(Blocking(layer)) for layer in ours]
    layers |= {name: [(each, each.__call__) for each in copy.deepcopy(ours)] for name in (LOOP, INTERLEAVE)}
    torch.manual_seed(1 + dist.get_rank())
    batches = [torch.randn(shape.tokens, shape.d_model).to(device, dtype) for _ in range(args.micro_batches)]
    rows = sum(rows_to_the_other_host(layer.gate.gate, batch, shape) for layer in ours for batch in batches)
    jobs = {}
    for name, its_layers in layers.items():
        torch.manual_seed(0)
        model = nn.Sequential(*(Block(shape.d_model, layer, args.recompute) for layer in its_layers)).to(device, dtype)
        loop = partial(smartmoe.interleave, in_flight=args.in_flight) if name == INTERLEAVE else plain_loop
        jobs[name] = Job(wrapped(model, args.wrapper, device), loop, batches, not args.inference)
    return jobs, rows


def race(shape: Shape, args: argparse.Namespace, device: torch.device) -> dict[str, object]:
    if args.wire:
        limit_link(None)
    jobs, rows = build(shape, args, device)
    want, mbit = jobs["all_to_all"].outcome(), None
    if args.wire:
        unshaped = min(jobs[name].seconds() for name in 2 * BLOCKING)
        transfers = 2 if args.inference else 6 if args.recompute else 4
        mbit = transfers * rows * shape.d_model * getattr(torch, args.dtype).itemsize * 8e-6 / (args.wire * unshaped)
        limit_link(mbit)
    for name in LOOP, INTERLEAVE:
        error = (jobs[name].outcome() - want).norm() / want.norm()
        assert error < (0.02 if args.dtype == "float32" else 0.2), f"{name} is off by {error}"  # a near tie may flip
    times = [{name: job.seconds() for name, job in jobs.items()} for _ in range(args.rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in jobs}
    baseline = min(medians[name] for name in BLOCKING)
    results = {name: {"ms": 1e3 * seconds, "times as fast": baseline / seconds} for name, seconds in medians.items()}
    for name, job in jobs.items() if args.bytes else ():
        results[name]["peak MiB"] = job.peak_bytes() / 2**20
    return {"shape": shape, "ranks": dist.get_world_size(), "device": device.type, "mbit": mbit, "results": results}


def show(race: dict, args: argparse.Namespace) -> None:
    link = f", {race['mbit']:.0f} Mbit/s" if race["mbit"] else ""
    title = f"{','.join(map(str, race['shape'][:5]))}: {race['ranks']} ranks, {race['device']}, {args.dtype}{link}"
    table = Table("", *race["results"][LOOP], title=title, caption="against the faster blocking schedule")
    for name, figures in race["results"].items():
        table.add_row(name, *(f"{figure:.2f}" for figure in figures.values()))
    Console().print(table)


def parse_shape(text: str) -> Shape:
    shape = SHAPES.get(text) or Shape(*map(int, text.split(",")))
    if shape.tokens % SEQUENCE or shape.d_model % HEAD_WIDTH:
        raise argparse.ArgumentTypeError(f"tokens must be a multiple of {SEQUENCE}, and d_model of {HEAD_WIDTH}")
    return shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = f"{', '.join(SHAPES)} or {','.join(Shape._fields[:5])}, of one micro-batch; by default the named ones"
    parser.add_argument("shapes", type=parse_shape, nargs="*", default=SHAPES.values(), help=shapes)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--in-flight", type=int, default=4, help="as for smartmoe.interleave")
    parser.add_argument("--wrapper", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--recompute", action="store_true", help="checkpoint each block's activations")
    parser.add_argument("--inference", action="store_true", help="forward only")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--wire", type=float, help="under slow_link.py: the wire's time over the unslowed step's")
    parser.add_argument("--bytes", action="store_true", help="also measure the peak memory")
    parser.add_argument("--no-deepspeed", action="store_true")
    parser.add_argument("--no-onednn", action="store_true", help="on a CPU, give all contenders the same GEMMs")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.wire and slow_link.bytes_sent() is None:
        parser.error("--wire works only under profiling/slow_link.py")
    torch.backends.mkldnn.enabled = not args.no_onednn
    with launched() as device:
        if not dist.is_initialized():
            parser.error("launch this with torchrun or profiling/slow_link.py")
        for shape in args.shapes:
            result = race(shape, args, device)
            if dist.get_rank() == 0:
                print(json.dumps(result), flush=True) if args.json else show(result, args)


if __name__ == "__main__":
    main()
