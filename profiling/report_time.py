"""Time `smartmoe report` on made-up traces of many kernels, in both formats, and a range that no profiler records.

    python profiling/report_time.py 100000 1000000

Each kernel comes with its launch call and a range of its own. A million of them take about 1 GB of temporary files.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

from smartmoe.trace.ranges import span

sys.path.append(str(Path(__file__).parents[1] / "tests" / "trace"))
from scenes import Rank, as_nsys  # noqa: E402

KERNEL_ARGS = {"External id": 6935929, "queued": 0, "context": 1, "registers per thread": 27, "shared memory": 0}
KERNEL_ARGS |= {"blocks per SM": 22.222221, "warps per SM": 177.77777, "grid": [2400, 1, 1], "block": [256, 1, 1]}


def as_profiled(event: dict[str, Any]) -> dict[str, Any]:
    """With the fractions and the arguments that take up most of a real file."""
    event |= {"ts": event["ts"] + 115663058431.223, "dur": event["dur"] + 0.001}
    return event | {"args": event["args"] | KERNEL_ARGS} if event["cat"] == "kernel" else event


def write_traces(kernels: int, folder: Path) -> list[Path]:
    rank, now = Rank(), 0
    while len(rank.kernels) < kernels:
        now = rank.layer(now, layer=len(rank.kernels) % 24, slots=now % 5000)
    with (folder / "trace.json").open("w") as file:
        events = (as_profiled(event) for event in rank.events() if event["cat"] != "gpu_user_annotation")
        file.write('{"traceEvents": [')
        file.writelines(json.dumps(event) + ",\n" for event in events)
        file.write('{"ph": "M"}]}')
    return [as_nsys(folder, rank), folder / "trace.json"]


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "smartmoe", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def unrecorded_range() -> None:
    with span("experts", chunk=1, slots=8):
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", type=int, nargs="+")
    for kernels in parser.parse_args().kernels:
        with tempfile.TemporaryDirectory() as folder:
            for path in write_traces(kernels, Path(folder)):
                size = f"{path.stat().st_size / 1e6:.0f} MB of {path.suffix[1:]}"
                print(f"{kernels:,} kernels in {size}: {seconds('report', str(path)):.1f} s")
    print(f"Starting Python and importing torch: {seconds('--help'):.1f} s")
    each = min(timeit.repeat(unrecorded_range, number=100_000)) / 100_000
    print(f"A range with no profiler attached: {1e6 * each:.2f} microseconds")


if __name__ == "__main__":
    main()
