"""Outputs and all gradients equal the per-token loop's, whatever the schedule."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import KINDS, SLOW_LINK, TOLERANCE, Case, always_hierarchical, pretend
from torch import nn
from torch.utils.checkpoint import checkpoint

from smartmoe import RoutedExperts
from smartmoe.dispatch import select
from smartmoe.groups import rank_and_size

SCHEDULES = [{}, {"overlap": False}, {"chunks": 1}, {"chunks": 3}, {"chunks": 8}]


def every_kind_and_schedule():
    for kind in KINDS:
        for settings in SCHEDULES:
            Case(tokens=(7, 1, 0, 9), kind=kind, d_out=4, settings=settings).check()
    for kind in "plain", "gated", "modules":
        for dtype in TOLERANCE:
            Case(kind=kind, dtype=dtype, d=7, settings={"chunks": 2}).check()


def random_cases():
    choose = random.Random(rank_and_size()[1])
    for seed in range(20):
        experts = choose.randint(1, 9)
        case = Case(
            tokens=tuple(choose.choice([0, 1, 2, 5, 17]) for _ in range(4)),
            experts=experts,
            top_k=choose.randint(1, 4),
            kind=choose.choice(KINDS),
            among=choose.choice([None, (0,), (-1,), (experts - 1, 0)]),
            input_grad=choose.random() < 0.7,
            seed=seed,
            settings=choose.choice(SCHEDULES),
        )
        case.check_inference(case.check(), step=1)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("cases", [every_kind_and_schedule, random_cases])
def test_equals_the_reference(size, cases):
    on_ranks(size, cases)


def test_needs_no_process_group():
    Case(tokens=(600,), experts=3, among=(0, 0, 0, 1, 2)).check()
    x, ids, scores = torch.randn(2, 3, 8).double(), torch.ones(2, 3, 2, dtype=torch.int32), torch.rand(2, 3, 2)
    layer = Case().layer()
    torch.testing.assert_close(layer(x, ids, scores)[1], layer(x[1], ids[1], scores[1]))


def plans_of(case, **options):
    plans = []
    real = select.run_plan
    with mock.patch.object(select, "run_plan", lambda call, plan, on: plans.append(plan) or real(call, plan, on)):
        case.check(**options)
    return plans


def shadows_and_hierarchical_dispatch():
    size = rank_and_size()[1]
    layouts = {2: [None], 3: [None, (0, 0, 1)], 4: [None, (0, 0, 1, 1), (0, 1, 1, 1), (0, 1, 2, 0)]}[size]
    for nodes in layouts:
        pretend(SLOW_LINK, nodes)
        for kind in "plain", "gated", "modules":
            for shadow in False, True:
                hot = (0,) * 30 + tuple(range(-1, 3 * size))
                case = Case((40, 60, 50, 0), 3 * size, 4, kind, d=8, h=2, among=hot if shadow else None)
                case.settings = {"shadow": shadow, "chunks": 3 if kind == "gated" else None}
                if shadow:
                    case.top_k = 1
                with always_hierarchical():
                    (plan,) = plans_of(case)
                assert (plan.loan is not None) == shadow, case
                assert len(plan.next_ranks) == (2 if nodes else 1), case
            for reentrant in False, True:
                with always_hierarchical():
                    case.check(call=partial(checkpoint, use_reentrant=reentrant))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_shadows_and_hierarchical_dispatch_change_nothing(size):
    on_ranks(size, shadows_and_hierarchical_dispatch)


def shadows_with_hierarchical_dispatch():
    pretend(SLOW_LINK, (0, 0, 1, 1))
    for kind in "plain", "modules":
        case = Case((150,) * 4, 32, 3, kind, d=8, h=8, among=(0,) * 60 + tuple(range(32)), settings={"chunks": 2})
        (plan,) = plans_of(case)
        assert plan.loan and len(plan.next_ranks) == 2


def test_shadows_and_hierarchical_dispatch_together():
    on_ranks(4, shadows_with_hierarchical_dispatch)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.factor


def unlike_modules():
    factor = 1 + dist.get_rank()

    class Capturing(nn.Linear):
        def forward(self, x):
            return super().forward(x) * factor

    pretend(SLOW_LINK)
    scaled, x = Scaled(4, 4), torch.randn(200, 4)
    scaled.factor = factor
    for expert in scaled, Capturing(4, 4):
        y = RoutedExperts([expert])(x, torch.zeros(200, 1, dtype=torch.long), torch.ones(200, 1))
        torch.testing.assert_close(y, nn.Linear.forward(expert, x))  # one seed, so the weights are rank 0's


def test_modules_that_differ_beyond_their_weights_are_not_shadowed():
    on_ranks(2, unlike_modules)


def rank_receives_nothing():
    for input_grad in True, False:
        case = Case(among=(0, 1), input_grad=input_grad)
        layer = case.layer()
        for turn in range(3):
            case.check(layer, turn)
        assert dist.get_rank() == 0 or not any(p.grad.any() for p in layer.parameters())


def schedule_pitfall():
    pretend(SLOW_LINK)
    case = Case((200,) * 3, kind="modules", h=4, d_out=4, dtype=torch.bfloat16, among=(0,), input_grad=False)
    assert plans_of(replace(case, settings={"chunks": 2}))[0].loan
    assert plans_of(replace(case, settings={"overlap": False, "shadow": False}))[0].merged


def only_one_rank_needs_gradients():
    case = Case()
    layer = case.layer().requires_grad_(False)
    x, ids, scores, grad = case.inputs(dist.get_rank())
    layer(x.requires_grad_(dist.get_rank() == 0), ids, scores.detach()).backward(grad)
    assert all(p.grad is None for p in layer.parameters())
    if dist.get_rank() == 0:
        torch.testing.assert_close(x.grad, case.expected()[1])


def retained_graph():
    for kind in "plain", "modules":
        case = Case(kind=kind, settings={"chunks": 2})

        def after_a_first_backward(layer, x, ids, scores):
            y = layer(x, ids, scores)
            torch.autograd.grad(y.sum(), [x, *layer.parameters()], retain_graph=True)
            return y

        case.check(call=after_a_first_backward)


def hooks_fire_once():
    case = Case(kind="modules", settings={"chunks": 3})
    layer, fired = case.layer(), []
    next(layer.parameters()).register_hook(fired.append)
    case.check(layer)
    assert len(fired) == 1


def eight_bits():
    for nodes, kind in (None, "plain"), ((0, 0, 1), "modules"):
        pretend(SLOW_LINK, nodes)
        case = Case((9, 5, 7), top_k=4, kind=kind, d=70, dtype=torch.float32)
        case.settings = {"wire_bits": 8, "shadow": False}
        with always_hierarchical():
            case.check_inference(case.check(tolerance=0.03), tolerance=0.03)
        with pytest.raises(AssertionError, match="output is off"):
            case.check()


def no_clock_when_deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch("time.perf_counter", side_effect=AssertionError):
            Case().check()
    finally:
        torch.use_deterministic_algorithms(False)


def same_tokens():
    for tokens, kind in (5, "plain"), (600, "gated"), (0, "plain"), (5, "modules"):
        case = Case((tokens,) * 3, experts=4, kind=kind, settings={"same_tokens": True})
        case.inputs = lambda rank, step, case=case: Case.inputs(case, 0, step)
        case.check()


@pytest.mark.parametrize(
    ("size", "scenario"),
    [
        (2, rank_receives_nothing),
        (3, schedule_pitfall),
        (2, only_one_rank_needs_gradients),
        (2, retained_graph),
        (2, hooks_fire_once),
        (3, eight_bits),
        (2, no_clock_when_deterministic),
        (3, same_tokens),
    ],
)
def test_scenario(size, scenario):
    on_ranks(size, scenario)
