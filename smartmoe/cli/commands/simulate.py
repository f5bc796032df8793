"""`smartmoe simulate`: predict the time of a layer and of a whole step, on a cluster that is only described."""

import argparse
import json
import math
from typing import Any

HELP = "Predict what an MoE layer and a whole step would cost on a described cluster, with the real planner."
MOST_RANKS, MOST_EXPERTS, MOST_SLOTS, MOST_CALLS = 1024, 4096, 2**30, 2**16
LABELS = {
    "ranks": "Ranks",
    "smartmoe_ms": "smartmoe (ms)",
    "counting_ms": "  of which counting and planning",
    "blocking_ms": "A blocking all-to-all layer (ms)",
    "experts_alone_ms": "The experts alone, even load (ms)",
    "overlap": "Transfers overlap the experts",
    "chunks": "Chunks",
    "one_copy_per_node": "A token crosses to each node once",
    "shadows": "Copies of busy experts (shadows)",
    "busiest_over_mean": "Busiest rank's load over the mean",
    "step_blocking_ms": "A whole step, blocking (ms)",
    "step_loop_ms": "  with smartmoe in a plain loop",
    "step_interleaved_ms": "  with smartmoe.interleave",
}


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layer = parser.add_argument_group("the layer")
    layer.add_argument("--tokens", type=count, required=True, help="on each rank")
    layer.add_argument("--d-model", type=count, required=True)
    layer.add_argument("--d-hidden", type=count, required=True)
    layer.add_argument("--experts", type=count, required=True, help="in all")
    layer.add_argument("--top-k", type=count, default=2)
    layer.add_argument("--gated", action="store_true")
    layer.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    layer.add_argument("--skew", type=float, default=0, help="expert 0's lead, in standard deviations of the logits")
    layer.add_argument("--wire-bits", type=int, choices=[8])
    layer.add_argument("--inference", action="store_true", help="forward only")
    step = parser.add_argument_group("the whole step")
    step.add_argument("--layers", type=count, default=24, help="blocks of attention and such a layer (24)")
    step.add_argument("--micro-batches", type=count, default=4, help="each of --tokens (4)")
    step.add_argument("--attention-ms", type=positive, help="its forward time; by default that of its four projections")
    cluster = parser.add_argument_group("the cluster")
    cluster.add_argument("--ranks", type=count, nargs="+", default=[16, 64, 512])
    cluster.add_argument("--ranks-per-node", type=count, default=8)
    cluster.add_argument("--link-gbit", type=positive, default=400, help="between nodes, for each rank (400)")
    cluster.add_argument("--node-gbit", type=positive, default=2400, help="inside a node, for each rank (2400)")
    cluster.add_argument("--latency-us", type=positive, default=20, help="of one exchange (20)")
    cluster.add_argument("--tflops", type=positive, default=500, help="that the experts' GEMMs sustain (500)")
    cluster.add_argument("--memory-gbyte", type=positive, default=2500, help="per second, to read weights (2500)")
    cluster.add_argument("--launch-us", type=positive, default=20, help="the host's time to queue one kernel (20)")
    cluster.add_argument("--sms", type=count, default=132, help="of one GPU, which leaves up to 16 to NCCL (132)")
    parser.add_argument("--json", action="store_true")


def predict(args: argparse.Namespace, ranks: int) -> dict[str, Any]:
    import torch

    from smartmoe.experts.reserved_sms import exchange_sms
    from smartmoe.planner.costs import Speed
    from smartmoe.planner.overheads import gpu_overheads
    from smartmoe.planner.simulate import Workload, simulate
    from smartmoe.planner.simulate_step import Step, simulate_step
    from smartmoe.transport.link import Link

    dtype = getattr(torch, args.dtype)
    sizes = args.tokens, args.d_model, args.d_hidden, args.experts, args.top_k
    work = Workload(*sizes, args.gated, dtype, args.skew, not args.inference, args.wire_bits)
    between = args.link_gbit if ranks > args.ranks_per_node else args.node_gbit
    link = Link(args.latency_us / 1e6, between * 1e9 / 8, args.node_gbit * 1e9 / 8)
    flops = 2 * work.expert_bytes / dtype.itemsize
    speed = Speed(work.expert_bytes / (args.memory_gbyte * 1e9), flops / (args.tflops * 1e12))
    overheads = gpu_overheads(args.launch_us / 1e6, exchange_sms(args.sms) / args.sms)
    result = simulate(work, ranks, args.ranks_per_node, link, speed, overheads)
    attention_ms = args.attention_ms or 8 * args.tokens * args.d_model**2 / (args.tflops * 1e9)
    step = simulate_step(result, Step(args.layers, args.micro_batches, attention_ms / 1e3, work.training))
    return {
        "ranks": ranks,
        "smartmoe_ms": 1e3 * result.smartmoe,
        "counting_ms": 1e3 * result.counting,
        "blocking_ms": 1e3 * result.blocking,
        "experts_alone_ms": 1e3 * result.experts_alone,
        "overlap": not result.choice.merged,
        "chunks": result.choice.chunks,
        "one_copy_per_node": result.choice.hierarchical,
        "shadows": int(result.choice.kept.sum()),
        "busiest_over_mean": result.choice.imbalance,
        **{f"step_{name}_ms": 1e3 * seconds for name, seconds in step._asdict().items()},
    }


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    if not 2 <= min(args.ranks) <= max(args.ranks) <= MOST_RANKS or args.experts > MOST_EXPERTS:
        raise ValueError(f"the simulator takes 2 to {MOST_RANKS} ranks and up to {MOST_EXPERTS} experts")
    if args.tokens * args.top_k * max(args.ranks) > MOST_SLOTS or not math.isfinite(args.skew):
        raise ValueError(f"tokens times top-k times ranks must be at most {MOST_SLOTS}, and the skew finite")
    if args.layers * args.micro_batches > MOST_CALLS:
        raise ValueError(f"layers times micro-batches must be at most {MOST_CALLS}")
    rows = [predict(args, ranks) for ranks in args.ranks]
    if args.json:
        print(json.dumps({"predictions": rows}, indent=2))
        return 0
    step = "forward" if args.inference else "forward and backward"
    caption = f"One layer's {step}; a step has {args.layers} layers and {args.micro_batches} micro-batches"
    table = Table(title="Predictions, not measurements", caption=caption, show_header=False)
    for name, label in LABELS.items():
        table.add_row(label, *(as_text(row[name]) for row in rows))
    Console().print(table)
    return 0


def as_text(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2f}" if isinstance(value, float) else str(value)
