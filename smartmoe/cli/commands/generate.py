"""`smartmoe generate`: continue prompts with a model that is spread over the ranks."""

import math
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from smartmoe.launch import launched

HELP = "Generate text with a Hugging Face model or a Megatron-DeepSpeed checkpoint, alone or under torchrun."


def within(kind: Callable[[str], float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := kind(text)) and low <= value <= high):
            raise ArgumentTypeError(f"must be at least {low}" + (f" and at most {high}" if high < math.inf else ""))
        return value

    return number


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a model's name on the Hugging Face hub, or a checkpoint's folder")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="default: the checkpoint's")
    parser.add_argument("--vocab-file", type=Path, help="a GPT-2 vocab.json; default: the one beside the checkpoint")
    parser.add_argument("--merge-file", type=Path, help="its merges.txt")


def need_transformers() -> None:
    if not find_spec("transformers"):
        raise ValueError("this command needs transformers: pip install 'smartmoe[hf]'")


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", action="append", help="may be given several times")
    source.add_argument("--prompt-file", "--prompts-file", type=Path, help="UTF-8 text, one prompt a line")
    source.add_argument("--interactive", action="store_true", help="read prompts as they are typed (the default)")
    parser.add_argument("--max-new-tokens", type=within(int, 1), default=128, help="default: %(default)s")
    parser.add_argument("--temperature", type=within(float, 0), help="0 is greedy; default: the model's")
    parser.add_argument("--top-p", type=within(float, 0, 1), help="sample from the likeliest tokens with this mass")
    parser.add_argument("--top-k", type=within(int, 0), help="sample from this many likeliest tokens; 0 is all")
    parser.add_argument("--seed", type=int, help="the same seed gives the same texts on any number of ranks")
    parser.add_argument("--num-samples", type=within(int, 1), help="texts for each prompt; also works with no prompt")
    parser.add_argument("--batch-size", type=within(int, 1), default=8, help="texts a rank works on at once")
    parser.add_argument("--chat", action=BooleanOptionalAction, help="use the chat template; default: if there is one")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def run(args: Namespace) -> int:
    need_transformers()
    from smartmoe.cli.generate.session import run_session

    with launched() as device:
        run_session(args, device)
    return 0
