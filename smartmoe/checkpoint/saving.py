"""Save a checkpoint: list what this rank holds, find what differs between ranks, write it, and commit it."""

import io
import os
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.checkpoint import folder, storage
from smartmoe.checkpoint.layout import VARIANTS, Layout, Optimizers, Place, listed, local_state, variant_key
from smartmoe.groups import is_first_rank, rank_and_size
from smartmoe.parallel.groups import gathered
from smartmoe.parallel.polling import roll_call
from smartmoe.parallel.rows import dequantised
from smartmoe.transport.together import together

Entries = list[tuple[Place, Tensor | bytes]]


def save_checkpoint(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers = None, extra: Any = None) -> None:
    """Save to the folder `path`, which all ranks call with. The checkpoint there is replaced only by a complete one.

    `extra` is rank 0's further state, such as the step and a scheduler's `state_dict()`: tensors and plain values.
    """
    roll_call("save_checkpoint", "Each rank writes its own part, so do not put it under `if rank == 0`.")
    first = is_first_rank()
    save = Path(path, gathered(folder.new_save_name())[0])
    with together(None):
        layout = Layout(model)
        entries = [_entry(place, value) for place, value in _contents(layout, optimizer)]
        groups = [layout.groups(each) for each in listed(optimizer)]
        if first:
            entries.append(_entry(Place("extra"), [extra]))
            folder.remove_other_saves(save.parent)  # what a killed save has left would fill the disk
    for number, (each, *by_rank) in enumerate(zip(listed(optimizer), *gathered(groups))):
        entries.append(_entry(Place(f"optimizer{number}.outline"), (type(each).__name__, _agreed(by_rank))))
    entries = _with_variants(entries)
    try:
        sizes = storage.write(save, entries)
        with together(None):
            if first:
                folder.commit(save, sizes)
    finally:
        if first:
            folder.remove_other_saves(save.parent)


def _contents(layout: Layout, optimizers: Optimizers) -> Iterator[tuple[Place, Any]]:
    for name, value in layout.entries.items():
        yield layout.place(name, value), value
    for number, optimizer in enumerate(listed(optimizers)):
        saved = local_state(optimizer)
        settings = [{k: v for k, v in g.items() if k not in ("params", "param_names")} for g in saved["param_groups"]]
        yield Place(f"optimizer{number}"), settings
        for index, (_, place) in enumerate(layout.parameters(optimizer)):
            for name, value in saved["state"].get(index, {}).items():
                yield place.of_state(number, name, value), value


def _entry(place: Place, value: Any) -> tuple[Place, Tensor | bytes]:
    """Refuses now what could not be loaded later."""
    if isinstance(value, Tensor):
        return place, value
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError(
            f"{place.key} holds an object that could not be loaded without running code. Use tensors, numbers, "
            "strings, lists and dicts, such as a state_dict()."
        ) from error
    return place, buffer.getvalue()


def _agreed(by_rank: list[dict[str, int]]) -> dict[str, int]:
    """The items that no rank contradicts. Pipeline stages may use one name for different parameters."""
    merged = {key: value for items in by_rank for key, value in items.items()}
    disputed = {key for items in by_rank for key, value in items.items() if merged[key] != value}
    return {key: value for key, value in merged.items() if key not in disputed}


def _with_variants(entries: Entries) -> Entries:
    """Give keys of their own to values that differ between ranks under one name, and add the table that finds them."""
    holders: dict[str, set[int]] = defaultdict(set)
    for of_rank in gathered({place.key: place.holder(value) for place, value in entries}):
        for key, holder in of_rank.items():
            holders[key].add(holder)
    with together(None):
        mine = [(p.key, p.holder(value), _checksums(p, value)) for p, value in entries if len(holders[p.key]) > 1]
    contents: dict[str, dict[int, set[tuple]]] = defaultdict(lambda: defaultdict(set))
    for key, holder, checksums in (item for of_rank in gathered(mine) for item in of_rank):
        contents[key][holder] |= checksums
    variants: dict[str, dict[int, int]] = {}
    for key, by_holder in contents.items():
        numbers: dict[frozenset, int] = {}
        found = {holder: numbers.setdefault(frozenset(by_holder[holder]), len(numbers)) for holder in sorted(by_holder)}
        if len(numbers) > 1:
            variants[key] = found
    for key in holders.keys() - variants.keys():  # the state of one stage's parameter is not another stage's
        if key.startswith("optimizer") and f"model/{key.partition('/')[2].rpartition('/')[0]}" in variants:
            variants[key] = dict.fromkeys(holders[key], 0)
    if not variants:
        return entries
    renamed = [
        (replace(p, key=variant_key(p.key, variants[p.key][p.holder(value)])) if p.key in variants else p, value)
        for p, value in entries
    ]
    return [*renamed, _entry(Place(VARIANTS), (rank_and_size()[1], variants))]


def _checksums(place: Place, value: Tensor | bytes) -> set[tuple]:
    if isinstance(value, bytes):
        return {(zlib.crc32(value),)}
    pieces = ((offsets, dequantised(piece).cpu().contiguous()) for offsets, piece in place.pieces(value))
    sums = {(*offsets, zlib.crc32(piece.reshape(-1).view(torch.uint8).numpy().data)) for offsets, piece in pieces}
    return {(*place.shape(value), str(value.dtype)), *sums}
