"""Notices a rank that waits long for the others. A thread looks once a second, so short waits cost next to nothing."""

import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from smartmoe.groups import rank_and_size

LOOK_SECONDS, SPEAK_SECONDS = 1.0, 10.0
LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), sysconfig.get_path("stdlib"))


@dataclass(eq=False)
class Wait:
    where: str | None
    when_slow: Callable[[], None] | None
    thread: int
    since: float

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The rank does other work in the block, so it has nothing to complain of."""
        where, self.where = self.where, None
        yield
        self.since, self.where = time.monotonic(), where


_waits: set[Wait] = set()
_spoken: set[str] = set()
_watcher: threading.Thread | None = None


@contextmanager
def waiting_for_ranks(where: str | None, when_slow: Callable[[], None] | None = None) -> Iterator[Wait]:
    """Say on stderr where this rank is, if the block takes long. That is done once for each place in the program.

    `where=None` marks a wait that may well be long. Another thread calls `when_slow` once a second has passed.
    """
    global _watcher
    if _watcher is None or not _watcher.is_alive():
        _watcher = threading.Thread(target=_watch, name="smartmoe waits", daemon=True)
        _watcher.start()
    _waits.add(wait := Wait(where, when_slow, threading.get_ident(), time.monotonic()))
    try:
        yield wait
    finally:
        _waits.discard(wait)


def speak_up(news: str) -> None:
    print(f"smartmoe: {news} Still waiting.", file=sys.stderr, flush=True)


def _watch() -> None:
    while True:
        time.sleep(LOOK_SECONDS)
        _look()


def _look() -> None:
    for wait in _waits.copy():
        seconds = time.monotonic() - wait.since
        if wait.when_slow and seconds > LOOK_SECONDS:
            wait.when_slow()
        if wait.where and seconds > SPEAK_SECONDS:
            place, wait.where = wait.where + _caller(wait.thread), None
            if place not in _spoken:
                _spoken.add(place)
                advice = "All ranks must get there, so look for a call that only some of them make."
                news = f"rank {rank_and_size()[0]} has waited {seconds:.0f} s for other ranks in {place}"
                speak_up(f"{news}. {advice}")


def _caller(thread: int) -> str:
    """The line of the program from which a thread entered the libraries. Autograd's own threads have none."""
    innermost = sys._current_frames().get(thread)
    for frame in reversed(traceback.extract_stack(innermost) if innermost else []):
        if not frame.filename.startswith((*LIBRARIES, "<")):
            return f", called from {frame.filename}:{frame.lineno} ({frame.line})"
    return ""
