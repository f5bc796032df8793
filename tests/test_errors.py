"""Bad input on one rank is a clear error on all of them, and the next good call works."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import Case
from torch import nn

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.transport.together import together


def bad_inputs():
    me = dist.get_rank()
    for kind, grad in ("plain", True), ("plain", False), ("modules", True):
        case = Case(kind=kind)
        layer = case.check()
        x, ids, scores, _ = case.inputs(me)
        mistakes = {
            "width": (x[:, :5], ids, scores),
            "expert id 6 on rank 1 is out of range": (x, torch.full_like(ids, 6), scores),
            "expert id -2 on rank 1": (x, torch.full_like(ids, -2), scores),
            "on rank 1 is out of range": (x, torch.full_like(ids, 2**40), scores),
            r"must have the shapes": (x, ids[:3], scores),
            "ids must be integers": (x, scores, scores),
            "input's dtype": (x.long(), ids, scores),
            "top-k is 2 on rank 0 but 1 on rank 1": (x, ids[:, :1], scores[:, :1]),
        }
        for message, bad in mistakes.items():
            with torch.set_grad_enabled(grad), pytest.raises(ValueError, match=message):
                layer(*(bad if me == 1 else (x, ids, scores)))
        case.check(layer)


def ranks_that_disagree():
    me, case = dist.get_rank(), Case()
    differences = {
        "width is 8 on rank 0 but 12 on rank 1": {"d": 12},
        "experts' shape": {"h": 32},
        "dtype is torch.float64 on rank 0 but torch.float32 on rank 1": {"dtype": torch.float32},
        "number of experts is 6 on rank 0 but 9 on rank 1": {"experts": 9},
        "chunks is None on rank 0 but 2 on rank 1": {"settings": {"chunks": 2}},
    }
    for message, changes in differences.items():
        mine = replace(case, **changes) if me == 1 else case
        with pytest.raises(ValueError, match=message):
            mine.layer()(*mine.inputs(me)[:3])
    mine = replace(case, kind="modules", d_out=4 + (me == 1))
    with pytest.raises(ValueError, match="their experts' outputs"):
        mine.layer()(*mine.inputs(me)[:3])
    with torch.set_grad_enabled(me != 1), pytest.raises(ValueError, match="rank 1 runs under torch.no_grad"):
        case.layer()(*case.inputs(me)[:3])
    case.check()


def wrong_world_size():
    me = dist.get_rank()
    for sizes in (2, 2, 2), (3, 4, 3):
        layer = RoutedExperts(StackedMLP(2, 8, 16), world_size=sizes[me])
        with pytest.raises(ValueError, match="world_size is [24], but the group has 3 ranks"):
            layer(*Case(among=(0,)).inputs(me)[:3])
    with pytest.raises(ValueError, match="holds 2 experts, but its share of 7 experts on 3 ranks is 3"):
        RoutedExperts(StackedMLP(2, 8, 16), num_experts=7)(*Case().inputs(me)[:3])


def layers_in_another_order():
    case, me = Case(), dist.get_rank()
    for warm in False, True:
        layers = [case.layer(), case.layer()]
        for layer in layers * warm:
            case.check(layer)
        with pytest.raises(ValueError, match="same layers in the same order"):
            for layer in layers[:: -1 if me == 1 else 1]:
                layer(*case.inputs(me)[:3])


def different_tokens_declared_the_same():
    for tokens in (6, 6, 6), (6, 5, 6):
        case = Case(tokens, settings={"same_tokens": True})
        with pytest.raises(ValueError, match="same_tokens=True"):
            case.layer()(*case.inputs(dist.get_rank())[:3])


def one_rank_raises_in_a_shared_step():
    with pytest.raises(FileNotFoundError, match="lost.txt"), together():
        if dist.get_rank() == 2:
            raise FileNotFoundError("lost.txt")
    with together():
        pass


@pytest.mark.parametrize(
    "scenario",
    [
        bad_inputs,
        ranks_that_disagree,
        wrong_world_size,
        layers_in_another_order,
        different_tokens_declared_the_same,
        one_rank_raises_in_a_shared_step,
    ],
)
def test_on_every_rank(scenario):
    on_ranks(3, scenario)


def test_alone():
    x, ids, scores, _ = Case().inputs(0)
    with pytest.raises(ValueError, match="torchrun --nproc-per-node=2"):
        RoutedExperts(StackedMLP(2, 8, 16), world_size=2)(x, ids, scores)
    with pytest.raises(ValueError, match="expert id 2 is out of range"):
        Case().layer()(x, torch.full_like(ids, 2), scores)
    for setting in {"chunks": 0}, {"max_rows": 1.5}, {"wire_bits": 4}:
        with pytest.raises(ValueError, match=next(iter(setting))):
            Case(settings=setting).layer()


def test_a_gradient_that_would_be_lost_is_refused():
    outside = torch.ones(8, requires_grad=True)

    class Borrower(nn.Linear):
        def forward(self, x):
            return super().forward(x) * outside

    with pytest.raises(ValueError, match="not one of its parameters"):
        RoutedExperts([Borrower(8, 8)])(torch.ones(1, 8), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))
