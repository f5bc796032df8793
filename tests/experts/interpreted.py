"""The kernels under Triton's interpreter, which must be on before Triton is imported: test_kernels.py runs this file.

The interpreter cannot multiply bfloat16, so Triton's GEMMs run in float16.
"""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from batches import Batches, as_on_a_gpu, count_launches
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.experts import ops
from smartmoe.experts.activations import KNOWN, Pure
from smartmoe.experts.kernels import activation, choice, gemm, launch, rows, sorting
from smartmoe.experts.kernels.samples import Samples
from smartmoe.experts.kernels.verify import disagreement, tensors_in
from smartmoe.experts.routing import Rule
from smartmoe.experts.slots import Slots
from smartmoe.gates import TopKGate, router
from smartmoe.transport.wire import wire_format

CPU, A100, H100 = torch.device("cpu"), (8, 0), (9, 0)
pytestmark = pytest.mark.filterwarnings("error:smartmoe cannot use its kernel")
KERNELS = [
    (operation, module) for operation in choice.OPERATIONS for module in operation.modules if module != "grouped_mm"
]


@pytest.fixture
def trusted(monkeypatch):
    """Without the checks at first use, which other tests cover."""
    monkeypatch.setattr(choice, "disagreement", lambda *_: None)


@pytest.fixture
def started(monkeypatch):
    """The name and grid of each program that is started. None may change a tensor that it only claims to read."""
    real, programs = launch.start, []

    def start(program, grid, reads, writes, **values):
        assert all(tensor.data_ptr() or not tensor.numel() for tensor in tensors_in(list(reads.values())))
        written = {tensor.untyped_storage().data_ptr() for tensor in writes.values() if tensor is not None}
        kept = [
            (t, t.clone()) for t in tensors_in(list(reads.values())) if t.untyped_storage().data_ptr() not in written
        ]
        real(program, grid, reads, writes, **values)
        for tensor, before in kept:
            torch.testing.assert_close(tensor, before, rtol=0, atol=0, equal_nan=True)
        programs.append((program.fn.__name__, grid(values)[0] if callable(grid) else grid))

    monkeypatch.setattr(launch, "start", start)
    return programs


@pytest.mark.parametrize(("operation", "module"), KERNELS, ids=lambda value: getattr(value, "name", value))
def test_each_kernel_equals_its_reference(operation, module, started):
    with as_on_a_gpu(triton=True):
        kernel = operation.kernels(CPU)[module]
        assert disagreement(kernel, operation.reference, CPU, torch.float16) is None
        assert started, "no trial fits"
        for dtype in [torch.float32] if module == "gemm" else [torch.float32, torch.bfloat16]:
            assert disagreement(kernel, operation.reference, CPU, dtype, 1) is None


@pytest.mark.parametrize("tile", [gemm.Tile(16, 16, 16, 4, 2), *gemm.TILES[1:]], ids=str)
def test_every_tile_multiplies_alike(tile, monkeypatch):
    """The smallest makes more rows of tiles than one band holds."""
    monkeypatch.setattr(gemm, "TILES", [tile])
    samples = Samples(CPU, torch.float16)
    monkeypatch.setattr(gemm, "ODD_TILE", tile)
    slots = samples.slots(120, 2)
    left, right, weight = samples.normal(len(slots), 150), samples.normal(len(slots), 20), samples.normal(5, 20, 40)
    for name, arguments in ("grouped_gemm", (right, weight, slots)), ("grouped_weight_grad", (left, right, slots, 1)):
        got, want = getattr(gemm, name).run(*arguments), getattr(ops, name).reference(*arguments)
        torch.testing.assert_close(got, want, atol=0.02, rtol=2e-3)


@pytest.mark.parametrize(
    ("capability", "case"),
    [
        (A100, {"activation": F.silu, "gated": True, "biased": False, "dtype": torch.float16}),
        (A100, {"activation": F.gelu, "counted": False}),
        (A100, {"activation": torch.nn.GELU("tanh"), "among": (2,), "rows": (20,), "dtype": torch.float16}),
        (A100, {"activation": F.relu, "experts": 1, "among": (0, 1), "top_k": 1}),
        (A100, {"activation": Pure(torch.tanh), "gated": True, "dtype": torch.float16, "rows": (9, 4)}),
        (H100, {"activation": F.silu, "gated": True, "dtype": torch.bfloat16, "d": 16, "h": 24, "d_out": 8}),
        (H100, {"counted": False, "rows": (30,), "dtype": torch.bfloat16, "d": 16, "h": 24, "d_out": 8}),
    ],
    ids=str,
)
def test_experts_made_of_kernels_equal_autograd(capability, case, trusted, started):
    with as_on_a_gpu(capability, triton=True):
        Batches(**{"rows": (5, 0, 22), "d": 19, "h": 35, "d_out": 7} | case).check()
    assert {"place_runs", "permute_rows", "unpermute_rows"} <= dict(started).keys()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_token_spoils_no_other(bad, trusted):
    batches = Batches(rows=(21, 9), dtype=torch.float16, counted=False)
    x, choices, _, grad = batches.inputs[0]
    x[[0, -1]], grad[[0, -1]], choices[[0, -1]] = bad, bad, torch.tensor([1, 4])
    wire, row = wire_format(((128,), torch.float16), bits=8), torch.ones(1, 128)
    row[0, 70] = bad
    with as_on_a_gpu(triton=True):
        results, (arrived,) = batches.run(), wire.unpack(wire.pack(row))
    for per_token in results[:3]:
        assert (~per_token.isfinite().all(1)).nonzero().flatten().tolist() == [0, 20]
    assert all(grad[[0, 3]].isfinite().all() and not grad[2].any() for grad in results[3:])
    assert (arrived[0, :64] == 1).all() and not arrived[0, 64:].isfinite().any()


def test_a_sort_of_many_runs_and_bins(monkeypatch):
    monkeypatch.setattr(sorting, "SHORTEST_RUN", 128)
    keys, scores, table = torch.randint(700, (333, 3)), torch.randn(333, 3), torch.randperm(700).clamp(max=600)
    with as_on_a_gpu():
        got, want = (run(keys, scores, table, 600, None) for run in (sorting.sort_by_expert.run, ops.sort_by_expert))
    assert all(
        map(torch.equal, tensors_in(got), (each.to(g.dtype) for each, g in zip(tensors_in(want), tensors_in(got))))
    )


def permute_with(run):
    """Permutes twice, with `run` as the kernel."""
    samples = Samples(CPU, torch.float16)
    slots, x = samples.slots(9, 2), samples.normal(9, 16)
    with mock.patch.object(rows, "permute", rows.permute._replace(run=run)), as_on_a_gpu(triton=True):
        for _ in range(2):
            ops.permute(x, slots, out := samples.normal(len(slots), 16), None, None)
            assert torch.equal(out, x[slots.rows])
        return choice.describe(CPU)


def test_a_kernel_is_checked_once_and_then_runs(started):
    assert "but not" not in permute_with(rows.permute.run)
    assert len(started) == 2 + 2


def test_a_wrong_kernel_gives_one_warning_and_the_reference_runs():
    real = rows.permute.run
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "but not `rows.permute`" in permute_with(lambda x, *others: real(1.01 * x, *others))
    assert ["differs from the reference" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("width", [16, 272], ids=["for the user's shape", "for the trial"])
def test_so_does_one_that_does_not_compile(width):
    real = rows.permute.run

    def run(x, *others):
        if x.shape[1] == width:
            launch.start(rows.permute_rows, 1, {}, {"out": x})
        real(x, *others)

    with pytest.warns(match="rows.permute.*TypeError") as caught:
        permute_with(run)
    assert len(caught) == 1


def test_a_graph_capture_waits_for_no_check(started, monkeypatch):
    monkeypatch.setattr(choice, "is_capturing", lambda tensor: True)
    permute_with(rows.permute.run)
    assert not started


@pytest.mark.parametrize("name", KNOWN)
def test_first_use_checks_the_activation_that_is_used(name):
    real = activation.activate.run

    def run(pre, bias, slots, function):
        return real(pre, bias, slots, function) + (function.name == name)

    faulty = mock.patch.object(activation, "activate", activation.activate._replace(run=run))
    with faulty, as_on_a_gpu(triton=True), pytest.warns(match="activation.activate.*differs") as caught:
        for arguments in activation.activate.trials(Samples(CPU, torch.float32)):
            torch.testing.assert_close(ops.activate(*arguments), ops.activate.reference(*arguments))
    assert len(caught) == 1


def test_and_8_bit_rows_after_plain_ones():
    real, x = rows.pack.run, torch.randn(3, 64)

    def run(parts, slots, columns, scales):
        real(parts if scales is None else [-parts[0], *parts[1:]], slots, columns, scales)

    with mock.patch.object(rows, "pack", rows.pack._replace(run=run)), as_on_a_gpu(triton=True):
        wire_format(((64,), torch.float16)).pack(x)
        with pytest.warns(match="rows.pack.*differs"):
            wire = wire_format(((64,), torch.float32), bits=8)
            torch.testing.assert_close(wire.unpack(wire.pack(x))[0], x, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_weight_grad"])
def test_each_kind_of_tile_has_a_trial(name):
    kernel = getattr(gemm, name)
    assert {kernel.variant(*each) for each in kernel.trials(Samples(CPU, torch.float16))} == {"few", "odd", "large"}


def test_the_float32_gemm_is_checked_and_tf32_is_no_fault(started, monkeypatch):
    real = torch.mm

    def in_tf32(left, right, out):
        return real(*((each.view(torch.int32) & -(1 << 13)).view(torch.float32) for each in (left, right)), out=out)

    monkeypatch.setattr(torch, "mm", in_tf32)
    with as_on_a_gpu(triton=True):
        Batches(rows=(5,), counted=False).check(keep=False)
    assert [name for name, _ in started].count("multiply") == 2 + 2


def test_a_capture_of_fewer_tokens_than_were_run_before_keeps_its_kernels(trusted, started, monkeypatch):
    with as_on_a_gpu(triton=True):
        Batches(rows=(70,), dtype=torch.float16).run(keep=False)
        before = [name for name, _ in started]
        monkeypatch.setattr(choice, "is_capturing", lambda tensor: True)
        Batches(rows=(2,), dtype=torch.float16).run(keep=False)
    assert [name for name, _ in started] == before * 2


def test_results_of_asynchronous_collectives_are_read_through(trusted, started):
    """Tensor parallelism hands them to a layer, and they have no address of their own."""
    layer = RoutedExperts(StackedMLP(3, 16, 16), world_size=1)
    x, scores, grad = torch.randn(5, 16, requires_grad=True), torch.rand(5, 2, requires_grad=True), torch.randn(5, 16)
    ids = torch.randint(3, (5, 2))

    def step(wrap):
        inputs = [wrap(each.detach()).requires_grad_() for each in (x, scores)]
        y = layer(inputs[0], wrap(ids), inputs[1])
        return y, *torch.autograd.grad(y, [*inputs, *layer.parameters()], wrap(grad))

    with as_on_a_gpu(triton=True):
        assert all(map(torch.equal, step(AsyncCollectiveTensor), step(torch.clone)))
    assert started


def test_gemms_leave_sms_to_the_exchange(monkeypatch, trusted, started):
    monkeypatch.setattr(gemm, "all_sms", lambda device: 19)
    monkeypatch.setattr(gemm, "reserved_sms", lambda: 16)
    with as_on_a_gpu(triton=True):
        Batches(rows=(25,), dtype=torch.float16).check()
    assert {grid for name, grid in started if name.startswith("multiply")} == {3}


def test_the_autotuner_runs_for_shapes_and_only_where_it_may(monkeypatch):
    programs = []
    monkeypatch.setattr(gemm, "require_tiles_to_agree", lambda *_: None)
    monkeypatch.setattr(launch, "start", lambda program, *_, **values: programs.append(program))

    def is_tuned(tokens, width=4096):
        values, weight = torch.empty(tokens, 4096, device="meta"), torch.empty(2, 4096, width, device="meta")
        gemm.grouped_gemm.run(values.half(), weight.half(), Slots(*[values[:, 0]] * 3, tokens, 1, 2, [tokens, 0]))
        return programs[-1] is gemm.TUNED[gemm.multiply]

    assert not is_tuned(8) and not is_tuned(100) and is_tuned(4096) and is_tuned(100)
    assert gemm.TUNED[gemm.multiply].keys == ["terms", "width", "w_in"]
    with mock.patch.object(gemm, "is_capturing", return_value=True):
        assert is_tuned(4096) and not is_tuned(4096, width=2048)
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert not is_tuned(4096)


@pytest.mark.parametrize("program", [gemm.multiply, gemm.multiply_transposed], ids=["rows", "weights"])
def test_a_wrong_tile_never_reaches_the_autotuner(program, monkeypatch):
    check, real = gemm.require_tiles_to_agree.__wrapped__, launch.start
    check(program, CPU, torch.float16)

    def start(program, grid, reads, writes, **values):
        real(program, grid, reads, writes, **values)
        writes["out"] *= 1.01 if values["COLUMNS"] == 256 else 1

    monkeypatch.setattr(launch, "start", start)
    with pytest.raises(launch.LaunchError, match="COLUMNS=256.* gives other results"):
        check(program, CPU, torch.float16)


def far_apart(tensor):
    """Its last two rows start past element 2^31, on a stride that 32 bits hold. Untouched pages are free."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim < 2 or not tensor.is_floating_point():
        return tensor
    stride = ((1 << 31) // (len(tensor) - 2) + 4096) // 16 * 16
    rows = tensor.new_empty(len(tensor), stride)[:, : tensor[0].numel()]
    return rows.unflatten(1, tensor.shape[1:]).copy_(tensor)


@pytest.mark.parametrize("name", ["permute", "unpermute", "activate", "grouped_gemm", "grouped_weight_grad"])
def test_offsets_past_two_to_the_31(name):
    operation = getattr(ops, name)
    with as_on_a_gpu(triton=True):
        kernel = operation.kernels(CPU)[operation.modules[-1]]
    near, far = (next(kernel.trials(Samples(CPU, torch.float16))) for _ in range(2))
    try:
        far = [far_apart(each) if getattr(each, "itemsize", 0) == 2 else each for each in far]
    except RuntimeError:
        pytest.skip("this machine does not lend 50 GB of address space")
    if name == "permute":  # its two outputs share one stride
        near, far = ([*each[:3], None, None] for each in (near, far))
    for got, want in zip(*(tensors_in([kernel.run(*each), each]) for each in (far, near))):
        assert torch.equal(got, want)


def test_launches_do_not_grow_with_the_experts(monkeypatch):
    monkeypatch.setattr(launch, "start", lambda *arguments, **values: torch.zeros(1, device="meta"))
    with as_on_a_gpu(triton=True):
        few, many = (count_launches(experts, torch.float16) for experts in (2, 200))
    assert few == many


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"z_weight": 0.1, "gate_bias": True},
        {"score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "bias_rate": 0.1},
        {"balance_weight": 0, "normalize": False},
    ],
    ids=str,
)
def test_a_gate_made_of_kernels_keeps_float32_precision(options, dtype, trusted, started, monkeypatch):
    monkeypatch.setattr(router, "_wide_product", lambda left, right: left.float() @ right.float())
    torch.manual_seed(0)
    gate, x, upstream = TopKGate(24, 20, 1, 3, **options).to(dtype), torch.randn(70, 24).to(dtype), torch.randn(70, 3)

    def train(gate, x):
        ids, scores = gate(x.requires_grad_())
        loss = gate.get_loss() if gate.has_loss else scores.new_zeros(())
        ((scores * upstream).sum() + 30 * loss).backward()
        gate.update_bias()
        return [ids, scores, loss, *gate.buffers()], [x.grad, *(weight.grad for weight in gate.parameters())]

    want, want_grads = train(copy.deepcopy(gate).double(), x.double())
    with as_on_a_gpu(triton=True):
        got, grads = train(gate, x)
        with torch.no_grad():
            assert gate.eval()(x[:0])[0].shape == (0, 3) and gate(x[:2])[1].dtype == torch.float32
    assert [name for name, _ in started] == ["route_rows", "route_rows_backward", "route_rows"]
    torch.testing.assert_close(got, want, check_dtype=False, rtol=2e-6, atol=1e-7)
    for grad, exact in zip(grads, want_grads):  # only the result itself is rounded
        rounding = max(torch.finfo(dtype).eps / 2, 1e-6)
        torch.testing.assert_close(grad.double(), exact, rtol=rounding, atol=2e-5 * exact.abs().max().item())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [Rule(4, False, True, 1, 1, 1, True, 1, 1), Rule(4, True, True, 1, 3, 2, True, 1, 1)])
def test_the_router_picks_distinct_experts_whatever_the_logits(rule, trusted):
    logits, bias, is_bad = torch.randn(8, 9), torch.zeros(9), torch.arange(8)[:, None] < 5
    logits[:4], logits[4, 2] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])[:, None], torch.nan
    bias[2:] = -torch.inf
    with as_on_a_gpu(triton=True):
        ids, scores, sums, load = router.route(logits, bias, is_bad, rule)
    assert all(len(set(row) & set(range(9))) == 4 for row in ids.tolist())
    assert scores[5:].isfinite().all() and sums.isfinite().all() and load[-1] == 3 * 4
