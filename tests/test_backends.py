"""What a group can send follows from its backends, however `init_process_group` was called."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from ranks import on_ranks

from smartmoe.groups import backend_of
from smartmoe.transport.together import device_of


def initialise_in_each_way():
    for backend, on_cuda in (None, None), ("gloo", "gloo"), ("cpu:gloo", None), ("cpu:gloo,cuda:gloo", "gloo"):
        dist.destroy_process_group()
        with patch("torch._C._get_accelerator", lambda: torch.device("cpu")):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            groups = dist.group.WORLD, dist.new_group()
        for group in groups:
            assert (backend_of(group, "cpu"), backend_of(group, "cuda")) == ("gloo", on_cuda)
            with patch("torch.cuda.is_available", lambda: True):
                assert device_of(group) == torch.device("cpu")


def test_the_backend_is_known_after_a_plain_init_process_group():
    on_ranks(1, initialise_in_each_way, fresh=True)
