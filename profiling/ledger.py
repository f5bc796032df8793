"""Count the launches and bytes of a layer's GPU path, beside a plain layer's. It needs no GPU.

    python profiling/ledger.py             # a table
    python profiling/ledger.py --json      # a list of {"layer", "ranks", "chunks", "launches", "gigabytes"}
    python profiling/ledger.py --detail    # each row's launches by name

The real code runs at full size, as rank 0 of a group of H100s, in bfloat16 and with uniform routing. Its GEMMs,
Triton programs and transfers are recorded, not executed. Each kernel, copy or fill is a launch; views and NCCL's
kernels are not. A launch reads each input and writes each output once, and a gather or scatter touches the rows that
it names. "Host" is this machine's time in Python, measured with narrow rows. It leaves out the launches themselves.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from experts import grouped_mm_layer
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.dispatch import select
from smartmoe.experts.kernels import choice, launch
from smartmoe.gates import TopKGate
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.placement import Placement
from smartmoe.transport import connection, group
from smartmoe.transport.handshake import HEADER
from smartmoe.transport.interface import Transfer, Transport
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes

DTYPE, NVLINK = torch.bfloat16, Link(2e-5, 3e11, 3e11)
ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
OVERWRITING = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
GATHERS = {"index", "index_select", "gather", "take"}
SCATTERS = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}


@dataclass(frozen=True)
class Shape:
    tokens: int  # on each rank
    width: int
    expert_width: int
    experts: int
    top_k: int


QWEN, MIXTRAL = Shape(8192, 2048, 768, 128, 8), Shape(8192, 4096, 14336, 8, 2)
DEEPSEEK = Shape(8192, 7168, 2048, 256, 8)


def size(value: Any, rows: int | None = None) -> int:
    """The bytes of the tensors in `value`, or of at most so many `rows` of them. An expanded dimension counts once."""
    tensors = (each[:rows] if each.ndim else each for each in tree_leaves(value) if isinstance(each, Tensor))
    return sum(
        t.itemsize * torch.Size(min(n, 1) if not step else n for n, step in zip(t.shape, t.stride())).numel()
        for t in tensors
    )


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes = Counter[str](), Counter[str]()

    @classmethod
    def is_infra_mode(cls) -> bool:
        """It plays the device, and so sees what the layer hides from other modes."""
        return True

    def add(self, name: str, touched: int) -> None:
        self.launches[name] += 1
        self.bytes[name] += touched

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.is_view or name in ALLOCATING or not (size(result) or name == "_assert_async"):
            return result
        if name in GATHERS:
            self.add(name, size(args[1:]) + 2 * size(result))
        elif name in SCATTERS:
            self.add(name, size(args[1:]) + 2 * size(args[2:]))
        else:
            self.add(name, size(args[name in OVERWRITING :]) + size(result))
        return result

    def add_program(self, program: Any, grid: Any, reads: dict, writes: dict, **values: Any) -> None:
        """Some programs touch only some rows of a tensor: one for each slot, or those rows that have a slot."""
        name, slots = program.fn.__name__, values.get("count")
        partly = {"permute_rows": ["x", "merged"], "unpermute_rows": ["onto", "out"] * values.get("IN_PLACE", 0)}
        limits = dict.fromkeys(partly.get(name, ()), slots)
        if name == "activate_rows_backward":
            limits = dict.fromkeys(["hidden", "merged"], len(reads["pre"]))
        self.add(name, sum(size(tensor, limits.get(key)) for key, tensor in (reads | writes).items()))


class Mirror(Transport, Transfer):
    """Every peer sends the same header as this rank. Rows do not move."""

    name = "mirror"

    def __init__(self, ledger: Ledger, incoming: Any = None) -> None:
        self.ledger, self.incoming = ledger, incoming

    def prepare(self, incoming: Tensor, receives: Any, sends: Any, lane: int = 0) -> Transfer:
        return Mirror(self.ledger, incoming)

    def start(self, outgoing: Tensor) -> None:
        if outgoing.shape == self.incoming.shape and len(outgoing) == dist.get_world_size():
            with _disable_current_modes():
                self.incoming.copy_(outgoing)[:, HEADER:] = 0

    def wait(self) -> Tensor:
        return self.incoming

    def read(self) -> Tensor:
        self.ledger.add("copy to the host", size(self.incoming))
        return self.incoming

    def abort(self) -> None:
        pass


@contextmanager
def on_h100s(ledger: Ledger, ranks: int, counting: bool) -> Iterator[None]:
    """CPU tensors play the GPU's memory. Pages that nothing writes to cost nothing."""
    move, multiply = Tensor.to, torch.mm

    def to(tensor: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if keywords.get("non_blocking"):
            ledger.add("copy to the device", size(tensor))
        return move(tensor, *args, **keywords)

    def grouped_mm(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
        out = left.new_empty(*([len(offs)] if right.ndim == 2 else []), left.shape[0], right.shape[-1])
        if counting:
            ledger.add("_grouped_mm", size([left, right, out]))
        return out

    def mm(left: Tensor, right: Tensor, out_dtype: torch.dtype | None = None, **keywords: Any) -> Tensor:
        if out_dtype is None:
            return multiply(left, right, **keywords)
        out = left.new_empty(len(left), right.shape[1], dtype=out_dtype)  # only a GPU has this product
        ledger.add("mm", size([left, right, out]))
        return out

    changes = [
        (torch, "mm", mm),
        (sys, "excepthook", sys.excepthook),  # each new process group wraps it
        (Tensor, "is_cpu", False),
        (Tensor, "to", to),
        (F, "grouped_mm", grouped_mm),
        (choice, "capability", lambda device: (9, 0)),
        (choice, "unavailable", lambda device: None),
        (choice, "disagreement", lambda *_: None),
        (launch, "start", ledger.add_program if counting else lambda *_, **__: None),
        (group, "Hosts", mock.Mock()),  # they agree without the device
        (connection, "open_transport", lambda *_: Mirror(ledger)),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        yield


def routing(shape: Shape, rank: int) -> Tensor:
    logits = torch.rand(shape.tokens, shape.experts, generator=torch.Generator().manual_seed(rank))
    return logits.topk(shape.top_k).indices


def experts_of(shape: Shape, ranks: int, device: str = "cpu") -> StackedMLP:
    sizes = shape.experts // ranks, shape.width, shape.expert_width
    return StackedMLP(*sizes, F.silu, gated=True, bias=False, device="meta", dtype=DTYPE).to_empty(device=device)


def inputs_of(shape: Shape, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
    x, scores = (torch.empty(shape.tokens, n, device=device, dtype=DTYPE) for n in (shape.width, shape.top_k))
    return x.requires_grad_(), routing(shape, 0).to(device), scores.requires_grad_()


class Passes(NamedTuple):
    forward: Callable[[], Any]
    leaves: list[Tensor]  # none for inference

    def run(self) -> tuple[float, float]:
        start = time.perf_counter()
        with torch.set_grad_enabled(bool(self.leaves)):
            outputs = self.forward()
        middle = time.perf_counter()
        if self.leaves:
            torch.autograd.grad(outputs, self.leaves, [each.detach() for each in outputs])
        return middle - start, time.perf_counter() - middle


@contextmanager
def layer_passes(
    shape: Shape, ranks: int, chunks: int, ledger: Ledger, counting: bool, **settings: Any
) -> Iterator[Passes]:
    """The counting kernel does not run, so all ranks' counts are made beforehand."""
    placement, nodes = Placement.contiguous(shape.experts, ranks), Nodes([0] * ranks)
    settings |= {"chunks": chunks} if chunks > 1 else {"overlap": False}
    slices = slices_for(ranks, settings.get("chunks"))
    rows = [count_tokens(routing(shape, rank) + 1, placement, nodes, rank, slices) for rank in range(ranks)]
    table, weights = torch.stack(rows).numpy(), 3 * shape.width * shape.expert_width
    costs = Costs(NVLINK, Speed(2 * weights / 2.5e12, 2 * weights / 5e14), 2 * shape.width, None)
    (x, ids, scores), mlp = inputs_of(shape), experts_of(shape, ranks)
    with (
        on_h100s(ledger, ranks, counting),
        mock.patch.object(select, "TokenCounts", lambda _, *others: TokenCounts(table, *others)),
        mock.patch.object(select, "agreed_costs", lambda *_: costs),
    ):
        training = "token_bound" not in settings
        layer = RoutedExperts(mlp, shadow=False, **settings).train(training)
        yield Passes(lambda: [layer(x, ids, scores)], [x, scores, *mlp.parameters()] * training)


def count(passes: Passes, ledger: Ledger) -> Ledger:
    passes.run()  # the first call fills tables
    ledger.launches.clear()
    ledger.bytes.clear()
    with ledger:
        passes.run()
    return ledger


def count_layer(shape: Shape, ranks: int, chunks: int, **settings: Any) -> Ledger:
    with layer_passes(shape, ranks, chunks, ledger := Ledger(), True, **settings) as passes:
        return count(passes, ledger)


def host_times(shape: Shape, ranks: int, chunks: int, **settings: Any) -> list[float]:
    with layer_passes(replace(shape, width=8, expert_width=8), ranks, chunks, Ledger(), False, **settings) as passes:
        return [statistics.median(times) for times in zip(*(passes.run() for _ in range(30)))]


def count_plain(shape: Shape) -> Ledger:
    (x, ids, scores), mlp = inputs_of(shape, "meta"), experts_of(shape, 1, "meta")
    return count(Passes(lambda: [grouped_mm_layer(mlp)(x, ids, scores)], [x, scores, *mlp.parameters()]), Ledger())


def count_gate(shape: Shape, training: bool, **options: Any) -> Ledger:
    gate = TopKGate(shape.width, shape.experts, 1, shape.top_k, **options).to(DTYPE).train(training)
    x = inputs_of(shape)[0]

    def forward() -> list[Tensor]:
        scores = gate(x)[1]
        return [scores, gate.get_loss()] if training else [scores]

    with on_h100s(ledger := Ledger(), 1, True):
        return count(Passes(forward, [x, *gate.parameters()] * training), ledger)


class Row(NamedTuple):
    layer: str
    ranks: int
    chunks: int
    ledger: Ledger
    host: list[float]  # seconds, forward and backward

    def figures(self) -> dict[str, Any]:
        totals = {"launches": self.ledger.launches.total(), "gigabytes": round(self.ledger.bytes.total() / 1e9, 3)}
        return {"layer": self.layer, "ranks": self.ranks, "chunks": self.chunks} | totals


def rows(timed: bool) -> Iterator[Row]:
    def ours(name: str, shape: Shape, ranks: int, chunks: int, **settings: Any) -> Row:
        host = host_times(shape, ranks, chunks, **settings) if timed else []
        return Row(name, ranks, chunks, count_layer(shape, ranks, chunks, **settings), host)

    for model, shape in ("", QWEN), (", Mixtral", MIXTRAL):
        yield Row(f"plain{model}", 1, 1, count_plain(shape), [])
        yield from (ours(f"smartmoe{model}", shape, *layout) for layout in [(1, 1), (8, 1), (8, 2), (8, 8)])
    yield ours("smartmoe, 8-bit rows", QWEN, 8, 2, wire_bits=8)
    few = replace(QWEN, tokens=16)
    yield from (ours("smartmoe, decoding", few, ranks, 1, token_bound=few.tokens) for ranks in (1, 8))
    yield Row("TopKGate", 1, 1, count_gate(QWEN, training=True), [])
    yield Row("TopKGate, decoding", 1, 1, count_gate(few, training=False), [])
    grouped = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5, "bias_rate": 0.001}
    yield Row("TopKGate, DeepSeek-V3", 1, 1, count_gate(DEEPSEEK, True, **grouped), [])
    yield Row("TopKGate, DeepSeek-V3, decoding", 1, 1, count_gate(replace(DEEPSEEK, tokens=16), False, **grouped), [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--detail", action="store_true")
    args = parser.parse_args()
    if args.json:
        return print(json.dumps([row.figures() for row in rows(timed=False)], indent=1))
    titles = "ranks", "chunks", "launches", "GB", "GB in GEMMs", "host ms forward", "host ms backward"
    table = Table(Column("layer", no_wrap=True), *titles, title="Counted, not run on a GPU. Qwen3-30B-A3B unless named")
    for row in rows(timed=True):
        *figures, gigabytes = row.figures().values()
        amounts = gigabytes, row.ledger.bytes["_grouped_mm"] / 1e9, *(1e3 * seconds for seconds in row.host)
        table.add_row(*map(str, figures), *(f"{amount:.2f}" for amount in amounts))
        for name, touched in row.ledger.bytes.most_common() if args.detail else ():
            table.add_row(f"  {name}", "", "", str(row.ledger.launches[name]), f"{touched / 1e9:.3f}", style="dim")
    Console().print(table)


if __name__ == "__main__":
    main()
