"""Ranks and threads that are out of step get right results or an error, and a rank that waits says for what."""

import contextlib
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from out_of_step import forward, in_another_order, is_odd_one, make_every_mistake, skipped_for_the_next_forward
from ranks import PATIENCE, on_ranks
from reference import SLOW_LINK, Case, pretend
from torch.utils.checkpoint import checkpoint

import smartmoe
from smartmoe.transport import waiting
from smartmoe.transport.hosts import Hosts
from smartmoe.transport.interface import TransportError
from smartmoe.transport.together import together


def backwards_that_differ():
    pretend(SLOW_LINK)
    make_every_mistake(Case((6, 6, 6), experts=3, top_k=3))  # every backward has the same sizes
    make_every_mistake(Case((900, 0, 500), d=64, settings={"chunks": 3}))
    make_every_mistake(Case((9, 4, 7), kind="modules"))


def backwards_that_differ_with_the_same_tokens():
    case = Case((6, 6, 6), settings={"same_tokens": True})
    case.inputs = lambda rank, step=0: Case.inputs(case, 0, step)
    layer = case.layer()
    for mistake in in_another_order, skipped_for_the_next_forward:
        mistake(case, layer)
        case.check(layer)


def backwards_that_differ_under_checkpointing():
    case = Case((6, 6, 6), experts=3, top_k=3)
    layer = case.layer()

    def recomputed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    backwards = [forward(case, recomputed, step) for step in range(2)]
    with pytest.raises((ValueError, RuntimeError), match="out of step|different metadata"), together():
        backwards[is_odd_one()]()  # torch may notice first, on the ranks whose rows have changed
    backward = forward(case, recomputed)
    with pytest.raises(ValueError, match="being recomputed in a backward is True on rank 0 but False on rank 1"):
        forward(case, recomputed) if is_odd_one() else backward()
    case.check(layer)


def any_order_that_all_ranks_share():
    """As in a pipeline schedule, with several forwards in flight. One of them never gets a backward."""
    case = Case((9, 4, 7), settings={"chunks": 2})
    layer, gradients = case.layer(), []
    for order in (0, 1, 3), (3, 0, 1):
        layer.zero_grad()
        backwards = [forward(case, layer, step) for step in range(4)]
        for step in order:
            backwards[step]()
            case.check_inference(layer)
        gradients.append([weight.grad for weight in layer.parameters()])
    torch.testing.assert_close(*gradients)


def in_threads(function, count=3):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def answer_requests(case, layers, number, expected):
    x, ids, scores, _ = case.inputs(dist.get_rank(), number)
    for _ in range(20):
        for layer in layers:
            with torch.no_grad():
                torch.testing.assert_close(layer(x, ids, scores), expected[number])


def threads_on_every_rank():
    """Not even the group's first call has been made."""
    case = Case((9, 4, 7))
    layer, expected = case.layer(), [case.expected(number)[0] for number in range(3)]
    in_threads(lambda number: answer_requests(case, [layer], number, expected))


def threads_of_one_server():
    case = Case((9, 4, 7))
    model, expected = torch.nn.ModuleList([case.layer(), case.layer()]), [case.expected(n)[0] for n in range(3)]
    with smartmoe.serving(model):
        if dist.get_rank() == 0:
            in_threads(lambda number: answer_requests(case, model, number, expected))


def threads_in_different_layers():
    """While one thread of each rank is inside a layer, a second one has to wait for its turn."""
    case = Case((9, 4, 7))
    layers = [case.check_inference(), case.check_inference()]
    lock = pretend().lock
    with lock:
        waiter = threading.Thread(target=lambda: lock.__enter__() or lock.__exit__())
        waiter.start()
        while not lock.contended:
            time.sleep(0.01)
    waiter.join()
    with pytest.raises(ValueError, match="Several threads call these layers"):
        case.check_inference(layers[is_odd_one()])


def threads_that_bring_other_tokens():
    case = Case((6, 6, 6), settings={"same_tokens": True})
    layer, (x, ids, scores, _) = case.layer(), case.inputs(0)
    torch.testing.assert_close(in_threads(lambda _: layer(x, ids, scores), 1), [layer(x, ids, scores)])
    with pytest.raises(ValueError, match="threads brought different ones"):
        in_threads(lambda _: layer(x + is_odd_one(), ids, scores), 1)


def threads_in_a_slice_group():
    layer = smartmoe.FMoETransformerMLP(2, 8, 16, world_size=3, slice_group=dist.group.WORLD).requires_grad_(False)
    x = torch.randn(9, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(in_threads(lambda _: [layer(x) for _ in range(10)]), [[layer(x)] * 10] * 3)
    with pytest.raises(ValueError, match="threads brought different ones"):
        in_threads(lambda _: layer(x + is_odd_one()), 1)


def serving_blocks_of_two_threads():
    layer, entered, done = Case((1, 1, 1)).layer(), threading.Event(), threading.Event()

    def request():
        with smartmoe.serving(layer):
            entered.set()
            done.wait()

    with pytest.raises(RuntimeError, match="another thread is still in serving"), smartmoe.serving(layer):
        if is_odd_one():
            threading.Thread(target=request).start()
            entered.wait()
    done.set()


def serving_outlasts_the_timeout():
    """Rank 0 pauses, rank 1 waits for it in a call, and rank 2 is idle. Afterwards the timeout holds again."""
    case, group, seconds = Case((3, 3, 3)), dist.new_group(timeout=timedelta(seconds=PATIENCE)), 1.5 * PATIENCE
    layer = smartmoe.RoutedExperts(case.module(2 * dist.get_rank(), 2), group)
    dist.barrier()
    with smartmoe.serving(layer):
        time.sleep(seconds * (dist.get_rank() == 0))
        if dist.get_rank() < 2:
            case.check_inference(layer)
    if dist.get_rank() == 0:
        with pytest.raises(TransportError, match="Timed out"):
            case.check_inference(layer)
    dist.barrier()


def said_by_a_lone_rank(action):
    """Rank 0 goes ahead, and the others follow once it has spoken."""
    store, said = dist.group.WORLD.get_group_store(), io.StringIO()
    key = f"spoken {action.__name__}"
    if dist.get_rank():
        store.wait([key])
        return action()
    said.flush = lambda: store.set(key, "")
    with mock.patch.object(waiting, "SPEAK_SECONDS", 0), contextlib.redirect_stderr(said):
        action()
    assert "rank 0 has waited" in said.getvalue() and "tests/" in said.getvalue(), said.getvalue()


def a_lone_rank_says_where_it_waits():
    case = Case((3, 3, 3))
    layer = case.layer()

    def first_call():
        case.check_inference(layer)

    def evaluation():
        case.check_inference(layer)

    def statistics():
        smartmoe.load_statistics(layer)

    for action in first_call, evaluation, statistics:
        said_by_a_lone_rank(action)
    said_by_a_lone_rank(forward(case, layer))


@pytest.mark.parametrize(
    "scenario",
    [
        backwards_that_differ,
        backwards_that_differ_with_the_same_tokens,
        backwards_that_differ_under_checkpointing,
        any_order_that_all_ranks_share,
        threads_on_every_rank,
        threads_of_one_server,
        threads_in_different_layers,
        threads_that_bring_other_tokens,
        threads_in_a_slice_group,
        serving_blocks_of_two_threads,
        serving_outlasts_the_timeout,
        a_lone_rank_says_where_it_waits,
    ],
)
def test_on_every_rank(scenario):
    on_ranks(3, scenario)


def hosts_agree():
    hosts, rank, size = Hosts(dist.group.WORLD, "test"), dist.get_rank(), dist.get_world_size()
    steps = iter(range(100))
    for odd_one in range(size):
        assert not hosts.all_have(7 + (rank == odd_one), next(steps))
        dist.barrier()
        if rank == odd_one:
            hosts.decline(next(steps))
        else:
            assert not hosts.all_have(7, next(steps))
        dist.barrier()
        assert hosts.all_have(7, next(steps))


@pytest.mark.parametrize("size", [2, 5])
def test_all_hosts_hear_of_any_one_that_differs(size):
    on_ranks(size, hosts_agree)
