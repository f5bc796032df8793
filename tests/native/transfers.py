"""What the tests of the bare transport share."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from smartmoe.transport.native import NativeTransport
from smartmoe.transport.nodes import Nodes


def hasty_group(seconds):
    """All ranks, with a timeout that is too short for setting the group up on a busy machine."""
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=seconds))
    dist.barrier()
    return group


def open_native(group=None, nodes=None):
    """`nodes` has each rank's node. By default they share one."""
    transport = NativeTransport(group or dist.group.WORLD, torch.device("cpu"))
    transport.nodes = Nodes(nodes or [0] * transport.size)
    return transport


def exchange_ranks(transport, lane=0):
    """Start sending this rank's number to every rank."""
    size = dist.get_world_size()
    transfer = transport.prepare(torch.empty(size), [1] * size, [1] * size, lane)
    transfer.start(torch.full((size,), float(dist.get_rank())))
    return transfer


def threads(at_most=float("inf")):
    """The number of this process's threads, after giving those that are ending a moment to go."""
    deadline = time.monotonic() + 2
    while (count := len(os.listdir("/proc/self/task"))) > at_most and time.monotonic() < deadline:
        time.sleep(0.01)
    return count
