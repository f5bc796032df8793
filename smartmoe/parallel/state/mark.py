"""The entry of a `state_dict` that says whose share of the experts it holds, and that notices being stored."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from smartmoe.parallel.polling import wait_until

LAYER_KEY = "rank"  # torch.distributed.checkpoint wants each key to be an attribute of its module
OPTIMIZER_KEY = "expert_rank"
PATIENCE_SECONDS = 5
COPIES = {"clone", "contiguous", "cpu", "detach", "to", "float", "half", "bfloat16", "double"}
STORES = {"data_ptr", "numpy", "__array__"}


class Saving:
    """One `state_dict` on its way to a file. The ranks count theirs in the group's store."""

    _warned: tuple[int, float] = (0, 0.0)  # for which group, and when

    def __init__(self, group: dist.ProcessGroup | None, kind: str, step: int) -> None:
        self.key, self.announced = f"smartmoe/stored/{kind}/{step}", group is None
        if group is not None:
            self.store, self.ranks = group.get_group_store(), dist.get_process_group_ranks(group)
            self.group, self.rank = id(group), dist.get_rank()

    def announce(self) -> None:
        """Warn unless the other ranks store their shares too. It waits, so that it is heard before the job can end."""
        if self.announced:
            return
        self.announced, missing = True, set(self.ranks)
        number = self.store.add(f"{self.key}/{self.rank}", 1)

        def all_stored() -> bool:
            missing.difference_update([rank for rank in missing if self.store.add(f"{self.key}/{rank}", 0) >= number])
            return not missing

        just_warned = self._warned[0] == self.group and time.monotonic() - self._warned[1] < PATIENCE_SECONDS
        if not just_warned and not wait_until(all_stored, PATIENCE_SECONDS):
            Saving._warned = self.group, time.monotonic()
            warnings.warn(
                f"rank {self.rank} is storing its share of the experts, but ranks {sorted(missing)} have not stored "
                "theirs, which will be lost. Save a file on each rank, or use smartmoe.save_checkpoint, or torch's "
                "DistributedDataParallel, under which one rank may save alone.",
                stacklevel=2,
            )


_SAVINGS = WeakIdKeyDictionary()  # not an attribute, which tools would copy and store with the tensor


class Mark(Tensor):
    """`[rank, ranks]`. It is a tensor under a key, since nothing else survives every file format."""

    @staticmethod
    def of(rank: int, ranks: int, saving: Saving) -> Tensor:
        return _marked(torch.tensor([rank, ranks], dtype=torch.float32, device="cpu"), saving)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, saving = function.__name__, saving_of(args[0]) if args else None
        if saving and name in STORES:
            saving.announce()
        if saving and name == "untyped_storage" and not saving.announced:
            return hollow_storage(args[0])
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return _marked(result, saving) if saving and name in COPIES else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if saving := saving_of(self):
            saving.announce()
        return torch.tensor(self.tolist(), dtype=self.dtype, device="cpu").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def _marked(value: Tensor, saving: Saving) -> Tensor:
    mark = value.as_subclass(Mark)
    _SAVINGS[mark] = saving
    return mark


def saving_of(value: object) -> Saving | None:
    return _SAVINGS.get(value) if isinstance(value, Mark) else None


_HOLLOW = WeakIdKeyDictionary()


def hollow_storage(tensor: Tensor) -> torch.UntypedStorage:
    """An address of its own, and no bytes.

    accelerate and safetensors look for tensors that share memory on every rank, also when loading. They pass over one
    with such a storage, and do not ask for its `data_ptr()`, which is then a sure sign of a save.
    """
    return _HOLLOW.setdefault(tensor, torch.UntypedStorage(1))[0:0]


def check_mark(mark: Tensor, owner: tuple[int, int], what: str, key: str) -> None:
    saved = tuple(map(round, mark.tolist()))  # a moving average may have blurred them
    check_owner(saved, owner, what, f" To copy them on purpose, delete the entry {key!r}.")


def check_owner(saved: tuple[int, ...], owner: tuple[int, int], what: str, advice: str = "") -> None:
    """Both are a rank and the number of ranks. Programs for dense models save on rank 0, and load that everywhere."""
    if saved != owner:
        raise ValueError(
            f"{what} holds only the experts of rank {saved[0]} of {saved[1]}, which would replace those of rank "
            f"{owner[0]} of {owner[1]}. Save one file for each rank, or use smartmoe.save_checkpoint.{advice}"
        )
