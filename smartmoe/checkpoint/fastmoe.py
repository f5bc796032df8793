"""Load the weights of a FastMoE run that saved one `state_dict` per rank, each numbering its experts from 0."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from smartmoe.checkpoint.layout import Layout, Place, box, plain
from smartmoe.parallel.state.mark import LAYER_KEY
from smartmoe.routed import RoutedExperts
from smartmoe.transport.together import together

Paths = str | os.PathLike | Sequence[str | os.PathLike]


@torch.no_grad()
def load_fastmoe_checkpoint(paths: Paths, model: nn.Module, key: str | None = None) -> None:
    """Fill `model`, on any number of ranks, from the files of all the ranks that shared out its experts.

    `paths` lists them in rank order, or is a pattern such as "model.{rank}.pt". `key` is where the `state_dict` is,
    if the files hold more than that.
    """
    with together(None):
        layout, files = Layout(model), _Files(paths, key)
        copies = []
        for name, tensor in layout.entries.items():
            if isinstance(tensor, Tensor):
                for offsets, view in Place(name).pieces(tensor):
                    whole = _stored(files, layout, name, tensor)
                    copies.append(partial(view.copy_, box(whole, offsets, view.shape)))
        known = {plain(name) for name in layout.entries} | {note for note in layout.notes if note.endswith(LAYER_KEY)}
        if left := [name for name in files.state(0) if name not in known and layout.split(name)[1] is None]:
            raise ValueError(f"{files.path(0)!r} has {len(left)} entries that the model lacks: {left[:3]}")
    layout.fill(copies)


def _stored(files: "_Files", layout: Layout, name: str, tensor: Tensor) -> Tensor:
    prefix, layer, rest = layout.split(name)
    if layer is None:
        found = files.tensor(0, rest)
    else:
        ids = layer.placement.experts_of(layer.rank)
        if isinstance(layer.experts, nn.ModuleList):
            here, rest = rest.split(".", 1)
            rank, index = divmod(ids[int(here)], files.experts_each(prefix, layer))
            found = files.tensor(rank, f"{prefix}{index}.{rest}")
        else:
            each = files.experts_each(prefix, layer)
            found = torch.cat([files.row(expert // each, prefix, expert % each, rest) for expert in ids])
    if found.shape != tensor.shape:
        raise ValueError(f"{name} is {list(found.shape)} in the FastMoE checkpoint, but {list(tensor.shape)} here")
    return found


class _Files:
    """Each is opened when first needed, and mapped, so a rank reads only its own experts."""

    def __init__(self, paths: Paths, key: str | None) -> None:
        self.paths, self.key = paths, key
        self.opened: dict[int, dict[str, Any]] = {}

    def path(self, rank: int) -> str:
        if isinstance(self.paths, str | os.PathLike):
            return os.fspath(self.paths).format(rank=rank)
        return os.fspath(self.paths[rank])

    def state(self, rank: int) -> dict[str, Any]:
        if rank not in self.opened:
            path = self.path(rank)
            if not os.path.isfile(path):
                raise FileNotFoundError(f"the checkpoint file {path!r} is missing")
            try:
                with torch.serialization.safe_globals([argparse.Namespace]):  # trainers like to save their arguments
                    saved = torch.load(path, "cpu", weights_only=True, mmap=True)
                state = saved if self.key is None else saved[self.key]
                wrapped = all(name.startswith("module.") for name in state)
                self.opened[rank] = {name.removeprefix("module.") if wrapped else name: t for name, t in state.items()}
            except Exception as error:
                raise ValueError(f"cannot read a state_dict from {path!r}: {error!r}") from error
        return self.opened[rank]

    def tensor(self, rank: int, name: str) -> Tensor:
        state = self.state(rank)
        if not isinstance(state.get(name), Tensor):
            raise ValueError(f"{self.path(rank)!r} has no tensor {name}. It has {list(state)[:4]}; is `key` right?")
        return state[name]

    def row(self, rank: int, prefix: str, index: int, rest: str) -> Tensor:
        """One expert's slice of a stacked tensor. FastMoE has stored it stacked, and as a module of its own."""
        if prefix + rest in self.state(rank):
            return self.tensor(rank, prefix + rest)[index : index + 1]
        return self.tensor(rank, f"{prefix}{index}.{rest}")

    def experts_each(self, prefix: str, layer: RoutedExperts) -> int:
        """How many of the layer's experts a file holds."""
        names = [name.removeprefix(prefix) for name in self.state(0) if name.startswith(prefix)]
        numbered = {name.split(".")[0] for name in names if name.split(".")[0].isdigit()}
        each = len(numbered) or (len(self.tensor(0, prefix + names[0])) if names else 0)
        total = layer.placement.num_experts
        if not each or total % each:
            raise ValueError(f"{self.path(0)!r} has {each} experts under {prefix!r}, which is no share of {total}")
        count = total // each
        if isinstance(self.paths, str | os.PathLike):
            fits = count == 1 if self.path(0) == self.path(1) else not os.path.exists(self.path(count))
        else:
            fits = len(self.paths) == count
        if not fits and count > 1:  # under DDP every rank's file is whole
            raise ValueError(
                f"{total} experts at {each} a file need exactly {count} files, but {self.paths!r} is not that"
            )
        return each
