"""`interleave` gives the plain loop's results, in an order that all ranks share, and ends cleanly whatever fails."""

import contextvars
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import smartmoe
from smartmoe.dispatch import select, turns
from smartmoe.dispatch.call import Call
from smartmoe.dispatch.micro_batch import current
from smartmoe.parallel.interleaved_globals import GLOBALS
from smartmoe.transport.interface import TransportError

WIDTH = 8


def plain_loop(micro_step, items):
    return [micro_step(item) for item in items]


class Model(nn.Module):
    def __init__(self, group=None, wrap=None, dropout=0.0, **settings):
        super().__init__()
        size = dist.get_world_size(group) if dist.is_initialized() else 1
        self.dense = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.moes = nn.ModuleList(
            smartmoe.FMoETransformerMLP(2, WIDTH, 16, world_size=size, moe_group=group) for _ in range(3)
        )
        for moe in self.moes:
            for name, value in settings.items():
                setattr(moe.settings, name, value)
        self.wrap, self.dropout, self.log = wrap or (lambda block, *args: block(*args)), dropout, []
        self.double()

    def block(self, x, depth, index):
        self.log.append((index, depth))
        x = x + self.moes[depth](F.dropout(self.dense[depth](x), self.dropout))
        return F.dropout(x, self.dropout)

    def forward(self, x, index=0):
        for depth in range(3):
            x = self.wrap(self.block, x, depth, index)
        return x


def batches(count, tokens=40):
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(rank)
    sizes = [(tokens + 7 * index + rank) * ((index, rank) != (1, 1)) for index in range(count)]  # one is empty
    return [(index, torch.randn(size, WIDTH, generator=generator).double()) for index, size in enumerate(sizes)]


def step(loop, model, items, between=lambda index: None, **keywords):
    """The outputs and the gradients."""

    def micro_step(item):
        output = model(item[1].clone().requires_grad_(), item[0])
        between(item[0])
        if torch.is_grad_enabled():
            output.square().sum().backward()
        return output.detach()

    model.zero_grad()
    return loop(micro_step, items, **keywords), [p.grad for p in model.parameters()]


def assert_as_plain_loop(model, items, **keywords):
    torch.testing.assert_close(step(smartmoe.interleave, model, items, **keywords), step(plain_loop, model, items))


def recomputed(block, *args):
    return checkpoint(block, *args, use_reentrant=False)


def reentered(block, *args):
    return checkpoint(block, *args, use_reentrant=True)


def same_results():
    model = Model()
    for count, in_flight in (0, 4), (1, 4), (2, 4), (5, 2), (6, 4):
        assert_as_plain_loop(model, batches(count), in_flight=in_flight)
    for settings in {"chunks": 3}, {"overlap": False}, {"max_rows": 80}, {"wrap": recomputed}, {"wrap": reentered}:
        assert_as_plain_loop(Model(**settings), batches(3))
    for settings, tokens in ({}, 100), ({}, 2), ({"token_bound": 64}, 2):
        with torch.no_grad():
            assert_as_plain_loop(Model(**settings), batches(4, tokens))


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_results_and_gradients_are_the_plain_loops(ranks):
    on_ranks(ranks, same_results)


def with_shadows():
    choose, shadowed = select.choose, []

    def shadow_all(token_counts, *args):
        choice = choose(token_counts, *args)
        kept = token_counts.candidate_loads > 0
        shadowed.append(kept.any())
        return choice._replace(merged=False, kept=kept)

    with patch.object(select, "choose", shadow_all):
        got = step(smartmoe.interleave, model := Model(), batches(5))
    assert any(shadowed)
    torch.testing.assert_close(got, step(plain_loop, model, batches(5)))


def test_shadows():
    on_ranks(2, with_shadows)


def order_of_turns():
    """Two expert groups, of which one is slow, plans other chunks and, without gradients, decodes."""
    group, other = dist.new_subgroups(2)[0], dist.get_rank() >= 2
    model, under_way, most = Model(group, chunks=None if other else 3), set(), []

    def micro_step(item):
        under_way.add(item[0])
        most.append(len(under_way))
        output = model(item[1], item[0])
        time.sleep(0.01 * other)
        if output.requires_grad:
            output.sum().backward()
        under_way.remove(item[0])
        model.log.append((item[0], "end"))

    smartmoe.interleave(micro_step, batches(7), model)
    with torch.no_grad():
        smartmoe.interleave(micro_step, batches(4, 1 if other else 200), model, in_flight=2)
    return model.log, max(most[:7]), max(most[7:])


def test_all_ranks_take_turns_in_one_order_whatever_their_plans():
    first, *others = on_ranks(4, order_of_turns)
    assert others == [first] * 3
    assert first[0][:4] == [(0, 0), (1, 0), (0, 1), (1, 1)] and first[1:] == (4, 2)


def two_in_flight():
    model, events = Model(), []

    def micro_step(item):
        events.append(("forward", item[0]))
        loss = model(item[1]).sum()
        events.append(("backward", item[0]))
        loss.backward()
        events.append(("end", item[0]))

    smartmoe.interleave(micro_step, batches(2), model, in_flight=2)
    return events


def test_with_two_in_flight_one_fills_the_memory_that_the_other_empties():
    assert on_ranks(2, two_in_flight)[0][:3] == [("forward", 0), ("backward", 0), ("forward", 1)]


def random_streams():
    def run(in_flight, wrap=None, seed=0):
        torch.manual_seed(0)
        model = Model(wrap=wrap, dropout=0.3)
        torch.manual_seed(seed)
        return [step(smartmoe.interleave, model, same, in_flight=in_flight) for _ in range(2)]

    same = [(index, batches(1)[0][1]) for index in range(4)]
    want = run(4)
    for other in run(2), run(4, recomputed), run(3, reentered):
        torch.testing.assert_close(other, want)
    outputs = [*want[0][0], *want[1][0], *run(4, seed=1)[0][0]]
    assert len({output.sum().item() for output in outputs}) == 12

    model = Model()
    before = torch.get_rng_state()
    step(smartmoe.interleave, model, same)
    assert torch.get_rng_state().equal(before)


def test_each_micro_batch_has_a_random_stream_that_checkpointing_replays():
    on_ranks(2, random_streams)


def callers_state():
    model, variable, packed = Model().float(), contextvars.ContextVar("variable"), []

    def state(_):
        output = model(torch.ones(4, WIDTH, device="cpu"))
        made = torch.empty(1).device.type
        return (
            output.requires_grad,
            torch.is_inference_mode_enabled(),
            model.dense[0](output).dtype,
            made,
            variable.get(),
        )

    variable.set("the caller's")
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(1) or tensor.detach(), lambda t: t)
    for context in torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.enable_grad(), hooks:
        with context:
            assert smartmoe.interleave(state, range(3)) == plain_loop(state, range(3))
    with hooks:
        packed.clear(), smartmoe.interleave(lambda x: x.exp(), [torch.ones(1, requires_grad=True)] * 3)
    assert len(packed) == 3
    with torch.device("meta"):
        assert smartmoe.interleave(lambda _: torch.empty(1).is_meta, range(2)) == [True, True]
    with FlopCounterMode(display=False) as counter:
        smartmoe.interleave(lambda _: torch.ones(2, 3) @ torch.ones(3, 5), range(4))
    assert counter.get_total_flops() == 4 * 60
    assert smartmoe.interleave(lambda _: torch.empty(1).is_meta, range(4)) == [False] * 4


def test_the_micro_batches_run_in_the_callers_modes():
    on_ranks(2, callers_state)


def backward_afterwards():
    """A recomputation has to plan as its forward did."""
    model, choose = Model(wrap=recomputed), select.choose

    def more_chunks_alone(token_counts, costs, training, _, pipelined):
        return choose(token_counts, costs, training, 1 if costs.interleaved else 2, pipelined)

    grads = []
    with patch.object(select, "choose", more_chunks_alone):
        for loop in smartmoe.interleave, plain_loop:
            model.zero_grad()
            sum(loop(lambda item: model(item[1]).square().sum(), batches(3))).backward()
            grads.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*grads)


def test_backward_may_follow_the_whole_loop():
    on_ranks(2, backward_afterwards)


def shared_prefix(wrap):
    prefix, head, grads = Model(wrap=wrap), Model(), []
    for loop in smartmoe.interleave, plain_loop:
        prefix.zero_grad()
        x = prefix(batches(1)[0][1])
        loop(lambda scale, x=x: head(x * scale).square().sum().backward(retain_graph=True), [1, 2, 3])
        grads.append([p.grad for p in prefix.parameters()])
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("wrap", [None, recomputed])
def test_micro_batches_may_share_a_part_of_their_graph(wrap):
    on_ranks(2, shared_prefix, wrap)


def failures():
    model, items, threads = Model(), batches(6), []
    for culprits in {0, 1}, {0}, {1}:
        for place in "start", "middle", "end":
            for index, kind in (0, KeyboardInterrupt), (3, ValueError), (5, ZeroDivisionError):
                guilty, tensors = dist.get_rank() in culprits, []

                def micro_step(item, place=place, index=index, kind=kind, guilty=guilty, tensors=tensors):
                    def reach(here):
                        if guilty and (here, item[0]) == (place, index):
                            raise kind("it went wrong")

                    reach("start")
                    tensors.append(weakref.ref(output := model(item[1])))
                    reach("middle")
                    output.sum().backward()
                    reach("end")

                with pytest.raises(kind if guilty else Exception, match="went wrong" if guilty else "rank . failed"):
                    smartmoe.interleave(micro_step, items)
        gc.collect()
        assert not any(tensor() is not None for tensor in tensors)
        assert_as_plain_loop(model, items)
        threads.append(threading.active_count())
    assert len(set(threads)) == 1


def test_an_exception_reaches_the_callers_on_all_ranks_and_the_next_step_works():
    on_ranks(2, failures)


def ctrl_c():
    model, reached = Model(), []

    def press(index):
        reached.append(index)
        if index == 2 and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGINT)
            while not current().ring.interrupts:
                time.sleep(0.001)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(RuntimeError if dist.get_rank() else KeyboardInterrupt):
        step(smartmoe.interleave, model, batches(20), press)
    assert max(reached) < 6
    assert_as_plain_loop(model, batches(3))


def test_ctrl_c_ends_all_micro_batches():
    on_ranks(2, ctrl_c)


def unequal_programs():
    model, rank = Model(), dist.get_rank()
    for counts in (2, 3), (1, 4), (0, 2):
        with pytest.raises(ValueError, match=f"micro-batches is {counts[0]} on rank 0 but {counts[1]} on rank 1"):
            step(smartmoe.interleave, model, batches(counts[rank]))
    for skipped in 0, 2, 4:

        def micro_step(item, skipped=skipped):
            loss = model(item[1]).sum()
            if (item[0], rank) != (skipped, 1):
                loss.backward()

        with pytest.raises(ValueError, match="out of step"):
            smartmoe.interleave(micro_step, batches(5))
    assert_as_plain_loop(model, batches(4))
    with torch.no_grad():
        want = step(plain_loop, model, batches(3))[0][: 1 + 2 * rank]
        with smartmoe.serving(model):
            torch.testing.assert_close(step(smartmoe.interleave, model, batches(1 + 2 * rank))[0], want)


def test_unequal_numbers_of_items_are_refused_or_served():
    on_ranks(2, unequal_programs)


def serving_inside():
    """As transformers' `generate` does. A GPU also hands over in the handshake, which an idle rank could not."""
    model, items = Model(), batches(4)

    def micro_step(item):
        with smartmoe.serving(model):
            served = [model(item[1] + calls, None) for calls in range((dist.get_rank() + item[0]) % 3)]
        return served, model(item[1], item[0])

    with torch.no_grad(), patch.object(Call, "hands_over_in_handshake", Call.takes_turns):
        want = plain_loop(micro_step, items)
        model.log.clear()
        torch.testing.assert_close(smartmoe.interleave(micro_step, items), want)
    assert model.log.index((1, 0)) < model.log.index((0, 2))  # outside the block they still take turns

    def fail_on_one_rank(item):
        with smartmoe.serving(model):
            return model(item[1]) if dist.get_rank() or item[0] != 1 else 1 / 0

    with torch.no_grad(), pytest.raises(RuntimeError if dist.get_rank() else ZeroDivisionError, match="by zero"):
        smartmoe.interleave(fail_on_one_rank, items)
    assert_as_plain_loop(model, items)


def test_a_micro_batch_may_open_serving_itself():
    on_ranks(2, serving_inside)


def two_threads():
    model, other = Model(), Model(dist.new_group())

    def micro_step(_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(smartmoe.interleave, print, "ab", other).result()

    with pytest.raises(RuntimeError, match="another thread is in interleave"):
        smartmoe.interleave(micro_step, "ab", model)
    assert_as_plain_loop(model, batches(2))


def test_a_second_thread_cannot_interleave_at_the_same_time():
    on_ranks(2, two_threads)


class NoProblems(Exception):
    def __len__(self):
        return 0


def unusual_exceptions():
    model = Model()
    for kind in StopIteration, SystemExit, NoProblems:

        def fail(index, kind=kind):
            if index == 1:
                raise kind

        with pytest.raises(kind):
            step(smartmoe.interleave, model, batches(3), fail)
    assert_as_plain_loop(model, batches(3))


def test_any_exception_arrives_as_it_was_raised():
    on_ranks(2, unusual_exceptions)


def test_this_torch_has_the_global_variables_that_are_switched():
    assert [name for module, names in GLOBALS.items() for name in names if name not in vars(module)] == []


def peer_is_elsewhere():
    model, store = Model(), dist.group.WORLD.get_group_store()

    def fail_or_wait(index):
        if index == 1 and dist.get_rank():
            store.wait(["gave up"])
        elif index == 1:
            raise ValueError("it went wrong")

    with patch.object(turns, "PATIENCE_SECONDS", 0.2):
        if dist.get_rank():
            threading.Thread(
                target=step, args=(smartmoe.interleave, model, batches(3), fail_or_wait), daemon=True
            ).start()
            return
        with pytest.raises(ValueError, match="it went wrong"):
            step(smartmoe.interleave, model, batches(3), fail_or_wait)
    with pytest.raises(TransportError, match="out of step since a micro-batch failed"):
        model(batches(1)[0][1])


def test_an_exception_arrives_even_if_the_other_ranks_cannot_be_told():
    on_ranks(2, peer_is_elsewhere, fresh=True)


def test_on_one_rank_it_is_the_plain_loop():
    model, results = Model(dropout=0.3), []
    for loop in smartmoe.interleave, plain_loop:
        torch.manual_seed(0)
        results.append(step(loop, model, iter(batches(3))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert smartmoe.interleave(lambda _: threading.current_thread(), "ab", model) == [threading.main_thread()] * 2
    with pytest.raises(ValueError, match="in_flight must be a positive integer, not 0"):
        smartmoe.interleave(print, [], in_flight=0)
    with pytest.raises(TypeError, match="model must be a torch.nn.Module or None, not list"):
        smartmoe.interleave(print, [], [model])


def with_dropped_models():
    gc.disable()
    destroyed, dropped = Model(dist.new_group()), Model(dist.new_group())
    dist.destroy_process_group(destroyed.moes[0].group)
    dropped.cycle, model = [dropped] if dist.get_rank() else [], Model()
    try:
        assert_as_plain_loop(model, batches(2))
        del dropped
        assert_as_plain_loop(model, batches(2))
    finally:
        gc.enable()


def test_the_groups_of_models_that_are_no_longer_used_are_left_alone():
    on_ranks(2, with_dropped_models)
