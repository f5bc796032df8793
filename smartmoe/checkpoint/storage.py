"""Write and read the files of a save, which are in torch.distributed.checkpoint's format.

Each entry gets a checksum. Reading is done here, without trusting the files: torch's reader unpickles what it finds.
"""

import io
import math
import pickle
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, ReadItem, TensorStorageMetadata
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from smartmoe.checkpoint.folder import METADATA, committed
from smartmoe.checkpoint.layout import Place, box
from smartmoe.parallel import rows

RECORDS = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def write(save: Path, entries: list[tuple[Place, Tensor | bytes]]) -> dict[str, int]:
    """Write all ranks' entries to the folder `save`. Returns each file's size, on rank 0."""
    writer = _Writer(save)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is a normal case here
            dcp.save({}, storage_writer=writer, planner=_Planner(entries))
        return dict(writer.sizes)
    except dcp.CheckpointException as failure:  # not an Exception, and it buries the cause
        rank, (cause, _) = min(failure.failures.items())
        if not isinstance(cause, Exception):
            raise cause from None
        kind = ValueError if isinstance(cause, ValueError) else OSError
        raise kind(f"rank {rank} could not save to {save.parent}: {cause}") from cause


class _Writer(dcp.FileSystemWriter):
    def __init__(self, save: Path) -> None:
        super().__init__(save)
        self.sizes: Counter[str] = Counter()

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        super().finish(metadata, results)
        for stored in (result.storage_data for of_rank in results for result in of_rank):
            self.sizes[stored.relative_path] += stored.length

    def storage_meta(self) -> None:
        """It would put a pickled path into the metadata."""

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future:
        """Adds a checksum to the record of each entry, since torch.load would not notice a changed value."""
        try:
            written = super().write_data(plan, planner)
        except RuntimeError as error:  # all that torch.save says of a full disk or an interrupt is "unexpected pos"
            raise error.__context__ or error from None
        for result in written.wait():
            stored = result.storage_data
            with Path(self.path, stored.relative_path).open("rb") as stream:
                stored.crc32 = _Window(stream, stored.offset, stored.length).checksum()
            if rows.is_quantised(planner.data[result.index]):
                stored.quantised = True
        return written


class _Planner(dcp.SavePlanner):
    """Writes pieces at the offsets that the layout gives. What several ranks hold is written by the least busy one."""

    def __init__(self, entries: list[tuple[Place, Tensor | bytes]]) -> None:
        self.entries = entries
        self.data: dict[MetadataIndex, Tensor | io.BytesIO] = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """The entries take the place of the `state_dict`."""

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([item for place, value in self.entries for item in self._items(place, value)])

    def _items(self, place: Place, value: Tensor | bytes) -> Iterator[WriteItem]:
        if isinstance(value, bytes):
            self.data[index := MetadataIndex(place.key)] = io.BytesIO(value)
            yield WriteItem(index, WriteItemType.BYTE_IO)
            return
        shape = place.shape(value)
        empty = [(torch.Size((0,) * len(shape)), torch.empty(shape, dtype=value.dtype))] if 0 in shape else []
        for offsets, piece in empty or place.pieces(value):
            self.data[index := MetadataIndex(place.key, offsets)] = piece
            data = TensorWriteData(ChunkStorageMetadata(offsets, piece.shape), TensorProperties(piece.dtype), shape)
            yield WriteItem(index, WriteItemType.SHARD, tensor_data=data)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        holders: dict[MetadataIndex, dict[int, WriteItem]] = {}
        for rank, plan in enumerate(all_plans):
            for item in plan.items:
                holders.setdefault(item.index, {})[rank] = item
        plans, load = [dcp.SavePlan([]) for _ in all_plans], [0] * len(all_plans)
        for items in sorted(holders.values(), key=len):
            rank = min(items, key=load.__getitem__)
            plans[rank].items.append(items[rank])
            load[rank] += math.prod(data.chunk.sizes) if (data := items[rank].tensor_data) else 1
        plans, metadata = create_default_global_save_plan(plans)
        for key, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, TensorStorageMetadata):
                _check_complete(key, stored)
        return plans, metadata

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return self.data[write_item.index]


def _check_complete(key: str, stored: TensorStorageMetadata) -> None:
    held = sum(math.prod(chunk.sizes) for chunk in stored.chunks)
    if held != math.prod(stored.size):
        raise ValueError(
            f"the ranks disagree on {key}: together they hold {held} values of a {list(stored.size)} tensor"
        )


class Reader:
    def __init__(self, path: Path) -> None:
        self.folder, pickled = committed(path)
        try:
            metadata = _RecordsOnly(io.BytesIO(pickled)).load()
            self.stored: dict[str, Any] = dict(metadata.state_dict_metadata)
            self._storage = dict(metadata.storage_data)
        except Exception as error:
            raise ValueError(f"cannot read {self.folder / METADATA}: {error!r}") from error
        self._transposed: set[str] = set()

    def rename(self, parameters: Iterable[tuple[str, str, bool]]) -> None:
        """Show what is stored for these parameters, with their optimizers' state, under new names and transposed."""
        changes, keys = {former: change for former, *change in parameters}, {}
        for key in list(self.stored):
            owner, _, rest = key.partition("/")
            former, slash, state = rest.partition("/")
            if former not in changes:
                continue
            (name, transposed), stored = changes[former], self.stored.pop(key)
            if transposed:  # Adafactor keeps one statistic for the rows, and one for the columns
                state = re.sub("row|col", lambda found: "col" if found[0] == "row" else "row", state)
            keys[key] = new = f"{owner}/{name}{slash}{state}"
            if transposed and len(getattr(stored, "size", ())) == 3:
                chunks = [ChunkStorageMetadata(_turned(each.offsets), _turned(each.sizes)) for each in stored.chunks]
                stored = replace(stored, size=_turned(stored.size), chunks=chunks)
                self._transposed.add(new)
            self.stored[new] = stored
        for index in [index for index in self._storage if index.fqn in keys]:
            offset = _turned(index.offset) if keys[index.fqn] in self._transposed else index.offset
            self._storage[MetadataIndex(keys[index.fqn], offset)] = self._storage.pop(index)

    def tensor(self, key: str) -> TensorStorageMetadata | None:
        """What is known of the tensor under `key`; None if it is some other value."""
        if key not in self.stored:
            shared = (
                ". It serves a rank's experts together, so it needs the ranks it was saved on" if "@" in key else ""
            )
            raise ValueError(f"the checkpoint in {self.folder.parent} has no {key!r}{shared}")
        return stored if isinstance(stored := self.stored[key], TensorStorageMetadata) else None

    def value(self, key: str) -> Any:
        if self.tensor(key):
            raise ValueError(f"{key!r} is a tensor in the checkpoint in {self.folder.parent}, but not here")
        self._verify(MetadataIndex(key))
        return self._load(MetadataIndex(key))

    def copies(self, place: Place, tensor: Tensor) -> Iterator[Callable[[], None]]:
        """Check what is stored for this rank's part of `tensor`, and yield the calls that will fill it."""
        pieces = dict(place.pieces(tensor))
        for item in self._items(place, tensor):
            self._verify(item.storage_index)
            yield partial(self._copy, item, pieces[torch.Size(item.dest_index.offset or ())])

    def quantised(self, place: Place, like: Tensor) -> Tensor | None:
        """This rank's part of a tensor laid out as `like`, if it was stored quantised and is cut only between rows."""
        stored = self.tensor(place.key)
        indices = [MetadataIndex(place.key, chunk.offsets) for chunk in stored.chunks] if stored else []
        if not any(hasattr(self._storage[index], "quantised") for index in indices):
            return None
        order: dict[Any, int] = {offsets: number for number, (offsets, _) in enumerate(place.pieces(like))}
        shapes, parts = {piece.shape[1:] for _, piece in place.pieces(like)}, []
        for item in sorted(self._items(place, like), key=lambda i: (order[i.dest_index.offset], i.dest_offsets)):
            self._verify(item.storage_index)
            piece, start = self._load(item.storage_index), item.storage_offsets[0]
            if len(shapes | {piece.shape[1:], item.lengths[1:]}) > 1:
                return None
            parts.append(rows.cut(piece, start, start + item.lengths[0]))
        return rows.join(parts) if parts else None

    def _items(self, place: Place, tensor: Tensor) -> list[ReadItem]:
        stored, wanted = self.tensor(place.key), place.shape(tensor)
        if stored is None or stored.size != wanted:
            found = list(stored.size) if stored else "not a tensor"
            raise ValueError(f"{place.key!r} is {found} in {self.folder.parent}, but {list(wanted)} over these ranks")
        chunks = [ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in place.pieces(tensor)]
        items = create_read_items_for_chunk_list(place.key, stored, chunks)
        if sum(math.prod(item.lengths) for item in items) != sum(math.prod(chunk.sizes) for chunk in chunks):
            raise ValueError(f"{self.folder / METADATA} lists only a part of {place.key!r}")
        return items

    def _copy(self, item: ReadItem, piece: Tensor) -> None:
        values = box(rows.dequantised(self._load(item.storage_index)), item.storage_offsets, item.lengths)
        box(piece, item.dest_offsets, item.lengths).copy_(values)

    def _verify(self, index: MetadataIndex) -> None:
        with self._archive(index) as archive:
            if archive.checksum() != self._storage[index].crc32:
                raise ValueError("wrong checksum")

    def _load(self, index: MetadataIndex) -> Any:
        with self._archive(index) as archive:
            value = torch.load(archive, "cpu", weights_only=True)
            return value.mT if index.fqn in self._transposed else value

    @contextmanager
    def _archive(self, index: MetadataIndex) -> Iterator[Any]:
        """A data file is a run of `torch.save` archives."""
        where = self._storage[index]
        file = self.folder / Path(where.relative_path).name
        with file.open("rb") as stream:
            try:
                yield _Window(stream, where.offset, where.length)
            except Exception as error:
                raise ValueError(f"{file} is damaged where it holds {index.fqn!r} ({type(error).__name__})") from error


def _turned(sizes: torch.Size) -> torch.Size:
    experts, rows, columns = sizes
    return torch.Size((experts, columns, rows))


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which has no place in a checkpoint")
        return super().find_class(module, name)


class _Window(io.RawIOBase):
    """One entry of a data file, as a file of its own."""

    def __init__(self, stream: io.BufferedReader, start: int, length: int) -> None:
        self.stream, self.start, self.length = stream, start, length
        self.seek(0)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: self.start, io.SEEK_CUR: self.stream.tell(), io.SEEK_END: self.start + self.length}
        return self.stream.seek(max(self.start, origin[whence] + offset)) - self.start

    def read(self, size: int = -1) -> bytes:
        return self.stream.read(self._left() if size < 0 else min(size, self._left()))

    def readinto(self, buffer: Any) -> int:
        return self.stream.readinto(memoryview(buffer)[: self._left()])

    def checksum(self) -> int:
        crc = 0
        while block := self.read(1 << 18):
            crc = zlib.crc32(block, crc)
        return crc

    def _left(self) -> int:
        return max(0, self.start + self.length - self.stream.tell())
