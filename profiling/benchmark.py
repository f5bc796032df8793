"""Time one smartmoe layer beside blocking schedules, DeepSpeed if it is installed, and the experts alone.

    torchrun --nproc-per-node=8 profiling/benchmark.py 8192,4096,1024,8,8 --dtype bfloat16
    python profiling/slow_link.py none python profiling/benchmark.py top2 --wire 1 --bytes
    python profiling/slow_link.py none python profiling/benchmark.py --wire 1 --summary    # the manual's table

All contenders get the same tokens, router and link, and take turns. A step is forward and backward, or forward alone
for up to 64 tokens. Times are medians of the slowest rank's.
"""

import argparse
import copy
import importlib.util
import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any, NamedTuple

import slow_link
import torch
import torch.distributed as dist
import torch.nn.functional as F
from baselines import Blocking, deepspeed_layer
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import smartmoe
from smartmoe.launch import launched
from smartmoe.planner.simulate import Workload, simulate

BLOCKING = "all_to_all", "all_gather"
NO_OVERLAP = "smartmoe, overlap=False"
TCP_PAYLOAD = 1448 / 1514  # of an Ethernet frame

Race = dict[str, Any]  # what one shape gave, as `--json` prints it


class Shape(NamedTuple):
    tokens: int
    d_model: int
    d_hidden: int
    local_experts: int
    top_k: int
    pull: int = 0  # how far tokens lean towards expert 0


SHAPES = {
    "wide": Shape(512, 1024, 4096, 1, 1),
    "top2": Shape(2048, 512, 1024, 4, 2),
    "fine": Shape(2048, 512, 256, 32, 8),
    "skew": Shape(8192, 256, 512, 4, 2, 3),
    "decode": Shape(4, 1024, 512, 16, 8),
}
TITLES = dict(zip(SHAPES, ["1 large expert a rank", "top-2 of 8", "top-8 of 64", "one hot expert", "decoding"]))


def parse_shape(text: str) -> Shape:
    return SHAPES.get(text) or Shape(*map(int, text.split(",")))


def name_of(shape: Shape) -> str:
    return next((name for name, known in SHAPES.items() if known == shape), ",".join(map(str, shape)))


@dataclass
class Contender:
    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    batches: list[Tensor]
    training: bool

    def step(self, turn: int = 0) -> Tensor:
        self.module.zero_grad()
        x = self.batches[turn % len(self.batches)].detach().requires_grad_(self.training)
        with torch.set_grad_enabled(self.training):
            y = self.forward(x)
        if self.training:
            y.backward(self.batches[0])
        return y.detach()

    def seconds(self, turn: int = 0) -> float:
        device = self.batches[0].device
        dist.all_reduce(slowest := torch.zeros((), device=device))
        slowest.item()
        start = time.perf_counter()
        self.step(turn)
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.all_reduce(slowest.fill_(time.perf_counter() - start), dist.ReduceOp.MAX)
        return slowest.item()

    def peak_bytes(self) -> int:
        """The most memory that a step holds beyond the weights and inputs."""
        self.module.zero_grad()
        if self.batches[0].is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
        return max(accumulate(size for _, size in changes))

    def link_bytes(self) -> int | None:
        """What rank 0's host sends to the other in a step, under slow_link.py."""
        dist.barrier()
        before = slow_link.bytes_sent()
        self.seconds()
        return None if before is None else slow_link.bytes_sent() - before


def build(
    shape: Shape, device: torch.device, dtype: torch.dtype, modules: bool = False, deepspeed: bool = False, **settings
) -> dict[str, Contender]:
    training = shape.tokens > 64
    torch.manual_seed(0)
    sizes = {"num_expert": shape.local_experts, "d_model": shape.d_model, "d_hidden": shape.d_hidden}
    options = {"top_k": shape.top_k, "gate_bias": False, **settings}
    layer = smartmoe.FMoETransformerMLP(**sizes, world_size=dist.get_world_size(), **options)
    router = layer.gate.gate.weight.data = F.normalize(torch.randn_like(layer.gate.gate.weight))
    torch.manual_seed(1 + dist.get_rank())
    batches = [(torch.randn(shape.tokens, shape.d_model) + shape.pull * router[0]).to(device, dtype) for _ in range(3)]
    layer.to(device, dtype).train(training)
    blocking, serial = Blocking(layer), copy.deepcopy(layer)
    serial.settings.overlap, serial.settings.wire_bits = False, None
    entries = {
        "smartmoe": (layer, layer),
        NO_OVERLAP: (serial, serial),
        "all_to_all": (blocking, blocking.all_to_all),
        "all_gather": (blocking, blocking.all_gather),
    }
    if modules:
        copies = [lambda _, expert=expert: copy.deepcopy(expert) for expert in blocking.experts]
        custom = smartmoe.FMoE(None, shape.d_model, dist.get_world_size(), expert=copies, **options)
        custom.gate = copy.deepcopy(layer.gate)
        entries["smartmoe, modules"] = custom.train(training), custom
    # DeepSpeed pads every expert to the busiest one's load, which for a hot expert takes gigabytes.
    if deepspeed and not shape.pull and importlib.util.find_spec("deepspeed"):
        entries["deepspeed"] = deepspeed_layer(blocking)
    contenders = {name: Contender(*entry, batches, training) for name, entry in entries.items()}
    each = -(-shape.tokens * shape.top_k // shape.local_experts)
    rows = torch.randn(each * shape.local_experts, shape.d_model).to(device, dtype)
    counts = [each] * shape.local_experts
    return contenders | {"experts alone": Contender(blocking, lambda x: blocking.compute(x, counts), [rows], training)}


def slow_the_link(contenders: dict[str, Contender], shape: Shape, wire: float) -> float:
    """Until sending each token once to each rank that needs it takes `wire` times as long as the experts. In Mbit/s."""
    ours = contenders["all_to_all"]
    x = ours.batches[0]
    bits = rows_to_the_other_host(ours.module.gate, x, shape) * x[0].nbytes * 8 * (4 if ours.training else 2)
    mbit = bits / 1e6 / (wire * min(contenders["experts alone"].seconds() for _ in range(5)))
    limit_link(mbit, "128kb" if ours.training else "4kb")
    return mbit


def rows_to_the_other_host(router: nn.Module, x: Tensor, shape: Shape) -> float:
    """What one host sends, if each token goes once to each rank that needs it."""
    size, holders = dist.get_world_size(), router(x).topk(shape.top_k).indices // shape.local_experts
    away = [rank for rank in range(size) if rank // (size // 2) != dist.get_rank() // (size // 2)]
    dist.all_reduce(rows := sum((holders == rank).any(1).sum() for rank in away))
    return rows.item() / 2


def limit_link(mbit: float | None, burst: str = "128kb") -> None:
    if dist.get_rank() % (dist.get_world_size() // 2) == 0:
        subprocess.run(slow_link.shaping(str(int(mbit * 1e6)), burst) if mbit else slow_link.UNSHAPING, check=True)
    dist.barrier()


def measure(contenders: dict[str, Contender], args: argparse.Namespace) -> dict[str, dict[str, float]]:
    want = contenders["all_to_all"].step().float()
    for name in "smartmoe", "all_gather":
        error = (contenders[name].step() - want).norm() / want.norm()
        assert error < (1e-4 if args.dtype == "float32" and not args.wire_bits else 0.15), f"{name} is off by {error}"
    rounds = args.rounds or (5 if contenders["smartmoe"].training else 51)
    # A contender gains from following one with the same code or weights, so the order changes, alike on all ranks.
    orders = [random.Random(turn).sample(list(contenders), len(contenders)) for turn in range(2 + rounds)]
    times = [{name: contenders[name].seconds(turn) for name in order} for turn, order in enumerate(orders)][2:]
    medians = {name: statistics.median(each[name] for each in times) for name in contenders}
    baseline = min(medians[name] for name in BLOCKING)
    results = {name: {"ms": 1e3 * seconds, "times as fast": baseline / seconds} for name, seconds in medians.items()}
    for name, contender in contenders.items() if args.bytes else ():
        results[name]["peak MiB"] = contender.peak_bytes() / 2**20
        if (sent := contender.link_bytes()) is not None:
            results[name]["link MiB"] = sent / 2**20
    return results


def predicted_seconds(ours: Contender, shape: Shape, mbit: float | None) -> float:
    """The simulator's figure, from this machine's speeds and the link's stated rate, or else its measured one."""
    layer, size = ours.module, dist.get_world_size()
    costs = layer.history.costs or [*layer.ep_group(ours.batches[0].device).costs.values()][-1]
    link, speed = costs.link, costs.speed
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if mbit:
        link = replace(link, bandwidth=TCP_PAYLOAD * mbit * 1e6 / 8 / per_node)
    sizes = shape.tokens, shape.d_model, shape.d_hidden, shape.local_experts * size, shape.top_k
    work = Workload(*sizes, False, ours.batches[0].dtype, shape.pull, ours.training, layer.settings.wire_bits)
    return simulate(work, size, per_node, link, speed, costs.overheads).smartmoe


def race(shape: Shape, args: argparse.Namespace, device: torch.device, onednn: bool) -> Race:
    """Without `onednn`, torch's oneDNN is off, so that all contenders multiply with the same library on a CPU."""
    ranks, settings = dist.get_world_size(), {"chunks": args.chunks, "wire_bits": args.wire_bits}
    if args.wire or args.summary:  # smartmoe measures a group's link and GEMMs once, and each race has its own
        settings["moe_group"] = dist.new_group()
    deepspeed = not args.no_deepspeed and not (args.summary and onednn)
    contenders = build(shape, device, getattr(torch, args.dtype), args.modules, deepspeed, **settings)
    if args.summary:
        del contenders[NO_OVERLAP]
    torch.backends.mkldnn.enabled = onednn
    mbit = slow_the_link(contenders, shape, args.wire) if args.wire else None
    results = measure(contenders, args)
    predicts = ranks > 1 and dist.get_rank() == 0
    predicted = 1e3 * predicted_seconds(contenders["smartmoe"], shape, mbit) if predicts else None
    facts = {"shape": shape, "ranks": ranks, "device": device.type, "dtype": args.dtype, "onednn": onednn}
    return facts | {"mbit": mbit, "predicted_ms": predicted, "results": results}


def show(race: Race, as_json: bool) -> None:
    if as_json:
        print(json.dumps(race), flush=True)
        return
    setting = f", {race['mbit']:.0f} Mbit/s" if race["mbit"] else ""
    setting += "" if race["onednn"] else ", no oneDNN"
    title = f"{name_of(race['shape'])}: {race['ranks']} ranks, {race['device']}, {race['dtype']}{setting}"
    table = Table("", *race["results"]["smartmoe"], title=title, caption="against the faster blocking schedule")
    for name, figures in race["results"].items():
        table.add_row(name, *(f"{figure:.2f}" for figure in figures.values()))
    Console().print(table)
    if race["predicted_ms"]:
        print(f"The simulator's prediction for smartmoe: {race['predicted_ms']:.2f} ms")


def milliseconds(race: Race, *names: str) -> float | None:
    """The time of the fastest of these contenders, if any of them ran."""
    return min((race["results"][name]["ms"] for name in names if name in race["results"]), default=None)


def show_summary(races: list[Race]) -> None:
    """Print the tables of docs/benchmarks.md, in Markdown."""

    def ratio(race: Race, *rivals: str) -> str:
        theirs = milliseconds(race, *rivals)
        return f"{theirs / milliseconds(race, 'smartmoe'):.2f}" if theirs else ""

    def table(head: list[str], rows: list[list[str]]) -> None:
        print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)), sep="\n")

    def details(race: Race) -> list[str]:
        ours, predicted = milliseconds(race, "smartmoe"), race["predicted_ms"]
        times = milliseconds(race, *BLOCKING), ours, milliseconds(race, "deepspeed")
        return [
            f"`{name_of(race['shape'])}`",
            "on" if race["onednn"] else "off",
            f"{race['mbit']:.0f}" if race["mbit"] else "",
            *(f"{ms:.1f} ms" if ms else "" for ms in times),
            ratio(race, *BLOCKING),
            f"{predicted / ours - 1:+.0%}" if predicted else "",
        ]

    equal, default = ([race for race in races if race["onednn"] == onednn] for onednn in (False, True))
    rows = [
        ["the faster blocking schedule, with equal GEMMs", *(ratio(race, *BLOCKING) for race in equal)],
        ["DeepSpeed's `MoE`, with equal GEMMs", *(ratio(race, "deepspeed") for race in equal)],
        ["the faster blocking schedule, with oneDNN on", *(ratio(race, *BLOCKING) for race in default)],
    ]
    names = (name_of(race["shape"]) for race in equal)
    table(["Times as fast as", *(TITLES.get(name, name) for name in names)], [row for row in rows if any(row[1:])])
    head = ["Shape", "oneDNN", "Mbit/s", "Baseline", "smartmoe", "DeepSpeed", "Ratio", "Simulator's error"]
    table(head, [details(race) for race in equal + default])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = f"{', '.join(SHAPES)} or {','.join(Shape._fields)}; by default all of the named ones"
    parser.add_argument("shapes", type=parse_shape, nargs="*", default=SHAPES.values(), help=shapes)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, help="timed steps; by default 5, or 51 for forward alone")
    parser.add_argument("--wire", type=float, help="under slow_link.py: the wire's time over the experts'")
    parser.add_argument("--chunks", type=int)
    parser.add_argument("--wire-bits", type=int, choices=[8])
    parser.add_argument("--bytes", action="store_true", help="also measure peak memory and the bytes on the link")
    parser.add_argument("--modules", action="store_true", help="also time the experts as the user's own modules")
    parser.add_argument("--no-deepspeed", action="store_true")
    parser.add_argument("--no-onednn", action="store_true", help="on a CPU, give all contenders the same GEMMs")
    parser.add_argument("--summary", action="store_true", help="run with oneDNN off and on, and end with two tables")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.wire and slow_link.bytes_sent() is None:
        parser.error("--wire works only under profiling/slow_link.py")
    with launched() as device:
        if not dist.is_initialized():
            parser.error("launch this with torchrun or profiling/slow_link.py")
        races = []
        for shape, onednn in product(args.shapes, (False, True) if args.summary else (not args.no_onednn,)):
            races.append(race(shape, args, device, onednn))
            if dist.get_rank() == 0:
                show(races[-1], args.json)
        if args.summary and dist.get_rank() == 0:
            show_summary(races)


if __name__ == "__main__":
    main()
