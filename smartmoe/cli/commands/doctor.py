"""`smartmoe doctor`: check a machine before a job runs on it."""

import argparse
import os
from datetime import timedelta

from smartmoe.cli.doctor.examine import examine, show
from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.launch import launched

HELP = "Check this installation. Under torchrun, also check every pair of ranks, the link and a layer."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="check the CPU and gloo, even where there are GPUs")
    parser.add_argument(
        "--timeout", type=int, default=120, metavar="SECONDS", help="how long to wait for a rank (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= 86400:
        raise ValueError(f"--timeout must be between 1 and 86400 seconds, not {args.timeout}")
    try:
        with launched(timedelta(seconds=args.timeout), args.cpu) as device:
            return 0 if examine(device) else 1
    except (RuntimeError, ValueError) as error:  # the ranks may be out of step, so each speaks for itself
        show(Finding(f"rank {os.environ.get('RANK', 0)}", f"{type(error).__name__}: {error}", Level.FAULT))
        return 1
