"""The fake NCCL, in the manner of fake.cuda."""

import ctypes
import os
import queue
from dataclasses import dataclass

import torch.distributed as dist

from fake.cuda import Cuda, put
from fake.wire import Wire

REMOTE_ERROR, IN_PROGRESS, ID_BYTES = 6, 7, 128
CLUSTER_SIZE_OFFSET, MAX_CTAS_OFFSET = 20, 28


@dataclass
class Communicator:
    name: str
    ranks: list  # in the default group
    max_ctas: int
    error: int = 0
    unqueued: list | None = None
    polls: int = 0


@dataclass
class Message:
    sending: bool
    address: int
    size: int
    peer: int
    communicator: int
    stream: int


class Gpu(Cuda):
    def __init__(self, rank):
        super().__init__()
        self.rank, self.wire = rank, Wire()
        self.communicators, self.aborted = {}, 0
        self.store, self.version = dist.group.WORLD.get_group_store(), 22809
        # NCCL reads a variable once. At worst that is now, in a collective that the program has already run.
        self.launches_in_order = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT", "0") != "0"
        self.registers_in_graphs = os.environ.get("NCCL_GRAPH_REGISTER", "1") != "0"
        self.launches = []  # (communicator's name, peers), with torch's own collectives among them
        self.patience = 100.0  # seconds after which a silent peer counts as stalled
        self.non_blocking = False  # as with NCCL_COMM_BLOCKING=0
        self.group = []

    def ncclGetVersion(self, version):
        put(version, self.version, ctypes.c_int)

    def ncclGetErrorString(self, argument):
        return ctypes.addressof(self.text)

    ncclGetLastError = ncclGetErrorString

    def ncclGetUniqueId(self, unique):
        ctypes.memmove(unique, os.urandom(ID_BYTES), ID_BYTES)
        self.store.set(ctypes.string_at(unique, 8).hex(), "made")

    def ncclCommInitRankConfig(self, communicator, size, unique, rank, config):
        cluster_size, max_ctas = (
            ctypes.c_int.from_address(config + offset).value for offset in (CLUSTER_SIZE_OFFSET, MAX_CTAS_OFFSET)
        )
        self.require(cluster_size == 0, "clusters of blocks may not fit into the SMs that a GEMM leaves")
        self.require(self.launches_in_order, "a communicator beside torch's may deadlock without an implicit order")
        name, handle = ctypes.string_at(unique, 8).hex(), next(self.handles)
        self.require(self.store.check([name]), "no rank has made this id")
        self.store.set(f"{name}/{rank}", str(self.rank))
        ranks = [int(self.store.get(f"{name}/{peer}")) for peer in range(size)]
        self.require(ranks[rank] == self.rank and len(set(ranks)) == size, "two ranks took one place")
        self.communicators[handle] = Communicator(name, ranks, max_ctas)
        put(communicator, handle)
        return IN_PROGRESS if self.non_blocking else None

    def ncclCommDestroy(self, communicator):
        self.require(not self.stuck, "ncclCommDestroy hangs behind a stalled transfer")
        del self.communicators[communicator]

    def ncclCommAbort(self, communicator):
        del self.communicators[communicator]
        self.aborted += 1
        self.stuck.clear()
        self.freed_by_abort.set()

    def ncclCommGetAsyncError(self, communicator, state):
        communicator = self.communicators[communicator]
        communicator.polls += 1
        if communicator.unqueued and communicator.polls > 1:
            self.launch(communicator, communicator.unqueued)
            communicator.unqueued = None
        put(state, IN_PROGRESS if communicator.unqueued else communicator.error, ctypes.c_int)

    def ncclGroupStart(self):
        self.group = []

    def ncclSend(self, address, size, kind, peer, communicator, stream):
        self.group.append(Message(True, address, size, peer, communicator, stream))

    def ncclRecv(self, address, size, kind, peer, communicator, stream):
        self.group.append(Message(False, address, size, peer, communicator, stream))

    def ncclGroupEnd(self):
        self.require(len({(each.communicator, each.stream) for each in self.group}) == 1, "a group joins its streams")
        self.require(all(each.size for each in self.group), "an empty message needs its match too")
        communicator = self.communicators[self.group[0].communicator]
        if self.non_blocking:
            communicator.unqueued, communicator.polls = self.group, 0
            return IN_PROGRESS
        self.launch(communicator, self.group)

    def launch(self, communicator, messages):
        stream = messages[0].stream
        registered = self.registers_in_graphs and stream in self.captured  # the peer maps it, and expects the same
        self.launches.append((communicator.name, {communicator.ranks[each.peer] for each in messages}))
        accesses = [found for each in messages for found in self.access(each.address, each.size, not each.sending)]
        self.work(stream, "nccl", accesses)
        if stream in self.stuck:
            return
        try:
            for message in sorted(messages, key=lambda each: not each.sending):
                self.carry(communicator, message, registered)
        except (queue.Empty, ConnectionError) as error:
            self.freed_by_abort.clear()
            self.stuck.add(stream)
            if isinstance(error, ConnectionError):
                communicator.error = REMOTE_ERROR

    def carry(self, communicator, message, registered):
        peer = communicator.ranks[message.peer]
        if message.sending:
            self.wire.send(peer, (communicator.name, registered, ctypes.string_at(message.address, message.size)))
            return
        name, theirs, payload = self.wire.receive(peer, self.patience)
        assert name == communicator.name, f"rank {peer} takes its communicators in another order"
        assert theirs == registered, f"only one end of a message from rank {peer} has registered its buffer"
        assert len(payload) == message.size, f"rank {peer} sent {len(payload)} bytes, not {message.size}"
        ctypes.memmove(message.address, payload, message.size)
