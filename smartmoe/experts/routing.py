"""From a router's logits to its choices, their scores and the sums that balancing needs.

These are the reference implementations of the kernels in `kernels/router.py`.
"""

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


def route_logits(logits: Tensor, bias: Tensor | None, padding: Tensor | None, rule: Rule) -> Routing:
    """`bias [E]` counts for choosing only. Tokens that are `padding [S, 1]` are routed, but stay out of the totals."""
    chances = _chances(logits, rule)
    ids, load = _choose(chances.detach() if bias is None else chances.detach() + bias, rule), None
    if rule.counts:
        slots = torch.ones_like(ids) if padding is None else (~padding).long().expand_as(ids)
        load = ids.new_zeros(logits.shape[1]).scatter_add_(0, ids.flatten(), slots.flatten())
        load = torch.cat([load, load.sum(0, keepdim=True)]).to(logits.dtype)
    return Routing(ids, _scores(chances, ids, rule), _sums(logits, chances, padding, rule), load)


@torch.enable_grad()
def route_logits_backward(
    logits: Tensor,
    ids: Tensor,
    padding: Tensor | None,
    score_grads: Tensor | None,
    sum_grads: Tensor | None,
    rule: Rule,
) -> Tensor:
    """The logits' gradient. At least one of the two given gradients is not None."""
    chances = _chances(logits := logits.detach().requires_grad_(), rule)
    pairs = (_scores(chances, ids, rule), score_grads), (_sums(logits, chances, padding, rule), sum_grads)
    outputs, grads = zip(*(pair for pair in pairs if pair[1] is not None))
    return torch.autograd.grad(outputs, logits, grads)[0]


def _chances(logits: Tensor, rule: Rule) -> Tensor:
    return logits.sigmoid() if rule.sigmoid else logits.softmax(-1)


def _scores(chances: Tensor, ids: Tensor, rule: Rule) -> Tensor:
    scores = _shares(chances.gather(1, ids)) if rule.normalize else chances.gather(1, ids)
    return scores if rule.scale == 1 else scores * rule.scale


def _sums(logits: Tensor, chances: Tensor, padding: Tensor | None, rule: Rule) -> Tensor | None:
    def total(values: Tensor) -> Tensor:
        return (values if padding is None else values.masked_fill(padding, 0)).sum(0)

    if not rule.has_loss:
        return None
    mass = rule.mass_weight * total(_shares(chances) if rule.sigmoid else chances)
    z = rule.z_weight * total(logits.logsumexp(-1, keepdim=True).square()) if rule.z_weight else mass.new_zeros(1)
    return torch.cat([mass, z])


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
