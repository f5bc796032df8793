"""What this rank holds of a layer's state, and which contract the layer's `state_dict` keeps."""

import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from itertools import count
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from smartmoe.parallel.state.mark import Saving, check_owner
from smartmoe.parallel.state.readers import Readers, Share
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts


class Contract(Enum):
    SHARE = "this rank's share"
    WHOLE = "the state of one process"
    DTENSORS = "DTensors of all the experts"
    LOCAL_NAMES = "module experts under this rank's own numbers, with no mark; other experts as the wrapper has them"


_ASKED_FOR: ContextVar[Contract | None] = ContextVar("contract", default=None)


@contextmanager
def contract(wanted: Contract) -> Iterator[None]:
    token = _ASKED_FOR.set(wanted)
    try:
        yield
    finally:
        _ASKED_FOR.reset(token)


@contextmanager
def local_state_dicts() -> Iterator[None]:
    """Within the block, `state_dict()` of a model or an optimizer has only this rank's experts, under any wrapper."""
    with contract(Contract.SHARE):
        yield


class LayerShare(Share):
    """An attribute of each spread layer. Its values are the `state_dict` of the layer's experts."""

    def __init__(self, rank: int | None = None) -> None:
        super().__init__()
        self.wrapper, self._rank = Contract.SHARE, rank
        self.is_wrapped = False  # itself, and not only the layer that it is a copy of
        self.was_loaded = False  # since the layer was last wrapped
        self.mesh: DeviceMesh | None = None  # under FSDP2: the expert group, and then the experts' replicas
        self.optimizers: weakref.WeakValueDictionary[int, Share] = weakref.WeakValueDictionary()
        self.optimizer_numbers, self._copies = count(), Counter[int]()
        self._versions: dict[int, int] = {}
        self._modules: dict[str, Any] = {}
        self._publish_as: tuple[Readers, str] | None = None  # for a copy, once it has its layer

    def bind(self, layer: RoutedExperts) -> None:
        self.layer, self._modules, self._placement = weakref.ref(layer), layer._modules, layer.placement
        if not layer.experts_prefix:
            self._modules = {"experts": _tensors_of(layer)}
        self._counted_from = layer.placement
        if layer.group is not None:
            if self._rank is not None:
                check_owner((self._rank, layer.world_size), (layer.rank, layer.world_size), "this pickled model")
            self._rank = layer.rank
        if self._publish_as is not None:
            self.publish(*self._publish_as)

    @property
    def experts(self) -> nn.Module:
        return self._modules["experts"]

    @property
    def rank(self) -> int | None:
        """It outlasts the process group, as a final save may."""
        if dist.is_initialized() and self._rank is None and (layer := self.layer()):
            self._rank = layer.rank
        return self._rank

    @property
    def contract(self) -> Contract:
        wanted = _ASKED_FOR.get()
        if wanted is Contract.WHOLE and self.wrapper is Contract.SHARE and self.readers is not None:
            return wanted
        if wanted is Contract.LOCAL_NAMES and self.wrapper is not Contract.SHARE and is_list(self):
            return wanted
        return wanted if wanted is Contract.SHARE else self.wrapper

    @property
    def is_copy(self) -> bool:
        return self.wrapper is Contract.WHOLE and not self.is_wrapped

    @property
    def has_global_numbers(self) -> bool:
        return self.contract in (Contract.WHOLE, Contract.DTENSORS)

    def placement(self) -> Placement:
        if (layer := self.layer()) is not None:
            self._placement = layer.placement
        return self._placement

    def ids(self) -> list[int]:
        """The global ids of this rank's experts."""
        return self.placement().experts_of(self.rank or 0)

    def values(self) -> dict[str, Any]:
        return self.experts.state_dict(keep_vars=True)

    def edits(self, key: str) -> float:
        """Buffers change in each rank's own way, and so does everything when experts move."""
        with suppress(AttributeError, RuntimeError):
            parameter = self.experts.get_parameter(key)
            if self.placement() is self._counted_from:
                return parameter._version - self._versions.get(id(parameter), parameter._version - 1)
        return 0

    def count_edits_from_now(self, parameters: Iterable[Tensor]) -> None:
        self._versions |= {id(p): p._version for p in parameters if not p.is_inference()}
        self._counted_from = self.placement()

    def publish(self, readers: Readers, name: str) -> None:
        self.count_edits_from_now(self.experts.parameters())
        super().publish(readers, name)
        for number, optimizer in self.optimizers.items():
            optimizer.publish(readers, f"{name}/optimizer {number}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerShare":
        """Copies that the ranks make of one layer at one step belong together, as a moving average's shares do."""
        copy = LayerShare(self._rank)
        copy.wrapper, copy.mesh = self.wrapper, self.mesh
        if self.readers is not None:
            self._copies = Counter({self.steps: self._copies[self.steps] + 1})
            name = uuid.uuid5(uuid.NAMESPACE_OID, f"{self.name} {self.steps} {self._copies[self.steps]}")
            copy._publish_as = self.readers, f"copy {name}"
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        if (layer := self.layer()) and dist.is_initialized():
            Saving(layer.group, "model", self.steps).announce()
        return LayerShare, (self.rank,)


def is_list(share: LayerShare) -> bool:
    return isinstance(share.experts, nn.ModuleList)


def renumbered(name: str, numbers: Any) -> str:
    """The name of a module expert's tensor, with `numbers[number]` in the place of its number."""
    number, rest = name.split(".", 1)
    return f"{numbers[int(number)]}.{rest}"


def _tensors_of(layer: RoutedExperts) -> nn.Module:
    """A module that shows the layer's current tensors, without running its hooks or keeping it alive."""
    bare = nn.Module()
    for name in "_parameters", "_buffers", "_non_persistent_buffers_set", "_modules":
        vars(bare)[name] = vars(layer)[name]
    return bare


def track(layer: RoutedExperts) -> None:
    """Give a new, copied or unpickled layer its share."""
    share = vars(layer).get("_share")
    if share is None or share._modules:  # a shallow copy has the original's
        share = vars(layer)["_share"] = LayerShare()
    share.bind(layer)


def share_of(layer: RoutedExperts) -> LayerShare:
    return vars(layer)["_share"]


def serve(layer: RoutedExperts) -> bool:
    """From now on the other ranks can read this rank's share of `layer`. All ranks of its group call it.

    Returns False if the ranks cannot connect.
    """
    assert layer.group is not None
    share, readers = share_of(layer), Readers.of(layer.group)
    if readers is not None:
        share.loads = 0
        share.publish(readers, f"layer {next(readers.layer_numbers)}")
    return readers is not None
