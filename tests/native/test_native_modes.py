"""Each other way through the core, against the reference and under the fake's race check."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from fake.rig import on_fake_gpus
from fake.timeline import Work
from reference import always_hierarchical
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_cases import WatchedCase, fix_costs, host_syncs, transfers

import smartmoe


def lanes_used(gpu, log):
    return {gpu.streams[entry.stream].name[-1] for entry in log if isinstance(entry, Work) and entry.name == "nccl"}


def shadows_and_nodes(gpu, nodes, shadow):
    hot = (0,) * 30 + tuple(range(-1, 12))
    fix_costs(nodes)
    for kind in "plain", "modules":
        case = WatchedCase((40, 60, 50, 40), 12, 1, kind, h=2, among=hot) if shadow else WatchedCase(kind=kind, top_k=4)
        case.settings = {"shadow": shadow, "chunks": 2}
        with gpu.on_stream(gpu.new_stream()), always_hierarchical():
            layer = case.layer()
            case.train(layer)
            with gpu.recording() as log:
                case.check(layer)
        assert lanes_used(gpu, log) == ({"0", "1"} if nodes else {"0"}), case
        assert ("shadow gradients" in {label.name for label in transfers(log)}) == shadow, case
        assert len(host_syncs(log)) == 1, case


@pytest.mark.parametrize(("nodes", "shadow"), [(None, True), ((0, 1, 1, 1), False), ((0, 0, 1, 1), True)])
def test_shadows_and_hierarchical_dispatch_equal_the_reference_without_a_race(nodes, shadow):
    on_fake_gpus(4, shadows_and_nodes, nodes, shadow)


def eight_bits(gpu):
    for nodes in None, (0, 0, 1):
        fix_costs(nodes)
        case = WatchedCase((9, 5, 7), top_k=4, d=70, dtype=torch.float32, settings={"wire_bits": 8, "chunks": 2})
        with always_hierarchical():
            case.check_inference(case.check(tolerance=0.03), tolerance=0.03)


def bounded_rows(gpu):
    fix_costs()
    for kind in "plain", "modules":
        case = WatchedCase((20, 13), kind=kind, among=(0,), settings={"max_rows": 24, "shadow": False, "chunks": 2})
        with gpu.recording() as log:
            case.check_inference(case.check())
        assert sum(label.name == "counts" for label in transfers(log)) > 6, "it went in rounds"


def recomputation(gpu):
    fix_costs()
    for kind in "plain", "modules":
        for among in None, (0,):  # the second is shadowed
            case = WatchedCase((40, 30), top_k=1, kind=kind, h=2, among=among, settings={"chunks": 2})
            for reentrant in False, True:
                with gpu.on_stream(gpu.new_stream()):
                    case.check(call=partial(checkpoint, use_reentrant=reentrant))


def decoding(gpu):
    fix_costs(bandwidth=1e10)
    case = WatchedCase((2, 0, 1))
    layer = case.check_inference()
    with gpu.on_stream(gpu.new_stream()):
        case.check_inference(layer, 1)
        with gpu.recording() as log:
            case.check_inference(layer, 2)
    assert [label.name for label in transfers(log)] == ["counts", "combine"]
    assert len(host_syncs(log)) == 1


def token_bound(gpu):
    def captured(layer, *inputs):
        with gpu.capturing():
            return layer(*inputs)

    case = WatchedCase((2, 0, 3), settings={"token_bound": 3})
    layer = case.check_inference()
    with gpu.on_stream(gpu.new_stream()), gpu.recording() as log:
        case.check_inference(layer, 1, call=captured)
    assert [label.name for label in transfers(log)] == ["counts", "combine"]
    assert not host_syncs(log)


def serving(gpu):
    fix_costs()
    case = WatchedCase((5, 5))
    layer = case.layer()
    with smartmoe.serving(layer):
        for turn in range(1 + 3 * dist.get_rank()):
            case.check_inference(layer, turn)


def same_tokens(gpu):
    for tokens in 5, 600:
        case = WatchedCase((tokens,) * 2, settings={"same_tokens": True})
        case.inputs = lambda rank, step, case=case: WatchedCase.inputs(case, 0, step)
        case.check()


def replicated_experts(gpu):
    """Two replicas of two shards, so that the wrapper's communicators run beside two of ours."""
    rank, case = dist.get_rank(), WatchedCase((12,) * 4, experts=4)
    shards = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    layer = smartmoe.RoutedExperts(case.module(2 * (rank % 2), 2), shards, chunks=2)
    layer.scale = nn.Parameter(torch.ones(()))
    wrapper = smartmoe.DistributedGroupedDataParallel(layer)
    for turn in range(2):
        wrapper.zero_grad()
        x, ids, scores, grad = case.inputs(rank, turn)
        y = wrapper(x * layer.scale, ids, scores)
        y.backward(grad)
        wrapper.allreduce_params()
        want, _, _, experts = case.expected(turn)
        torch.testing.assert_close(y, want)
        for parameter, *grads in zip(layer.experts.parameters(), *experts[2 * (rank % 2) :][:2]):
            torch.testing.assert_close(parameter.grad, torch.cat(grads))


def under_ddp(gpu):
    fix_costs()
    case = WatchedCase(settings={"chunks": 2})
    layer = case.layer()
    layer.scale = nn.Parameter(torch.ones(()))
    layer.register_forward_pre_hook(lambda _, args: (args[0] * layer.scale, *args[1:]))
    wrapper = nn.parallel.DistributedDataParallel(layer)
    for turn in range(3):
        case.check(layer, turn, call=lambda _, *args: wrapper(*args))


@pytest.mark.parametrize(
    ("size", "scenario"),
    [
        (3, eight_bits),
        (2, bounded_rows),
        (2, recomputation),
        (3, decoding),
        (3, token_bound),
        (2, serving),
        (2, same_tokens),
        (4, replicated_experts),
        (2, under_ddp),
    ],
)
def test_equals_the_reference_without_a_race(size, scenario):
    on_fake_gpus(size, scenario)
