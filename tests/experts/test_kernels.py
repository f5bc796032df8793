"""Runs interpreted.py, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_under_the_interpreter():
    pytest.importorskip("triton")
    pytest_on = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("interpreted.py")]
    done = subprocess.run(pytest_on, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
