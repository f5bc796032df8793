"""Read the Chrome trace that the PyTorch profiler (Kineto) writes."""

import json
import re
from array import array
from collections import defaultdict
from decimal import Decimal
from itertools import count
from typing import Any

import numpy as np

from smartmoe.report.events import (
    EVENT,
    NONE,
    USUAL_DEFAULT_STREAM,
    NotATrace,
    Trace,
    TraceError,
    finished,
    groups,
    launched_by,
)
from smartmoe.trace.labels import OPTIMIZER_STEP, PREFIX

KERNELS = {"kernel", "Kernel"}  # the capitalised categories are those of torch 1.x
CALLS = {"cuda_runtime", "cuda_driver", "Runtime"}
HOST = {"cpu_op", "user_annotation", "Operator"}
# Arithmetic has a namespace, such as aten. Autograd's nodes and our operators can hold a wait, so do not count.
OPERATOR = re.compile(r"(?!_?c10d|autograd::|torch::|profiler::|fsdp::|FSDP::|smartmoe::)\w+::\w+$")
LAST_US = 2**52
SIGNATURE = re.compile(r'"traceEvents"|"deviceProperties"|"distributedInfo"|"ph"\s*:\s*"[A-Za-z]"')


class _Collector:
    """Takes each event as the parser finishes it, so that the file is never held as a tree of dicts."""

    def __init__(self) -> None:
        self.names: dict[str, int] = defaultdict(count().__next__)
        self.ids: dict[object, int] = defaultdict(count().__next__)  # a pid or tid can be text
        self.kernels, self.calls, self.ranges, self.operators, self.collectives = (array("q") for _ in range(5))
        self.optimizer_steps = array("q")
        self.torch_runs_nccl = False

    def take(self, event: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in event:
            return event
        category = event.get("cat")
        if event["ph"] != "X":
            return None
        if category in KERNELS:
            args = event.get("args") or {}
            device, stream = args.get("device", event["pid"]), args.get("stream", event["tid"])
            self._add(self.kernels, event, event["name"], self.number(device), self.number(stream))
        elif category in CALLS:
            self._add(self.calls, event, event["name"])
        elif category in HOST:
            self._take_host(event, event["name"])
        return None

    def _take_host(self, event: dict[str, Any], name: str) -> None:
        if name.startswith(PREFIX):
            self._add(self.ranges, event, name.removeprefix(PREFIX))
        elif name.startswith("Optimizer.step#"):
            self._add(self.optimizer_steps, event, OPTIMIZER_STEP)
        elif name.startswith("gloo:"):
            self._add(self.collectives, event, name)
        elif OPERATOR.match(name):
            self._add(self.operators, event, "operators")
        elif name.startswith(("nccl:", "record_param_comms")):
            self.torch_runs_nccl = True

    def number(self, value: int | Decimal | str) -> int:
        """An id. Old traces spell a stream as `stream 7`, and tools that rewrite traces as `7.0`."""
        if isinstance(value, int):
            return value
        if isinstance(value, Decimal):
            return int(float(value))
        digits = value.rpartition(" ")[2]
        return int(digits) if digits.isdecimal() else self.ids[value]

    def _add(self, table: array, event: dict[str, Any], name: str, device: int = NONE, stream: int = NONE) -> None:
        start, duration = event["ts"], event.get("dur", -1)
        if not (abs(start) < LAST_US and abs(duration) < LAST_US):
            return
        process, thread = self.number(event["pid"]), self.ids[event["pid"], event["tid"]]
        correlation = self.number((event.get("args") or {}).get("correlation", NONE))
        start, end = int(start * 1000), int((start + duration) * 1000)
        table.extend((start, end, self.names[name], process, thread, device, stream, correlation))


def read(text: str) -> Trace:
    try:
        return _parse(text)
    except TraceError as error:
        raise (TraceError if SIGNATURE.search(text) else NotATrace)(str(error)) from error


def _parse(text: str) -> Trace:
    found = _Collector()
    try:
        # Decimal keeps the nanoseconds of a time since 1970. Some releases leave control characters in names.
        top = json.loads(text, object_hook=found.take, parse_float=Decimal, strict=False)
        rank = top.get("distributedInfo", {}).get("rank") if isinstance(top, dict) else None
        rank = None if rank is None else found.number(rank)
    except json.JSONDecodeError as error:
        raise TraceError(f"the JSON is truncated or damaged at line {error.lineno} ({error.msg})") from error
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise TraceError(f"an event is not as the PyTorch profiler writes it ({error!r})") from error
    if not ("traceEvents" in top if isinstance(top, dict) else top and None in top):  # `take` turns events into None
        raise TraceError("this JSON has no traceEvents, so it is not a PyTorch profiler trace")
    if found.ranges:  # other programs have no ranges, and are known by that
        found.ranges += found.optimizer_steps
    tables = found.kernels, found.calls, found.ranges, found.operators, found.collectives
    kernels, calls, ranges, operators, collectives = (finished(np.frombuffer(table, EVENT)) for table in tables)
    trace = Trace(
        [str(name) for name in found.names], launched_by(kernels, calls), calls, ranges, operators, collectives
    )
    trace.rank = rank
    _guess_streams(trace, all_non_blocking=found.torch_runs_nccl or len(ranges) > 0)
    return trace


def _guess_streams(trace: Trace, all_non_blocking: bool) -> None:
    """The format has no stream flags. Torch's streams and ours are non-blocking; another library's may not be."""
    for process, own in groups(trace.kernels["process"]):
        for stream in np.unique(trace.kernels["stream"][own]).tolist():
            if stream in (0, USUAL_DEFAULT_STREAM):
                trace.streams[process, stream] = "default"
            elif not all_non_blocking:
                trace.streams[process, stream] = "blocking"
