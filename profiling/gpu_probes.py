"""What one rank of gpu_check.py runs. Each probe raises if something is wrong, and returns what it found."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from reference import TOLERANCE, Case, always_hierarchical
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from training import small_model

from smartmoe import RoutedExperts, StackedMLP, interleave
from smartmoe.experts.kernels.choice import PROBLEMS, compare_with_references, describe, unavailable
from smartmoe.report import runs, summary
from smartmoe.trace.recorder import record
from smartmoe.transport import native, open_transport
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.interface import Transfer, Transport, TransportError
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes

STALL_SECONDS = 15  # a group's timeout must also let NCCL connect
DELAY_CYCLES = 2_000_000  # about a millisecond


@dataclass
class DeviceCase(Case):
    """The layer runs on the device, and its reference on the CPU."""

    device: torch.device | None = None
    d: int = 64
    h: int = 128
    dtype: torch.dtype = torch.bfloat16

    def layer(self):
        return super().layer().to(self.device)

    def inputs(self, rank, step=0):
        return [each.detach().to(self.device).requires_grad_(each.requires_grad) for each in super().inputs(rank, step)]

    def expected(self, step=0):
        plain = Case(**{name: getattr(self, name) for name in Case.__dataclass_fields__})
        *mine, experts = plain.expected(step)
        return *(each.to(self.device) for each in mine), [[grad.to(self.device) for grad in each] for each in experts]


def loop_over_experts(ids: Tensor, x: Tensor, scores: Tensor, first: Tensor, second: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for expert, (gate_and_up, down) in enumerate(zip(first, second)):
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[rows], gate_and_up).chunk(2, 1)
        y.index_add_(0, rows, F.linear(F.silu(gate) * up, down) * scores[rows, choices, None])
    return y


def needs_gpu(probe: Callable[["Probes"], str]) -> Callable[["Probes"], str]:
    return lambda self: probe(self) if self.on_gpu else "skipped: it needs a GPU"


class Probes:
    def __init__(self, device: torch.device, traces: Path) -> None:
        self.device, self.traces, self.on_gpu = device, traces, device.type == "cuda"
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    @cached_property
    def ep_group(self) -> ExpertGroup:
        """Made at first use, so that what needs no transport is checked even where none works."""
        return ExpertGroup.of(dist.group.WORLD, self.device)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that replays `step` from a CUDA graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def case(self, tokens: int = 48, **options: object) -> DeviceCase:
        return DeviceCase(tuple(tokens + rank for rank in range(self.size)), device=self.device, **options)

    def send(self, rows: Tensor, transport: Transport | None = None) -> Transfer:
        each = [len(rows) // self.size] * self.size
        transfer = (transport or self.ep_group.transport).prepare(torch.empty_like(rows), each, each)
        transfer.start(rows)
        return transfer

    def messages(self, width: int) -> tuple[Tensor, Tensor]:
        """Rows that say where they come from and go to, as this rank sends them and as it should get them."""
        table = torch.arange(self.size**2 * width, device=self.device).view(self.size, self.size, width)
        return table[self.rank], table[:, self.rank]

    def exchange(self) -> str:
        name = self.ep_group.transport.name
        assert name == ("native" if self.on_gpu else "c10d"), (
            f"the layers chose the {name} transport: {native.unavailable()}"
        )
        for width in 1, 1001, 1 << 20:
            sent, wanted = self.messages(width)
            assert torch.equal(self.send(sent).read(), wanted.cpu())
            assert torch.equal(self.send(sent).wait(), wanted)
        sent, began = self.messages(16)[0], time.perf_counter()
        for _ in range(100):
            self.send(sent).read()
        return f"{name}, {(time.perf_counter() - began) * 1e4:.0f} us to send and read a few bytes"

    @needs_gpu
    def exchange_in_graph(self) -> str:
        sent, wanted = (each.clone() for each in self.messages(1 << 18))  # NCCL registers no small message's buffer

        def eager() -> Tensor:
            return self.send(sent).wait()

        replay = self.capture(eager)
        for turn in range(1, 4):
            sent += 1
            step = replay if turn == 1 or (turn + self.rank) % 2 else eager
            assert torch.equal(step(), wanted + turn)
        return "a replay carries the new rows, also to a rank that runs eagerly"

    @needs_gpu
    def one_context(self) -> str:
        used = [gpu for gpu in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(gpu)]
        assert used == [self.device.index], f"rank {self.rank} has opened contexts on the GPUs {used}"
        return "each rank has a context only on its own GPU"

    def overlap_in(self, step: Callable[[], object]) -> str:
        step()
        with record(self.traces):
            for _ in range(3):
                result = step()
            result.cpu()
        mine = summary.summarise(runs.load([self.traces / f"rank{self.rank}.json"]))["devices"][0]
        assert mine["hidden_ms"] > 0, f"no exchange ran beside a GEMM: {mine}"
        return f"{mine['overlap']:.0%} of {mine['comm_ms']:.1f} ms of communication ran beside compute"

    @needs_gpu
    def exchange_beside_gemm(self) -> str:
        rows = torch.ones(self.size << 14, 8192, dtype=torch.bfloat16, device=self.device)

        def step() -> Tensor:
            with self.ep_group.transport.computing():
                transfers = [self.send(rows) for _ in range(4)]
                product = rows[:8192] @ rows[:8192]
                return sum(transfer.wait()[0, 0] for transfer in transfers) + product[0, 0]

        return self.overlap_in(step)

    def full_size(self) -> str:
        """Qwen3-30B-A3B's layer. A loop over its tokens would take minutes, so the reference loops over the experts."""
        tokens, d, h, experts, top_k = (8192, 2048, 768, 128, 8) if self.device.type == "cuda" else (64, 32, 16, 16, 4)
        local, options = experts // self.size, {"device": self.device, "dtype": torch.bfloat16}
        mine = slice(self.rank * local, (self.rank + 1) * local)
        torch.manual_seed(0)
        whole, share = (StackedMLP(n, d, h, F.silu, gated=True, bias=False, **options) for n in (experts, local))
        share.load_state_dict({name: weight[mine] for name, weight in whole.state_dict().items()})
        logits, ids = torch.randn(self.size * tokens, experts, device=self.device).topk(top_k)
        x, grad = torch.randn(2, self.size * tokens, d, **options)
        scores, rows = logits.softmax(1).to(x.dtype), slice(self.rank * tokens, (self.rank + 1) * tokens)

        leaves = [each.detach().float().requires_grad_() for each in (x, scores, *whole.parameters())]
        y = loop_over_experts(ids, *leaves)
        x_grad, score_grad, *weight_grads = torch.autograd.grad(y, leaves, grad.float())
        wanted = [y.detach()[rows], x_grad[rows], score_grad[rows], *(each[mine] / self.size for each in weight_grads)]
        del whole, leaves, y, weight_grads  # ranks may share a GPU

        worst, inputs = 0.0, [x[rows].requires_grad_(), ids[rows], scores[rows].requires_grad_(), grad[rows]]
        for chunks in None, 4:
            results = self.train(RoutedExperts(share, chunks=chunks), inputs)
            errors = [float((got - want).norm() / want.norm()) for got, want in zip(results, wanted, strict=True)]
            assert all(error < TOLERANCE[x.dtype] for error in errors), f"with chunks={chunks}, off by {errors}"
            worst = max(worst, *errors)
        return f"the output and all gradients of {experts} experts are within {worst:.1e} of float32's"

    def equal_the_loop(self, *cases: DeviceCase) -> str:
        for case in cases:
            case.check_inference(case.check(), step=1)
        return f"outputs and gradients of {len(cases)} layers equal the per-token loop's"

    def reference(self) -> str:
        self.case(settings={"wire_bits": 8, "chunks": 2}).check()
        return self.equal_the_loop(
            self.case(kind="plain"),
            self.case(kind="gated", settings={"chunks": 3}),
            self.case(kind="gated", among=(0,), settings={"chunks": 2, "max_rows": 64}),
            self.case(tokens=0, kind="gated"),  # few enough to be decoded
        )

    def other_dtypes(self) -> str:
        """Apart from bfloat16, since each dtype has kernels of its own to compile."""
        return self.equal_the_loop(
            self.case(kind="plain", dtype=torch.float64, d=7, settings={"overlap": False}),
            self.case(kind="pure", dtype=torch.float16, settings={"chunks": 2}),
            self.case(kind="modules", dtype=torch.float32, settings={"chunks": 2}),
        )

    def no_fallback(self) -> str:
        """A probe of its own, so that one wrong kernel does not keep the others from running."""
        assert not PROBLEMS, "\n".join(PROBLEMS)
        return describe(self.device)

    @needs_gpu
    def kernels(self) -> str:
        problems = compare_with_references(self.device)
        assert not problems, "\n".join(problems)
        return "each equals its reference implementation"

    def shadows_and_nodes(self) -> str:
        """Pairs of ranks play the nodes, from now on."""
        self.ep_group.costs.clear()
        self.ep_group.nodes, self.ep_group.link = Nodes([rank // 2 for rank in range(self.size)]), Link(1e-5, 1e3, 1e9)
        hot, phases = (0,) * 20 * self.size + tuple(range(2 * self.size)), set()
        prepare = self.ep_group.prepare

        def noting(phase, incoming, receives, sends, lane=0, **facts):
            phases.add((phase, lane))
            return prepare(phase, incoming, receives, sends, lane, **facts)

        with always_hierarchical(), mock.patch.object(self.ep_group, "prepare", noting):
            for kind in "plain", "modules":
                self.case(150, top_k=1, kind=kind, h=16, among=hot, settings={"chunks": 2}).check()
        assert {("shadow gradients", 0), ("dispatch", 1)} <= phases, phases
        return "equal the per-token loop's, on two lanes"

    def wrapped(self, wrapper: str) -> str:
        def trained(model: torch.nn.Module, part: Callable[[Tensor], Tensor]) -> torch.nn.Module:
            small_model.train(model, torch.optim.SGD(model.parameters(), lr=0.1), range(3), part)
            return model

        model = small_model.wrap(small_model.Model(dist.group.WORLD).to(self.device), wrapper)
        model = trained(model, lambda tokens: small_model.share(tokens).to(self.device))
        small_model.assert_same_weights(model, trained(small_model.Model(), lambda tokens: tokens), check_device=False)
        return "three steps leave the weights of one process that trains on all tokens"

    def ddp(self) -> str:
        return self.wrapped("ddp")

    def fsdp(self) -> str:
        return self.wrapped("fsdp")

    def train(self, layer: torch.nn.Module, inputs: list[Tensor]) -> list[Tensor]:
        x, ids, scores, grad = inputs
        y = layer(x, ids, scores)
        return [y.detach(), *torch.autograd.grad(y, [x, scores, *layer.parameters()], grad)]

    @needs_gpu
    def stream_race(self) -> str:
        case, prepare = self.case(dtype=torch.float64, settings={"chunks": 3}), self.ep_group.transport.prepare

        def poisoning(incoming, *args):
            """Fills freed memory with NaN, and holds up one rank's experts and so the other ranks' exchange."""
            litter = [torch.full((1 << power,), torch.nan, device=self.device) for power in range(7, 17)]
            del litter
            if turn % self.size == self.rank:
                torch.cuda._sleep(DELAY_CYCLES)
            return prepare(incoming, *args)

        with torch.cuda.stream(torch.cuda.Stream()):
            overlapped, blocking = case.layer(), case.layer()
            blocking.settings.overlap = False
            batches = [case.inputs(self.rank, turn) for turn in range(5)]
            wanted, results = [self.train(blocking, batch) for batch in batches], []
            with mock.patch.object(self.ep_group.transport, "prepare", poisoning):
                for turn in range(50):
                    results.append(self.train(overlapped, batches[turn % 5]))
            torch.testing.assert_close(results, 10 * wanted)
        return "50 delayed steps on another stream equal those without overlap"

    def interleaved(self) -> str:
        case = self.case(dtype=torch.float64, settings={"shadow": False})
        layer, batches = case.layer(), [case.inputs(self.rank, turn) for turn in range(5)]

        def with_dropout(inputs: list[Tensor], recompute: bool) -> list[Tensor]:
            def block(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
                return F.dropout(layer(F.dropout(x), ids, scores))

            y = checkpoint(block, *inputs[:3], use_reentrant=False) if recompute else block(*inputs[:3])
            return [y.detach(), *torch.autograd.grad(y, inputs[0], inputs[3])]

        with torch.cuda.stream(torch.cuda.Stream()) if self.on_gpu else nullcontext():
            wanted, dropped = [self.train(layer, batch) for batch in batches], []
            torch.testing.assert_close(interleave(partial(self.train, layer), batches, layer), wanted)
            for recompute in False, True:
                torch.manual_seed(0)
                dropped.append(interleave(partial(with_dropout, recompute=recompute), batches, layer))
            torch.testing.assert_close(*dropped)
        return "micro-batches that take turns equal the plain loop, and checkpointing replays their dropout"

    @needs_gpu
    def host_syncs(self) -> str:
        case = self.case(kind="gated", settings={"chunks": 3})
        layer, inputs = case.layer(), case.inputs(self.rank)
        if self.size == 1 and unavailable(inputs[0].device):
            return "skipped: on this GPU, one rank's loop over experts waits for the counts"
        self.train(layer, inputs)
        torch.cuda.set_sync_debug_mode("error")  # it cannot see the stream manager's one wait, for the counts
        try:
            self.train(layer, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return "torch never waits for the GPU in a training step"

    @needs_gpu
    def layer_in_graph(self) -> str:
        for dtype in torch.bfloat16, torch.float16:  # grouped_mm has a kernel only for the first
            self.replay_in_graph(self.case(tokens=3, kind="gated", dtype=dtype, settings={"token_bound": 16}))
        return "replays of a token_bound step follow new tokens and routing"

    def replay_in_graph(self, case: DeviceCase) -> None:
        layer, captured = case.check_inference(), [each.detach() for each in case.inputs(self.rank)[:3]]
        replay = self.capture(lambda: layer(*captured))

        def call(layer: torch.nn.Module, *inputs: Tensor) -> Tensor:
            for place, value in zip(captured, inputs):
                place.copy_(value)
            return replay()

        for step in range(1, 4):
            case.check_inference(layer, step, call=call)

    def layer_trace(self) -> str:
        tokens, d = (8192, 2048) if self.device.type == "cuda" else (512, 256)
        case = self.case(tokens, d=d, h=d, kind="gated", settings={"chunks": 4, "shadow": False})
        layer, inputs = case.layer(), case.inputs(self.rank)
        return self.overlap_in(lambda: self.train(layer, inputs)[0])

    @needs_gpu
    def stalled_peer(self) -> str:
        group = dist.new_group(timeout=timedelta(seconds=STALL_SECONDS))
        transport, sent = open_transport(group, self.device), self.messages(1001)[0]
        self.send(sent, transport=transport).wait().sum().item()  # loading a kernel would wait for the stalled one
        began = time.monotonic()
        if self.rank == 1:
            time.sleep(STALL_SECONDS + 5)
            return "stalled"
        try:
            total = self.send(sent, transport=transport).wait().sum().item()
        except TransportError as error:
            assert "rank 1" in str(error), error
            return f"item() raised after {time.monotonic() - began:.1f} s: {error}"
        raise AssertionError(f"item() returned {total} from a transfer that never arrived")


def main(folder: str, traces: str, *names: str) -> None:
    device, rank = torch.device(os.environ["DEVICE"]), int(os.environ["RANK"])
    torch.set_num_threads(1)  # the reference is many tiny operations
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, size = None if device.type == "cuda" else "gloo", int(os.environ["WORLD_SIZE"])  # as most programs do
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=60), size, rank)
    probes = Probes(device, Path(traces))
    for name in names:
        began, found = time.monotonic(), getattr(probes, name)()
        if device.type == "cuda":
            torch.cuda.synchronize()  # a kernel's fault belongs to this probe
        if size > 1:
            dist.all_reduce(everyone := torch.ones(1, device=device))
            assert everyone.item() == size
        if rank == 0:
            verdict = "" if found.startswith("skipped") else "ok, "
            with Path(folder, "passed").open("a") as passed:
                print(f"{name} ({time.monotonic() - began:.0f} s): {verdict}{' '.join(found.split())}", file=passed)
    del probes
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
