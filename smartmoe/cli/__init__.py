"""The `smartmoe` command line, which is also `python -m smartmoe` and `torchrun -m smartmoe`.

commands/   the options of each command, and the function that runs it
doctor/     the checks of `smartmoe doctor`
generate/   the prompts, sampling and printing of `smartmoe generate`
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from smartmoe.cli import commands
from smartmoe.text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="smartmoe", description="Expert-parallel Mixture-of-Experts for PyTorch.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name, help=command.HELP, description=command.HELP)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return args.run(args)
    except (OSError, ValueError) as error:
        print(f"smartmoe {args.command}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
