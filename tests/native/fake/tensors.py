"""Reports what torch's operators read, write, allocate and wait for to the fake device. CPU tensors play its memory."""

import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from fake.timeline import Access, Allocate, Free

ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
READING_ONLY_SHAPES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
}


@dataclass
class Block:
    number: int
    address: int = 0
    size: int = 0
    known: bool = False  # the contents follow from what the host has, so looking at them is no sync


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.numel() and not value.is_meta else []
    return [found for item in value for found in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def waits_for_device(name, args, kwargs):
    """Whether the host needs the values, on a GPU, before it can go on."""
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


class Watcher(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):  # spares every rank the import of torch._dynamo
        return False

    @classmethod
    def is_infra_mode(cls):  # so that it also sees what a layer hides from a user's modes
        return True

    def block(self, tensor):
        storage = tensor.untyped_storage()
        block = self.gpu.blocks.get(id(storage))
        if block is None:
            block = self.gpu.blocks[id(storage)] = Block(next(self.gpu.handles))
            self.gpu.log.append(Allocate(self.gpu.thread.stream, block.number))
            weakref.finalize(storage, self.free, id(storage))
        block.address, block.size = storage.data_ptr(), storage.nbytes()
        return block

    def free(self, key):
        self.gpu.log.append(Free(self.gpu.blocks.pop(key).number))

    def access(self, tensor, writes):
        start = tensor.storage_offset()
        end = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return Access(self.block(tensor).number, start * tensor.itemsize, end * tensor.itemsize, writes)

    def look(self, name, tensors):
        if not all(self.block(tensor).known for tensor in tensors):
            self.gpu.host_sync(self.gpu.thread.stream, name)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name, schema = kwargs or {}, operator.overloadpacket.__name__, operator._schema
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        read = [] if name in ALLOCATING | READING_ONLY_SHAPES else tensors_in([*given.values()])
        known = all([self.block(tensor).known for tensor in read])  # noqa: C419 (every block must be met)
        if waits_for_device(name, args, kwargs):
            self.look(name, read)
        result = operator(*args, **kwargs)
        created = [tensor for tensor in tensors_in(result) if id(tensor.untyped_storage()) not in self.gpu.blocks]
        changed = tensors_in([given.get(each.name) for each in schema.arguments if each.is_write])
        if operator.namespace == "c10d":
            group = dist.ProcessGroup.unbox(given["process_group"])
            self.gpu.last_group = dist.get_process_group_ranks(group)
            self.gpu.launches.append((f"c10d {group.group_name}", set(self.gpu.last_group)))
            changed, known = read, False
        known &= torch.Tag.nondeterministic_seeded not in operator.tags
        for tensor in created:
            self.block(tensor).known = known
            if name in ALLOCATING and tensor.is_floating_point():
                tensor.fill_(torch.nan)  # whatever the last owner left
        for tensor in changed:
            self.block(tensor).known &= known
        if name == "lift_fresh":
            for tensor in read:
                self.block(tensor).known = True
        if name not in ALLOCATING and (created or changed):
            accesses = [self.access(tensor, False) for tensor in read]
            self.gpu.work(
                self.gpu.thread.stream, name, accesses + [self.access(each, True) for each in created + changed]
            )
        return result
