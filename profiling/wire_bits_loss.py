"""Train examples/train_lm.py on two ranks with and without 8-bit rows, and print both held-out losses.

Any options, such as `--steps 100`, go to the example.
"""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_lm.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

if __name__ == "__main__":
    for name, options in {"unrounded rows": [], "8-bit rows": ["--wire-bits=8"]}.items():
        output = subprocess.check_output([*TORCHRUN, EXAMPLE, "--sample=0", *options, *sys.argv[1:]], text=True)
        print(f"{name}: {re.search(r'held-out loss .*', output)[0]}")
