"""From a router's logits to its choices, their scores and the sums that balancing needs."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    top_k: int
    sigmoid: bool  # or else a softmax over all experts
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    counts: bool  # whether to count the load
    mass_weight: float
    z_weight: float

    @property
    def has_loss(self) -> bool:
        return bool(self.mass_weight or self.z_weight)


class Routing(NamedTuple):
    ids: Tensor  # [S, k]
    scores: Tensor  # [S, k]
    sums: Tensor | None  # [E + 1] over the real tokens, weighted: each expert's probability, and logsumexp(logits)^2
    load: Tensor | None  # [E + 1] the real tokens' slots at each expert, and at all of them, in the logits' dtype


def top_k_route(logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule) -> Routing:
    """`bias [E]` counts for choosing only. Tokens that are `padding [S, 1]` are routed, but stay out of the totals."""
    chances = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    ids = _choose(chances.detach() if bias is None else chances.detach() + bias, rule)
    scores = chances.gather(1, ids)
    if rule.normalize:
        scores = _shares(scores)
    if rule.scale != 1:
        scores = scores * rule.scale

    def total(values: Tensor) -> Tensor:
        return (values if padding is None else values.masked_fill(padding, 0)).sum(0)

    sums = load = None
    if rule.counts:
        slots = torch.ones_like(ids) if padding is None else (~padding).long().expand_as(ids)
        load = ids.new_zeros(logits.shape[1]).scatter_add_(0, ids.flatten(), slots.flatten())
        load = torch.cat([load, load.sum(0, keepdim=True)]).to(logits.dtype)
    if rule.has_loss:
        mass = rule.mass_weight * total(_shares(chances) if rule.sigmoid else chances)
        z = rule.z_weight * total(logits.logsumexp(-1, keepdim=True).square()) if rule.z_weight else mass.new_zeros(1)
        sums = torch.cat([mass, z])
    return Routing(ids, scores, sums, load)


def _choose(merit: Tensor, rule: Rule) -> Tensor:
    if rule.top_groups < rule.groups:
        grouped = merit.unflatten(1, (rule.groups, -1))
        # DeepSeek-V2 ranks a group by its best expert; V3, which brought the sigmoid, by its best two.
        best = grouped.topk(min(1 + rule.sigmoid, grouped.shape[2])).values.sum(2)
        closed = torch.ones_like(best, dtype=torch.bool).scatter(1, best.topk(rule.top_groups).indices, False)
        merit = grouped.masked_fill(closed[:, :, None], -torch.inf).flatten(1)
    return merit.topk(rule.top_k).indices


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)
