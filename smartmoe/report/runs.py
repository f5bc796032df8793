"""Gather the devices of one job, so that its ranks can be compared."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from smartmoe.report import files
from smartmoe.report.events import NoCommunication
from smartmoe.report.figures import Cores, Figures, Part, by_part, cores_of, in_total
from smartmoe.report.outlook import Outlook, outlook
from smartmoe.report.timeline import COMM_KERNELS, Timeline, timelines


@dataclass
class Run:
    """The timelines of one job, by rank, with their figures in the same order."""

    lines: list[Timeline]

    @property
    def name(self) -> str:
        paths = {line.file for line in self.lines}
        folders = {path.parent for path in paths}
        shown = folders if len(paths) > 1 and len(folders) == 1 and folders != {Path()} else paths
        first, *others = sorted(map(os.fspath, shown))
        return f"{first} and {len(others)} more" if others else first

    @cached_property
    def totals(self) -> list[Figures]:
        return [in_total(line) for line in self.lines]

    @cached_property
    def parts(self) -> dict[Part, dict[str, Figures]]:
        """For each layer's pass, and each other kind of communication, the figures by device."""
        parts: dict[Part, dict[str, Figures]] = defaultdict(dict)
        for line in self.lines:
            for part, figures in by_part(line).items():
                parts[part][line.name] = figures
        return {part: parts[part] for part in sorted(parts, key=Part.order)}

    @cached_property
    def modules(self) -> dict[int, str]:
        return {layer: name for line in self.lines for layer, name in line.modules.items()}

    def describe(self, part: Part) -> str:
        if part.layer is None:
            return part.name
        module = f" ({self.modules[part.layer]})" if part.layer in self.modules else ""
        return f"layer {part.layer}{module} {part.name}"

    @cached_property
    def cores(self) -> Cores | None:
        """Those of the rank that is shortest of them."""
        known = [cores for line in self.lines if (cores := cores_of(line))]
        return Cores(max(each.queued for each in known), min(each.idle for each in known)) if known else None

    @property
    def spare(self) -> float:
        """The share of the time that overlap could fill with compute. On a CPU, transfers need the cores too."""
        return self.cores.idle if self.cores and self.lines[0].device is None else 1

    @cached_property
    def step(self) -> Outlook | None:
        """None for a program without smartmoe's layers."""
        return outlook(self.lines, self.spare)


def load(paths: Iterable[Path], comm_kernels: str | None = None) -> list[Run]:
    """Read files and folders. A rank that comes a second time belongs to a second run."""
    try:
        pattern = re.compile(COMM_KERNELS + (f"|.*(?:{comm_kernels})" if comm_kernels else ""))
    except re.error as error:
        raise ValueError(f"{comm_kernels!r} is not a regular expression: {error.msg}") from error
    runs: dict[int, list[Timeline]] = defaultdict(list)
    seen: dict[object, int] = defaultdict(int)  # the first run that each rank is not in yet
    first_in_folder: dict[Path, int] = {}
    silent: list[str] = []
    passed_over: list[str] = []
    for file, trace in files.traces(paths, passed_over):
        try:
            lines = timelines(trace, file, pattern)
        except NoCommunication as error:
            silent.append(f"{file}: {error}")
            continue
        ranks = {line.rank for line in lines} - {None}
        again = max((seen[rank] for rank in ranks), default=0)
        run = max(again, first_in_folder.setdefault(file.parent, again))  # a later job may have more ranks
        runs[run] += lines
        seen |= dict.fromkeys(ranks, run + 1)
    if not runs:
        raise NoCommunication(silent[0])
    runs[0][0].trace.notes += silent + passed_over
    return [Run(_named(sorted(lines, key=lambda line: line.rank or 0))) for lines in runs.values()]


def _named(lines: list[Timeline]) -> list[Timeline]:
    """Give each timeline the shortest name that tells it from the others."""
    for line in lines:
        rank, gpu = f"rank {line.rank}", f"GPU {line.device}"
        known = [text for text, value in ((rank, line.rank), (gpu, line.device)) if value is not None]
        line.name = " ".join(known) or "CPU"
    in_one_file = len({line.file for line in lines}) == 1
    for detail in (lambda line: "" if in_one_file else f" of {line.file}"), (lambda line: f" pid {line.process}"):
        uses = Counter(line.name for line in lines)
        for line in lines:
            line.name += detail(line) if uses[line.name] > 1 else ""
    return lines
