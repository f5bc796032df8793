"""On several ranks, a layer's launches and host syncs grow with neither its experts nor its ranks."""

from collections import Counter
from unittest import mock

import torch
from fake.rig import on_fake_gpus
from fake.timeline import Work
from watched_cases import WatchedCase, fix_costs, host_syncs

from smartmoe.experts.kernels import choice


def count(gpu, experts, capability):
    settings = {"chunks": 2, "shadow": False}
    case = WatchedCase(tokens=(60, 48, 54), experts=experts, dtype=torch.bfloat16, settings=settings)
    with mock.patch.multiple(choice, capability=lambda _: capability, unavailable=lambda _: "no Triton"):
        layer = case.layer()
        case.train(layer)
        with gpu.recording() as log:
            case.train(layer, 1)
    assert host_syncs(log) == [["forward", "count exchange", "counts"]]
    return Counter(entry.name for entry in log if isinstance(entry, Work) and entry.spans)


def count_for_few_and_many_experts(gpu):
    fix_costs()
    few, many = count(gpu, 6, (9, 0)), count(gpu, 60, (9, 0))
    assert few == many and few["_grouped_mm"]
    assert count(gpu, 60, (8, 0)).total() > count(gpu, 6, (8, 0)).total(), "the loop's launches would be noticed"
    return few


def test_launches_and_host_syncs_do_not_grow():
    two, three = (on_fake_gpus(size, count_for_few_and_many_experts)[0] for size in (2, 3))
    assert two == three
