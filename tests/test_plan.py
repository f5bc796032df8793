"""Properties of the planner, on up to 64 simulated ranks."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from smartmoe.cli import main
from smartmoe.planner.choice import choose
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.overheads import Overheads, gpu_overheads
from smartmoe.planner.placement import Placement
from smartmoe.planner.plan import make_plan
from smartmoe.planner.simulate import Workload, count_table, simulate
from smartmoe.planner.simulate_step import Step, simulate_step
from smartmoe.transport.link import Link
from smartmoe.transport.nodes import Nodes


@st.composite
def jobs(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    ranks = draw(st.sampled_from([2, 3, 4, 7, 16, 64]))
    experts, top_k, chunks = (
        draw(st.integers(1, 3 * ranks)),
        draw(st.integers(1, 5)),
        draw(st.none() | st.integers(1, 5)),
    )
    placement = Placement(random.permutation(experts), ranks)
    nodes = Nodes(random.integers(draw(st.integers(1, ranks)), size=ranks))
    popularity = random.dirichlet(np.full(experts + 1, draw(st.sampled_from([0.1, 10.0]))))
    keys = [random.choice(experts + 1, (random.choice([0, 3, 20]), top_k), p=popularity) for _ in range(ranks)]
    slices = slices_for(ranks, chunks)
    table = np.stack([count_tokens(torch.tensor(k), placement, nodes, rank, slices) for rank, k in enumerate(keys)])
    token_counts = TokenCounts(table, placement, nodes, slices)
    link = Link(1e-6, draw(st.sampled_from([1e2, 1e9])), 1e9)
    costs = Costs(link, Speed(1e-6, 1e-3), 100, draw(st.sampled_from([None, 10, 1000])))
    costs = replace(costs, overheads=draw(st.sampled_from([Overheads(), gpu_overheads()])))
    choice = choose(token_counts, costs, draw(st.booleans()), chunks, draw(st.sampled_from([True, True, False])))
    return token_counts, keys, [make_plan(token_counts, choice, costs, rank) for rank in range(ranks)]


def deliver(token_counts, keys, plans, chunk):
    """Move a chunk's rows as the plans direct, checking each count. Returns the rows that end on each rank."""
    holder, ranks, chunks = token_counts.placement.holder, len(plans), len(plans[0].chunks)
    held = []
    for rank, (plan, its_keys) in enumerate(zip(plans, keys)):
        kept = set(plan.loan.borrowed if plan.loan else ())
        in_chunk = [row for token, row in enumerate(its_keys) if token * chunks // len(its_keys) == chunk]
        experts = [[key - 1 for key in row if key and key - 1 not in kept] for row in in_chunk]
        held.append([[e for e in row if plan.merged or holder[e] != rank] for row in experts])
    for hop in range(len(plans[0].next_ranks)):
        arrived, moved = [[] for _ in plans], np.zeros((ranks, ranks), dtype=int)
        for rank, (plan, rows) in enumerate(zip(plans, held)):
            for row in rows:
                for peer in set(plan.next_ranks[hop][row].tolist()) - {ranks}:
                    arrived[peer].append(row)
                    moved[rank, peer] += 1
        assert [plan.chunks[chunk].hops[hop].sends for plan in plans] == moved.tolist()
        assert [plan.chunks[chunk].hops[hop].receives for plan in plans] == moved.T.tolist()
        held = arrived
    return held


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(jobs())
def test_every_send_has_its_receive_and_every_slot_is_served_once(job):
    token_counts, keys, plans = job
    placement, served = token_counts.placement, Counter()
    for chunk in range(len(plans[0].chunks)):
        for rank, (plan, rows) in enumerate(zip(plans, deliver(token_counts, keys, plans, chunk))):
            counts = Counter(expert for row in rows for expert in row if placement.holder[expert] == rank)
            assert plan.chunks[chunk].counts == [counts[expert] for expert in placement.experts_of(rank)]
            served += counts
    for rank, plan in enumerate(plans):
        served.update(dict(zip(placement.experts_of(rank), plan.own_counts or ())))
        if plan.loan:
            served.update(dict(zip(plan.loan.borrowed, plan.loan.counts)))
            arriving = []
            for lender, other in enumerate(plans):
                start = sum(other.loan.hop.sends[:rank])
                lent = other.loan.lent[start : start + other.loan.hop.sends[rank]]
                assert len(lent) == plan.loan.hop.receives[lender]
                arriving += [placement.experts_of(lender)[local] for local in lent]
            assert arriving == plan.loan.borrowed
    assert served == Counter(key - 1 for its_keys in keys for key in its_keys.flatten() if key)

    # A transfer is awaited only after it was started, so ranks that all take the same steps cannot deadlock.
    assert len({(len(plan.next_ranks), plan.loan is None, len(plan.chunks)) for plan in plans}) == 1


def test_the_cost_model_picks_what_the_case_needs():
    cpu = Overheads()
    speed, fast, slow = Speed(1e-4, 2e-5), Link(1e-5, 1e12, 1e12), Link(1e-4, 5e7, 1e10)
    even, skewed = Workload(4096, 512, 1024, 16, 4), Workload(16384, 256, 512, 16, 1, skew=3)
    assert simulate(even, 4, 4, fast, speed, cpu).choice.merged
    overlapped = simulate(even, 4, 1, slow, speed, cpu)
    assert overlapped.choice.chunks > 1 and not overlapped.choice.kept.any() and not overlapped.choice.hierarchical
    assert overlapped.experts_alone < overlapped.smartmoe < overlapped.blocking
    assert simulate(even, 4, 2, slow, speed, cpu).choice.hierarchical
    assert simulate(skewed, 4, 1, slow, speed, cpu).choice.imbalance < 1.2


@pytest.mark.parametrize("tokens", [32, 48, 64])
def test_a_few_rows_are_not_worth_reading_the_weights_twice(tokens):
    """An expert's weights take 0.8 ms to read, for two rows as for twenty. A second batch would hide less than that."""
    speed, link = Speed(8e-4, 4e-5, single=4e-4), Link(1e-4, 5.5e7, 5.5e7)
    assert simulate(
        Workload(tokens, 1024, 1024, 8, 1, dtype=torch.float32, training=False), 2, 1, link, speed, Overheads()
    ).choice.merged


NVLINK, INFINIBAND = Link(2e-5, 3e11, 3e11), Link(2e-5, 5e10, 3e11)
QWEN, MIXTRAL = Workload(8192, 2048, 768, 128, 8, gated=True), Workload(8192, 4096, 14336, 8, 2, gated=True)
DEEPSEEK = Workload(8192, 7168, 2048, 256, 8, gated=True)


def gpu_speed(work, memory=2.5e12, flops=5e14):
    return Speed(work.expert_bytes / memory, 2 * work.expert_bytes / work.dtype.itemsize / flops)


def random_gpu_layers(count):
    """Layers of any size, on one node of GPUs from an A100's speed to a B200's."""
    draw = random.Random(0)
    for _ in range(count):
        experts, ranks = draw.choice([2, 8, 16, 60, 128, 256]), draw.choice([2, 3, 4, 8, 8, 16])
        sizes = round(2 ** draw.uniform(0, 16)), 2 ** draw.randint(6, 13), 2 ** draw.randint(6, 14)
        top_k, skew = min(experts, draw.choice([1, 2, 4, 8])), draw.choice([0, 0, 1, 3])
        work = Workload(*sizes, experts, top_k, draw.random() < 0.5, skew=skew, training=draw.random() < 0.7)
        bandwidth = draw.uniform(1e11, 8e11)
        link = Link(draw.uniform(5e-6, 5e-5), bandwidth, bandwidth)
        speed = gpu_speed(work, draw.uniform(1.3e12, 7e12), draw.uniform(1.5e14, 1.5e15))
        yield work, ranks, link, speed, gpu_overheads(draw.uniform(4e-6, 4e-5), 16 / draw.choice([108, 132, 148]))


def test_on_nvlink_the_default_is_never_predicted_slower_than_a_blocking_layer():
    overlapped = Counter()
    for work, ranks, link, speed, overheads in random_gpu_layers(500):
        prediction = simulate(work, ranks, ranks, link, speed, overheads)
        assert prediction.smartmoe <= prediction.blocking, (work, ranks, link, speed, overheads)
        overlapped[not prediction.choice.merged] += 1
    assert min(overlapped[True], overlapped[False]) > 50, "the layers should call for both kinds of plan"


def test_on_gpus_the_default_is_never_predicted_slower_than_without_overlap():
    """Not even where it would spare the link between the nodes."""
    for work, ranks, link, speed, overheads in random_gpu_layers(200):
        placement, nodes = Placement.contiguous(work.experts, ranks), Nodes(np.arange(ranks) // 2)
        table, slices = count_table([work.route(rank)[:128] for rank in range(ranks)], work.tokens, placement, nodes)
        token_counts = TokenCounts(table, placement, nodes, slices)
        for bandwidth in link.bandwidth, 5e10, 1e10:
            link = replace(link, bandwidth=bandwidth)
            costs = Costs(link, speed, work.row_bytes(None), work.expert_bytes, overheads=overheads)
            default, one_batch = (choose(token_counts, costs, work.training, None, each) for each in (True, False))
            assert default.seconds <= one_batch.seconds, (work, ranks, costs)


def on_h100s(work, ranks, speed=None, **overheads):
    link = NVLINK if ranks <= 8 else INFINIBAND
    return simulate(work, ranks, 8, link, speed or gpu_speed(work), gpu_overheads(**overheads))


def test_the_blocking_layer_differs_only_in_its_schedule():
    """With one expert on each rank there is no row to save, and then one batch is the blocking schedule."""
    mixtral = on_h100s(MIXTRAL, 8)
    assert mixtral.choice.merged and mixtral.smartmoe == pytest.approx(mixtral.blocking)
    busiest = mixtral.choice.work.max()
    arithmetic, wire = 3 * busiest * 2 * 3 * 4096 * 14336 / 5e14, 4 * busiest * 7 / 8 * 2 * 4096 / 3e11
    assert arithmetic + wire < mixtral.blocking < arithmetic + wire + 1.5e-3


@pytest.mark.parametrize("work", [QWEN, DEEPSEEK])
@pytest.mark.parametrize("ranks", [8, 32])
def test_top_8_layers_would_beat_a_blocking_layer_that_counted_for_free(work, ranks):
    prediction = on_h100s(work, ranks)
    assert prediction.experts_alone < prediction.smartmoe < prediction.blocking - prediction.counting


def test_a_chunk_must_repay_its_launches_its_weights_and_the_reserved_sms():
    chunks = on_h100s(QWEN, 32).choice.chunks
    assert on_h100s(QWEN, 32, launch=1e-4).choice.chunks < chunks
    assert on_h100s(QWEN, 32, gpu_speed(QWEN, memory=1e11)).choice.chunks < chunks
    assert on_h100s(QWEN, 8, stacked=False).choice.merged and not on_h100s(QWEN, 8).choice.merged
    assert on_h100s(DEEPSEEK, 8).choice.merged and not on_h100s(DEEPSEEK, 8, reserved=0.01).choice.merged


def test_a_large_layer_hides_its_launches_except_after_the_count_exchange():
    quick, slow = (on_h100s(MIXTRAL, 8, launch=launch).choice.seconds for launch in (1e-5, 2e-5))
    assert 0 < slow - quick < 5 * 1e-5
    quick, slow = (on_h100s(Workload(64, 64, 64, 8, 2), 8, launch=launch).choice.seconds for launch in (1e-5, 2e-5))
    assert slow - quick > 40 * 1e-5


def test_under_interleave_the_planner_takes_fewer_chunks_and_the_step_nears_its_bound():
    work, link = Workload(8192, 2048, 768, 128, 8, gated=True), Link(2e-5, 5e10, 3e11)
    for ranks, attention in (8, 5e-4), (16, 5e-4), (64, 5e-4), (64, 3e-3):
        layer = simulate(work, ranks, 8, link, gpu_speed(work), gpu_overheads())
        assert layer.interleaved.chunks <= min(2, layer.choice.chunks)
        step = simulate_step(layer, Step(24, 8, attention, training=True))
        bound = 24 * 8 * max(4 * layer.interleaved.demand.wire, layer.experts_alone + 3 * attention)
        assert bound < step.interleaved < min(1.5 * bound, step.loop) and step.loop < step.blocking
        alone = simulate_step(layer, Step(24, 1, attention, training=True))
        assert alone.interleaved == alone.loop == pytest.approx(step.loop / 8)
    assert layer.choice.chunks > 2


def test_the_simulator_labels_its_figures_and_refuses_nonsense(capsys):
    shape = "simulate --tokens 64 --d-model 64 --d-hidden 64 --experts 16 --ranks 4 16".split()
    assert main(shape) == 0
    assert "Predictions" in capsys.readouterr().out
    assert main([*shape, "--json"]) == 0
    assert [row["ranks"] for row in json.loads(capsys.readouterr().out)["predictions"]] == [4, 16]
    mistakes = ("--top-k 17", "top-k must be"), ("--ranks 100000", "2 to 1024 ranks"), ("--layers 99999", "at most")
    for mistake, message in mistakes:
        assert main(shape + mistake.split()) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*shape, "--tflops", "0"])
