"""Where a rank's tensors lie in a checkpoint, which numbers experts globally and knows nothing of ranks or wrappers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from smartmoe.distributed import DistributedGroupedDataParallel
from smartmoe.groups import rank_and_size
from smartmoe.parallel import rows
from smartmoe.parallel.experts import layers_with_experts
from smartmoe.parallel.groups import ranks_of
from smartmoe.parallel.state.mark import LAYER_KEY, OPTIMIZER_KEY
from smartmoe.parallel.state.share import local_state_dicts
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_sharded, local

WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}  # added by torch.compile and by checkpoint_wrapper
PIECE_BYTES = 8 << 20  # a piece is read whole, so large experts get one each
VARIANTS = "variants"  # the key of the table of values that differ between ranks

Optimizers = Optimizer | Sequence[Optimizer] | None


@dataclass(frozen=True)
class Place:
    """A key in the checkpoint. If the tensor is a stack of experts, `rows` has their ids among `total`."""

    key: str
    rows: tuple[int, ...] | None = None
    total: int = 0
    first_rank: int | None = None  # of the ranks that share out the experts

    def holder(self, value: Any) -> int:
        """The first of the ranks that hold one copy of the value between them. Other copies may differ from it."""
        rank = rank_and_size()[0]
        first = rank if self.first_rank is None else self.first_rank
        return first + int(value.device_mesh.mesh.min()) - rank if is_sharded(value) else first

    def shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape if self.rows is None else torch.Size((self.total, *tensor.shape[1:]))

    def pieces(self, tensor: Any) -> Iterator[tuple[torch.Size, Tensor]]:
        """Views of what this rank holds of `tensor`, each with its offsets in the stored one."""
        held = local(tensor.detach())
        if not held.numel():
            return
        offsets = tensor.__create_chunk_list__()[0].offsets if is_sharded(tensor) else (0,) * tensor.dim()
        if self.rows is None:
            yield torch.Size(offsets), held
            return
        ids = self.rows[offsets[0] :][: len(held)]
        longest = None if rows.is_quantised(held) else math.ceil(PIECE_BYTES * len(held) / held.nbytes)
        for run in rows.runs(ids, longest):
            yield torch.Size((ids[run.start], *offsets[1:])), rows.cut(held, run.start, run.stop)

    def of_state(self, optimizer: int, name: str, value: Any) -> "Place":
        """The place of something that an optimizer keeps for the parameter at this place."""
        key = f"{self.states(optimizer)}/{name}"
        if self.rows is None or rows.by_expert(value, len(self.rows)):
            return replace(self, key=key)
        return Place(key if rows.is_scalar(value) else key + share_mark(self.rows))

    def states(self, optimizer: int) -> str:
        return f"optimizer{optimizer}/{self.key.removeprefix('model/')}"


def box(tensor: Tensor, offsets: torch.Size, sizes: torch.Size) -> Tensor:
    return tensor[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes))]


def share_mark(ids: Sequence[int]) -> str:
    """Ends the key of a tensor that serves a rank's experts together, and so fits only a rank with the same ones."""
    return "@" + ",".join(map(str, ids))


def variant_key(key: str, number: int) -> str:
    return f"{key}#{number}" if number else key


class Layout:
    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model)
        self.layers = {plain(prefix): layer for prefix, layer in layers_with_experts(self.model)}
        with local_state_dicts():
            self.state = self.model.state_dict()
        self.notes = {
            prefix.removesuffix(layer.experts_prefix) + key
            for prefix, layer in self.layers.items()
            for key in ("placement", LAYER_KEY)
        }
        self.entries = {name: value for name, value in self.state.items() if plain(name) not in self.notes}
        if meta := [name for name, value in self.entries.items() if isinstance(value, Tensor) and value.is_meta]:
            raise ValueError(f"{meta[0]} is on the meta device: call model.to_empty(device=...) first")

    def split(self, name: str) -> tuple[str, RoutedExperts | None, str]:
        """The prefix of the experts that `name` belongs to, their layer, and the rest of the name."""
        name, end = plain(name), 0
        while name[:end] not in self.layers:
            if not (end := name.find(".", end) + 1):
                return "", None, name
        return name[:end], self.layers[name[:end]], name[end:]

    def place(self, name: str, value: Any) -> Place:
        prefix, layer, rest = self.split(name)
        key = f"model/{prefix}{rest}"
        if layer is None:
            return Place(key)
        ids = tuple(layer.placement.experts_of(layer.rank))
        first_rank = min(ranks_of(layer.group)) if layer.group else None
        if isinstance(layer.experts, nn.ModuleList):
            index, rest = rest.split(".", 1)
            return Place(f"model/{prefix}{ids[int(index)]}.{rest}", first_rank=first_rank)
        if rows.by_expert(value, len(ids), rest):
            return Place(key, ids, layer.placement.num_experts, first_rank)
        return Place(key + share_mark(ids))

    def former_names(self) -> Iterator[tuple[str, str, bool]]:
        """Each parameter that the first release called otherwise: both names, and whether it was transposed."""
        for prefix, layer in self.layers.items():
            for former, (name, transposed) in getattr(layer, "former_names", {}).items():
                yield prefix + former, prefix + name, transposed

    def parameters(self, optimizer: Optimizer) -> list[tuple[Tensor, Place]]:
        """In the order in which the optimizer's `state_dict` numbers them."""
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not all(p in names for p in parameters):
            raise ValueError("the optimizer has parameters that are not the model's: build it after wrapping the model")
        return [(p, self.place(names[p], p)) for p in parameters]

    def groups(self, optimizer: Optimizer) -> dict[str, int]:
        """The number of each parameter's group, by its key."""
        numbers = [number for number, group in enumerate(optimizer.param_groups) for _ in group["params"]]
        return {place.key: number for (_, place), number in zip(self.parameters(optimizer), numbers)}

    def fill(self, copies: Sequence[Callable[[], object]]) -> None:
        """Make the copies into views of `state`."""
        for copy in copies:
            copy()
        self.model.load_state_dict(self.state)  # for modules whose state is not simply their tensors


def local_state(optimizer: Optimizer) -> dict[str, Any]:
    """Its `state_dict` with this rank's experts, and without the marks that say so."""
    with local_state_dicts():
        saved = optimizer.state_dict()
    unmarked = {index: {k: v for k, v in each.items() if k != OPTIMIZER_KEY} for index, each in saved["state"].items()}
    return saved | {"state": unmarked}


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel | DistributedGroupedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def listed(optimizers: Optimizers) -> Sequence[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else optimizers or []
