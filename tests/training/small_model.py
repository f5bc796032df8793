"""A small model whose weights do not depend on the number of ranks, and the one-process run to compare with."""

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.experts.mlp import StackedMLP
from smartmoe.experts.seeding import expert_seeds
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts

WIDTH, HIDDEN, EXPERTS, TOKENS = 8, 16, 4, 24
WRAPPERS = "grouped", "ddp", "fsdp"


class Fused(nn.Module):
    """Experts that the layer knows nothing of."""

    def __init__(self, first, count):
        super().__init__()
        self.weight = nn.Parameter(torch.stack([torch.randn(WIDTH, WIDTH) / 3 for _ in expert_seeds(first, count)]))

    def forward(self, rows, counts):
        return torch.cat([(part @ w).tanh() for part, w in zip(rows.split(counts.tolist()), self.weight)])


def make_experts(kind, first, count):
    if kind == "stacked":
        return StackedMLP(count, WIDTH, HIDDEN, first_expert=first)
    if kind == "fused":
        return Fused(first, count)
    return nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in expert_seeds(first, count))


class Block(nn.Module):
    def __init__(self, group, kind, experts):
        super().__init__()
        ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        shares = Placement.contiguous(experts, ranks)
        first, count = sum(len(shares.experts_of(r)) for r in range(rank)), len(shares.experts_of(rank))
        self.before, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, experts)
        self.moe = RoutedExperts(make_experts(kind, first, count), group, world_size=ranks, num_experts=experts)

    def forward(self, x, choice=None):
        hidden = self.before(x)
        logits = self.gate(hidden)
        ids = logits.topk(2).indices if choice is None else choice
        return x + self.moe(hidden, ids, logits.gather(1, ids).softmax(1))


class Model(nn.Module):
    def __init__(self, group=None, kind="stacked", experts=EXPERTS, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(group, kind, experts) for _ in range(2))
        self.after = nn.Linear(WIDTH, 3)
        self.reentrant = None  # True or False turns activation checkpointing on
        self.to(dtype)

    def forward(self, x, choice=None):
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x, choice) if plain else checkpoint(block, x, choice, use_reentrant=self.reentrant)
        return self.after(x)


def expert_group(replicas=1):
    if replicas == 1:
        return dist.group.WORLD
    shape = replicas, dist.get_world_size() // replicas
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("replica", "expert")).get_group("expert")


def wrap(model, wrapper, **options):
    if wrapper == "grouped":
        return smartmoe.DistributedGroupedDataParallel(model, **options)
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model, **options)
    smartmoe.shard_experts(model, **options)
    for unit in *model.blocks, model:
        dist.fsdp.fully_shard(unit, **{name: value for name, value in options.items() if name != "mesh"})
    return model


def batch(step, dtype=torch.float64):
    return torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(step)).to(dtype)


def share(tokens):
    return tokens.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else tokens


def backward(model, *inputs):
    loss = model(*inputs).square().mean()
    loss.backward()
    return loss.detach()


def reduce(model):
    if isinstance(model, smartmoe.DistributedGroupedDataParallel):
        model.allreduce_params()


def train(model, optimizer, steps, part=share):
    for step in steps:
        backward(model, part(batch(step)))
        reduce(model)
        optimizer.step()
        optimizer.zero_grad()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def pairs(model, reference):
    """Each parameter's name, the parameter, the reference's, and the index of this rank's part of the latter."""
    model = getattr(model, "module", model)
    for name, parameter in model.named_parameters():
        path, under_experts, rest = name.partition(".experts.")
        rows, theirs = slice(None), name
        if under_experts:
            layer = model.get_submodule(path)
            rows = list(layer.placement.experts_of(layer.rank))
            if isinstance(layer.experts, nn.ModuleList):
                index, rest = rest.split(".", 1)
                rows, theirs = slice(None), f"{path}.experts.{rows[int(index)]}.{rest}"
        yield name, parameter, reference.get_parameter(theirs), rows


def assert_same_gradients(model, reference, **tolerance):
    for name, ours, theirs, rows in pairs(model, reference):
        assert (ours.grad is None) == (theirs.grad is None) or not ours.numel(), name
        if ours.grad is not None:
            torch.testing.assert_close(whole(ours.grad), theirs.grad[rows], msg=f"{name}: {{}}".format, **tolerance)


def assert_same_weights(model, reference, **tolerance):
    for name, ours, theirs, rows in pairs(model, reference):
        torch.testing.assert_close(whole(ours.detach()), theirs.detach()[rows], msg=f"{name}: {{}}".format, **tolerance)
