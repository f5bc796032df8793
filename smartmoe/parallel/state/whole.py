"""A tensor of all the ranks' experts, which fetches the other ranks' parts when it is first read.

So a rank that only passes its `state_dict` around needs no memory for them. As in one process, the tensor shows the
model's current values, and writing to it changes the model: each rank's write changes that rank's experts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from smartmoe.parallel import rows
from smartmoe.parallel.state.mark import hollow_storage
from smartmoe.parallel.state.readers import Share

DESCRIBING = {
    *("shape", "dtype", "device", "layout", "ndim", "names", "requires_grad", "grad", "grad_fn", "is_leaf", "_version"),
    *("size", "dim", "numel", "nelement", "ndimension", "__len__", "element_size", "itemsize", "nbytes", "stride"),
    *("storage_offset", "get_device", "is_contiguous", "is_floating_point", "is_complex", "is_cpu", "is_cuda"),
    *("is_meta", "is_sparse", "is_quantized", "is_nested", "is_inference", "__hash__", "_base"),
}
UNCHANGING = {"detach", "contiguous", "data"}
ROW_BY_ROW = {  # in place, and so done on this rank's rows alone
    *("copy_", "zero_", "fill_", "add_", "sub_", "mul_", "div_", "lerp_", "clamp_", "addcmul_", "addcdiv_"),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__"),
}


class Parts:
    """Where the parts of a `WholeTensor` are. `own` is this rank's part, if it has one."""

    def __init__(self, share: Share, key: str, own: Tensor | None, like: Tensor) -> None:
        assert share.readers is not None
        self.share, self.key, self.own, self.readers = share, key, own, share.readers
        self.shape, self.dtype, self.placement = like.shape, like.dtype, share.placement()
        self.replacements = share.replacements
        self.fetched: tuple[object, Tensor] | None = None

    def fetch(self) -> Tensor:
        """A new tensor, on the host."""
        raise NotImplementedError

    def own_part(self, whole: Tensor) -> Tensor:
        return whole

    def read(self, peers: Sequence[int], in_step: bool = True) -> dict[int, Tensor]:
        if self.is_detached():
            raise RuntimeError(
                f"this state_dict's {self.key} is from before the experts moved or were replaced, so the other ranks "
                "no longer hold it. Take a new state_dict(), or keep a copy.deepcopy() of it."
            )
        return self.readers.read(self.share, self.key, peers, in_step)

    def is_detached(self) -> bool:
        return self.share.replacements != self.replacements or self.share.placement() is not self.placement

    def moment(self) -> object:
        return None if self.is_detached() else (self.share.clock(self.key), self.share.edits(self.key))

    def value(self) -> Tensor:
        if self.fetched is None or self.moment() not in (self.fetched[0], None):
            with torch.inference_mode(False):  # for the version counter, which shows writes
                self.fetched = self.moment(), self.fetch()
        value = self.fetched[1]
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            found, wanted = f"{value.dtype} {list(value.shape)}", f"{self.dtype} {list(self.shape)}"
            raise RuntimeError(f"the other ranks' {self.key} is {found}, but this state_dict expects {wanted}")
        return value

    def note_write(self) -> None:
        if self.own is not None:
            self.share.writes[self.key] += 1


class Stack(Parts):
    """Each rank has some of its rows."""

    def __init__(self, share: Share, key: str, own: Tensor) -> None:
        shape = share.placement().num_experts, *own.shape[1:]
        super().__init__(share, key, own, torch.empty(shape, dtype=own.dtype, device="meta"))
        self.rank, self.mine = self.readers.server.rank, own
        self.ids = self.placement.experts_of(self.rank)

    def fetch(self) -> Tensor:
        parts = self.read([peer for peer in self.readers.server.peers if self.placement.sizes[peer]])
        parts[self.rank] = self.mine.cpu()
        return rows.join([rows.cut(parts[rank], run.start, run.stop) for _, (rank, run) in sorted(self.runs().items())])

    def own_part(self, whole: Tensor) -> Tensor:
        return rows.take(whole, self.ids)

    def runs(self) -> dict[int, tuple[int, slice]]:
        """By its first expert, each stretch of experts that one rank holds in order: that rank, and its rows there."""
        held = {rank: self.placement.experts_of(rank) for rank in range(self.placement.world_size)}
        return {ids[run.start]: (rank, run) for rank, ids in held.items() for run in rows.runs(ids)}


class Remote(Parts):
    """It belongs to a module expert of another rank."""

    def __init__(self, share: Share, key: str, like: Tensor, peer: int) -> None:
        super().__init__(share, key, None, like)
        self.peer = peer

    def fetch(self) -> Tensor:
        return self.read([self.peer])[self.peer]


class Common(Parts):
    """It serves all of a rank's experts, so one process would have it too only if it is equal on all ranks."""

    def __init__(self, share: Share, key: str, own: Tensor) -> None:
        super().__init__(share, key, own, own)
        self.mine = own

    def fetch(self) -> Tensor:
        mine = self.mine.to("cpu", copy=True)
        peers = [peer for peer in self.readers.server.peers if self.placement.sizes[peer]]
        if not all(torch.equal(mine, theirs) for theirs in self.read(peers).values()):
            raise mixed(self.key)
        return mine


def mixed(key: str) -> ValueError:
    return ValueError(
        f"{key!r} mixes the experts of each rank, so there is no state_dict of the whole model. Use "
        "smartmoe.save_checkpoint, which keeps it for the same ranks."
    )


_PARTS = WeakIdKeyDictionary()  # not attributes, which tools would copy and store with the tensor
_VIEWS = WeakIdKeyDictionary()  # for a view: its values, the whole that they lie in, and when that was fetched


class WholeTensor(Tensor):
    @staticmethod
    def of(parts: Parts, device: torch.device) -> Tensor:
        tensor = Tensor._make_wrapper_subclass(WholeTensor, parts.shape, dtype=parts.dtype, device=device)
        _PARTS[tensor] = parts
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        kwargs, first = kwargs or {}, args[0] if args else None
        if name in DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if isinstance(first, WholeTensor) and (parts := parts_of(first)):
            if name in UNCHANGING or (name in ("to", "cpu") and _changes_nothing(function, args, kwargs)):
                return first
            if name == "untyped_storage" and (parts.fetched is None or not first.is_cpu):
                return hollow_storage(first)  # on a GPU, passing copies could get one address and be taken for ties
            if name in ROW_BY_ROW and _wrote_own_rows(parts, function, args, kwargs):
                return first
        return _on_fetched(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_fetched(function, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_VIEWS[self][0] if self in _VIEWS else _PARTS[self].value()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone() if self in _VIEWS else _PARTS[self].fetch().to(self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        """It fetches nothing, since debuggers and logs call it at any time."""
        return f"WholeTensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    # torch.distributed.checkpoint's protocol. Any rank can write any stretch of experts, and each loads its own.

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner  # slow to import

        if isinstance(parts := parts_of(self), Common):
            parts.fetch()  # which refuses it unless all ranks agree
        kind, properties = planner.WriteItemType.SHARD, metadata.TensorProperties(self.dtype)
        data = [planner.TensorWriteData(chunk, properties, self.shape) for chunk in self._chunks(own=False)]
        return [planner.WriteItem(metadata.MetadataIndex(key, d.chunk.offsets), kind, tensor_data=d) for d in data]

    def __create_chunk_list__(self) -> list[Any]:
        chunks = self._chunks(own=True)
        if parts := parts_of(self):
            parts.fetched = None
            if len(chunks) > 1 and parts.own is not None and rows.is_quantised(parts.own):
                raise ValueError(f"{parts.key!r} is quantised and its experts have moved: use smartmoe.load_checkpoint")
        return chunks

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        if not isinstance(parts := parts_of(self), Stack):
            return parts.mine if isinstance(parts, Common) else self
        rank, run = parts.runs()[index.offset[0]]
        held = parts.mine if rank == parts.rank else parts.read([rank], in_step=False)[rank]
        return held if len(held) == run.stop - run.start else rows.cut(held, run.start, run.stop)

    def _chunks(self, own: bool) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata  # slow to import

        parts, zeros = parts_of(self), (0,) * self.dim()
        if not isinstance(parts, Stack):
            return [] if own and isinstance(parts, Remote) else [ChunkStorageMetadata(torch.Size(zeros), self.shape)]
        return [
            ChunkStorageMetadata(torch.Size((first, *zeros[1:])), torch.Size((run.stop - run.start, *self.shape[1:])))
            for first, (rank, run) in parts.runs().items()
            if rank == parts.rank or not own
        ]


def parts_of(value: object) -> Parts | None:
    return _PARTS.get(value) if isinstance(value, WholeTensor) and value not in _VIEWS else None


def fetched(value: Tensor) -> Tensor:
    """A plain tensor, which `value` does not keep."""
    return parts.fetch() if (parts := parts_of(value)) else value


def own_rows(value: Tensor, ids: list[int]) -> Tensor:
    """The rows `ids` of a whole stack. Nothing is fetched if they are the ones that this rank holds."""
    if isinstance(parts := parts_of(value), Stack) and parts.ids == ids:
        return parts.mine
    return rows.take(fetched(value), ids)


def _changes_nothing(function: Callable, args: Any, kwargs: dict[str, Any]) -> bool:
    probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    return not any(isinstance(each, Tensor) for each in args[1:]) and function(probe, *args[1:], **kwargs) is probe


def _wrote_own_rows(parts: Parts, function: Callable, args: Any, kwargs: dict[str, Any]) -> bool:
    def own(value: Tensor) -> Tensor:
        if (theirs := parts_of(value)) and isinstance(theirs, Common):
            return theirs.mine
        has_rows = isinstance(parts, Stack) and value.dim() == len(parts.shape) and len(value) == parts.shape[0]
        return own_rows(value, parts.ids) if has_rows else value  # type: ignore[attr-defined]

    if parts.is_detached():
        return False
    if parts.own is not None:
        rest, kwargs = tree_map_only(Tensor, own, (args[1:], kwargs))
        parts.note_write()
        function(parts.own, *rest, **kwargs)
    parts.fetched = None
    return True


def _on_fetched(function: Callable, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` on plain tensors. What it writes, now or later through a view, goes to this rank's experts."""
    views = {}
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, WholeTensor) and id(tensor) not in views:
            parts = _PARTS[tensor]
            if tensor not in _VIEWS:
                with torch.inference_mode(False):
                    whole = parts.value().to(tensor.device)
            view, whole, moment = _VIEWS[tensor] if tensor in _VIEWS else (whole, whole, parts.moment())
            views[id(tensor)] = tensor, view, whole, moment, whole._version
    args, kwargs = tree_map_only(WholeTensor, lambda tensor: views[id(tensor)][1], (args, kwargs))
    result = function(*args, **kwargs)
    for tensor, _, whole, moment, version in views.values():
        if whole._version != version:
            _write_back(_PARTS[tensor], whole, moment)

    def still_linked(output: Tensor) -> Tensor:
        for tensor, view, whole, moment, _ in views.values():
            if output is view:
                return tensor
            if output._base is whole:
                linked = Tensor._make_wrapper_subclass(
                    WholeTensor, output.shape, output.stride(), dtype=output.dtype, device=output.device
                )
                _PARTS[linked], _VIEWS[linked] = _PARTS[tensor], (output, whole, moment)
                return linked
        return output

    return tree_map_only(Tensor, still_linked, result) if isinstance(result, Tensor | tuple | list) else result


def _write_back(parts: Parts, whole: Tensor, moment: object) -> None:
    current = parts.fetched is not None and parts.fetched[0] == parts.moment()
    if parts.fetched is None or not current or (whole is not parts.fetched[1] and moment != parts.moment()):
        raise RuntimeError(f"this view of {parts.key} is from before the experts last changed: take a new one")
    if parts.own is not None:
        parts.note_write()
        parts.own.copy_(parts.own_part(whole))
    parts.fetched = parts.moment(), whole.cpu()
