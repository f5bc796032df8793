"""The command line."""

import argparse
from pathlib import Path

from lm.model import GATES

WRAPPERS = ("grouped", "ddp", "fsdp")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(group: argparse._ArgumentGroup, name: str, default: object, meaning: str, **more: object) -> None:
        shown = "" if default is None else " (default: %(default)s)"
        group.add_argument(name, default=default, help=meaning + shown, **more)

    model = parser.add_argument_group("model")
    add(model, "--layers", 2, "transformer blocks", type=positive)
    add(model, "--width", 96, "d_model, a multiple of 32", type=positive)
    add(model, "--hidden", 192, "d_hidden of each expert", type=positive)
    add(model, "--experts", 8, "experts in each block, over all ranks", type=positive)
    add(model, "--top-k", 2, "experts for each token, unless the gate fixes it", type=positive)
    add(model, "--gate", "softmax", "how tokens choose experts", choices=list(GATES))
    add(model, "--context", 64, "bytes in a sequence", type=positive)

    training = parser.add_argument_group("training")
    add(training, "--text", None, "a UTF-8 file to learn, instead of Python's built-in help", type=Path)
    add(training, "--steps", 600, "the step to stop at", type=positive)
    add(training, "--batch", 32, "sequences in a step, over all ranks", type=positive)
    add(training, "--micro-batches", 2, "parts of a step, which hide each other's communication", type=positive)
    add(training, "--lr", 6e-3, "the peak learning rate", type=float)
    add(training, "--seed", 0, "for the weights and the batches", type=int)
    add(training, "--precision", "float32", "of the arithmetic", choices=["float32", "bfloat16", "float16"])

    ranks = parser.add_argument_group("ranks")
    add(ranks, "--wrapper", "grouped", "what reduces the gradients", choices=WRAPPERS)
    add(ranks, "--replicas", 1, "copies of each expert", type=positive)
    add(ranks, "--wire-bits", None, "round the rows that travel to 8 bits", type=int, choices=[8])

    output = parser.add_argument_group("output")
    add(output, "--checkpoint", None, "a folder to save to, and to resume from", type=Path)
    add(output, "--save-every", 100, "steps between checkpoints", type=positive)
    add(output, "--log-every", 50, "steps between printed losses", type=positive)
    add(output, "--sample", 240, "bytes to write at the end", type=int)
    add(output, "--trace", None, "a folder to record a few steps in, for `smartmoe report`", type=Path)
    return parser
