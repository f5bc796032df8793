"""Every way of multiplying on a CPU gives autograd's results, in few shapes and little memory."""

from dataclasses import make_dataclass
from itertools import accumulate, product

import pytest
import torch
import torch.nn.functional as F
from batches import Batches

from smartmoe.experts import cpu_gemm, sums
from smartmoe.experts.activations import Activation, Pure
from smartmoe.experts.slots import stable_order

LARGE = {"d": 400, "h": 700, "d_out": 130}  # oneDNN's size, and one whose values are parked


@pytest.fixture(params=["MKL", "oneDNN"])
def library(request, monkeypatch):
    if request.param == "oneDNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_gemm, "mkl_holds_back", lambda: request.param == "oneDNN")


@pytest.mark.parametrize(
    "shape",
    [
        {"rows": (1,), **LARGE},
        {"rows": (3, 0, 9), **LARGE},
        {"rows": (70, 90), "gated": True, "activation": F.silu, **LARGE},
        {"rows": (100, 150, 250), **LARGE},  # the hot expert's values do not all fit where they are parked
        {"rows": (40,), "experts": 1, "among": (0,), "top_k": 1, "d": 256, "h": 1024, "biased": False},
        {"rows": (1500, 300), "d": 130, "h": 140},  # an expert has several runs
        {"rows": (1500, 30), "d": 130, "h": 140, "dtype": torch.bfloat16},
        {"rows": (5,), "among": (4,)},
        {"rows": (3, 70), "transposed": True, **LARGE},
        {"rows": (1500, 300), "d": 130, "h": 140, "transposed": True},
    ],
    ids=str,
)
def test_equals_autograd(library, shape):
    Batches(**shape).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [{}, {"biased": False, "d_out": 32}, {"gated": True}, {"activation": Pure(F.elu)}])
def test_16_bits_are_widened_a_few_rows_at_a_time(monkeypatch, dtype, shape):
    monkeypatch.setattr(sums, "STRIP", 100)
    Batches(rows=(70, 300), dtype=dtype, **shape).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("strided", [False, True])
def test_16_bit_rows_are_summed_in_float32_and_their_scores_are_not_rounded(dtype, strided):
    """In 16 bits, 4096 + 1 is 4096, and the score below is 1."""
    rows, index = torch.ones(4097, 40, dtype=dtype), torch.full((4097,), 2)
    rows[0] = 4096
    rows = rows[:, ::2] if strided else rows
    for total in sums.sum_rows(4, index, rows), sums.add_rows(torch.zeros(4, rows.shape[1]), index, rows):
        assert total.T.tolist() == [[0, 0, 8192, 0]] * rows.shape[1]
    row, score = torch.full((1, 8), 2 - torch.finfo(dtype).eps, dtype=dtype), 1 + torch.finfo(dtype).eps * 0.4
    assert sums.sum_rows(1, index[:1] * 0, row, torch.tensor([score])).tolist() == [[2] * 8]


@pytest.mark.parametrize("function", [torch.tanh, lambda pre: pre])
def test_activations_that_keep_or_return_their_argument(function):
    Batches(activation=Pure(function), dtype=torch.float64).check()


def test_an_unhashable_activation_runs_as_written():
    assert Activation.of(make_dataclass("Clamp", [], namespace={"__call__": torch.relu})(), gated=False) is None


def test_frozen_weights():
    batches = Batches(d=400, h=700)
    for wanted in product([False, True], repeat=4):
        batches.check(wanted=wanted)


def test_an_expert_with_bad_weights_spoils_only_its_own_rows(library):
    batches = Batches(rows=(40,), **LARGE)
    batches.weights[0][1] = torch.nan
    y, x_grad, _, *grads = batches.run()
    spared = (batches.inputs[0][1] != 1).all(1)
    assert torch.equal(y.isfinite().all(1), spared) and torch.equal(x_grad.isfinite().all(1), spared)
    assert all(grad[[0, 2, 3]].isfinite().all() for grad in grads)


def test_onednn_meets_few_shapes():
    sizes = {rows: cpu_gemm.OneDnn().padded(rows) for rows in range(1, 1025)}
    assert len(set(sizes.values())) < 64
    assert all(rows <= size <= max(rows + 7, 1.125 * rows) for rows, size in sizes.items())


def test_the_values_take_no_memory_beside_the_weight_gradients(library):
    batches = Batches((60, 68), experts=1, top_k=1, d=256, h=2048, d_out=256, among=(0,))
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        batches.run()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    gradients, values = sum(weight.nbytes for weight in batches.weights), 128 * 2048 * 4
    assert gradients < max(accumulate(size for _, size in changes)) < gradients + values


@pytest.mark.parametrize("bound", [1, 256, 257, 1 << 15, (1 << 15) + 1])
def test_stable_order(bound):
    keys = torch.cat([torch.randint(bound, (500,)), torch.tensor([bound - 1, 0] * 3)])
    assert torch.equal(stable_order(keys, bound), keys.argsort(stable=True))
