"""Draw the streams of each device over time, with the exposed communication marked."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch

from smartmoe.report.events import NONE, groups
from smartmoe.report.intervals import Intervals
from smartmoe.report.runs import Run
from smartmoe.report.steps import steps_of
from smartmoe.report.summary import MS
from smartmoe.report.timeline import KINDS, Timeline
from smartmoe.text import printable
from smartmoe.trace.labels import START, WAIT

COMM_COLOURS = {"dispatch": "#e69f00", "combine": "#9467bd", "other communication": "#8c6d5a"}
COMPUTE_COLOURS = {
    "experts": "#0b62a4",
    "own tokens": "#56b4e9",
    "weight gradients": "#009e73",
    "other compute": "#a9b1b8",
}
PASS_COLOURS = dict(zip(KINDS, ("#cfe8b8", "#f5eba8", "#cdd3f2")))
EXPOSED = "#f6c9c9"
WIDTH, FONT, LETTERS = 12, 8, 165  # in inches and points, and how many letters then fit across
MICRO_BATCH_ROW = 1.2  # its height, in streams
LEGEND: dict[str, Any] = {"fontsize": 9, "columnspacing": 1, "handlelength": 1, "handletextpad": 0.4}
MOST_DEVICES, MOST_STREAMS = 4, 8  # of one run and of one device; the rest would not be legible
RESOLUTION = 4000  # gaps narrower than this share of the picture are closed, which bounds the number of bars

Window = tuple[int, int]
Lanes = dict[str, tuple[np.ndarray, np.ndarray]]
Bars = list[tuple[float, float]]  # start and length, in ms


class Bracket(NamedTuple):
    """A micro-batch as it is drawn."""

    number: int
    extent: Window
    passes: dict[int, Window]


def draw(runs: Sequence[Run], path: Path, window_ms: Sequence[float] | None = None) -> None:
    """One panel for each device, all on one scale. A window counts from a run's first event."""
    shown = [_most_exposed(run) for run in runs]
    panels = [(run, line) for run, lines in zip(runs, shown) for line in lines]
    windows = [window for lines in shown for window in _windows(lines, window_ms)]
    lanes = [_lanes(line) for _, line in panels]
    rows = [_micro_batch_rows(line, window) for (_, line), window in zip(panels, windows)]
    heights = [len(own_lanes) + MICRO_BATCH_ROW * len(own_rows) + 0.5 for own_lanes, own_rows in zip(lanes, rows)]
    figure = Figure(figsize=(WIDTH, 1.2 + 0.36 * sum(heights) + 0.25 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    longest, drawn = max(end - start for start, end in windows) / MS, {"exposed"}
    for ax, (run, line), window, own_lanes, own_rows in zip(axes, panels, windows, lanes, rows):
        drawn |= _draw_lanes(ax, line, own_lanes, window)
        drawn |= _draw_micro_batches(ax, line, own_rows, window, longest / LETTERS)
        _mark_exposed(ax, line, window, f"{run.name}, {line.name}")
    axes[-1].set(xlabel="ms", xlim=(0, longest))
    colours = PASS_COLOURS | COMPUTE_COLOURS | COMM_COLOURS | {"exposed": EXPOSED}
    keys = [Patch(color=colour, label=kind) for kind, colour in colours.items() if kind in drawn]
    legend = figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False, **LEGEND)
    legend.set_title(_layer_key(runs), prop=FontProperties(size=9))
    legend.get_title().set_parse_math(False)
    figure.savefig(path, dpi=110, format=path.suffix[1:] or "png")


def _most_exposed(run: Run) -> list[Timeline]:
    worst_first = np.argsort([-total.exposed for total in run.totals], kind="stable")
    return [run.lines[index] for index in sorted(worst_first[:MOST_DEVICES])]


def _windows(lines: list[Timeline], window_ms: Sequence[float] | None) -> list[Window]:
    """One window for all devices, unless their clocks are so far apart that their traces do not meet."""
    own = [_extent(np.r_[line.comm, line.compute]) if window_ms else _last_step(line) for line in lines]
    starts, ends = zip(*own)
    windows = [(min(starts), max(ends))] * len(own) if max(starts) < min(ends) else own
    if window_ms:
        return [(start + int(window_ms[0] * MS), start + int(window_ms[1] * MS)) for start, _ in windows]
    return windows


def _extent(events: np.ndarray) -> Window:
    return int(events["start"].min()), int(events["end"].max())


def _last_step(line: Timeline) -> Window:
    """A trace without smartmoe's layers is shown whole."""
    steps = steps_of(line)
    return (steps[-1].start, steps[-1].end) if steps else _extent(np.r_[line.comm, line.compute])


def _micro_batch_rows(line: Timeline, window: Window) -> list[list[Bracket]]:
    """The micro-batches in the window. Those that are in flight together get different rows."""
    work = np.r_[line.comm, line.compute]
    work = work[(work["end"] > window[0]) & (work["start"] < window[1])]
    extents = {own_pass: _extent(work[own]) for own_pass, own in groups(line.pass_of(work))}
    rows: list[list[Bracket]] = []
    for step in steps_of(line):
        for number, batch in enumerate(step.micro_batches):
            if passes := {each: extents[each] for each in batch.passes.tolist() if each in extents}:
                starts, ends = zip(*passes.values())
                free = [row for row in rows if row[-1].extent[1] <= min(starts)]
                if not free:
                    rows.append([])
                (free or rows[-1:])[0].append(Bracket(number, (min(starts), max(ends)), passes))
    return rows[:MOST_STREAMS]


def _draw_micro_batches(ax: Axes, line: Timeline, rows: list[list[Bracket]], window: Window, letter: float) -> set[str]:
    """Above the streams: a box for each pass, with as much of its layer's name as fits. `letter` is a width in ms."""

    def label(options: list[str], start: float, length: float, height: float) -> None:
        text = next((text for text in options if len(text) * letter <= length), "")
        ax.text(start + length / 2, height, text, ha="center", va="center", fontsize=FONT, parse_math=False)

    kinds: set[str] = set()
    for row, brackets in enumerate(rows):
        height = (row - len(rows)) * MICRO_BATCH_ROW + 0.2
        for bracket in brackets:
            for start, length in _in_ms(Intervals(*np.array(bracket.extent)[:, None]), window):
                ax.hlines(height - 0.36, start, start + length, color="#444444", lw=0.8)
                label([f"micro-batch {bracket.number}", str(bracket.number)], start, length, height - 0.62)
            own: dict[str, Bars] = defaultdict(list)
            for index, extent in bracket.passes.items():
                layer, kind = int(line.layers[index]), KINDS[line.kinds[index]]
                for start, length in _in_ms(Intervals(*np.array(extent)[:, None]), window):
                    own[kind].append((start, length))
                    name = printable(line.modules.get(layer, f"layer {layer}"))
                    if length >= letter:
                        label([f"{name} {kind}", name, str(layer)], start, length, height)
            for kind, bars in own.items():
                ax.broken_barh(bars, (height - 0.28, 0.56), fc=PASS_COLOURS[kind], ec="white", lw=0.3)
            kinds |= own.keys()
    ax.set_ylim(top=-0.6 - len(rows) * MICRO_BATCH_ROW - 0.1 * bool(rows))
    return kinds


def _layer_key(runs: Sequence[Run]) -> str:
    """Says which module each number stands for."""
    names = [f"{layer}: {printable(name)}" for layer, name in sorted(runs[0].modules.items())]
    return "layers   " + "   ".join(names if len(names) <= 4 else [*names[:2], "...", names[-1]]) if names else ""


def _lanes(line: Timeline) -> Lanes:
    """The compute and the communication of each stream, in the picture's order."""
    if line.device is None:
        flights = line.comm[line.trace.labelled(line.comm, lambda label: label.stage not in (START, WAIT))]
        return {"compute": (line.compute, flights[:0]), "link": (line.compute[:0], flights)}
    talking = set(np.unique(line.comm["stream"]).tolist())
    work = np.r_[line.comm, line.compute]
    busy = {stream: Intervals.of(work[own]).length for stream, own in groups(work["stream"])}
    busiest = sorted(busy, key=lambda stream: -busy[stream])[:MOST_STREAMS]
    return {
        f"stream {stream}": (line.compute[line.compute["stream"] == stream], line.comm[line.comm["stream"] == stream])
        for stream in sorted(busiest, key=lambda stream: (stream in talking, stream))
    }


def _draw_lanes(ax: Axes, line: Timeline, lanes: Lanes, window: Window) -> set[str]:
    used = set()
    for row, (compute, comm) in enumerate(lanes.values()):
        for events, palette in (compute, COMPUTE_COLOURS), (_queued(comm), COMM_COLOURS):
            for kind, bars in _bars(line, events, list(palette), window).items():
                # An outline parts the chunks, but would swallow a short kernel.
                outlines = [0.6 * (length * MS > (window[1] - window[0]) / 200) for _, length in bars]
                ax.broken_barh(bars, (row - 0.36, 0.72), fc=palette[kind], ec="white", lw=outlines, snap=False)
                used.add(kind)
    ax.set_yticks(range(len(lanes)), list(lanes), fontsize=9)
    ax.set_ylim(len(lanes) - 0.4, -0.6)
    ax.tick_params(left=False)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return used


def _queued(comm: np.ndarray) -> np.ndarray:
    """Transfers that are in flight together, each drawn from the end of the one ahead of it."""
    comm = comm[np.argsort(comm["end"], kind="stable")]
    drawn = comm.copy()
    earliest_to_come = np.minimum.accumulate(comm["start"][::-1])[::-1]
    drawn["start"] = np.maximum(earliest_to_come, np.r_[earliest_to_come[:1], comm["end"][:-1]])
    return drawn


def _bars(line: Timeline, events: np.ndarray, kinds: list[str], window: Window) -> dict[str, Bars]:
    """The bars of each kind of work, one for each chunk. The last of `kinds` takes all that is unnamed."""
    events = events[(events["end"] > window[0]) & (events["start"] < window[1])]
    chunks = defaultdict(list)
    for name, own in groups(line.range_of(events)):
        label = line.trace.labels[name]
        named = name != NONE and label.name in kinds
        chunks[(label.name, label.facts.get("chunk")) if named else (kinds[-1], None)].append(events[own])
    bars: dict[str, Bars] = defaultdict(list)
    for (kind, _), pieces in chunks.items():
        bars[kind] += _in_ms(Intervals.of(np.concatenate(pieces), gap=(window[1] - window[0]) / RESOLUTION), window)
    return bars


def _in_ms(intervals: Intervals, window: Window) -> Bars:
    start, end = np.clip(intervals.start, *window), np.clip(intervals.end, *window)
    return [((a - window[0]) / MS, (b - a) / MS) for a, b in zip(start.tolist(), end.tolist()) if b > a]


def _mark_exposed(ax: Axes, line: Timeline, window: Window, name: str) -> None:
    talking = Intervals.of(line.comm)
    exposed = talking.without(line.computing)
    length = window[1] - window[0]
    bars = _in_ms(Intervals.union(exposed.start, exposed.end, gap=length / RESOLUTION), window)
    ax.broken_barh(bars, (-0.5, MOST_STREAMS + 1), facecolors=EXPOSED, linewidth=0, zorder=0, snap=False)
    comm_ns, exposed_ns = (int(each.covers(*np.array(window)[:, None])[0]) for each in (talking, exposed))
    hidden = f"{1 - exposed_ns / comm_ns:.0%} of the communication hidden" if comm_ns else "no communication"
    title = f"{printable(name)}: {length / MS:.1f} ms, {exposed_ns / MS:.1f} ms exposed, {hidden}"
    ax.set_title(title, loc="left", fontsize=10, parse_math=False)
