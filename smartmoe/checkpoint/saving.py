"""Write a checkpoint through torch.distributed.checkpoint."""

import io
import math
import os
import pickle
import shutil
import warnings
from collections import ChainMap, Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.futures import Future

from smartmoe.checkpoint.folder import commit, new_save_name
from smartmoe.checkpoint.layout import Layout, Optimizers, Place, listed
from smartmoe.checkpoint.window import Window
from smartmoe.groups import rank_and_size
from smartmoe.parallel.groups import gathered
from smartmoe.transport.together import together


def save_checkpoint(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers = None, extra: Any = None) -> None:
    """Save to the folder `path`, which all ranks call with. The checkpoint there is replaced only by a complete one.

    `extra` is rank 0's further state, such as the step and a scheduler's `state_dict()`: tensors and plain values.
    """
    first = rank_and_size()[0] == 0
    save = Path(path, gathered(new_save_name())[0])
    planner = _Planner()
    with together(None):
        layout = Layout(model)
        for place, value in _contents(layout, optimizer):
            planner.add(place, value)
        groups = [layout.groups(each) for each in listed(optimizer)]
        if first:
            planner.add(Place("extra"), [extra])
    for number, (each, *by_rank) in enumerate(zip(listed(optimizer), *gathered(groups))):
        planner.add(Place(f"optimizer{number}.outline"), (type(each).__name__, dict(ChainMap(*by_rank))))
    try:
        sizes = _write(save, planner)
    except (OSError, ValueError):
        shutil.rmtree(save, ignore_errors=True)  # a full disk should not stay full
        raise
    with together(None):
        if first:
            commit(save, sizes)


def _contents(layout: Layout, optimizers: Optimizers) -> Iterator[tuple[Place, Any]]:
    for name, value in layout.entries.items():
        yield layout.place(name, value), value
    for number, optimizer in enumerate(listed(optimizers)):
        saved = optimizer.state_dict()
        settings = [{k: v for k, v in g.items() if k not in ("params", "param_names")} for g in saved["param_groups"]]
        yield Place(f"optimizer{number}"), settings
        for index, (_, place) in enumerate(layout.parameters(optimizer)):
            for name, value in saved["state"].get(index, {}).items():
                yield place.of_state(number, name, value), value


def _write(save: Path, planner: "_Planner") -> dict[str, int]:
    """Returns each file's size, on rank 0."""
    writer = _Writer(save)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is a normal case here
            dcp.save({}, storage_writer=writer, planner=planner)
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

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        """Adds a checksum to the record of each entry, since torch.load would not notice a changed value."""
        written = super().write_data(plan, planner)
        for stored in (result.storage_data for result in written.wait()):
            with Path(self.path, stored.relative_path).open("rb") as stream:
                stored.crc32 = Window(stream, stored.offset, stored.length).checksum()
        return written


class _Planner(dcp.SavePlanner):
    """Writes pieces at the offsets that the layout gives. What several ranks hold is written by the least busy one."""

    def __init__(self) -> None:
        self.items: list[WriteItem] = []
        self.data: dict[MetadataIndex, Tensor | io.BytesIO] = {}

    def add(self, place: Place, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.items.append(WriteItem(MetadataIndex(place.key), WriteItemType.BYTE_IO))
            self.data[self.items[-1].index] = _serialised(place.key, value)
            return
        shape = place.shape(value)
        empty = [(torch.Size((0,) * len(shape)), torch.empty(shape, dtype=value.dtype))] if 0 in shape else []
        for offsets, piece in empty or place.pieces(value):
            data = TensorWriteData(dcp.ChunkStorageMetadata(offsets, piece.shape), TensorProperties(piece.dtype), shape)
            self.items.append(WriteItem(MetadataIndex(place.key, offsets), WriteItemType.SHARD, tensor_data=data))
            self.data[self.items[-1].index] = piece

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """Everything has been added already."""

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self.items)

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
            if isinstance(stored, dcp.TensorStorageMetadata):
                _check_complete(key, stored)
        return plans, metadata

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return self.data[write_item.index]


def _check_complete(key: str, stored: dcp.TensorStorageMetadata) -> None:
    held = sum(math.prod(chunk.sizes) for chunk in stored.chunks)
    if held != math.prod(stored.size):
        raise ValueError(
            f"the ranks disagree on {key}: together they hold {held} values of a {list(stored.size)} tensor"
        )


def _serialised(key: str, value: Any) -> io.BytesIO:
    """Refuses now what could not be loaded later."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{key} holds an object that could not be loaded without running code. Use tensors, numbers, strings, "
            "lists and dicts, such as a state_dict()."
        ) from error
    return buffer
