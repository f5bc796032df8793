"""`smartmoe report`: read a job's traces, and print what they show."""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console

from smartmoe.report import runs, summary, tables
from smartmoe.text import printable

HELP = "Say how long a job's step takes, how much of its communication is hidden, and what to do next."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces",
        nargs="+",
        type=Path,
        metavar="TRACE",
        help="a PyTorch profiler trace or Nsight Systems export (plain or gzipped), an .nsys-rep, or a folder of them",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument(
        "--fail-under", type=share, metavar="SHARE", help="exit with 3 if a device hides less, such as 0.6 or 60%%"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the timeline (.png, .svg or .pdf)")
    parser.add_argument("--window", type=float, nargs=2, metavar=("FROM", "TO"), help="the ms to draw")
    parser.add_argument("--comm-kernels", metavar="REGEX", help="kernels that communicate, besides NCCL's")


def share(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a share: write one from 0 to 1, or from 0% to 100%")
    return value


def run(args: argparse.Namespace) -> int:
    _check_picture(args)
    with Console(stderr=True).status("Reading the traces"):
        loaded = runs.load(args.traces, args.comm_kernels)
        report = summary.summarise(loaded)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        tables.show(report, Console())
    if args.plot:
        from smartmoe.report.plot import draw

        draw(loaded, args.plot, args.window)
    worst = min(report["devices"], key=lambda device: device["overlap"])
    if args.fail_under is not None and worst["overlap"] < args.fail_under:
        message = f"{worst['name']} hides {worst['overlap']:.2%} of its communication, under {args.fail_under:.2%}"
        print(f"smartmoe report: {printable(message)}", file=sys.stderr)
        return 3
    return 0


def _check_picture(args: argparse.Namespace) -> None:
    """Refuse before the traces are read, which can take a while."""
    if args.window and not (args.plot and 0 <= args.window[0] < args.window[1] < 1e9):
        raise ValueError("--window needs --plot, and two times in ms with 0 <= FROM < TO")
    if args.plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install 'smartmoe[plot]'")
