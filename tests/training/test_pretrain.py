"""The pre-training example prints the same figures in every layout, resumed or not."""

import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from ranks import PATIENCE, on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))
import pretrain  # noqa: E402

TINY = "--width=32 --experts=4 --context=8 --batch=8 --microbatches=2"


def printed(*runs):
    with redirect_stdout(io.StringIO()) as output:
        for arguments in runs:
            pretrain.train(pretrain.parse(f"{TINY} {arguments}".split()), torch.device("cpu"))
    return output.getvalue()


def figures(output):
    rows = re.findall(r"^step +(\d+)  loss (\S+)  balance (\S+)  norm (\S+)$", output, re.MULTILINE)
    return torch.tensor([list(map(float, row)) for row in rows])


def test_a_run_that_resumes_in_other_layouts_equals_one_process(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1", "pretrain.py"]
    alone = subprocess.check_output([*command, *TINY.split(), "--steps=6"], cwd=EXAMPLES, timeout=90 * PATIENCE)
    expected = figures(alone.decode())
    assert len(expected) == 6 and expected[-1, 1] < expected[0, 1]
    layouts = "--pipeline=2 --tensor=2", "--pipeline=2 --schedule=zero-bubble", "--tensor=2 --schedule=gpipe"
    runs = [f"{layout} --steps={2 * turn} --checkpoint={tmp_path}" for turn, layout in enumerate(layouts, 1)]
    output = on_ranks(4, printed, *runs, fresh=True, seconds=120)[0]
    torch.testing.assert_close(figures(output), expected, atol=3e-4, rtol=0)


def test_a_layout_that_does_not_fit_is_refused():
    with pytest.raises(SystemExit, match="--experts must be a multiple of 3, not 8"):
        pretrain.check_layout(pretrain.parse(["--pipeline=2"]), 6)
