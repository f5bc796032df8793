"""The real stream manager on its own, under the fake."""

import os
import random
import threading
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from fake.cuda import GREATEST_PRIORITY
from fake.rig import on_fake_gpus
from fake.timeline import HostSync, Timeline
from transfers import exchange_ranks, open_native, threads

from smartmoe.experts.reserved_sms import EXCHANGE_SMS
from smartmoe.transport import native


def exchange_at_random(gpu, non_blocking):
    gpu.non_blocking = non_blocking
    transport, rank, size, chance = open_native(), dist.get_rank(), dist.get_world_size(), random.Random(0)
    for case in range(24):
        table = [[chance.choice([0, 0, 1, 5]) * (case > 0) for _ in range(size)] for _ in range(size)]
        shape, dtype = chance.choice([(), (3,), (2, 2)]), chance.choice([torch.uint8, torch.bfloat16, torch.int64])
        sends, receives = table[rank], [row[rank] for row in table]

        def rows(labels, counts, shape=shape, dtype=dtype):
            return torch.cat([torch.full((count, *shape), label, dtype=dtype) for label, count in zip(labels, counts)])

        with gpu.on_stream(gpu.new_stream()):
            transfer = transport.prepare(torch.empty(sum(receives), *shape, dtype=dtype), receives, sends, case % 2)
            transfer.start(rows(range(10 * rank, 10 * rank + size), sends))
            arrived = transfer.wait() if case % 3 else transfer.read()
            assert torch.equal(arrived, rows(range(rank, 10 * size, 10), receives))


@pytest.mark.parametrize(("size", "non_blocking"), [(1, False), (3, False), (2, True)])
def test_rows_reach_their_ranks(size, non_blocking):
    on_fake_gpus(size, exchange_at_random, non_blocking)


def own_and_release(gpu):
    threads_before, transport = threads(), open_native()
    assert [peers for name, peers in gpu.launches if "c10d" not in name] == [{0, 1}], "a warm-up with every peer"
    assert len(gpu.communicators) == 1
    exchange_ranks(transport, lane=1).wait()
    for stream in 2 * [gpu.new_stream(), gpu.new_stream()]:
        with gpu.on_stream(stream), transport.computing() as beside:
            assert gpu.streams[gpu.thread.stream].name == "smartmoe compute"
            with beside():
                assert gpu.thread.stream == stream.cuda_stream
    assert [communicator.max_ctas for communicator in gpu.communicators.values()] == 2 * [EXCHANGE_SMS]
    assert [(stream.name, stream.priority) for stream in gpu.streams.values()] == [
        ("smartmoe NCCL lane 0", GREATEST_PRIORITY),
        ("smartmoe counts to host", GREATEST_PRIORITY),
        ("smartmoe NCCL lane 1", GREATEST_PRIORITY),
        ("smartmoe counts to host", GREATEST_PRIORITY),
        *2 * [("smartmoe compute", 0)],
    ]
    del transport
    assert not gpu.communicators and not gpu.allocations and not gpu.aborted
    assert [stream.name for stream in gpu.streams.values()] == 2 * ["smartmoe compute"]
    assert threads(at_most=threads_before) == threads_before


def test_a_transport_owns_its_streams_and_releases_them():
    on_fake_gpus(2, own_and_release)


def exchange_inside_nodes(gpu, nodes):
    transport, rank = open_native(nodes=nodes), dist.get_rank()
    near = [int(node == nodes[rank]) for node in nodes]
    node = [peer for peer, is_near in enumerate(near) if is_near]
    transfer = transport.prepare(torch.empty(len(node)), near, near, lane=1)
    transfer.start(torch.tensor([10.0 * rank + peer for peer in node]))
    assert transfer.read().tolist() == [10 * peer + rank for peer in node]
    assert [each.ranks for each in gpu.communicators.values()] == [[0, 1, 2, 3], node]
    with pytest.raises(ValueError, match="only the ranks of this node"):
        exchange_ranks(transport, lane=1)


@pytest.mark.parametrize("nodes", ["abab", "abbb"])
def test_the_second_lane_has_a_communicator_of_its_node_only(nodes):
    on_fake_gpus(4, exchange_inside_nodes, nodes)


def misuse_buffers(gpu):
    transport = open_native()
    for outgoing in (
        torch.ones(3, 2),
        torch.ones(2, 2).t(),
        torch.ones(2, 2).double(),
        torch.ones(2, 2, device="meta"),
    ):
        with pytest.raises(ValueError, match="expected 2 contiguous rows of 8 bytes"):
            transport.prepare(torch.empty(2, 2), [1, 1], [1, 1]).start(outgoing)
    exchange_ranks(transport)  # dropped in flight; the next allocation may get its buffers
    assert exchange_ranks(transport).wait().tolist() == [0, 1]


def test_wrong_and_dropped_buffers_do_no_harm():
    on_fake_gpus(2, misuse_buffers)


def read_beside_other_work(gpu):
    transport = open_native()
    with gpu.recording() as log:
        transfer = exchange_ranks(transport)
        torch.ones(2, 2).sum()
        later = exchange_ranks(transport)
        assert transfer.read().tolist() == [0, 1]
    later.wait()
    timeline = Timeline(log)
    assert sum(isinstance(entry, HostSync) for entry in log) == 1
    assert not next(each for each in timeline.stamps if each.work.name == "sum").precedes(timeline.host)


def test_reading_does_not_wait_for_work_queued_after_the_start():
    on_fake_gpus(2, read_beside_other_work)


def capture(gpu):
    transport = open_native()
    exchange_ranks(transport).wait()  # the watchdog looks at this one during the capture
    with gpu.on_stream(gpu.new_stream()), gpu.capturing(), gpu.recording() as log:
        with transport.computing():
            arrived = exchange_ranks(transport).wait()
        arrived = arrived + exchange_ranks(transport).wait()
        time.sleep(0.15)
        last = arrived.clone()
    stamps = Timeline(log).stamps
    assert all(each.precedes(stamps[-1].clock) for each in stamps), "every stream must rejoin the captured one"
    assert last.tolist() == [0, 2]
    assert exchange_ranks(transport).read().tolist() == [0, 1]


def test_transfers_can_be_captured_in_a_graph():
    on_fake_gpus(2, capture)


def replay_beside_an_eager_rank(gpu, registers=False):
    gpu.registers_in_graphs |= registers
    transport = open_native()
    with gpu.on_stream(gpu.new_stream()):
        with gpu.capturing() if dist.get_rank() == 0 else nullcontext():
            arrived = exchange_ranks(transport).wait()
        assert arrived.tolist() == [0, 1]


def test_a_rank_that_replays_a_graph_can_meet_one_that_runs_eagerly():
    on_fake_gpus(2, replay_beside_an_eager_rank)
    with pytest.raises(AssertionError, match="only one end .* has registered its buffer"):
        on_fake_gpus(2, replay_beside_an_eager_rank, registers=True)


def cross_communicators(gpu):
    transport = open_native()
    if dist.get_rank() == 0:
        exchange_ranks(transport).wait()
    summed = dist.all_reduce(torch.ones(1), async_op=True)
    if dist.get_rank() == 1:
        exchange_ranks(transport).wait()
    summed.wait()


def test_the_fake_catches_two_orders_of_communicators():
    with pytest.raises(AssertionError, match="different orders"):
        on_fake_gpus(2, cross_communicators)


def drop_on_another_thread(gpu):
    held = [open_native()]
    collector = threading.Thread(target=held.clear)
    collector.start()
    collector.join()
    assert not gpu.communicators


def test_a_thread_that_only_collects_the_transport_opens_no_context_on_gpu_0():
    on_fake_gpus(1, drop_on_another_thread)


def fork_and_drop(gpu):
    transport = open_native()
    child = os.fork()
    if not child:
        transport.watchdog.close()
        os._exit(len(gpu.communicators))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_forked_child_leaves_the_communicator_alone():
    on_fake_gpus(1, fork_and_drop)


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_unavailable_says_why(monkeypatch):
    assert native.unavailable() == "this build of torch has no CUDA"
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    assert "libcudart.so.99" in native.unavailable()
