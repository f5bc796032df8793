"""Properties of the planner, on up to 64 simulated ranks."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from smartmoe.cli import main
from smartmoe.planner.choice import choose
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.placement import Placement
from smartmoe.planner.plan import make_plan
from smartmoe.planner.simulate import Workload, simulate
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
    assert len({(len(plan.next_ranks), plan.loan is None, *plan.relay_order()) for plan in plans}) == 1
    steps = 2 * len(plans[0].next_ranks) - 1
    assert Counter(plans[0].relay_order()) == dict.fromkeys(range(len(plans[0].chunks)), steps)


def test_the_cost_model_picks_the_lever_that_the_case_needs():
    speed, fast, slow = Speed(1e-4, 2e-5), Link(1e-5, 1e12, 1e12), Link(1e-4, 5e7, 1e10)
    even, skewed = Workload(4096, 512, 1024, 16, 4), Workload(16384, 256, 512, 16, 1, skew=3)
    assert simulate(even, 4, 4, fast, speed).choice.merged
    overlapped = simulate(even, 4, 1, slow, speed)
    assert overlapped.choice.chunks > 1 and not overlapped.choice.kept.any() and not overlapped.choice.hierarchical
    assert overlapped.experts_alone < overlapped.smartmoe < overlapped.blocking
    assert simulate(even, 4, 2, slow, speed).choice.hierarchical
    assert simulate(skewed, 4, 1, slow, speed).choice.imbalance < 1.2


def test_the_simulator_labels_its_figures_and_refuses_nonsense(capsys):
    shape = "simulate --tokens 64 --d-model 64 --d-hidden 64 --experts 16 --ranks 4 16".split()
    assert main(shape) == 0
    assert "Predictions" in capsys.readouterr().out
    assert main([*shape, "--json"]) == 0
    assert [row["ranks"] for row in json.loads(capsys.readouterr().out)["predictions"]] == [4, 16]
    for mistake, message in ("--top-k 17", "top-k must be"), ("--ranks 100000", "2 to 1024 ranks"):
        assert main(shape + mistake.split()) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main([*shape, "--tflops", "0"])
