"""A checkpoint's folder. Each save goes into a new subfolder, and counts only once the manifest points to it."""

import json
import os
import re
import shutil
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

MANIFEST = "checkpoint.json"
METADATA = ".metadata"
VERSION = 1
SAVE_NAME = re.compile("smartmoe-[0-9a-f]{32}")


def has_checkpoint(path: str | os.PathLike) -> bool:
    """Whether a save to `path` has ever been completed."""
    return Path(path, MANIFEST).exists()


def new_save_name() -> str:
    return f"smartmoe-{uuid.uuid4().hex}"


def commit(save: Path, sizes: dict[str, int]) -> None:
    """Make `save`, whose data files should have `sizes`, the folder's checkpoint."""
    _check_sizes(save, sizes, ". All ranks have to save to one shared file system")
    metadata = (save / METADATA).read_bytes()
    manifest = {
        "version": VERSION,
        "save": save.name,
        "bytes": sizes | {METADATA: len(metadata)},
        "metadata_crc32": zlib.crc32(metadata),
    }
    (save / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
    for path in save / MANIFEST, save, save.parent:
        flush(path)
    (save / MANIFEST).replace(save.parent / MANIFEST)
    flush(save.parent)


def remove_other_saves(path: Path) -> None:
    """Remove every save but the current one. If the manifest is damaged, any of them may be that."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        current = json.loads((path / MANIFEST).read_bytes())["save"] if has_checkpoint(path) else None
        saves = {other.name for other in path.iterdir() if SAVE_NAME.fullmatch(other.name)}
        for name in saves - {current} if current is None or current in saves else ():
            shutil.rmtree(path / name, ignore_errors=True)


def committed(path: Path) -> tuple[Path, bytes]:
    """The last complete save in `path` and its metadata, after checking that all its files are there in full."""
    manifest = path / MANIFEST
    if not manifest.exists():
        raise FileNotFoundError(f"{manifest} is missing: no save to {path} has been completed")
    try:
        fields = json.loads(manifest.read_bytes())
        if fields["version"] != VERSION:
            raise ValueError(f"it has format version {fields['version']!r}, and this smartmoe reads version {VERSION}")
        if not SAVE_NAME.fullmatch(fields["save"]):
            raise ValueError(f"{fields['save']!r} is not the name of a save")
        save, checksum = path / fields["save"], fields["metadata_crc32"]
        sizes = {name: int(size) for name, size in fields["bytes"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot read {manifest}: {error!r}") from error
    _check_sizes(save, sizes)
    metadata = (save / METADATA).read_bytes()
    if zlib.crc32(metadata) != checksum:
        raise ValueError(f"{save / METADATA} is damaged: its checksum is not the one in {manifest}")
    return save, metadata


def _check_sizes(save: Path, sizes: dict[str, int], advice: str = "") -> None:
    for name, size in sizes.items():
        file = save / name
        if not file.is_file():
            raise FileNotFoundError(f"the checkpoint file {str(file)!r} is missing{advice}")
        if (found := file.stat().st_size) != size:
            raise ValueError(f"the checkpoint file {str(file)!r} has {found} bytes instead of {size}{advice}")


def flush(path: Path) -> None:
    """Make a file, or a folder's list of files, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
