"""`interleave` on the real stream manager. `on_fake_gpus` fails on a race, or on two orders of launches."""

import pytest
import torch
import torch.distributed as dist
from fake.rig import on_fake_gpus
from fake.timeline import HostSync, Timeline
from reference import always_hierarchical
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_cases import fix_costs, labels

import smartmoe


def plain_loop(micro_step, items):
    return [micro_step(item) for item in items]


def build(**settings):
    torch.manual_seed(0)
    options = {"world_size": dist.get_world_size(), "shared_experts": nn.Linear(8, 8), **settings}
    blocks = (nn.Sequential(nn.Linear(8, 8), smartmoe.FMoETransformerMLP(2, 8, 16, **options)) for _ in range(2))
    model = nn.Sequential(*blocks).double()
    torch.manual_seed(1 + dist.get_rank())
    return model, [torch.randn(20, 8).double() for _ in range(4)]


def step(loop, model, items, recompute=False, between=lambda x: None):
    def micro_step(item):
        x = item
        for block in model:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        between(item)
        if x.requires_grad:
            x.square().mean().backward()
        return x.detach()

    model.zero_grad()
    return loop(micro_step, items), [p.grad for p in model.parameters()]


def assert_as_plain_loop(model, items, **options):
    torch.testing.assert_close(*(step(loop, model, items, **options) for loop in (smartmoe.interleave, plain_loop)))


def on_any_stream(gpu):
    fix_costs()
    assert_as_plain_loop(*build())
    with gpu.on_stream(gpu.new_stream()):
        model, items = build(chunks=2)
        assert_as_plain_loop(model, items[:2], recompute=True)
        with torch.no_grad():
            assert_as_plain_loop(model, items[:3])


def test_micro_batches_do_not_race():
    on_fake_gpus(2, on_any_stream)


def between_nodes(gpu):
    fix_costs([0, 0, 1, 1])
    model, items = build()
    with always_hierarchical():
        assert_as_plain_loop(model[:1], items[:3])
    assert len(gpu.communicators) == 2


def test_nor_do_they_in_hierarchical_dispatch():
    on_fake_gpus(4, between_nodes)


def busy_device(gpu):
    fix_costs()
    model, items = build(shadow=False)
    step(smartmoe.interleave, model, items)
    with gpu.recording() as log:
        step(smartmoe.interleave, model, items)

    def micro_batch(entry):
        return next((label.facts["index"] for label in labels(entry) if label.name == "micro batch"), None)

    def others_gemms(timeline, entry):
        gemms = (each for each in timeline.stamps if "mm" in each.work.name)
        return [each for each in gemms if micro_batch(each.work) not in (None, micro_batch(entry))]

    # When the host has its counts, the device still has another micro-batch's GEMMs to run.
    filled = []
    for position, entry in enumerate(log):
        if isinstance(entry, HostSync) and "count exchange" in [label.name for label in labels(entry)]:
            so_far = Timeline(log[: position + 1])
            filled.append(any(not gemm.precedes(so_far.host) for gemm in others_gemms(so_far, entry)))
    timeline = Timeline(log, launches_in_order=True)
    rows = [each for each in timeline.stamps if each.work.name == "nccl" and labels(each.work)[-1].name != "counts"]
    hidden = [
        any(
            not gemm.precedes(each.clock) and not each.precedes(gemm.clock)
            for gemm in others_gemms(timeline, each.work)
        )
        for each in rows
    ]
    return filled, hidden


def test_other_micro_batches_fill_the_planning_pause_and_hide_the_transfers():
    for filled, hidden in on_fake_gpus(2, busy_device):
        assert filled[:6] == [False] + 5 * [True]  # not at the step's two ends
        assert len(hidden) == 32 and sum(hidden) >= 24


def one_rank_fails(gpu):
    fix_costs()
    model, items = build()

    def fail(item):
        if item is items[2] and dist.get_rank():
            raise ValueError("it went wrong")

    with pytest.raises(ValueError, match="it went wrong"):
        step(smartmoe.interleave, model, items, between=fail)
    assert_as_plain_loop(model, items[:2])


def test_an_exception_on_one_rank_leaves_nccl_in_step():
    on_fake_gpus(2, one_rank_fails)
