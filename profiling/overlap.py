"""Record one layer on the blocking schedule and on the default one, and check the report against the clock.

    python profiling/slow_link.py 600mbit python profiling/overlap.py --plot timeline.png

The time that the report calls exposed should differ between the two by as much as their step times do.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

import smartmoe
from smartmoe.launch import launched
from smartmoe.report import runs, summary

SCHEDULES = {"blocking": False, "overlapped": True}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=2048, help="on each rank")
    parser.add_argument("--d-model", type=int, default=512)
    parser.add_argument("--d-hidden", type=int, default=1024)
    parser.add_argument("--experts", type=int, default=4, help="on each rank")
    parser.add_argument("--top-k", type=int, default=2)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--traces", type=Path, default="build/overlap", help="a folder that all ranks share")
    parser.add_argument("--plot", type=lambda path: Path(path).absolute(), metavar="FILE")
    return parser.parse_args()


def record_steps(args: argparse.Namespace, device: torch.device, name: str) -> tuple[float, float]:
    """The mean step time in ms, without the recorder and with it."""
    torch.manual_seed(0)
    layer = smartmoe.FMoETransformerMLP(
        args.experts,
        args.d_model,
        args.d_hidden,
        top_k=args.top_k,
        world_size=dist.get_world_size(),
        overlap=SCHEDULES[name],
    ).to(device)
    torch.manual_seed(1 + dist.get_rank())
    x, upstream = torch.randn(2, args.tokens, args.d_model, device=device)

    def step() -> float:
        start = time.perf_counter()
        dist.barrier()  # where a real job would reduce its other gradients
        layer.zero_grad()
        layer(x.clone().requires_grad_()).backward(upstream)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    for _ in range(2):
        step()
    plain = statistics.mean(step() for _ in range(args.steps))
    with smartmoe.record(args.traces / name):
        recorded = statistics.mean(step() for _ in range(args.steps))
    return plain, recorded


def compare(args: argparse.Namespace, times: list[tuple[float, float]], ranks: int) -> None:
    os.chdir(args.traces)  # for short titles
    loaded = runs.load(map(Path, SCHEDULES))
    rows = summary.summarise(loaded)["runs"]
    exposed = [row["exposed_ms"] / ranks / args.steps for row in rows]
    for row, (plain, recorded), waited in zip(rows, times, exposed):
        step = f"{plain:.1f} ms a step ({recorded:.1f} while recording)"
        print(f"{row['name']:10}  {step}, {row['overlap']:.1%} hidden, {waited:.1f} ms exposed")
    print(
        f"The step is {times[0][0] - times[1][0]:.1f} ms shorter, and {exposed[0] - exposed[1]:.1f} ms less is exposed."
    )
    print(f"With overlap, compute takes {rows[1]['compute_ms'] / rows[0]['compute_ms'] - 1:.0%} longer.")
    if args.plot:
        from smartmoe.report.plot import draw

        draw(loaded, args.plot)


def main() -> None:
    args = parse_arguments()
    with launched() as device:
        if not dist.is_initialized():
            raise SystemExit("Start this on two or more ranks, with torchrun or profiling/slow_link.py.")
        times = [record_steps(args, device, name) for name in SCHEDULES]
        dist.barrier()
        if dist.get_rank() == 0:
            compare(args, times, dist.get_world_size())


if __name__ == "__main__":
    main()
