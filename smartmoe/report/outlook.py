"""A job's typical step: how long it takes, and how much shorter more overlap could make it."""

from collections.abc import Sequence
from statistics import mean, median, median_low
from typing import NamedTuple

import numpy as np

from smartmoe.report.events import NONE, groups
from smartmoe.report.intervals import Intervals
from smartmoe.report.steps import Step, steps_of
from smartmoe.report.timeline import Timeline

MOST_STEPS = 9  # the medians are over the last ones, which are past the warm-up


class Outlook(NamedTuple):
    steps: int
    micro_batches: int
    interleaved: bool
    # Times in ns:
    time: float
    compute: float
    exposed: float
    hiding_saves: float
    interleave_saves: float


class _Times(NamedTuple):
    """Of one device in one step."""

    time: int
    compute: int
    exposed: int
    outside: int  # exposed outside the layers
    wire: int  # in which the layers communicate
    by_pass: list[int]  # exposed while tokens travel


def outlook(lines: Sequence[Timeline], spare: float) -> Outlook | None:
    """No saving is larger than the `spare` share of a step."""
    found = [(line, steps) for line in lines if (steps := steps_of(line))]
    if not found:
        return None
    count = min(len(steps) for _, steps in found)
    last = found[0][1][-min(count, MOST_STEPS) :]
    tables = [_times(line, steps[-len(last) :]) for line, steps in found]
    micro_batches = median_low(len(step.micro_batches) for step in last)
    interleaved = any(step.is_interleaved for step in last)
    time, compute, exposed, saves, in_layers = map(median, zip(*map(_of_step, zip(*tables))))
    # The first forward and the last backward have nothing beside them. A lone micro-batch would be cut in two.
    interleave_saves = 0 if interleaved else in_layers * (1 - 1 / max(2, micro_batches))
    saves, interleave_saves = min(saves, spare * time), min(interleave_saves, spare * time)
    return Outlook(count, micro_batches, interleaved, time, compute, exposed, saves, interleave_saves)


def _times(line: Timeline, steps: list[Step]) -> list[_Times]:
    in_steps = np.isin(line.comm_pass, np.concatenate([step.passes for step in steps]))
    wanted = line.unpaused(line.comm[line.carries_tokens & in_steps])
    by_pass = {own_pass: line.exposed(wanted[own]) for own_pass, own in groups(line.pass_of(wanted))}
    talking, wire = Intervals.of(line.comm), Intervals.of(line.comm[line.comm_pass != NONE])
    exposed = talking.without(line.computing)
    sets = line.computing, exposed, exposed.without(wire), wire
    return [
        _Times(
            step.end - step.start,
            *(int(each.covers(np.array([step.start]), np.array([step.end]))[0]) for each in sets),  # type: ignore
            by_pass=[by_pass.get(each, 0) for each in step.passes.tolist()],
        )
        for step in steps
    ]


def _of_step(devices: Sequence[_Times]) -> tuple[float, ...]:
    """A device that waits longer than another in the same pass is waiting for that one, which no overlap hides."""
    time, compute, exposed = map(mean, zip(*((each.time, each.compute, each.exposed) for each in devices)))
    if len({len(each.by_pass) for each in devices}) == 1:
        in_layers = sum(map(min, zip(*(each.by_pass for each in devices))))
    else:
        in_layers = min(sum(each.by_pass) for each in devices)
    outside, wire = min(each.outside for each in devices), min(each.wire for each in devices)
    in_layers = max(0, min(in_layers, time - outside - wire))  # the link cannot be busier than always
    return time, compute, exposed, in_layers + outside, in_layers
