"""Run the checks on all ranks, and print each finding once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import torch
import torch.distributed as dist
from rich.console import Console
from rich.text import Text

from smartmoe.cli.doctor import layer, links, machine, settings
from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.groups import rank_and_size
from smartmoe.text import printable

Check = Callable[[torch.device], Iterable[Finding]]
STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.FAULT: "bold red"}


def examine(device: torch.device) -> bool:
    """Whether no rank has a fault. Rank 0 prints as it goes, so that a hang shows where it is."""
    rank, ranks = rank_and_size()
    local: list[Check] = [machine.versions, machine.devices, machine.transport, settings.settings, machine.kernels]
    between: list[Check] = [links.pairs, links.link] if ranks > 1 else []
    healthy = True
    for check in *local, *between, layer.layer:
        by_rank = _gathered(_survived(check, device) if check in local else list(check(device)), ranks)
        if check is machine.versions and len(set(map(tuple, by_rank))) > 1:
            by_rank = [[*own, Finding("versions", "the ranks' installations differ", Level.WARNING)] for own in by_rank]
        healthy &= all(finding.level != Level.FAULT for own in by_rank for finding in own)
        if rank == 0:
            for finding in _merged(by_rank):
                show(finding)
    return healthy


def _survived(check: Check, device: torch.device) -> list[Finding]:
    """A check that sends nothing can fail on one rank and leave the ranks in step."""
    try:
        return list(check(device))
    except Exception as error:
        return [Finding(check.__name__, f"{type(error).__name__}: {error}", Level.FAULT)]


def _gathered(own: list[Finding], ranks: int) -> list[list[Finding]]:
    by_rank = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(by_rank, own)
    return by_rank


def _merged(by_rank: Sequence[Sequence[Finding]]) -> list[Finding]:
    """Each finding once, with the ranks that made it unless all did."""
    makers = defaultdict(list)
    for rank, own in enumerate(by_rank):
        for finding in own:
            makers[finding].append(rank)
    return [
        finding if len(ranks) == len(by_rank) else finding._replace(text=f"{_spelled(ranks)}: {finding.text}")
        for finding, ranks in makers.items()
    ]


def _spelled(ranks: Sequence[int]) -> str:
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


def show(finding: Finding) -> None:
    level = finding.level.value.ljust(8), STYLES[finding.level]
    Console().print(Text.assemble(level, finding.topic.ljust(10), printable(finding.text)), soft_wrap=True)
