"""The grouped wrapper's own surface, and when it sends."""

import copy
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from small_model import EXPERTS, WIDTH, Model, assert_same_gradients, backward, batch, expert_group, share
from torch import nn
from torch.utils.checkpoint import checkpoint

from smartmoe import DistributedGroupedDataParallel, FMoETransformerMLP
from smartmoe.gates import SwitchGate
from smartmoe.parallel.groups import duplicate, replicas
from smartmoe.parallel.reducer import Reduction
from smartmoe.transport.c10d import C10dTransport


class Branching(Model):
    """Has a layer that only some calls use, and one that none does."""

    def __init__(self, group=None):
        super().__init__(group)
        self.sometimes, self.never = nn.Linear(WIDTH, WIDTH).double(), nn.Linear(WIDTH, WIDTH).double()

    def forward(self, x, use):
        x = self.blocks[0](x)
        return self.after(self.blocks[1](self.sometimes(x) if use else x))


@contextmanager
def logged(log):
    """Note each run of an MoE layer's transfers, and each bucket of gradients with its size."""
    start, prepare = Reduction.__init__, C10dTransport.prepare

    def note_bucket(self, parameters, *args, **kwargs):
        log.append(sum(p.numel() for p in parameters))
        start(self, parameters, *args, **kwargs)

    def note_exchange(*args):
        if log[-1:] != ["exchange"]:
            log.append("exchange")
        return prepare(*args)

    with patch.object(Reduction, "__init__", note_bucket), patch.object(C10dTransport, "prepare", note_exchange):
        yield


def steps_with_branches(uses_by_step, edit=None):
    """Each step has, for each of its backward passes, whether each rank uses the optional layer."""
    model, reference, logs = DistributedGroupedDataParallel(Branching(expert_group())), Branching(), []
    for step, passes in enumerate(uses_by_step):
        logs.append(log := [])
        with logged(log):
            for turn, uses in enumerate(passes):
                x = batch(10 * step + turn)
                backward(model, share(x), uses[dist.get_rank()])
                for part, use in zip(x.chunk(2), uses):
                    (reference(part, use).square().mean() / 2).backward()
            for each in (model, reference) if edit else ():
                edit(each)
            log.append("allreduce_params")
            model.allreduce_params()
        assert_same_gradients(model, reference)
        model.zero_grad(), reference.zero_grad()
    return logs


def sizes(log):
    return sum(entry for entry in log if isinstance(entry, int))


def test_all_ranks_issue_one_order_whatever_gradients_they_have():
    both, first, second, neither = (True, True), (True, False), (False, True), (False, False)
    steps = [[both]] * 3 + [[first], [second], [neither], [neither], [first], [first, second], [neither, both], [both]]
    ours, theirs = on_ranks(2, steps_with_branches, steps)
    assert ours == theirs


@pytest.mark.parametrize("passes", [1, 3])
def test_gradients_leave_once_and_during_the_last_backward(passes):
    first, *_, last = on_ranks(2, steps_with_branches, [[(True, True)] * passes] * 4)[0]
    head, between_layers = last[1], last[3]
    assert last == ["exchange", head, "exchange", between_layers, "exchange", last[5], "allreduce_params"]
    assert sizes(last) == sizes(first)


def recomputed_gate():
    """Only rank 0 uses `after`, whose gradients are ready there just before the gate runs again."""
    layer = FMoETransformerMLP(2, WIDTH, 16, world_size=2, top_k=1, gate=SwitchGate).double()
    model, log = DistributedGroupedDataParallel(nn.ModuleList([layer, nn.Linear(WIDTH, 1).double()])), []
    with logged(log):
        for step in range(4):
            y = checkpoint(layer, share(batch(step)).requires_grad_(), use_reentrant=True)
            log.append("backward")
            (model.module[1](y) if dist.get_rank() == 0 else y).sum().backward()
            model.allreduce_params()
    return log


def test_the_order_holds_round_a_gate_that_communicates():
    ours, theirs = on_ranks(2, recomputed_gate)
    assert ours == theirs


def halve_behind_autograds_back(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.mul_(0.5)


def test_gradients_edited_after_backward_are_sent_as_edited_and_soon_only_once():
    first, *_, last = on_ranks(2, steps_with_branches, [[(True, True)]] * 5, halve_behind_autograds_back)[0]
    assert sizes(last) == sizes(first)


def options():
    model, reference = DistributedGroupedDataParallel(Model(expert_group(2)), device_ids=[0]), Model()
    plain_world = DistributedGroupedDataParallel(Model(expert_group()))
    for each in model, plain_world:
        for option in [{}] * 3 + [{"no_scale": True}, {"reduce_after": True}, {"fp32_allreduce": True}, {}]:
            each.zero_grad(), reference.zero_grad()
            backward(each, share(batch(0)))
            each.allreduce_gradients(**option)
            (reference(batch(0)).square().mean() * (4 if "no_scale" in option else 1)).backward()
            assert_same_gradients(each, reference)


def test_reduction_options():
    on_ranks(4, options)


def tags():
    rank, pair = dist.get_rank(), dist.new_subgroups(2)[0]
    module = nn.ParameterDict({tag: torch.full((2,), float(rank)) for tag in ("dp", "pair", "none", "late")})
    module["pair"].dp_comm, module["none"].dp_comm = "pair", "none"
    model = DistributedGroupedDataParallel(module, pair_group=pair)
    assert model.comms["pair"] is pair
    assert {tag: p[0].item() for tag, p in module.items()} == {"dp": 0, "pair": rank // 2 * 2, "none": rank, "late": 0}
    module["late"].dp_comm = "pair"
    for _ in range(4):
        model.zero_grad()
        sum(rank * p.sum() for p in module.values()).backward()
        model.allreduce_params()
        in_pair = rank // 2 * 2 + 0.5
        assert {tag: p.grad[0] for tag, p in module.items()} == {
            "dp": 1.5,
            "pair": in_pair,
            "none": rank,
            "late": in_pair,
        }


def test_tags_choose_groups():
    on_ranks(4, tags)


def sliced():
    """Ranks 0 and 1 hold the same tokens, as do 2 and 3, and the dense weights are averaged across those pairs."""
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "slice"))

    def build(ranks, **options):
        torch.manual_seed(0)
        layer = FMoETransformerMLP(EXPERTS // ranks, WIDTH, 16, world_size=ranks, **options)
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), layer).double()

    untagged = copy.deepcopy(build(4, slice_group=mesh.get_group("slice")))
    model, reference = DistributedGroupedDataParallel(untagged, dp_group=mesh.get_group("dp")), build(1)
    for step in range(4):
        model.zero_grad(), reference.zero_grad()
        backward(model, batch(step).chunk(2)[dist.get_rank() // 2]), backward(reference, batch(step))
        model.allreduce_params()
        assert_same_gradients(model, reference)


def test_a_data_parallel_group_beside_a_slice_group():
    on_ranks(4, sliced)


def groups_after_destroying():
    model = DistributedGroupedDataParallel(Model(expert_group(2)))
    for step in range(3):
        backward(model, share(batch(step)))
        model.allreduce_params()
    groups = [weakref.ref(duplicate(None)), weakref.ref(replicas(model.module.blocks[0].moe, None))]
    dist.barrier()
    for group in groups:
        dist.destroy_process_group(group())
    return [group() for group in groups]


def test_the_wrapper_keeps_no_destroyed_group_alive():
    assert on_ranks(4, groups_after_destroying) == [[None, None]] * 4


def test_without_a_process_group():
    model, reference = DistributedGroupedDataParallel(Model()), Model()
    backward(model, batch(0)), backward(reference, batch(0))
    model.allreduce_params()
    assert_same_gradients(model, reference)
    assert list(model.state_dict()) == [f"module.{key}" for key in reference.state_dict()]
    with pytest.raises(ValueError, match="auto_allreduce"):
        DistributedGroupedDataParallel(reference, auto_allreduce=True)
