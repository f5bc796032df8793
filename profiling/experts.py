"""Time gated experts on one device, beside a plain grouped_mm layer and transformers' experts.

    python profiling/experts.py                      # on a GPU five large shapes, on a CPU a small one
    python profiling/experts.py 4096,1024,512,32,4   # tokens, width, expert width, experts, top-k

All contenders share the weights, the tokens and the routing. Times are medians; only the GEMMs count as FLOPs.
"Kept" is what backward needs beside the weights, and "host" is the time until forward has been queued.
"""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.experts import ops
from smartmoe.experts.kernels.choice import describe

Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, expert ids, scores) -> output
SONICMOE = {  # published for an H100 in bfloat16: forward and backward TFLOP/s, and GiB of activations
    "24576,1536,256,128,8": ("365", "405", "0.6"),
    "24576,1536,1024,32,2": ("465", "470", "0.6"),
    "32768,4096,512,128,8": ("505", "515", "2.5"),
}
MODELS = ["8192,2048,768,128,8", "8192,4096,14336,8,2"]  # Qwen3-30B-A3B and Mixtral
CPU_SHAPE = "2048,512,256,32,4"


class Times(NamedTuple):
    host: float  # until forward has been queued
    forward: float
    backward: float


def grouped_mm_layer(mlp: StackedMLP) -> Layer:
    def layer(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(mlp.num_expert, device=x.device), right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // ids.shape[1]], mlp.htoh4.weight.mT, offs=ends).chunk(2, -1)
        outputs = F.grouped_mm(F.silu(gate) * up, mlp.h4toh.weight.mT, offs=ends)
        return (outputs[order.argsort()].unflatten(0, ids.shape) * scores[..., None]).sum(1)

    return layer


def transformers_layer(mlp: StackedMLP, implementation: str) -> Layer:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    count, width, expert_width = mlp.h4toh.weight.shape
    config = Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=expert_width, num_experts=count)
    config._experts_implementation = implementation
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj, experts.down_proj = mlp.htoh4.weight, mlp.h4toh.weight
    return experts


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def step(layer: Layer, inputs: tuple[Tensor, ...], weights: list[Tensor]) -> Times:
    x, _, scores = inputs
    start = now(x.device)
    y = layer(*inputs)
    queued, middle = time.perf_counter(), now(x.device)
    torch.autograd.grad(y, [x, scores, *weights], x.detach())
    return Times(queued - start, middle - start, now(x.device) - middle)


def output_and_kept_bytes(layer: Layer, inputs: tuple[Tensor, ...], weights: list[Tensor]) -> tuple[Tensor, int]:
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer(*inputs).detach().float()
    return y, sum(size for address, size in kept.items() if address not in map(Tensor.data_ptr, weights))


def compare(shape: str, args: argparse.Namespace, device: torch.device) -> Table:
    tokens, width, expert_width, count, top_k = map(int, shape.split(","))
    dtype = getattr(torch, args.dtype)
    torch.manual_seed(0)
    mlp = StackedMLP(count, width, expert_width, F.silu, gated=True, bias=False, device=device, dtype=dtype)
    logits, ids = torch.randn(tokens, count, device=device).topk(top_k)
    x = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    inputs, weights = (x, ids, logits.softmax(-1).to(dtype).requires_grad_()), list(mlp.parameters())
    layers: dict[str, Layer] = {"smartmoe": RoutedExperts(mlp, world_size=1), "grouped_mm": grouped_mm_layer(mlp)}
    layers |= {f"transformers, {name}": transformers_layer(mlp, name) for name in args.transformers}

    columns = "forward TFLOP/s", "backward TFLOP/s", "kept GiB", "host ms", "step ms"
    table, ours = Table(Column(no_wrap=True), *columns, title=f"{shape} in {args.dtype}"), None
    teraflops = 6 * tokens * top_k * width * expert_width / 1e12
    for name, layer in layers.items():
        y, kept = output_and_kept_bytes(layer, inputs, weights)
        ours = y if ours is None else ours
        if not (y - ours).norm() <= 0.03 * ours.norm():
            raise SystemExit(f"the outputs of smartmoe and {name} differ for the shape {shape}")
        samples = [step(layer, inputs, weights) for _ in range(1 + args.rounds)][1:]
        host, forward, backward = map(statistics.median, zip(*samples))
        figures = teraflops / forward, 2 * teraflops / backward, kept / 2**30, host * 1e3, (forward + backward) * 1e3
        table.add_row(name, *(f"{figure:.3g}" if figure < 100 else f"{figure:.0f}" for figure in figures))
    if shape in SONICMOE:
        table.add_row("SonicMoE, published, H100", *SONICMOE[shape])
    return table


def main() -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    on_gpu, has_transformers = device.type == "cuda", importlib.util.find_spec("transformers")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=[*SONICMOE, *MODELS] if on_gpu else [CPU_SHAPE])
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16" if on_gpu else "float32"
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--transformers",
        nargs="*",
        default=["grouped_mm"] if has_transformers else [],
        help="transformers' implementations to time: grouped_mm, eager, or those that fetch a kernel, such as sonicmoe",
    )
    parser.add_argument("--triton-gemms", action="store_true", help="use them even where grouped_mm has a kernel")
    args = parser.parse_args()
    if args.triton_gemms:
        ops.grouped_gemm.modules = ops.grouped_weight_grad.modules = ("gemm",)
    print(f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}, torch {torch.__version__}; {describe(device)}")
    for shape in args.shapes:
        Console().print(compare(shape, args, device))


if __name__ == "__main__":
    main()
