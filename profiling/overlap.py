"""Record a whole training step as a plain loop and interleaved, and check the report's prediction against the clock.

    python profiling/slow_link.py 400mbit python profiling/overlap.py --plot timeline.png

From the plain loop's trace alone, the report says how much `smartmoe.interleave` would save.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.launch import launched
from smartmoe.report import runs, summary

SEQUENCE, HEAD = 256, 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=1024, help=f"in a micro-batch; a multiple of {SEQUENCE}")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--d-model", type=int, default=384)
    parser.add_argument("--d-hidden", type=int, default=512)
    parser.add_argument("--experts", type=int, default=4, help="on each rank")
    parser.add_argument("--recompute", action="store_true", help="checkpoint each block's activations")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--traces", type=Path, default="build/overlap", help="a folder that all ranks share")
    parser.add_argument("--plot", type=lambda path: Path(path).absolute(), metavar="FILE")
    return parser.parse_args()


class Block(nn.Module):
    def __init__(self, d: int, d_hidden: int, experts: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(d, 3 * d), nn.Linear(d, d)
        self.moe = smartmoe.FMoETransformerMLP(experts, d, d_hidden, top_k=2, world_size=dist.get_world_size())

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(F.rms_norm(x, x.shape[2:])).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.moe(F.rms_norm(x, x.shape[2:]))


class Model(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(args.d_model, args.d_hidden, args.experts) for _ in range(args.blocks))
        self.recompute = args.recompute

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return x


def plain_loop(micro_step: Callable[[Tensor], None], batches: list[Tensor]) -> list[None]:
    return [micro_step(batch) for batch in batches]


def record_steps(args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    """Each loop's median step in ms, while no profiler runs."""
    torch.manual_seed(0)
    model = Model(args).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # so that all steps route alike
    torch.manual_seed(1 + dist.get_rank())
    batches = list(torch.randn(args.micro_batches, args.tokens // SEQUENCE, SEQUENCE, args.d_model, device=device))
    loops = {"plain": plain_loop, "interleaved": partial(smartmoe.interleave, model=model)}

    def step(name: str) -> float:
        start = time.perf_counter()
        loops[name](lambda batch: model(batch).square().mean().backward(), batches)
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    _warm_up, *times = ([step(name) for name in loops] for _ in range(1 + args.steps))
    for name in loops:
        with smartmoe.record(args.traces / name):
            for _ in range(args.steps):
                step(name)
        dist.barrier()
    return dict(zip(loops, map(statistics.median, zip(*times))))


def compare(args: argparse.Namespace, clock: dict[str, float]) -> None:
    os.chdir(args.traces)  # for short titles
    report = summary.summarise(runs.load(map(Path, clock)))
    for name, step in zip(clock, report["steps"]):
        advice = [row["cause"] for row in report["advice"] if row["run"] == step["run"]]
        print(f"{name:11}  {clock[name]:.0f} ms a step, and {step['step_ms']:.0f} in the trace. Advice on: {advice}")
    predicted, measured = report["steps"][0]["interleave_saves_ms"], clock["plain"] - clock["interleaved"]
    print(f"The report expects interleave to save {predicted:.0f} ms, and it saves {measured:.0f} ms.")
    if args.plot:
        from smartmoe.report.plot import draw

        draw(runs.load(Path(name, "rank0.json") for name in clock), args.plot)


def main() -> None:
    args = parse_arguments()
    with launched() as device:
        if not dist.is_initialized():
            raise SystemExit("Start this on two or more ranks, with torchrun or profiling/slow_link.py.")
        clock = record_steps(args, device)
        if dist.get_rank() == 0:
            compare(args, clock)


if __name__ == "__main__":
    main()
