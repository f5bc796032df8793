"""The report as plain data: what `--json` prints, and the tables show."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from smartmoe.report.causes import causes
from smartmoe.report.figures import Figures, Part
from smartmoe.report.intervals import Intervals
from smartmoe.report.runs import Run
from smartmoe.report.timeline import Timeline

Row = dict[str, Any]
MS = 1e6


def summarise(runs: Sequence[Run]) -> dict[str, list[Row]]:
    """Lists of flat rows. Each row's `run` is a position in `runs`."""
    summary: dict[str, list[Row]] = {key: [] for key in ("runs", "devices", "layers", "other", "causes", "notes")}
    for index, run in enumerate(runs):
        for key, rows in _rows(run).items():
            summary[key] += [{"run": index} | row for row in rows]
    return summary


def _rows(run: Run) -> dict[str, list[Row]]:
    totals = {line.name: total for line, total in zip(run.lines, run.totals)}
    parts = [_part(part, figures) for part, figures in run.parts.items()]
    whole = {"name": run.name, "slowest": _slowest(totals), "kernel_ms": _kernel_ms(run.lines)}
    whole["compute_ms"] = sum(total.compute for total in run.totals) / MS
    return {
        "runs": [whole | _times(run.totals)],
        "devices": [_device(line, totals[line.name]) for line in run.lines],
        "layers": [row for row in parts if "layer" in row],
        "other": [row for row in parts if "layer" not in row],
        "causes": [
            {"cause": cause.kind, "exposed_ms": cause.cost / MS, "finding": cause.finding, "advice": cause.advice}
            for cause in causes(run)
        ],
        "notes": [{"note": note} for note in dict.fromkeys(note for line in run.lines for note in line.trace.notes)],
    }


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


def _part(part: Part, figures: Mapping[str, Figures]) -> Row:
    """Times are those of the mean device, summed over the calls."""
    times = {"calls": max(each.calls for each in figures.values())} | _times(figures.values(), over=len(figures))
    if part.layer is None:
        return {"name": part.name} | times
    chunks = max(each.chunks for each in figures.values())
    return {"layer": part.layer, "pass": part.name, "chunks": chunks} | times | {"slowest": _slowest(figures)}
