"""Moving experts changes where the work is done, and nothing else."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from reference import SLOW_LINK, Case, always_hierarchical, pretend
from torch import nn
from torch.nn.utils import prune

import smartmoe
from smartmoe.dispatch import measure
from smartmoe.planner.arrange import proposals
from smartmoe.planner.costs import Speed
from smartmoe.planner.placement import Placement
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes


def train(layer, optimizer, case, turns):
    outputs = []
    for turn in turns:
        x, ids, scores, grad = case.inputs(dist.get_rank(), turn)
        optimizer.zero_grad()
        outputs.append(layer(x, ids, scores))
        outputs[-1].backward(grad)
        if hasattr(layer, "allreduce_params"):
            layer.allreduce_params()
        optimizer.step()
    return outputs


def crowded(kind="plain", **settings):
    """Rank 0 holds the popular experts."""
    size = dist.get_world_size()
    among = (0, 1, 2) * 4 + tuple(range(3 * size + 1))
    return Case((60,) * size, 3 * size + 1, kind=kind, among=among, settings={"shadow": False} | settings)


def training_goes_on_unchanged(nodes):
    pretend(SLOW_LINK, nodes)
    for kind, settings in ("plain", {}), ("modules", {}), ("gated", {"chunks": 2}):
        case = crowded(kind, **settings)
        still, moved = case.layer(), case.layer()
        optimizers = [torch.optim.Adam(layer.parameters(), 0.01) for layer in (still, moved)]
        want = train(still, optimizers[0], case, range(5))
        got = train(moved, optimizers[1], case, range(2))
        assert "placement" not in moved.state_dict()
        assert smartmoe.rebalance(moved, optimizers[1], steps=0) == {}
        (move,) = smartmoe.rebalance(moved, optimizers[1], steps=10_000).values()
        assert move.experts and move.load_after < move.load_before
        moved.settings.shadow = True
        with always_hierarchical():
            got += train(moved, optimizers[1], case, range(2, 5))
        torch.testing.assert_close(got, want)

        for source in moved, still:
            loaded = copy.deepcopy(still if source is moved else moved)
            loaded.load_state_dict(source.state_dict())
            with torch.no_grad():
                inputs = case.inputs(dist.get_rank())[:3]
                torch.testing.assert_close(loaded(*inputs), still(*inputs))


@pytest.mark.parametrize("nodes", [(0, 1), (0, 0, 1, 1)])
def test_training_goes_on_unchanged(nodes):
    on_ranks(len(nodes), training_goes_on_unchanged, nodes)


def checkpoint_after_a_move(folder):
    pretend(SLOW_LINK)
    case = crowded()
    layer, resumed = case.layer(), case.layer()
    optimizer, its_optimizer = (torch.optim.Adam(each.parameters(), 0.01) for each in (layer, resumed))
    train(layer, optimizer, case, range(2))
    assert smartmoe.rebalance(layer, optimizer, steps=10_000)
    smartmoe.save_checkpoint(folder, layer, optimizer)
    smartmoe.load_checkpoint(folder, resumed, its_optimizer)
    torch.testing.assert_close(train(resumed, its_optimizer, case, range(3)), train(layer, optimizer, case, range(3)))


def test_checkpoints_stay_right(tmp_path):
    on_ranks(2, checkpoint_after_a_move, tmp_path / "run")


def sharded(layer):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(smartmoe.shard_experts(layer))


@mock.patch.object(measure, "measure_speed", lambda *_: Speed(1e-5, 1e-3))  # with noisy speeds no move may seem to pay
def replicas_move_alike(wrap, kind):
    group, _ = dist.new_subgroups(2)
    ExpertGroup.of(group, torch.device("cpu")).link = Link(1e-5, 1e9, 1e9)
    case = Case((80,) * 4, 4, kind=kind, among=(0, 1) * 6 + (2, 3))
    results = []
    for steps in 0, 10**9:
        layer = smartmoe.RoutedExperts(case.module(2 * group.rank(), 2), group, shadow=False)
        model = wrap(layer)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(model, optimizer, case, range(2))
        assert bool(smartmoe.rebalance(model, optimizer, steps=steps)) == bool(steps)
        results.append(train(model, optimizer, case, range(2, 4)))
    torch.testing.assert_close(*results)
    return layer.placement.order.tolist()


@pytest.mark.parametrize(("wrap", "kind"), [(smartmoe.DistributedGroupedDataParallel, "plain"), (sharded, "modules")])
def test_replicas_move_alike(wrap, kind):
    orders = on_ranks(4, replicas_move_alike, wrap, kind, fresh=wrap is sharded)  # DTensor caches meshes for good
    assert len(set(map(tuple, orders))) == 1


def what_cannot_move():
    pretend(SLOW_LINK)
    case = crowded("modules")
    layer = case.layer()
    assert smartmoe.rebalance(layer, steps=10_000) == {}  # it has never run
    layer.experts[0].register_buffer("count", torch.zeros(()))
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    train(layer, optimizer, case, range(2))
    assert smartmoe.rebalance(layer, optimizer, steps=10_000) == {}
    pruned = crowded().layer()
    prune.random_unstructured(pruned.experts.htoh4, "weight", 0.5)
    train(pruned, torch.optim.SGD(pruned.parameters(), 0.1), case, range(2))
    assert smartmoe.rebalance(pruned, steps=10_000) == {}
    with pytest.raises(ValueError, match="optimizer does not hold the experts"):
        smartmoe.rebalance(layer, torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1))


def test_what_cannot_move_stays():
    on_ranks(2, what_cannot_move)


def test_experts_that_are_chosen_together_share_a_node():
    team = np.arange(16) % 2
    _, close = proposals(Placement.contiguous(16, 4), Nodes([0, 0, 1, 1]), np.ones(16), 9.0 * (team[:, None] == team))
    assert len(set(zip(team, close.holder // 2))) == 2


def test_loads_even_out():
    load = np.sort(np.random.default_rng(0).lognormal(size=64))
    for placement in proposals(Placement.contiguous(64, 8), Nodes(range(8)), load, np.zeros((64, 64))):
        totals = np.bincount(placement.holder, load)
        assert totals.max() < 1.05 * totals.mean()
