"""Every way in which a call can run honours every setting."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import Case

import smartmoe
from smartmoe.experts.cpu import CpuMLP
from smartmoe.transport.interface import Transfer


@contextmanager
def batches():
    """The most slots that each batch in the block could have held, however it was routed."""
    sizes, real = [], CpuMLP.forward

    def forward(experts, weights, x, slots, *others):
        sizes.append(len(x) * slots.top_k)
        return real(experts, weights, x, slots, *others)

    with mock.patch.object(CpuMLP, "forward", forward):
        yield sizes


def with_same_tokens(tokens, **options):
    case = Case((tokens,) * 2, **options)
    case.settings["same_tokens"] = True
    case.inputs = lambda rank, step: Case.inputs(case, 0, step)
    return case


def check_inference(case, *args):
    """`Case.check_inference` would lose the inputs of `with_same_tokens`."""
    expected = case.expected(*args[1:])
    with torch.no_grad(), mock.patch.object(case, "expected", return_value=expected):
        return case.check(*args)


def same_tokens_keep_to_max_rows():
    case = with_same_tokens(21, settings={"max_rows": 8})
    with batches() as sizes:
        check_inference(case, case.check())
    assert max(sizes) == 8


def same_tokens_keep_to_a_token_bound():
    for bound in 4, 600:  # the sum rides in the handshake, or is an all-reduce
        layer = check_inference(with_same_tokens(4, settings={"token_bound": bound}))
        with mock.patch.object(Transfer, "read", side_effect=AssertionError("a host sync")):
            check_inference(with_same_tokens(3), layer, 1)
        with pytest.raises(ValueError, match="token_bound"), torch.no_grad():
            layer(*Case((bound + 1,) * 2).inputs(0)[:3])
        with pytest.raises(ValueError, match="different tokens"):
            Case((3, 3)).check_inference(layer)
        with_same_tokens(bound + 1).check(layer)  # it does not bound training


def a_token_bound_keeps_to_max_rows():
    case = Case((7, 2), settings={"token_bound": 7, "max_rows": 12})
    layer = case.check_inference()
    with batches() as sizes:
        with mock.patch.object(Transfer, "read", side_effect=AssertionError("a host sync")):
            case.check_inference(layer, 1)
        with smartmoe.serving(layer):
            for turn in range(2 * dist.get_rank()):
                case.check_inference(layer, turn)
    assert max(sizes) == 12


@pytest.mark.parametrize(
    "scenario", [same_tokens_keep_to_max_rows, same_tokens_keep_to_a_token_bound, a_token_bound_keeps_to_max_rows]
)
def test_on_two_ranks(scenario):
    on_ranks(2, scenario)


def test_one_rank_keeps_to_a_token_bound():
    layer = Case((4,), settings={"token_bound": 4}).check_inference()
    with pytest.raises(ValueError, match="got 5 tokens, but its token_bound is 4"):
        Case((5,)).check_inference(layer)
