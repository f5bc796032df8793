"""Find trace files, and hand each to the reader of its format."""

import gzip
import re
import shutil
import subprocess
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from smartmoe.report import kineto, nsys
from smartmoe.report.events import NotATrace, Trace, TraceError

SUFFIXES = (".json", ".json.gz", ".sqlite", ".sqlite.gz", ".nsys-rep", ".qdrep")  # the quickest to read first
USUAL_NAME = re.compile(r"(rank\d+|.*\.pt\.trace)\.json(\.gz)?")  # as `record` and torch's own handler name a trace
GZIP, SQLITE = b"\x1f\x8b", b"SQLite format 3\0"


def traces(paths: Iterable[Path], notes: list[str]) -> Iterator[tuple[Path, Trace]]:
    """Yield each trace that is given, or is in a given folder, once. `notes` gets the files that were passed over."""
    seen = set()
    for path in paths:
        for file, trace in _in_folder(path, notes) if path.is_dir() else [(path, read(path))]:
            if file.resolve() not in seen:
                seen.add(file.resolve())
                yield file, trace


def _in_folder(folder: Path, notes: list[str]) -> Iterator[tuple[Path, Trace]]:
    """Pass over other files, unless one is named like a rank's trace: a job that is killed leaves that empty."""
    found: set[str] = set()
    others: dict[Path, NotATrace] = {}
    for copies in _candidates(folder):
        for file in copies:
            try:
                if file.name.startswith(".") or not file.is_file():
                    raise NotATrace(f"{file}: this is a hidden file, a folder or a broken link")
                trace = read(file)
            except NotATrace as error:
                others[file] = error
            else:
                found.add(_without_numbers(file))
                yield file, trace
                break
    for file, why in others.items():
        if not file.name.startswith(".") and (USUAL_NAME.fullmatch(file.name) or _without_numbers(file) in found):
            raise why
        notes.append(f"Passed over {why}.")
    if not found:
        why_not = next(iter(others.values()), f"no name in it ends in one of {', '.join(SUFFIXES)}")
        raise TraceError(f"{folder}: this folder holds no trace ({why_not})")


def _candidates(folder: Path) -> list[list[Path]]:
    """The files that could be traces, in numeric order. A report, its export and a gzipped copy are listed together."""
    by_stem = defaultdict(list)
    for suffix in SUFFIXES:
        for file in folder.glob(f"*{suffix}"):
            by_stem[file.name.removesuffix(suffix)].append(file)
    return [by_stem[stem] for stem in sorted(by_stem, key=lambda stem: re.sub(r"\d+", lambda n: n[0].zfill(20), stem))]


def _without_numbers(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name.removesuffix(".gz"))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        raise type(error)(f"{path}: {error}") from error


def read(path: Path) -> Trace:
    with _naming(path), tempfile.TemporaryDirectory() as scratch:
        export = Path(scratch, "export.sqlite")
        if path.suffix in (".nsys-rep", ".qdrep"):
            return nsys.read(_exported(path, export))
        try:
            return _read_by_content(path, export)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise TraceError(f"the gzip file is truncated or damaged ({error})") from error


def _read_by_content(path: Path, unzipped: Path) -> Trace:
    with path.open("rb") as raw:
        zipped = raw.peek(2).startswith(GZIP)
        file = gzip.GzipFile(fileobj=raw) if zipped else raw
        head = file.peek(4096)
        if head.startswith(SQLITE):
            if zipped:
                with unzipped.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
            return nsys.read(unzipped if zipped else path)
        if head.decode("utf-8-sig", "replace").lstrip().startswith(("{", "[")):
            return kineto.read(file.read().decode("utf-8-sig", "replace"))
    if not head:
        raise NotATrace("the file is empty")
    raise NotATrace("this is neither a PyTorch profiler trace (UTF-8 JSON) nor an Nsight Systems export (SQLite)")


def _exported(report: Path, export: Path) -> Path:
    source = str(report.resolve(strict=True))
    program = shutil.which("nsys")
    if program is None:
        raise TraceError("nsys is not on the path: run `nsys export --type sqlite` on this file and pass the result")
    command = [program, "export", "--type", "sqlite", "--output", str(export), source]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode or not export.exists():
        raise TraceError(f"nsys could not export it: {(done.stderr or done.stdout).strip()[-300:]}")
    return export
