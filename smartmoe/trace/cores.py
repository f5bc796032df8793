"""Reads from Linux how busy this rank's CPU cores are. A trace alone cannot tell a late rank from a slow link."""

import os
import threading
import time
from pathlib import Path
from statistics import mean

INTERVAL = 0.05  # seconds between two readings on a thread; one can take a millisecond on a large machine
_LAST = threading.local()


def is_due() -> bool:
    return time.monotonic() > getattr(_LAST, "time", 0) + INTERVAL


def read() -> dict[str, int]:
    """Running totals in ns, or nothing where the system does not keep them.

    They say how long this thread has been `running`, and `queued` for a core, and how long its mean core was `idle`.
    """
    _LAST.time = time.monotonic()
    try:
        running, queued, _ = map(int, Path("/proc/thread-self/schedstat").read_text().split())
        ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        rows = (line.split(maxsplit=6) for line in Path("/proc/stat").read_text().splitlines())
        ticks = mean(int(row[4]) + int(row[5]) for row in rows if row and row[0] in ours)  # idle, and waiting for I/O
    except (OSError, ValueError):
        return {}
    idle = int(ticks * 10**9 / os.sysconf("SC_CLK_TCK"))
    return {"running": running, "queued": queued, "idle": idle} if running else {}
