"""Read the SQLite export of Nsight Systems. An export leaves out the tables that would be empty."""

import sqlite3
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from smartmoe.report.events import (
    COLUMNS,
    EVENT,
    NONE,
    USUAL_DEFAULT_STREAM,
    NotATrace,
    Trace,
    TraceError,
    finished,
    groups,
    launched_by,
    no_events,
)
from smartmoe.trace.labels import DOMAIN

KERNELS, CALLS, NVTX = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"
STRINGS, STREAMS, GRAPHS = "StringIds", "TARGET_INFO_CUDA_STREAM", "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
PUSH_POP_RANGE, START_END_RANGE, DOMAIN_CREATED = 59, 60, 75
BLOCKING_STREAM, NULL_STREAM = 1, 3


def _pid(global_id: str) -> str:
    return f"({global_id} >> 24 & 0xFFFFFF)"


def _correlation(global_id: str) -> str:
    """Correlation ids repeat between processes."""
    return f"({_pid(global_id)} << 32 | correlationId)"


class _Export:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self.names: list[str] = []

    def columns(self, table: str) -> set[str]:
        return {row[1] for row in self.database.execute(f"PRAGMA table_info({table})")}

    def events(self, table: str, where: str = "1", **sources: str) -> np.ndarray:
        """The rows of a table, with each of our columns from an SQL expression."""
        sources |= {"start": "start", "end": '"end"'}
        selected = ", ".join(f"ifnull({source}, {NONE})" for source in sources.values())
        rows = self.database.execute(f"SELECT {selected} FROM {table} WHERE {where}")
        values = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, len(sources))
        events = np.full((len(values), len(COLUMNS)), NONE, np.int64)
        events[:, [COLUMNS.index(column) for column in sources]] = values
        return finished(events.view(EVENT)[:, 0])

    def spelled(self, events: np.ndarray) -> np.ndarray:
        """The events, with an index into our own list of names in place of each string id."""
        ids, at = np.unique(events["name"], return_inverse=True)
        events["name"] = at + len(self.names)
        for string in ids.tolist():
            row = self.database.execute(f"SELECT value FROM {STRINGS} WHERE id = ?", (string,)).fetchone()
            self.names.append(str(row[0]) if row else "unnamed")
        return events

    def kernels(self) -> np.ndarray:
        if KERNELS not in self.tables:
            return no_events()
        columns = self.columns(KERNELS)
        process = "globalPid" if "globalPid" in columns else "0"
        return self.spelled(
            self.events(
                KERNELS,
                name="ifnull(shortName, demangledName)" if "demangledName" in columns else "shortName",
                process=_pid(process),
                device="deviceId",
                stream="streamId",
                launch=_correlation(process) if "correlationId" in columns else "NULL",
            )
        )

    def calls(self) -> np.ndarray:
        if CALLS not in self.tables:
            return no_events()
        name = "nameId" if "nameId" in self.columns(CALLS) else "NULL"
        return self.spelled(self.events(CALLS, name=name, thread="globalTid", launch=_correlation("globalTid")))

    def ranges(self) -> np.ndarray:
        if NVTX not in self.tables or "domainId" not in self.columns(NVTX):
            return no_events()
        registered = f"(SELECT value FROM {STRINGS} WHERE id = textId)" if "textId" in self.columns(NVTX) else "NULL"
        text, domain = f"ifnull(text, {registered})", f"({_pid('globalTid')} << 32 | domainId)"
        ours = f"SELECT {domain} FROM {NVTX} WHERE eventType = {DOMAIN_CREATED} AND {text} = '{DOMAIN}'"
        where = f"eventType IN ({PUSH_POP_RANGE}, {START_END_RANGE}) AND {domain} IN ({ours})"
        ids: dict[object, int] = {}
        self.database.create_function("intern", 1, lambda name: ids.setdefault(name, len(self.names) + len(ids)))
        ranges = self.events(NVTX, where, name=f"intern({text})", process=_pid("globalTid"), thread="globalTid")
        self.names += map(str, ids)
        return ranges

    def classify_streams(self, trace: Trace) -> None:
        flags = {}
        if STREAMS in self.tables and "flag" in self.columns(STREAMS):
            rows = self.database.execute(f"SELECT processId, streamId, flag FROM {STREAMS}")
            flags = {(process, stream): flag for process, stream, flag in rows}
        for process, own in groups(trace.kernels["process"]):
            for stream in np.unique(trace.kernels["stream"][own]).tolist():
                # The table lists the streams that were created, which the default stream never is.
                flag = flags.get((process, stream), NULL_STREAM if flags or stream == USUAL_DEFAULT_STREAM else None)
                if flag in (BLOCKING_STREAM, NULL_STREAM):
                    trace.streams[process, stream] = "default" if flag == NULL_STREAM else "blocking"

    def read(self) -> Trace:
        if STRINGS not in self.tables:
            raise NotATrace("this SQLite database is not an export of Nsight Systems")
        kernels, calls, ranges = self.kernels(), self.calls(), self.ranges()
        trace = Trace(self.names, launched_by(kernels, calls), calls, ranges)
        self.classify_streams(trace)
        if GRAPHS in self.tables and self.database.execute(f"SELECT 1 FROM {GRAPHS}").fetchone():
            trace.notes.append(
                "Kernels inside CUDA graphs are not in this trace: profile with --cuda-graph-trace=node."
            )
        return trace


def read(path: Path) -> Trace:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            return _Export(database).read()
    except TraceError:
        raise
    except (sqlite3.Error, OverflowError, TypeError, ValueError) as error:
        raise TraceError(f"the SQLite export is truncated or damaged ({error})") from error
