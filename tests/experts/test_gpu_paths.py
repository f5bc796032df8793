"""The plain-torch paths that a GPU takes, run here on CPU and meta tensors."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from batches import Batches, Launches, as_on_a_gpu, count_launches

from smartmoe.experts import reserved_sms as reserving
from smartmoe.experts.activations import Pure
from smartmoe.experts.kernels.grouped_mm import takes_weight
from smartmoe.experts.reserved_sms import EXCHANGE_SMS, reserved_sms, sms_reserved_for_exchange
from smartmoe.transport.wire import wire_format

V100, A100, H100, B200 = (7, 0), (8, 0), (9, 0), (10, 0)


@pytest.fixture(autouse=True)
def garbage_is_nan():
    torch._C._set_deterministic_algorithms(True)  # fills uninitialised memory; the public call imports inductor
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize(("capability", "dtype"), [(V100, torch.float64), (A100, torch.half), (H100, torch.bfloat16)])
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"rows": (30,), "gated": True, "activation": F.silu, "biased": False, "d_out": 32},
        {"rows": (1, 0, 7), "among": (2,)},
        {"among": (4,)},
        {"d": 7, "h": 9},
        {"transposed": True},
        {"activation": Pure(lambda pre: pre.double().tanh())},  # widens its input, as some do under CUDA's autocast
    ],
    ids=str,
)
def test_equals_autograd(capability, dtype, counted, case):
    with as_on_a_gpu(capability):
        batches = Batches(dtype=dtype, counted=counted, **case)
        batches.check()
        batches.check(keep=False)


@pytest.mark.parametrize("rows", [(30,), (9, 30)])
def test_frozen_weights(rows):
    with as_on_a_gpu(H100):
        batches = Batches(rows, dtype=torch.bfloat16)
        for wanted in product([False, True], repeat=4):
            batches.check(wanted=wanted)


@pytest.mark.parametrize(
    ("capability", "case", "gemm"),
    [
        (H100, {}, "_grouped_mm"),
        (H100, {"d": 7, "d_out": 7}, "mm"),
        (H100, {"dtype": torch.float16}, "mm"),
        (A100, {}, "mm"),
        (A100, {"counted": False}, "mm"),
        (A100, {"counted": False, "may_wait": False}, "bmm"),
    ],
)
def test_grouped_mm_is_used_only_where_it_has_a_kernel(capability, case, gemm):
    batches = Batches(**{"dtype": torch.bfloat16} | case)
    with as_on_a_gpu(capability), Launches() as launches:
        batches.run(keep=False)
    assert {name for name in +launches.counts if name.endswith("mm")} == {gemm}


@pytest.mark.parametrize("counted", [False, True])
def test_a_b200s_idle_experts_get_zero_gradients(counted, monkeypatch):
    real = F.grouped_mm

    def as_on_a_b200(left, right, offs):
        idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        out = real(left, right, offs=offs)
        return out.masked_fill_(idle[:, None, None], torch.nan) if out.ndim == 3 else out

    monkeypatch.setattr(F, "grouped_mm", as_on_a_b200)
    with as_on_a_gpu(B200), Launches() as launches:
        Batches(dtype=torch.bfloat16, counted=counted).check()
    assert launches.counts["_grouped_mm"] == 12
    with as_on_a_gpu(H100), pytest.warns(match="grouped_mm.grouped_weight_grad.* differs"):
        Batches(dtype=torch.bfloat16, counted=counted).check()


def test_a_grouped_mm_that_cannot_run_gives_one_warning(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("cutlass cannot run")

    monkeypatch.setattr(F, "grouped_mm", refuse)
    with as_on_a_gpu(B200), pytest.warns(match="cutlass cannot run") as caught:
        Batches(dtype=torch.bfloat16).check()
    assert len(caught) == 1


def as_borrowed(weights):
    wire = wire_format(*((tuple(weight.shape[1:]), weight.dtype) for weight in weights))
    return wire.unpack(wire.pack(*weights))


@pytest.mark.parametrize("lay_out", [as_borrowed, lambda weights: [w.mT.contiguous().mT for w in weights]])
def test_borrowed_and_transposed_weights_take_grouped_mm(lay_out):
    batches = Batches(dtype=torch.bfloat16)
    batches.weights = lay_out(batches.weights)
    with as_on_a_gpu(H100):
        x, choices, scores, _ = batches.inputs[0]
        slots, weight = batches.slots(choices, scores), batches.weights[0].mT
        assert takes_weight(x, weight, slots) and not takes_weight(x[:, ::2], weight[:, ::2], slots)
        batches.check()


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_padding_is_no_anomaly():
    with as_on_a_gpu(), torch.autograd.detect_anomaly():
        Batches(activation=Pure(torch.tanh)).check()


@pytest.mark.parametrize("capability", [None, A100, H100])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_token_spoils_no_other_and_no_expert_that_it_did_not_choose(capability, bad):
    dtype = torch.bfloat16 if capability else torch.float32
    batches = Batches(rows=(21, 9), d=128, h=128, dtype=dtype, counted=not capability)
    x, choices, _, grad = batches.inputs[0]
    x[[0, -1]], grad[[0, -1]], choices[[0, -1]] = bad, bad, torch.tensor([1, 4])  # padding repeats these rows
    with as_on_a_gpu(capability) if capability else nullcontext():
        results, (decoded,) = batches.run(), batches.run(keep=False)
    for per_token in decoded, *results[:3]:
        assert (~per_token.isfinite().all(1)).nonzero().flatten().tolist() == [0, 20]
    assert all(grad[[0, 3]].isfinite().all() and not grad[2].any() for grad in results[3:])


def test_an_expert_that_no_row_chose_spoils_none():
    batches = Batches(counted=False, may_wait=False)
    want = batches.run(keep=False)
    batches.weights[0][2] = torch.inf
    with as_on_a_gpu():
        torch.testing.assert_close(batches.run(keep=False), want)


def test_a_grouped_step_has_no_host_sync_and_its_launches_do_not_grow_with_the_experts():
    with as_on_a_gpu(H100):
        few, many = (count_launches(experts, torch.bfloat16) for experts in (2, 200))
    assert few == many and few["_grouped_mm"] == 8


def test_nor_does_bounded_decoding_without_grouped_mm():
    with as_on_a_gpu(V100):
        few, many = (
            count_launches(experts, torch.float16, tokens=64, training=False, token_bound=64) for experts in (2, 200)
        )
    assert few == many


def test_a_host_sync_would_be_noticed():
    with as_on_a_gpu(V100), pytest.raises(NotImplementedError, match="meta tensor"):
        count_launches(2, torch.float16)


@pytest.mark.parametrize(("sms", "reserved"), [(132, EXCHANGE_SMS), (16, 4)])
def test_sms_are_reserved_on_a_gpu_and_given_back(sms, reserved, monkeypatch):
    monkeypatch.setattr(reserving, "all_sms", lambda device: sms)
    with sms_reserved_for_exchange(torch.device("cpu")):
        assert reserved_sms() == 0
    with pytest.raises(KeyError), sms_reserved_for_exchange(torch.device("cuda")):
        assert reserved_sms() == reserved
        raise KeyError
    assert reserved_sms() == 0
    first, second = (sms_reserved_for_exchange(torch.device("cuda")) for _ in range(2))  # as on two threads
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert reserved_sms() == reserved
    second.__exit__(None, None, None)
    assert reserved_sms() == 0
