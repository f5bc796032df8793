"""A routed layer on this rank, beside one process that has all experts and all ranks' tokens."""

from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from smartmoe import Pure, RoutedExperts, StackedMLP
from smartmoe.dispatch import select
from smartmoe.experts.reference import per_token
from smartmoe.experts.seeding import expert_seeds
from smartmoe.groups import rank_and_size
from smartmoe.planner.placement import Placement
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
SLOW_LINK = Link(latency=1e-5, bandwidth=1e3, near_bandwidth=1e9)  # makes shadows and two hops pay at toy sizes


class GatedExpert(nn.Module):
    def __init__(self, d, h, d_out):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(d, h), nn.Linear(d, h, bias=False), nn.Linear(h, d_out)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def swap_halves(pre):
    gate, up = pre.chunk(2, -1)
    return (gate + 1) * up.tanh()


STACKED = {
    "plain": {},
    "gated": {"gated": True, "bias": False, "activation": nn.SiLU()},
    "pure": {"gated": True, "activation": Pure(swap_halves, whole=True)},
    "opaque": {"activation": nn.Sequential(nn.ReLU(inplace=True), nn.Tanh())},
}
KINDS = [*STACKED, "modules"]


def pretend(link=None, nodes=None, group=None):
    """Replace what a group, by default the default one, would measure and find. `nodes` has each rank's node."""
    ep_group = ExpertGroup.of(group or dist.group.WORLD, torch.device("cpu"))
    ep_group.costs.clear()
    if link:
        ep_group.link = link
    if nodes:
        ep_group.nodes = Nodes(nodes)
    return ep_group


def always_hierarchical():
    """A context in which dispatch is hierarchical wherever the nodes allow it, whether or not that pays."""
    real = select.choose

    def choose(token_counts, *args):
        return real(token_counts, *args)._replace(merged=False, hierarchical=token_counts.nodes.hierarchical)

    return mock.patch.object(select, "choose", choose)


@dataclass
class Case:
    tokens: tuple = (6, 6, 6, 6)  # on each rank
    experts: int | None = None  # two for each rank
    top_k: int = 2
    kind: str = "plain"
    d: int = 8
    h: int = 16
    d_out: int | None = None
    dtype: torch.dtype = torch.float64
    among: tuple | None = None  # the ids that tokens choose from, with repeats; by default all, and -1 for none
    input_grad: bool = True
    seed: int = 0
    settings: dict = field(default_factory=dict)

    @property
    def num_experts(self):
        return self.experts or 2 * rank_and_size()[1]

    def module(self, first, count):
        torch.manual_seed(self.seed)
        if self.kind == "modules":
            built = [GatedExpert(self.d, self.h, self.d_out or self.d) for _ in expert_seeds(first, count)]
            return nn.ModuleList(built).to(self.dtype)
        mlp = StackedMLP(count, self.d, self.h, d_out=self.d_out, first_expert=first, **STACKED[self.kind])
        for bias in (b for name, b in mlp.named_parameters() if "bias" in name):
            for local in expert_seeds(first, count):
                bias.data[local].normal_()
        return mlp.to(self.dtype)

    def layer(self):
        rank, size = rank_and_size()
        placement = Placement.contiguous(self.num_experts, size)
        module = self.module(int(placement.starts[rank]), int(placement.sizes[rank]))
        return RoutedExperts(module, num_experts=self.num_experts, **self.settings)

    def inputs(self, rank, step=0):
        """x, ids, scores and the output's gradient."""
        random = torch.Generator().manual_seed(1000 * self.seed + 10 * step + rank)
        among, count = torch.tensor(self.among or range(-1, self.num_experts)), self.tokens[rank]
        x, scores, grad = (
            torch.randn(count, width, generator=random).to(self.dtype)
            for width in (self.d, self.top_k, self.d_out or self.d)
        )
        ids = among[torch.randint(len(among), (count, self.top_k), generator=random)]
        return x.requires_grad_(self.input_grad), ids, scores.requires_grad_(self.input_grad), grad

    def expected(self, step=0):
        """This rank's output and input gradients, and each global expert's gradients of the mean loss. In float64."""
        me, size = rank_and_size()
        modules = [self.module(expert, 1).double() for expert in range(self.num_experts)]
        functions = [m[0] if self.kind == "modules" else (lambda x, m=m: m(x, [len(x)])) for m in modules]
        for rank in range(size):
            x, ids, scores, grad = self.inputs(rank, step)
            x, scores = x.detach().double().requires_grad_(), scores.detach().double().requires_grad_()
            y = per_token(functions, x, ids, scores)
            ((y * grad).sum() + 0 * scores.sum()).backward()
            if rank == me:
                mine = y.detach(), x.grad, scores.grad
        grads = [[torch.zeros_like(p) if p.grad is None else p.grad / size for p in m.parameters()] for m in modules]
        return *mine, grads

    def check(self, layer=None, step=0, call=None, tolerance=None):
        """Run forward and backward, and compare everything. `call(layer, x, ids, scores)` may wrap the forward."""
        layer = self.layer() if layer is None else layer
        layer.zero_grad()
        x, ids, scores, grad = self.inputs(rank_and_size()[0], step)
        y = call(layer, x, ids, scores) if call else layer(x, ids, scores)
        assert y.dtype == self.dtype
        want_y, want_x, want_scores, want_experts = self.expected(step)
        pairs = {"output": (y, want_y)}
        if torch.is_grad_enabled():
            y.backward(grad)
            if self.input_grad:
                pairs |= {"input gradient": (x.grad, want_x), "score gradient": (scores.grad, want_scores)}
            for local, expert in enumerate(layer.placement.experts_of(layer.rank)):
                for index, pair in enumerate(zip(grads_of(layer.experts, local), want_experts[expert], strict=True)):
                    pairs[f"gradient {index} of expert {expert}"] = pair
        for what, (got, want) in pairs.items():
            assert got.shape == want.shape, f"{what} has the wrong shape in {self}"
            error = (got - want).norm() / want.norm().clamp(min=1)
            assert error <= (tolerance or TOLERANCE[self.dtype]), f"{what} is off by {error:.1e} in {self}"
        return layer

    def check_inference(self, layer=None, step=0, **options):
        with torch.enable_grad():
            expected = self.expected(step)
        case = replace(self)
        case.expected = lambda step: expected
        with torch.no_grad():
            return case.check(layer, step, **options)


def grads_of(experts, local):
    if isinstance(experts, nn.ModuleList):
        return [p.grad for p in experts[local].parameters()]
    return [p.grad[local : local + 1] for p in experts.parameters()]
