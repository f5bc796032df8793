"""The GPU path keeps to its budget of launches and bytes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

BUDGET = {(1, 1): (24, 10), (8, 1): (45, 9), (8, 2): (80, 10), (8, 8): (170, 12)}  # by ranks and chunks
GEMM_GIGABYTES = {(1, 1): 6.1, (8, 1): 2.9, (8, 2): 3.5, (8, 8): 5.3}  # worked out on paper


@pytest.fixture(scope="module")
def rows():
    printed = subprocess.check_output([sys.executable, Path(__file__).parents[2] / "profiling/ledger.py", "--json"])
    return {
        (row["layer"], row["ranks"], row["chunks"]): (row["launches"], row["gigabytes"]) for row in json.loads(printed)
    }


@pytest.mark.parametrize("layout", BUDGET, ids=str)
def test_a_training_step(rows, layout):
    launches, gigabytes = rows[("smartmoe", *layout)]
    assert 13 < launches <= BUDGET[layout][0]
    assert GEMM_GIGABYTES[layout] + 2 < gigabytes <= BUDGET[layout][1]


@pytest.mark.parametrize("model", ["", ", Mixtral"])
def test_one_rank_does_less_than_the_plain_layer(rows, model):
    assert all(ours < plain for ours, plain in zip(rows[f"smartmoe{model}", 1, 1], rows[f"plain{model}", 1, 1]))


def test_decoding(rows):
    assert rows["smartmoe, decoding", 1, 1][0] <= 8 and rows["smartmoe, decoding", 8, 1][0] <= 20


@pytest.mark.parametrize(("model", "input_gigabytes"), [("", 0.034), (", DeepSeek-V3", 0.118)])
def test_the_gate(rows, model, input_gigabytes):
    launches, gigabytes = rows[f"TopKGate{model}", 1, 1]
    assert launches <= 17 and 3 * input_gigabytes < gigabytes < 5 * input_gigabytes
    assert rows[f"TopKGate{model}, decoding", 1, 1][0] == 2
