"""A few training steps to look at in Nsight Systems: is the all-to-all hidden behind the experts?

    nsys profile -o smart --capture-range=cudaProfilerApi torchrun --nproc-per-node=2 examples/smart_schedule.py
    smartmoe report smart.nsys-rep

Without GPUs, leave out --capture-range and make it smaller: --tokens 1024 --d-model 256 --d-dense 512 --d-hidden 1024
"""

import argparse
import statistics
import time
from contextlib import nullcontext

import nvtx
import torch
from torch import nn

import smartmoe
from smartmoe.gates import NaiveGate, SwitchGate
from smartmoe.groups import rank_and_size
from smartmoe.launch import launched

GATES = {"naive": NaiveGate, "switch": SwitchGate}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gate", choices=GATES, default="naive")
    parser.add_argument("--tokens", type=int, default=8192, help="on each rank")
    parser.add_argument("--d-model", type=int, default=1024)
    parser.add_argument("--d-dense", type=int, default=8192)
    parser.add_argument("--d-hidden", type=int, default=4096)
    parser.add_argument("--experts", type=int, default=1, help="on each rank")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5, help="inside the profiler's window")
    parser.add_argument("--chunks", type=int, help="by default the cost model chooses")
    parser.add_argument("--no-overlap", action="store_true", help="the blocking schedule, to compare with")
    return parser.parse_args()


def build(args: argparse.Namespace, world_size: int) -> nn.Module:
    torch.manual_seed(0)
    moe = smartmoe.FMoETransformerMLP(
        num_expert=args.experts,
        d_model=args.d_model,
        d_hidden=args.d_hidden,
        top_k=1,
        world_size=world_size,
        gate=GATES[args.gate],
        chunks=args.chunks,
        overlap=False if args.no_overlap else None,
    )
    return nn.Sequential(nn.Linear(args.d_model, args.d_dense), nn.ReLU(), nn.Linear(args.d_dense, args.d_model), moe)


def main() -> None:
    args = parse_arguments()
    with launched() as device:
        rank, world_size = rank_and_size()
        dtype, on_gpu = getattr(torch, args.dtype), device.type == "cuda"
        model = smartmoe.DistributedGroupedDataParallel(build(args, world_size).to(device, dtype))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed(1 + rank)
        x = torch.randn(args.tokens, args.d_model, device=device, dtype=dtype)

        def step() -> float:
            start = time.perf_counter()
            optimizer.zero_grad()
            with nvtx.annotate("forward"):
                loss = (model(x) - x).float().square().mean() + 0.01 * smartmoe.balance_loss(model)
            with nvtx.annotate("backward"):
                loss.backward()
            with nvtx.annotate("all-reduce and update"):
                model.allreduce_params()
                optimizer.step()
            if on_gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - start

        for _ in range(args.warmup):
            step()
        with torch.cuda.profiler.profile() if on_gpu else nullcontext():  # cudaProfilerStart and cudaProfilerStop
            seconds = statistics.median(step() for _ in range(args.steps))
        if rank == 0:
            print(f"{1e3 * seconds:.1f} ms a step, {world_size} ranks on {device.type}")


if __name__ == "__main__":
    main()
