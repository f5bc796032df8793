"""Small batches, token bounds, and ranks that stop at different times."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import Case, pretend
from torch import nn

import smartmoe
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.interface import Transfer
from smartmoe.transport.link import Link


@contextmanager
def transfers():
    """The phases of all transfers in the block."""
    ep_group = ExpertGroup.of(dist.group.WORLD, torch.device("cpu"))
    phases, real = [], ep_group.prepare
    with mock.patch.object(ep_group, "prepare", lambda phase, *a, **k: phases.append(phase) or real(phase, *a, **k)):
        yield phases


def rows_ride_in_the_first_message():
    pretend(Link(1e-5, 1e10, 1e10))
    for kind in "plain", "gated", "modules":
        case = Case((3, 1, 0), experts=7, top_k=3, kind=kind, d_out=5)
        layer = case.layer()
        for turn in range(2):
            case.check_inference(layer, turn)
        with transfers() as phases:
            case.check_inference(layer, 2)
        assert phases == ["counts", "combine"]


def one_rank_prefills_while_the_others_decode():
    layer = Case().layer()
    for turn, tokens in enumerate([(1, 1, 1), (1, 1, 1), (1, 100, 0), (2, 1, 30), (100, 100, 1), (1, 1, 1)]):
        Case(tokens).check_inference(layer, turn)
    Case().check(layer)


def token_bound():
    case = Case((4, 0, 2), settings={"token_bound": 4})
    layer = case.check_inference()
    with transfers() as phases, mock.patch.object(Transfer, "read", side_effect=AssertionError("a host sync")):
        case.check_inference(layer, 1)
    assert phases == ["counts", "combine"]
    with pytest.raises(ValueError, match="token_bound"):
        replace(case, tokens=(4, 5, 2)).check_inference(layer)
    x, ids, scores, _ = case.inputs(dist.get_rank())
    with torch.no_grad(), pytest.raises(ValueError, match="width"):
        layer(x[:, : 8 - (dist.get_rank() == 2)], ids, scores)
    with smartmoe.serving(layer):
        for turn in range(dist.get_rank()):
            case.check_inference(layer, turn)
    case.check(layer)


def bounded_messages_keep_their_size():
    """A CUDA graph replays the sizes that it captured, whatever has run since."""
    ep_group = pretend()
    cases = [Case((4, 0, 2), d=d, settings={"token_bound": 4}) for d in (8, 128)]
    layers = [case.check_inference() for case in cases]
    Case((900,) * 3, experts=64).layer()(*Case((900,) * 3).inputs(0)[:3])
    with (
        mock.patch.object(Transfer, "read", side_effect=AssertionError("a host sync")),
        mock.patch.object(ep_group, "send_to_all", wraps=ep_group.send_to_all) as sent,
    ):
        for case, layer in zip(cases * 2, layers * 2):
            case.check_inference(layer)
    assert len({len(call.args[1]) for call in sent.call_args_list}) == 1


def generation_of_different_lengths():
    me = dist.get_rank()
    for kind, lengths in ("plain", (3, 7, 0)), ("modules", (0, 2, 4)):
        cases = [Case((1, 1, 1), kind=kind), Case((1, 90, 2), experts=4, top_k=1, kind=kind, seed=1)]
        model = nn.ModuleList(case.layer() for case in cases)
        with smartmoe.serving(model):
            for turn in range(lengths[me]):
                for case, layer in zip(cases, model):
                    case.check_inference(layer, turn)
        cases[0].check(model[0])


def serving_follows_autocast():
    case = Case((2, 2, 2), dtype=torch.float32)
    layer = case.layer()
    x, ids, scores, _ = case.inputs(dist.get_rank())
    want = case.expected()[0]
    with smartmoe.serving(layer), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        for _ in range(dist.get_rank() * 2):
            torch.testing.assert_close(layer(x, ids, scores), want.bfloat16(), atol=0.1, rtol=0.05)


def sums_keep_their_dtype_under_cudas_autocast():
    """Unlike the CPU's, it turns a sum of floats that names no dtype into float32."""
    real = torch.Tensor.sum

    def widened(tensor, *dims, dtype=None, **options):
        return real(tensor, *dims, dtype=dtype or (torch.float32 if tensor.is_floating_point() else None), **options)

    for settings in {"token_bound": 2}, {"same_tokens": True}:
        case = Case((2, 2, 2), dtype=torch.bfloat16, settings=settings)
        with torch.no_grad(), mock.patch.object(torch.Tensor, "sum", widened):
            assert case.layer()(*case.inputs(0)[:3]).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "scenario",
    [
        rows_ride_in_the_first_message,
        one_rank_prefills_while_the_others_decode,
        token_bound,
        bounded_messages_keep_their_size,
        generation_of_different_lengths,
        serving_follows_autocast,
        sums_keep_their_dtype_under_cudas_autocast,
    ],
)
def test_inference(scenario):
    on_ranks(3, scenario)


def alone_in_a_job():
    layer = smartmoe.RoutedExperts(smartmoe.StackedMLP(6, 8, 16), world_size=1)
    with transfers() as phases, smartmoe.serving(layer):
        for _ in range(dist.get_rank() + 1):
            layer(*Case().inputs(0)[:3])
    assert phases == []


def test_a_layer_with_world_size_1_communicates_nothing():
    on_ranks(2, alone_in_a_job)
