"""The blocking schedules that trainers use on plain NCCL, on any number of ranks, with plain autograd."""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn


def exchange(rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
    """The fastest blocking all-to-all that torch.distributed offers on this device."""
    incoming = rows.new_empty(sum(receives), *rows.shape[1:])
    if rows.is_cuda:
        dist.all_to_all_single(incoming, rows.contiguous(), receives, sends)
        return incoming
    # gloo's own sends before it receives, so the two directions of a link take turns.
    rank, arriving, leaving = dist.get_rank(), incoming.split(receives), rows.contiguous().split(sends)
    works = [
        post(part, peer)
        for post, parts in ((dist.irecv, arriving), (dist.isend, leaving))
        for peer, part in enumerate(parts)
        if peer != rank and len(part)
    ]
    arriving[rank].copy_(leaving[rank])
    for work in works:
        work.wait()
    return incoming


def pass_on(rows: Tensor) -> Tensor:
    """To the next rank in the ring."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sends, receives = ([len(rows) * (peer == (rank + step) % size) for peer in range(size)] for step in (1, -1))
    return exchange(rows, sends, receives)


def all_gather(rows: Tensor) -> Tensor:
    """Round a ring, so that each row crosses between two hosts as seldom as NCCL's would."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if rows.is_cuda:
        gathered = rows.new_empty(size * len(rows), *rows.shape[1:])
        dist.all_gather_into_tensor(gathered, rows.contiguous())
        return gathered
    parts = [rows]
    for _ in range(size - 1):
        parts.append(pass_on(parts[-1]))
    return torch.cat([parts[(rank - source) % size] for source in range(size)])


def reduce_scatter(rows: Tensor) -> Tensor:
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = rows.chunk(size)
    if rows.is_cuda:
        dist.reduce_scatter_tensor(total := torch.empty_like(parts[0]), rows.contiguous())
        return total
    total = parts[rank - 1]
    for step in range(2, size + 1):
        total = pass_on(total) + parts[rank - step]
    return total


class Transposed(torch.autograd.Function):
    """A linear exchange, whose backward is another one."""

    @staticmethod
    def forward(ctx, rows: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(rows)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def travel(rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
    return Transposed.apply(rows, lambda r: exchange(r, sends, receives), lambda r: exchange(r, receives, sends))


class Blocking(nn.Module):
    """A copy of a smartmoe layer's weights, as one module for each expert."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.gate, self.top_k = copy.deepcopy(layer.gate.gate), layer.top_k

        def linear(stack: nn.Module, expert: int) -> nn.Linear:
            single = nn.Linear(stack.in_feat, stack.out_feat, device="meta")
            single.load_state_dict({name: t[expert].clone() for name, t in stack.state_dict().items()}, assign=True)
            return single

        first, second = layer.experts.htoh4, layer.experts.h4toh
        self.experts = nn.ModuleList(
            nn.Sequential(linear(first, expert), nn.GELU(), linear(second, expert))
            for expert in range(layer.num_expert)
        )

    def compute(self, rows: Tensor, counts: list[int]) -> Tensor:
        return torch.cat([expert(part) for expert, part in zip(self.experts, rows.split(counts))])

    def all_to_all(self, x: Tensor) -> Tensor:
        """One row for each pair of a token and an expert."""
        size, local = dist.get_world_size(), len(self.experts)
        logits, ids = self.gate(x).topk(self.top_k)
        order = ids.flatten().argsort(stable=True)
        sent = ids.flatten().bincount(minlength=size * local).view(size, local)
        received = exchange(sent, [1] * size, [1] * size)
        sends, receives = sent.sum(1).tolist(), received.sum(1).tolist()
        pieces = travel(x.index_select(0, order // self.top_k), sends, receives).split(received.flatten().tolist())
        outputs = [expert(torch.cat(pieces[e::local])) for e, expert in enumerate(self.experts)]
        by_sender = zip(*(output.split(counts) for output, counts in zip(outputs, received.T.tolist())))
        returned = travel(torch.cat([piece for its_pieces in by_sender for piece in its_pieces]), receives, sends)
        weighted = returned * logits.softmax(-1).flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // self.top_k, weighted)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every token to every rank, and partial sums back. All ranks must have as many tokens."""
        local = len(self.experts)
        logits, ids = self.gate(x).topk(self.top_k)
        ids = all_gather(ids).flatten() - dist.get_rank() * local
        rows, scores = (Transposed.apply(each, all_gather, reduce_scatter) for each in (x, logits.softmax(-1)))
        mine = ((ids >= 0) & (ids < local)).nonzero().flatten()
        mine = mine[ids[mine].argsort(stable=True)]
        outputs = self.compute(rows.index_select(0, mine // self.top_k), ids[mine].bincount(minlength=local).tolist())
        sums = torch.zeros_like(rows).index_add(0, mine // self.top_k, outputs * scores.flatten()[mine, None])
        return Transposed.apply(sums, reduce_scatter, all_gather)


def deepspeed_layer(blocking: Blocking) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """DeepSpeed's layer, dropless and without noise, with the same router."""
    import deepspeed
    from deepspeed.moe.layer import MoE

    deepspeed.init_distributed(dist.get_backend())
    weight = blocking.gate.weight
    options = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}
    layer = MoE(weight.shape[1], blocking.experts[0], len(weight), dist.get_world_size(), blocking.top_k, **options)
    layer.set_deepspeed_parallelism()
    layer.deepspeed_moe.gate.wg.weight.data = weight.detach().clone()
    return layer.to(weight), lambda x: layer(x.unsqueeze(0))[0].squeeze(0)
