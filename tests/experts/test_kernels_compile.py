"""Every kernel compiles for A100, H100 and B200, through Triton's own launcher. That needs no GPU."""

import os
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from batches import as_on_a_gpu

triton = pytest.importorskip("triton")
sys.path.append(str(Path(__file__).parents[2] / "profiling"))

import ledger  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from smartmoe.experts import gpu  # noqa: E402
from smartmoe.experts.kernels import choice, gemm, launch  # noqa: E402
from smartmoe.experts.kernels.samples import Samples  # noqa: E402

CPU = torch.device("cpu")
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}
EVERYTHING = os.environ.get("SMARTMOE_TEST_ALL_TILES")  # takes minutes
KERNELS = [(each, module) for each in choice.OPERATIONS for module in each.modules if module != "grouped_mm"]
SPILLED = 64  # bytes of stack that a thread may use
START = launch.start
pytestmark = pytest.mark.filterwarnings("error:TRITON_")


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Returns a stand-in for `launch.start` that compiles for a capability, and checks the result."""

    def for_capability(capability):
        target, seen = GPUTarget("cuda", capability, 32), {}
        driver = SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)

        def start(program, grid, reads, writes, **values):
            built = []
            START({(1,): lambda **given: built.append(program.warmup(grid=(1,), **given))}, 1, reads, writes, **values)
            (kernel,) = built
            if kernel.hash not in seen:
                seen[kernel.hash] = kernel
                check(kernel, capability, tmp_path / "kernel.cubin")

        return start, seen

    return for_capability


def check(kernel, capability, cubin):
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    print(kernel.name, re.search(r"REG:\d+ STACK:\d+", usage)[0], kernel.metadata.shared)
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= SPILLED, kernel.name
    assert kernel.metadata.shared <= SHARED_MEMORY[capability]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(("operation", "module"), KERNELS, ids=lambda value: getattr(value, "name", value))
def test_the_trials_compile(operation, module, capability, compiler, monkeypatch):
    start, seen = compiler(capability)
    monkeypatch.setattr(launch, "start", start)
    with as_on_a_gpu(triton=True):
        kernel = operation.kernels(CPU)[module]
    for dtype in choice.DTYPES if EVERYTHING else [torch.bfloat16]:
        for arguments in islice(kernel.trials(Samples(CPU, dtype)), None if EVERYTHING else 1):
            if kernel.fits(*arguments):
                kernel.run(*arguments)
    assert seen


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("tile", gemm.TILES if EVERYTHING else gemm.TILES[:1], ids=str)
@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_weight_grad"])
def test_gemms_use_tensor_cores_and_pipelined_loads(name, tile, capability, compiler, monkeypatch):
    start, seen = compiler(capability)
    monkeypatch.setattr(launch, "start", start)
    monkeypatch.setattr(gemm, "TILES", [tile])
    kernel = getattr(gemm, name)
    kernel.run(*next(kernel.trials(Samples(CPU, torch.bfloat16))))
    (compiled,) = seen.values()
    assert {80: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}[capability] in compiled.asm["ptx"]
    assert "cp.async" in compiled.asm["ptx"]
    assert not re.search(r"tt\.load.*tensor<\d+x\d+x", compiled.asm["ttgir"]), "an operand is not pipelined"


@pytest.mark.parametrize(("height", "width"), [(320, gpu.BIAS_COLUMNS), (77, 35)], ids=["a bias", "odd widths"])
def test_narrow_gradients_do_not_spill(height, width, compiler, monkeypatch):
    start, seen = compiler(80)
    monkeypatch.setattr(launch, "start", start)
    slots = (samples := Samples(CPU, torch.bfloat16)).slots(150, 2)
    gemm.grouped_weight_grad.run(samples.normal(len(slots), height), samples.normal(len(slots), width), slots, 1)
    assert seen


@pytest.mark.parametrize("capability", SHARED_MEMORY if EVERYTHING else [90])
def test_a_real_layer_compiles_once_for_any_number_of_tokens(capability, compiler, monkeypatch):
    start, seen = compiler(capability)
    monkeypatch.setattr(ledger.Ledger, "add_program", lambda _, *args, **values: start(*args, **values))
    with as_on_a_gpu():
        ledger.count_layer(ledger.QWEN, 8, 2)
        first = len(seen)
        ledger.count_layer(ledger.replace(ledger.QWEN, tokens=7001), 8, 2)
    assert len(seen) == first
    for kernel in seen.values():
        if kernel.name.endswith(("permute_rows", "pack_rows", "activate_rows", "activate_rows_backward")):
            assert "global.v4" in kernel.asm["ptx"], f"{kernel.name} does not move 16 bytes at a time"
    assert any("__assertfail" in kernel.asm["ptx"] for kernel in seen.values()), "a bad id would pass unnoticed"


@pytest.mark.parametrize("capability", SHARED_MEMORY if EVERYTHING else [90])
def test_real_routers_compile_once_for_any_number_of_tokens(capability, compiler, monkeypatch):
    start, seen = compiler(capability)
    monkeypatch.setattr(ledger.Ledger, "add_program", lambda _, *args, **values: start(*args, **values))
    with as_on_a_gpu():
        for tokens in 64, 1:
            ledger.count_gate(ledger.replace(ledger.QWEN, tokens=tokens), True)
            ledger.count_gate(
                ledger.replace(ledger.DEEPSEEK, tokens=tokens), True, score="sigmoid", groups=8, top_groups=4
            )
    assert len(seen) == 4
