"""The obviously right result that every fast path is checked against."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def per_token(experts: Sequence[Callable[[Tensor], Tensor]], x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """One process, all experts, one token at a time."""
    nothing = experts[0](x[:0])
    outputs = [nothing]
    for token, its_ids, its_scores in zip(x, ids.tolist(), scores):
        terms = [score * experts[expert](token[None]) for expert, score in zip(its_ids, its_scores) if expert >= 0]
        outputs.append(sum(terms, nothing.new_zeros(1, nothing.shape[1])))
    return torch.cat(outputs)
