"""Find trace files, and hand each to the reader of its format."""

import gzip
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from smartmoe.report import kineto, nsys
from smartmoe.report.events import Trace, TraceError

SUFFIXES = (".json", ".json.gz", ".sqlite", ".sqlite.gz", ".nsys-rep", ".qdrep")
GZIP, SQLITE = b"\x1f\x8b", b"SQLite format 3\0"


def trace_files(paths: Iterable[Path]) -> list[Path]:
    """The files themselves, and the traces in the folders, each once."""
    files = [file for path in paths for file in (_in_folder(path) if path.is_dir() else [path])]
    return list({file.resolve(): file for file in files}.values())


def _in_folder(folder: Path) -> list[Path]:
    # A report, its export and a gzipped copy are one trace. SUFFIXES has the quickest to read first.
    by_stem = {
        file.name.removesuffix(suffix): file for suffix in reversed(SUFFIXES) for file in folder.glob(f"*{suffix}")
    }
    if not by_stem:
        raise TraceError(f"{folder}: this folder holds no trace ({', '.join(SUFFIXES)})")
    return [by_stem[stem] for stem in sorted(by_stem, key=_in_numeric_order)]


def _in_numeric_order(stem: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), stem)


def read(path: Path) -> Trace:
    with tempfile.TemporaryDirectory() as scratch:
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
        raise TraceError("the file is empty")
    raise TraceError("this is neither a PyTorch profiler trace (UTF-8 JSON) nor an Nsight Systems export (SQLite)")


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
