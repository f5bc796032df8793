"""The report as plain data: what `--json` prints, and the tables show."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from smartmoe.report.causes import Cause, advice, causes
from smartmoe.report.figures import Figures, Part
from smartmoe.report.intervals import Intervals
from smartmoe.report.outlook import Outlook
from smartmoe.report.runs import Run
from smartmoe.report.timeline import Timeline

Row = dict[str, Any]
MS = 1e6


def summarise(runs: Sequence[Run]) -> dict[str, list[Row]]:
    """Lists of flat rows. Each row's `run` is a position in `runs`."""
    summary: dict[str, list[Row]] = {}
    for index, run in enumerate(runs):
        for key, rows in _rows(run).items():
            summary.setdefault(key, []).extend({"run": index} | row for row in rows)
    return summary


def _rows(run: Run) -> dict[str, list[Row]]:
    totals = {line.name: total for line, total in zip(run.lines, run.totals)}
    parts = [_part(run, part) for part in run.parts]
    found, loads = causes(run), _loads(totals)
    whole = {"name": run.name, "slowest": _slowest(totals), "kernel_ms": _kernel_ms(run.lines)}
    whole["compute_ms"] = sum(total.compute for total in run.totals) / MS
    return {
        "runs": [whole | _times(run.totals)],
        "steps": [_step(run.step)] if run.step else [],
        "devices": [_device(line, totals[line.name]) | {"load": loads.get(line.name)} for line in run.lines],
        "layers": [row for row in parts if "layer" in row],
        "other": [row for row in parts if "layer" not in row],
        "causes": [_cause(cause) for cause in found],
        "advice": [_cause(cause) for cause in advice(run, found)],
        "notes": [{"note": note} for note in dict.fromkeys(note for line in run.lines for note in line.trace.notes)],
    }


def _step(step: Outlook) -> Row:
    counts = {"steps": step.steps, "micro_batches": step.micro_batches, "interleaved": step.interleaved}
    times = "compute", "exposed", "hiding_saves", "interleave_saves"
    return counts | {"step_ms": step.time / MS} | {f"{name}_ms": getattr(step, name) / MS for name in times}


def _cause(cause: Cause) -> Row:
    return {"cause": cause.kind, "exposed_ms": cause.cost / MS, "finding": cause.finding, "advice": cause.advice}


def _loads(figures: Mapping[str, Figures]) -> dict[str, float]:
    """The tokens that each device's experts served, over the mean."""
    total = sum(each.slots for each in figures.values())
    known = total > 0 and len(figures) > 1
    return {name: each.slots * len(figures) / total for name, each in figures.items() if known}


def _kernel_ms(lines: Sequence[Timeline]) -> float | None:
    """The durations of all kernels, added up as other tools do."""
    tables = [table for line in lines if line.device is not None for table in (line.comm, line.compute)]
    return sum(int((table["end"] - table["start"]).sum()) for table in tables) / MS if tables else None


def _times(figures: Collection[Figures], over: int = 1) -> Row:
    comm, exposed = sum(each.comm for each in figures), sum(each.exposed for each in figures)
    return {
        "comm_ms": comm / over / MS,
        "hidden_ms": (comm - exposed) / over / MS,
        "exposed_ms": exposed / over / MS,
        "overlap": (comm - exposed) / comm if comm else None,
    }


def _slowest(figures: Mapping[str, Figures]) -> str | None:
    """The device that the others wait for."""
    return max(figures, key=lambda name: figures[name].compute) if len(figures) > 1 else None


def _device(line: Timeline, total: Figures) -> Row:
    active = Intervals.of(np.r_[line.comm, line.compute])
    return (
        {"name": line.name, "rank": line.rank, "gpu": line.device, "file": str(line.file)}
        | _times([total])
        | {"compute_ms": total.compute / MS, "kernel_ms": _kernel_ms([line])}
        | {"trace_ms": int(active.end[-1] - active.start[0]) / MS}
    )


def _part(run: Run, part: Part) -> Row:
    """Times are those of the mean device, summed over the calls."""
    figures = run.parts[part]
    times = {"calls": max(each.calls for each in figures.values())} | _times(figures.values(), over=len(figures))
    if part.layer is None:
        return {"name": part.name} | times
    chunks = max(each.chunks for each in figures.values())
    which = {"layer": part.layer, "module": run.modules.get(part.layer), "pass": part.name, "chunks": chunks}
    return which | times | {"slowest": _slowest(figures), "load": max(_loads(figures).values(), default=None)}
