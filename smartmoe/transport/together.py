"""One rank's exception, raised on all of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from smartmoe.groups import backend_of
from smartmoe.transport.group import ExpertGroup


def device_of(group: dist.ProcessGroup) -> torch.device:
    """A device whose tensors the group can send."""
    if backend_of(group, "cpu") or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def together(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """All ranks leave the block together, or all raise. The block itself must not communicate.

    The other ranks' exception names the rank that failed, and is of the same built-in kind.
    """
    if not dist.is_initialized() or dist.get_world_size(group) == 1:
        yield
        return
    group = group or dist.group.WORLD
    assert group is not None
    ep_group = ExpertGroup.of(group, device_of(group))
    try:
        yield
    except Exception as error:
        ep_group.refuse(error)
    ep_group.handshake("a step that all ranks take together", (("a step", "that all ranks take together"),))
