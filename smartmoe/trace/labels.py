"""How a range's name and facts are spelled in a trace, such as `start dispatch chunk=2 bytes=4096`."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

DOMAIN = "smartmoe"
PREFIX = f"{DOMAIN}: "  # the PyTorch profiler has no domains

PASSES = ("forward", "backward")
COUNT_EXCHANGE = "count exchange"
START, WAIT, IN_FLIGHT = "start", "wait for", "in flight"  # the stages of a transfer
MODULE, RECOMPUTE = "module", "recompute"  # round a forward
MICRO_BATCH, PAUSED = "micro batch", "paused"  # of `interleave`
# Marks, which are ranges with nothing inside:
OPTIMIZER_STEP, NO_GRADIENTS, CPU, THREADS_MISSED = "optimizer step", "no gradients yet", "cpu", "threads missed"
OVERLAP_OFF = "overlap off"

ALL_THREADS_ADVICE = (
    "The profiler records only the thread that started it, and smartmoe.interleave runs micro-batches in other "
    "threads. Use smartmoe.record, or pass torch.profiler.profile the argument "
    "experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)."
)

_MODULE_NAME = f"{MODULE} name="
_LABEL = re.compile(rf"(?:({START}|{WAIT}|{IN_FLIGHT}) )?([a-z][a-z ]{{0,60}})((?: [a-z]+=-?\d{{1,18}})*)", re.ASCII)


class Label(NamedTuple):
    stage: str  # empty unless the range is part of a transfer
    name: str
    facts: Mapping[str, int]
    module: str = ""


NO_LABEL = Label("", "", {})


def spell(name: str, facts: Mapping[str, int]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in facts.items())])


def spell_module(name: str) -> str:
    """Escaped as in a URL, since the PyTorch profiler garbles quotes, backslashes and control characters."""
    return _MODULE_NAME + quote(name, errors="backslashreplace")


def parse(text: str) -> Label:
    if text.startswith(_MODULE_NAME):
        return Label("", MODULE, {}, unquote(text.removeprefix(_MODULE_NAME)))
    found = _LABEL.fullmatch(text)
    if not found:
        return NO_LABEL
    facts = (fact.split("=") for fact in found[3].split())
    return Label(found[1] or "", found[2], {key: int(value) for key, value in facts})
