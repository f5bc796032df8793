"""One GPU's work, or one CPU rank's, split into communication and compute."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from smartmoe.report.events import NONE, NoCommunication, Trace, TraceError, groups, no_events
from smartmoe.report.intervals import Intervals, Nesting
from smartmoe.trace import labels
from smartmoe.trace.labels import IN_FLIGHT, MICRO_BATCH, PASSES, PAUSED, RECOMPUTE, Label

COMM_KERNELS = r"^(void |_Z\d+)?(nccl|rccl|msccl)"
COPY_KERNEL = re.compile(r"__amd_rocclr_(copy|fill)")  # ROCm's copies and memsets, which count as neither
HOST_SYNC = re.compile(r"(cuda|cu|hip)((Stream|Device|Event|Ctx)Synchronize|Memcpy(DtoH|WithStream)?|Free)(_|$)")
POINT_TO_POINT = re.compile(r"gloo:(send|recv)")
ARITHMETIC = "gate", "experts", "own tokens", "shadows", "shared experts", "weight gradients"  # names of ranges
KINDS = PASSES[0], RECOMPUTE, PASSES[1]  # of pass


@dataclass
class Timeline:
    trace: Trace
    file: Path
    process: int
    device: int | None  # None for the CPU
    comm: np.ndarray
    compute: np.ndarray
    ranges: np.ndarray  # smartmoe's, properly nested on each thread
    name: str = ""

    @cached_property
    def rank(self) -> int | None:
        rank = int(self.trace.fact(self.passes, "rank", NONE).max(initial=NONE))
        return self.trace.rank if rank == NONE else rank

    @cached_property
    def computing(self) -> Intervals:
        return Intervals.of(self.compute)

    def exposed(self, comm: np.ndarray) -> int:
        """The time in which any of these transfers runs and no compute does."""
        busy = Intervals.of(comm)
        return busy.length - int(self.computing.covers(busy.start, busy.end).sum())

    def unpaused(self, events: np.ndarray) -> np.ndarray:
        """The pieces of the events in which their own micro-batch had the turn. A GPU knows no turns."""
        pauses = self.ranges_named(PAUSED)
        if self.device is not None or not len(pauses):
            return events
        pieces = [no_events()]
        for thread, own in groups(events["thread"]):
            pieces.append(Intervals.of(pauses[pauses["thread"] == thread]).cut_out_of(events[own]))
        return np.concatenate(pieces)

    def ranges_where(self, test: Callable[[Label], bool]) -> np.ndarray:
        return self.ranges[self.trace.labelled(self.ranges, test)]

    def ranges_named(self, *names: str) -> np.ndarray:
        found = self.ranges_where(lambda label: label.name in names)
        return found[np.argsort(found["start"], kind="stable")]

    @cached_property
    def passes(self) -> np.ndarray:
        """One range for each time that a layer ran forward or backward, in order."""
        return self.ranges_named(*PASSES)

    @cached_property
    def layers(self) -> np.ndarray:
        """The number of each pass's layer."""
        return np.abs(self.trace.fact(self.passes, "layer"))

    @cached_property
    def kinds(self) -> np.ndarray:
        """Each pass's position in `KINDS`."""
        recomputed = Nesting(self.ranges_named(RECOMPUTE)).innermost(self.passes) != NONE
        return np.where(self.trace.labelled(self.passes, lambda label: label.name == PASSES[1]), 2, recomputed)

    @cached_property
    def micro_batch_of_pass(self) -> np.ndarray:
        """For each pass, a position among the ranges of interleaved micro-batches, or NONE."""
        return Nesting(self.ranges_named(MICRO_BATCH)).innermost(self.passes)

    @cached_property
    def modules(self) -> dict[int, str]:
        """The layers' names, by number. A module's range opens just before its forward, on the same thread."""
        modules = self.ranges_named(labels.MODULE)
        holders = Nesting(modules).innermost(self.passes)
        pairs = zip(self.layers[holders != NONE].tolist(), modules["name"][holders[holders != NONE]].tolist())
        return {layer: self.trace.labels[name].module for layer, name in pairs}

    @cached_property
    def _nested_passes(self) -> Nesting:
        return Nesting(self.passes)

    @cached_property
    def _nested_ranges(self) -> Nesting:
        return Nesting(self.ranges)

    def pass_of(self, events: np.ndarray) -> np.ndarray:
        """The pass that launched each event, or NONE. A kernel can run long after its range has closed."""
        return self._nested_passes.innermost(events)

    @cached_property
    def comm_pass(self) -> np.ndarray:
        return self.pass_of(self.comm)

    @cached_property
    def carries_tokens(self) -> np.ndarray:
        """Which transfers take the link's bandwidth. Counts, and a decoding step with no dispatch, take its latency."""
        dispatches = self.comm_pass[self.launched_in(self.comm, lambda label: label.name == "dispatch")]
        in_pipeline = np.isin(self.comm_pass, dispatches[dispatches != NONE])
        return in_pipeline & ~self.launched_in(self.comm, is_count_exchange)

    def range_of(self, events: np.ndarray) -> np.ndarray:
        """The innermost range that launched each event, as an index into the trace's names, or NONE."""
        return np.r_[self.ranges["name"], NONE][self._nested_ranges.innermost(events)]

    def launched_in(self, events: np.ndarray, test: Callable[[Label], bool]) -> np.ndarray:
        return np.array([*map(test, self.trace.labels), False])[self.range_of(events)]

    @cached_property
    def syncs(self) -> np.ndarray:
        """The calls in which a thread that feeds this GPU waited for it."""
        syncs = self.trace.calls[self.trace.named(self.trace.calls, HOST_SYNC)]
        return _on_host(syncs[np.isin(syncs["thread"], np.r_[self.comm["thread"], self.compute["thread"]])])


def timelines(trace: Trace, file: Path, comm_kernels: re.Pattern[str]) -> list[Timeline]:
    """A timeline for each device that communicates. Devices are never pooled: one would seem to hide another's."""
    if trace.labelled(trace.ranges, lambda label: label.name == labels.THREADS_MISSED).any():
        raise TraceError(f"{file}: the micro-batches are missing. {labels.ALL_THREADS_ADVICE}")
    found = list(_on_gpus(trace, file, comm_kernels) if len(trace.kernels) else _on_cpus(trace, file))
    if found:
        return found
    if len(trace.kernels):
        why = f"none of its {len(trace.kernels):,} kernels is NCCL's; name others with --comm-kernels"
    elif len(trace.ranges):
        why = "smartmoe's layers ran on one rank, or on GPUs whose kernels were not traced"
    else:
        why = "it has no GPU kernel, no gloo call and no smartmoe range"
    raise NoCommunication(" ".join([f"no communication in this trace: {why}.", *trace.notes]))


def _on_gpus(trace: Trace, file: Path, comm_kernels: re.Pattern[str]) -> Iterator[Timeline]:
    communicates, copies = trace.named(trace.kernels, comm_kernels), trace.named(trace.kernels, COPY_KERNEL)
    for process, of_process in groups(trace.kernels["process"]):
        for device, of_device in groups(trace.kernels["device"][of_process]):
            own = of_process[of_device]
            comm, compute = trace.kernels[own[communicates[own]]], trace.kernels[own[~(communicates | copies)[own]]]
            if Intervals.of(comm).length:
                ranges = trace.ranges[np.isin(trace.ranges["thread"], trace.kernels["thread"][own])]
                yield Timeline(trace, file, process, device, comm, compute, _nested(trace, _on_host(ranges)))


def _on_cpus(trace: Trace, file: Path) -> Iterator[Timeline]:
    """Transfers in flight and gloo's collectives stand in for NCCL kernels, and operators for the others."""
    flights = trace.ranges[trace.labelled(trace.ranges, _is_flight)]
    for process in np.union1d(flights["process"], trace.collectives["process"]).tolist():
        ranges, operators, collectives = (
            _on_host(events[events["process"] == process])
            for events in (trace.ranges, trace.operators, trace.collectives)
        )
        line = Timeline(trace, file, process, None, no_events(), no_events(), _nested(trace, ranges))
        helpers = _gloo_threads(operators, collectives)
        if len(line.passes):  # other threads post our messages, or load data
            helpers = np.setdiff1d(np.r_[operators["thread"], collectives["thread"]], ranges["thread"]).tolist()
        operators = operators[~np.isin(operators["thread"], helpers) & ~line.launched_in(operators, _is_transfer)]
        # Our own sends and receives are in `ranges`, without the time for which a receive was posted early.
        ours = line.launched_in(collectives, _is_transfer) | (line.pass_of(collectives) != NONE)
        ours = trace.named(collectives, POINT_TO_POINT) & (ours | np.isin(collectives["thread"], helpers))
        waits = line.unpaused(line.ranges_where(_is_transfer))
        line.comm = np.r_[waits, ranges[trace.labelled(ranges, _is_flight)], collectives[~ours]]
        line.compute = np.r_[line.unpaused(operators), _spent_in_work(line, collectives[~ours])]
        if trace.named(collectives[~ours], POINT_TO_POINT).any():
            trace.notes.append("Gloo's send and recv end when the program waits for them, so they may look too long.")
        if Intervals.of(line.comm).length:
            yield line


def is_count_exchange(label: Label) -> bool:
    return label.name in (labels.COUNT_EXCHANGE, "counts")


def _is_transfer(label: Label) -> bool:
    return bool(label.stage)


def _is_flight(label: Label) -> bool:
    return label.stage == IN_FLIGHT


def _on_host(events: np.ndarray) -> np.ndarray:
    """Host work starts when it is launched."""
    events["launch"] = events["start"]
    return events


def _nested(trace: Trace, ranges: np.ndarray) -> np.ndarray:
    return ranges[~trace.labelled(ranges, _is_flight)]


def _gloo_threads(operators: np.ndarray, collectives: np.ndarray) -> list[int]:
    """The threads whose operators all run inside collectives: those are gloo's own copies."""
    inside = Nesting(collectives).innermost(operators) != NONE
    return [thread for thread, own in groups(operators["thread"]) if inside[own].all()]


def _spent_in_work(line: Timeline, collectives: np.ndarray) -> np.ndarray:
    """The stretches whose innermost range is arithmetic, or a micro-batch that cannot be waiting for a collective."""
    stretches = [no_events()]
    for thread, own in groups(line.ranges["thread"]):
        edges = np.union1d(line.ranges["start"][own], line.ranges["end"][own])
        stretch = no_events(len(edges) - 1)
        stretch["start"], stretch["end"], stretch["thread"] = edges[:-1], edges[1:], thread
        stretches.append(_on_host(stretch))
    every = np.concatenate(stretches)
    between_layers = every[line.launched_in(every, lambda label: label.name == MICRO_BATCH)]
    inside = every[line.launched_in(every, lambda label: not label.stage and label.name in ARITHMETIC)]
    return np.r_[inside, Intervals.of(collectives).cut_out_of(between_layers)]
