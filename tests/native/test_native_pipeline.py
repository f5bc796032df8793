"""The real pipeline on the real stream manager. `on_fake_gpus` fails each case that has a race."""

import pytest
import torch
import torch.distributed as dist
from fake.rig import on_fake_gpus
from fake.timeline import HostSync, Timeline, Wait, Work
from reference import always_hierarchical
from torch import nn
from watched_cases import WatchedCase, fix_costs, host_syncs, labels, transfers

from smartmoe import DistributedGroupedDataParallel, FMoETransformerMLP
from smartmoe.gates import NaiveGate, SwitchGate
from smartmoe.transport import native

CHUNKS = 3
ONE_SYNC = [["forward", "count exchange", "counts"]]


def chunked(**options):
    return WatchedCase(tokens=(30, 24, 27, 21), settings={"chunks": CHUNKS, "shadow": False}, **options)


def equal_the_reference(gpu):
    WatchedCase().check()  # with the costs that the ranks measure
    fix_costs()
    for stream in torch.cuda.current_stream(), gpu.new_stream():
        with gpu.on_stream(stream):
            for kind in "plain", "gated", "opaque", "modules":
                for settings in {}, {"overlap": False}, {"chunks": CHUNKS}:
                    WatchedCase(tokens=(7, 9, 0), kind=kind, d_out=4, settings=settings).check()
            WatchedCase(among=(0,), dtype=torch.bfloat16, input_grad=False, settings={"chunks": 2}).check()


@pytest.mark.parametrize("size", [2, 3])
def test_results_equal_the_reference_on_any_stream(size):
    on_fake_gpus(size, equal_the_reference)


def train_with_gate(gate, overlap):
    torch.manual_seed(0)
    options = {"world_size": 2, "top_k": 1, "gate": gate, "overlap": overlap, "chunks": 2}
    layer = FMoETransformerMLP(2, 8, 16, shared_experts=nn.Linear(8, 8), **options)
    model = DistributedGroupedDataParallel(nn.Sequential(nn.Linear(8, 8), layer, nn.Linear(8, 8)).double())
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(3):
        model(torch.randn(20, 8).double()).square().mean().backward()
        model.allreduce_params()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
        model.zero_grad()
    return list(model.parameters())


def gates_and_wrapper(gpu):
    fix_costs()
    with gpu.on_stream(gpu.new_stream()):
        for gate in NaiveGate, SwitchGate:
            torch.testing.assert_close(train_with_gate(gate, overlap=True), train_with_gate(gate, overlap=False))


def test_gates_shared_experts_and_the_wrapper_do_not_race():
    on_fake_gpus(2, gates_and_wrapper)


def stream_race(gpu):
    """The clocks stand for every delay of the exchange or the experts, and the fake fills new memory with NaN."""
    fix_costs()
    case = chunked()
    with gpu.on_stream(gpu.new_stream()):
        overlapped, blocking = case.layer(), case.layer()
        overlapped.settings.chunks, blocking.settings.overlap = 2, False
        expected = [case.train(blocking, turn) for turn in range(5)]
        torch.testing.assert_close([case.train(overlapped, turn % 5) for turn in range(50)], 10 * expected)


def test_fifty_steps_from_another_stream_equal_those_without_overlap():
    on_fake_gpus(2, stream_race)


def drop_each_wait(gpu):
    fix_costs()
    case = chunked(dtype=torch.float32)
    # Autocast queues the weights' casts after the host's wait for the counts, which else makes the first fork idle.
    with gpu.on_stream(gpu.new_stream()), torch.autocast("cpu"):
        layer = case.layer()
        case.train(layer)
        with gpu.recording() as log:
            case.train(layer)
    waits = [position for position, entry in enumerate(log) if isinstance(entry, Wait)]
    # The counts' start and copy, forward's fork and join, and in each pass two waits for each dispatch and combine.
    assert len(waits) == 2 + 2 + 2 * 4 * CHUNKS
    missed = [number for number, position in enumerate(waits) if not Timeline(log, dropped=position).races]
    # A lane is a queue. One launch permutes all chunks, so the first dispatch's wait covers the others. One launch
    # unpermutes them, so the wait for the last combine does too.
    covered = [*range(1, CHUNKS), *range(3 * CHUNKS, 4 * CHUNKS - 1)]
    assert missed == [first + number for first in (3, 4 + 4 * CHUNKS) for number in covered]


def test_dropping_any_one_wait_is_caught():
    on_fake_gpus(2, drop_each_wait)


def overlap_of(gpu, case, layer):
    """The pairs of a transfer and a chunk with a GEMM that may run while it travels."""
    case.train(layer)
    with gpu.recording() as log:
        case.train(layer)
    stamps = [(labels(each.work), each) for each in Timeline(log, launches_in_order=True).stamps if each.work.spans]
    gemms = [(spans, each) for spans, each in stamps if each.work.name in ("mm", "addmm", "addmm_")]
    pairs = set()
    for (direction, *_, transfer), sent in ((spans, each) for spans, each in stamps if each.work.name == "nccl"):
        for spans, gemm in gemms:
            if spans[0] == direction and sent.unordered_with(gemm):
                work = spans[-1].facts.get("chunk", spans[-1].name)
                pairs.add((direction.name, transfer.name, transfer.facts.get("chunk"), work))
    return pairs


def assert_overlapped(gpu, **settings):
    case = chunked()
    case.settings |= settings
    found = overlap_of(gpu, case, case.layer())
    wanted = {("backward", "combine", CHUNKS - 1, "weight gradients")}
    for direction in "forward", "backward":
        wanted.add((direction, "dispatch", 0, "own tokens"))
        for chunk in range(CHUNKS - 1):
            wanted |= {(direction, "dispatch", chunk + 1, chunk), (direction, "combine", chunk, chunk + 1)}
    assert wanted <= found, f"these take turns: {sorted(map(str, wanted - found))}"


def overlap_and_its_loss(gpu):
    fix_costs()
    assert_overlapped(gpu)
    with pytest.raises(AssertionError, match="take turns"):
        assert_overlapped(gpu, overlap=False)
    # As when the exchange runs on the default stream, or on one that takes turns with it. The results stay right.
    start = native.NativeTransfer.start
    native.NativeTransfer.start = lambda transfer, outgoing: (start(transfer, outgoing), transfer.wait())
    with pytest.raises(AssertionError, match="take turns"):
        assert_overlapped(gpu)


def test_exchanges_are_unordered_with_other_chunks_compute():
    on_fake_gpus(2, overlap_and_its_loss)


def overlap_between_nodes(gpu):
    fix_costs(nodes=(0, 0, 1, 1))
    case, chunks = WatchedCase(tokens=(64,) * 4, top_k=4), 8
    case.settings = {"chunks": chunks, "shadow": False}
    with always_hierarchical():
        layer = case.layer()
        case.train(layer)
        with gpu.recording() as log:
            case.train(layer)
    stamps = [(labels(each.work), each) for each in Timeline(log, launches_in_order=True).stamps if each.work.spans]
    for direction in "forward", "backward":
        own = [(spans[-1], each) for spans, each in stamps if spans[0].name == direction]
        between_nodes = [
            each
            for label, each in own
            if (each.work.name, label.name) == ("nccl", "dispatch") and gpu.streams[each.work.stream].name[-1] == "0"
        ]
        assert len(between_nodes) == chunks
        for chunk in range(chunks - 2):
            experts = next(each for label, each in own if (label.name, label.facts.get("chunk")) == ("experts", chunk))
            assert not between_nodes[chunk + 2].precedes(experts.clock), f"{direction}: chunk {chunk} waits too long"


def test_the_hop_inside_a_node_does_not_wait_for_later_chunks_to_cross_between_nodes():
    on_fake_gpus(4, overlap_between_nodes)


def count_host_syncs(gpu):
    fix_costs()
    for kind in "plain", "modules":
        case = chunked(kind=kind)
        layer = case.layer()
        case.train(layer)
        with gpu.recording() as log:
            case.train(layer, 1)
        assert host_syncs(log) == ONE_SYNC
        assert len(transfers(log)) == 1 + 4 * CHUNKS
    layer.experts[0].register_forward_hook(lambda module, inputs, output: output.sum().item() and None)
    with gpu.recording() as log:
        case.train(layer)
    assert ["forward", "experts"] in host_syncs(log), "the check can fail"


def test_a_step_has_one_host_sync():
    on_fake_gpus(2, count_host_syncs)


def work_before_the_counts(gpu):
    """On one node the shared experts and autocast's copies fill the time in which the host plans."""
    fix_costs()
    layer = FMoETransformerMLP(2, 8, 16, world_size=2, d_shared=16)
    with torch.autocast("cpu"):
        layer(torch.randn(20, 8))
        with gpu.recording() as log:
            layer(torch.randn(20, 8))
    sync = next(at for at, entry in enumerate(log) if isinstance(entry, HostSync) and entry.spans)
    sent = next(at for at, entry in enumerate(log) if isinstance(entry, Work) and entry.name == "nccl")
    queued = [(labels(entry)[-1].name, entry.name) for entry in log[sent:sync] if isinstance(entry, Work)]
    assert ("shared experts", "addmm") in queued and queued.count(("count exchange", "_to_copy")) == 4


def test_work_that_needs_no_counts_is_queued_before_the_wait_for_them():
    on_fake_gpus(2, work_before_the_counts)
