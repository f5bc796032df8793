"""`smartmoe convert`: rewrite a checkpoint as one safetensors folder."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from smartmoe.cli.commands.generate import add_model_arguments, need_transformers
from smartmoe.text import printable

HELP = "Write a model as one safetensors folder that loads on any number of ranks."


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("folder", type=Path, help="a new or an empty folder")


def run(args: Namespace) -> int:
    need_transformers()
    from smartmoe.models.converting import convert

    if os.environ.get("RANK", "0") == "0":  # one process is enough, however it was launched
        convert(args.model, args.folder, args.dtype, args.vocab_file, args.merge_file)
        print(f"wrote {printable(str(args.folder))}")
    return 0
