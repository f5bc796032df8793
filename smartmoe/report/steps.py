"""Finds the steps and micro-batches in a trace of a loop that marks neither.

A micro-batch is a run of forwards and the backwards that follow them. A step ends with the optimizer. In a trace
without one, a step is a call of `interleave`, or begins where the gradients have been cleared, or is one micro-batch.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from smartmoe.report.events import LAST_NS, NONE, groups
from smartmoe.report.timeline import KINDS, Timeline
from smartmoe.trace.labels import MICRO_BATCH, NO_GRADIENTS, OPTIMIZER_STEP

FORWARD, _, BACKWARD = range(len(KINDS))


class MicroBatch(NamedTuple):
    passes: np.ndarray  # positions in the timeline's passes
    start: int  # by the host's clock
    end: int
    index_in_interleave: int | None


class Step(NamedTuple):
    start: int  # by the device's clock
    end: int
    micro_batches: list[MicroBatch]

    @property
    def passes(self) -> np.ndarray:
        return np.concatenate([each.passes for each in self.micro_batches])

    @property
    def is_interleaved(self) -> bool:
        return any(each.index_in_interleave for each in self.micro_batches)


def steps_of(line: Timeline) -> list[Step]:
    batches = _micro_batches(line)
    if not batches:
        return []
    work = np.r_[line.comm, line.compute]
    launches = work["launch"][work["launch"] != NONE]
    lead_in = max(0, batches[0].start - int(launches.min(initial=LAST_NS)))  # such as the embedding, and attention
    cuts = _after_optimizer(line, batches) or _without_optimizer(line, batches, lead_in)
    firsts, times = zip((0, -LAST_NS), *cuts.items())
    edges = pairwise(_on_device(work, np.array(times), line.device is None).tolist())
    steps = [Step(start, end, batches[a:b]) for (start, end), (a, b) in zip(edges, pairwise(firsts))]
    return [step for step in steps if step.end > step.start]


def _micro_batches(line: Timeline) -> list[MicroBatch]:
    ranges = line.ranges_named(MICRO_BATCH)
    starts, ends, indices = ranges["start"].tolist(), ranges["end"].tolist(), line.trace.fact(ranges, "index").tolist()
    batches = []
    for holder, passes in groups(line.micro_batch_of_pass):
        if holder != NONE:
            batches.append(MicroBatch(passes, starts[holder], ends[holder], indices[holder]))
            continue
        layers, forward, backward = line.layers[passes], line.kinds[passes] == FORWARD, line.kinds[passes] == BACKWARD
        if backward.any():
            begins = forward[1:] & (backward & (layers == layers[backward].min()))[:-1]
        else:
            begins = layers[1:] == layers.min()
        for own in np.split(passes, 1 + np.flatnonzero(begins | (np.diff(passes) > 1))):
            batches.append(MicroBatch(own, int(line.passes["start"][own[0]]), int(line.passes["end"][own].max()), None))
    return sorted(batches, key=lambda each: each.start)


def _after_optimizer(line: Timeline, batches: list[MicroBatch]) -> dict[int, int]:
    """The times at which steps end, by the number of micro-batches so far. What follows the last is no whole step."""
    ends = np.sort(line.ranges_named(OPTIMIZER_STEP)["end"])
    begun = np.searchsorted([each.start for each in batches], ends)
    return {count: end for count, end in zip(begun.tolist(), ends.tolist()) if count}


def _without_optimizer(line: Timeline, batches: list[MicroBatch], lead_in: int) -> dict[int, int]:
    cleared = set(line.pass_of(line.ranges_named(NO_GRADIENTS)).tolist())
    trains = any(each.passes[0] in cleared for each in batches)
    cuts = {}
    for count, (last, batch) in enumerate(pairwise(batches), 1):
        plain = batch.index_in_interleave is None
        if (not trains or batch.passes[0] in cleared) if plain else batch.index_in_interleave == 0:
            cuts[count] = max(last.end, batch.start - lead_in)
    return cuts | {len(batches): LAST_NS}


def _on_device(work: np.ndarray, times: np.ndarray, on_cpu: bool) -> np.ndarray:
    """When the device had done all that was launched before each of these times. A GPU lags behind its host."""
    first, last = work["start"].min(), work["end"].max()
    if not on_cpu:
        work = work[np.argsort(work["launch"], kind="stable")]
        work = work[work["launch"] != NONE]
        times = np.r_[first, np.maximum.accumulate(work["end"])][np.searchsorted(work["launch"], times)]
    return np.clip(times, first, last)
