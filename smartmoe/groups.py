"""Small helpers for process groups: a reference to one that can be copied, and what torch does not tell about one."""

from datetime import timedelta
from importlib import import_module
from typing import Any

import torch.distributed as dist

FOREVER = timedelta(days=3650)  # torch cannot wait without a timeout, and one that expires closes gloo's connections

# Optimizers and gates import this module of torch's sooner or later. Its default arguments would then hold the default
# group for good, so that `destroy_process_group` could not end the group's threads or free its communicators.
if not dist.is_initialized():
    import_module("torch.distributed.nn")


class GroupRef:
    """None stands for the default group. A copy refers to the same group; a pickle finds it again by its name."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the process group that it was given")
        self.group = None if dist.is_initialized() and group is dist.group.WORLD else group

    def get(self) -> dist.ProcessGroup | None:
        return dist.group.WORLD if self.group is None else self.group

    def __deepcopy__(self, memo: dict[int, Any]) -> "GroupRef":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (None if self.group is None else self.group.group_name,)


def backend_of(group: dist.ProcessGroup | None, device_type: str) -> str | None:
    """The backend, such as "nccl", with which the group sends tensors of that device type, or None if it cannot.

    `dist.get_backend` does not tell: after a plain `init_process_group()` it answers "undefined".
    """
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(",")).get(device_type)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """torch has no public way to ask."""
    return group._get_backend(group._device_types[0]).options._timeout  # type: ignore[attr-defined]


def is_alive(group: dist.ProcessGroup | None) -> bool:
    """Whether there is such a group, and it has not been destroyed."""
    try:
        return group is not None and bool(dist.get_backend(group))
    except ValueError:
        return False


def _named(name: Any) -> GroupRef:
    return GroupRef(None if name is None else dist.distributed_c10d._resolve_process_group(name))


def rank_and_size() -> tuple[int, int]:
    """In the default group; a process without one is rank 0 of 1."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_size()[0] == 0
