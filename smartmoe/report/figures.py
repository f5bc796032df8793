"""The figures of one timeline: in total, for each layer's passes, and for the communication outside them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smartmoe.report.events import NONE, groups
from smartmoe.report.intervals import Intervals
from smartmoe.report.timeline import KINDS, Timeline
from smartmoe.trace.labels import CPU, START

SHORTEST_CPU_READING = 50_000_000  # ns; Linux counts idle time in ticks of 10 ms


class Part(NamedTuple):
    layer: int | None
    name: str  # the kind of a layer's pass, or else the name of a kernel or collective

    def order(self) -> tuple[bool, int, int, str]:
        return self.layer is None, self.layer or 0, 0 if self.layer is None else KINDS.index(self.name), self.name


@dataclass
class Figures:
    """Times are in ns."""

    comm: int
    exposed: int
    compute: int
    calls: int = 0
    chunks: int = 0  # the most in one call
    slots: int = 0  # pairs of a token and an expert that the device computed
    sent: int = 0  # bytes


def chunks_by_pass(line: Timeline) -> np.ndarray:
    """The highest chunk number of each pass's combines. Hierarchical dispatch sends a chunk twice, so a count errs."""
    combines = line.ranges_where(lambda label: (label.stage, label.name) == (START, "combine"))
    chunks = np.zeros(len(line.passes) + 1, int)  # the last is for transfers outside any pass
    np.maximum.at(chunks, line.pass_of(combines), line.trace.fact(combines, "chunk") + 1)
    chunks[NONE] = 0
    return chunks


def in_total(line: Timeline) -> Figures:
    slots = int(line.trace.fact(line.ranges, "slots").sum())
    return Figures(Intervals.of(line.comm).length, line.exposed(line.comm), line.computing.length, slots=slots)


class Cores(NamedTuple):
    queued: float  # the share of the time in which the rank's threads were ready to run, but had no core
    idle: float  # the share of the time in which its mean core had nothing to do


def cores_of(line: Timeline) -> Cores | None:
    """None if the trace has no readings of the CPU clocks, or covers too few of their ticks."""
    marks = line.ranges_named(CPU)
    if not len(marks) or (elapsed := int(marks["start"][-1] - marks["start"][0])) < SHORTEST_CPU_READING:
        return None
    running, queued, idle = (line.trace.fact(marks, key) for key in ("running", "queued", "idle"))
    order = np.argsort(marks["thread"], kind="stable")
    ran, waited = np.diff(running[order]), np.diff(queued[order])
    same_thread = (np.diff(marks["thread"][order]) == 0) & (ran >= 0) & (waited >= 0)
    ran, waited = ran[same_thread].sum(), waited[same_thread].sum()
    return Cores(float(waited / max(1, ran + waited)), float(np.clip((idle[-1] - idle[0]) / elapsed, 0, 1)))


def by_part(line: Timeline) -> dict[Part, Figures]:
    return _of_layers(line) | _outside_layers(line)


def _of_layers(line: Timeline) -> dict[Part, Figures]:
    trace = line.trace
    part_of_pass = np.r_[len(KINDS) * line.layers + line.kinds, NONE]
    chunks = chunks_by_pass(line)
    slots = trace.fact(line.ranges, "slots")
    sent = trace.fact(line.ranges, "bytes") * trace.labelled(line.ranges, lambda label: label.stage == START)
    passes, comm, compute, ranges = (
        defaultdict(lambda: np.zeros(0, int), groups(part_of_pass[which]))
        for which in (
            np.arange(len(line.passes)),
            line.comm_pass,
            line.pass_of(line.compute),
            line.pass_of(line.ranges),
        )
    )
    return {
        Part(part // len(KINDS), KINDS[part % len(KINDS)]): Figures(
            comm=Intervals.of(line.comm[comm[part]]).length,
            exposed=line.exposed(line.unpaused(line.comm[comm[part]])),
            compute=Intervals.of(line.compute[compute[part]]).length,
            calls=len(calls),
            chunks=int(chunks[calls].max()),
            slots=int(slots[ranges[part]].sum()),
            sent=int(sent[ranges[part]].sum()),
        )
        for part, calls in passes.items()
    }


def _outside_layers(line: Timeline) -> dict[Part, Figures]:
    outside = line.comm[line.comm_pass == NONE]
    kinds = defaultdict(list)
    for name, own in groups(outside["name"]):
        label = line.trace.labels[name]
        kinds[label.name if label.stage else short_name(line.trace.names[name])].append(outside[own])
    joined = {kind: np.concatenate(events) for kind, events in kinds.items()}
    return {
        Part(None, kind): Figures(Intervals.of(comm).length, line.exposed(comm), compute=0, calls=_calls(line, comm))
        for kind, comm in joined.items()
    }


def _calls(line: Timeline, comm: np.ndarray) -> int:
    return int(line.trace.labelled(comm, lambda label: label.stage in ("", START)).sum())


def short_name(kernel: str) -> str:
    """A kernel's name without its signature, and without NCCL's algorithm, protocol and type."""
    return (
        re.split(r"[(<]|_(?:RING|TREE|NVLS|COLLNET|PAT|Sum)(?:_|$)", kernel.removeprefix("void "))[0][:60] or "unnamed"
    )
