"""`torch.compile(fullgraph=True)` round `RoutedExperts`: alone, checkpointed and under each wrapper."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from small_model import WIDTH, Model, assert_same_gradients, backward, batch, expert_group, reduce, share, wrap
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import smartmoe
from smartmoe.dispatch import pipeline

KEEP_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
FULL = partial(checkpoint, use_reentrant=False)
SELECTIVE = partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS)


def compiled(function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


def skewed(step):
    """Each step favours other experts."""
    return batch(step) + 3 * batch(100 + step)[0]


def assert_trains_as_one_process(fast, model, reference, steps=3):
    for step in range(steps):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            backward(fast, share(skewed(step)).clone().requires_grad_())
        reduce(model), backward(reference, skewed(step))
        assert_same_gradients(model, reference)
        model.zero_grad(), reference.zero_grad()


def whole_model(wrapper, kind, replicas, experts):
    model = Model(expert_group(replicas), kind, experts)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    wrapped = wrap(model, wrapper)
    assert_trains_as_one_process(wrapped, wrapped, Model(None, kind, experts))


@pytest.mark.parametrize(
    "case", [("ddp", "stacked", 2, 4), ("ddp", "modules", 1, 4), ("grouped", "fused", 1, 4)], ids=str
)
def test_a_model_is_one_graph_whatever_the_routing(case):
    on_ranks(2 * case[2], whole_model, *case)


def blocks_under_fsdp(selective):
    torch.compiler.reset()
    run_block = SELECTIVE if selective else directly
    model, counter = Model(expert_group()), CompileCounterWithBackend("aot_eager")
    for block in model.blocks:
        block.forward = torch.compile(partial(run_block, block.forward), backend=counter, fullgraph=True)
    assert_trains_as_one_process(wrap(model, "fsdp"), model, Model())
    assert counter.frame_count == 1


def directly(function, *args):
    return function(*args)


@pytest.mark.parametrize("selective", [False, True])
def test_blocks_share_one_graph_under_fsdp(selective):
    on_ranks(2, blocks_under_fsdp, selective)


class Watch:
    """The order of the pipeline's passes, and what its forward passes keep for backward."""

    def __init__(self, patch):
        self.passes, self.kept = [], []
        forward, backward = pipeline.forward, pipeline.backward

        def watched_forward(call, *args, **options):
            self.passes.append(("forward", call.history))
            output, saved = forward(call, *args, **options)
            tensors = [call.x, *(tensor for tensors in saved.tensor_lists() for tensor in tensors)]
            self.kept += [weakref.ref(each.untyped_storage()) for each in tensors if each.is_floating_point()]
            return output, saved

        def watched_backward(saved, *args):
            self.passes.append(("backward", saved.call.history))
            return backward(saved, *args)

        patch.setattr(pipeline, "forward", watched_forward)
        patch.setattr(pipeline, "backward", watched_backward)

    def bytes_kept(self):
        return sum(storage.nbytes() for storage in {each() for each in self.kept} if storage is not None)


def branches(layers, x, ids, scores):
    """Calls that a compiler would drop, merge or swap if it took them for pure functions."""
    first, second = layers
    first(x, ids, scores)
    early, again, late = second(x, ids, scores), second(x, ids, scores), first(x.sin(), ids, scores)
    return (late.cos().sum() + FULL(lambda x: first(x, ids, scores).sin(), x).sum()) * (early * again).sum()


def exchanges_stay(backend):
    layers = nn.ModuleList(smartmoe.RoutedExperts(smartmoe.StackedMLP(2, 8, 4)) for _ in range(2))
    torch.manual_seed(rank := dist.get_rank())
    x, scores = torch.randn(5 + rank, 8, requires_grad=True), torch.rand(5 + rank, 2, requires_grad=True)
    ids, results = torch.randint(4, (5 + rank, 2)), []
    for function in branches, compiled(branches, backend):
        with pytest.MonkeyPatch.context() as patch:
            watch = Watch(patch)
            loss = function(layers, x, ids, scores)
            results.append((loss, torch.autograd.grad(loss, [x, scores, *layers.parameters()]), watch.passes))
    assert_close(results[1][:2], results[0][:2])
    assert results[1][2] == results[0][2]
    assert all(weight.grad is None for weight in layers.parameters())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_exchange_is_dropped_merged_or_reordered(backend):
    on_ranks(2, exchanges_stay, backend, seconds=240)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("inside", "outside", "inputs_kept"),
    [(directly, directly, None), (FULL, directly, 1), (SELECTIVE, directly, 1), (directly, FULL, 0)],
    ids=["plain", "full", "selective", "round the compiled code"],
)
def test_checkpoints_free_the_activations_and_nothing_leaks(inside, outside, inputs_kept, monkeypatch, no_collector):
    block, x = Model().blocks[0], batch(0)
    wanted = torch.autograd.grad(block(x).square().sum(), list(block.parameters()))
    fast = partial(outside, compiled(lambda x: inside(lambda x: block(x).square(), x)))
    fast(x).sum().backward()
    block.zero_grad(), block.moe.history.reset()
    watch = Watch(monkeypatch)
    loss = fast(x).sum()
    assert watch.bytes_kept() > 2 * x.nbytes if inputs_kept is None else watch.bytes_kept() == inputs_kept * x.nbytes
    loss.backward()
    assert_close([weight.grad for weight in block.parameters()], list(wanted))
    assert watch.bytes_kept() == 0
    assert len(watch.passes) == 2 + (inputs_kept is not None)
    assert block.moe.history.load.sum() == 2 * len(x)
    fast(x)  # which never has a backward
    assert watch.bytes_kept() == 0


def test_offloading_sees_the_layers_tensors(monkeypatch):
    block, x, watch = Model().blocks[0], batch(0), Watch(monkeypatch)
    wanted = torch.autograd.grad(block(x).sum(), list(block.parameters()))
    fast = compiled(block)
    fast(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        loss = fast(x).sum()
    assert watch.bytes_kept() == 0
    assert_close(torch.autograd.grad(loss, list(block.parameters())), wanted)


def test_hooks_run_once_and_a_retained_graph_runs_twice():
    block, x = Model().blocks[0], batch(0)
    weight = block.moe.experts.htoh4.weight
    weight.register_hook(lambda grad: 3 * grad)
    (wanted,) = torch.autograd.grad(block(x).sum(), weight)
    loss = compiled(block)(x).sum()
    loss.backward(retain_graph=True), loss.backward()
    assert_close(weight.grad, 2 * wanted)


def test_modes_inside_the_graph_and_inference():
    block, x = Model(dtype=torch.float32).blocks[0], batch(0, torch.float32)

    def modes(x):
        ids = x.topk(2).indices % 4
        with torch.autocast("cpu", torch.bfloat16):
            narrow = block.moe(x, ids, x[:, :2])
        with torch.no_grad():
            frozen = block.moe(x, ids, x[:, :2])
        return narrow, frozen

    fast = compiled(modes)
    assert_close(fast(x), modes(x))
    assert [each.requires_grad for each in fast(x)] == [True, False]
    with torch.inference_mode():
        assert_close(fast(x), modes(x))


def test_any_number_of_tokens_and_another_output_width():
    torch.manual_seed(0)
    layer = smartmoe.RoutedExperts([nn.Linear(WIDTH, 3) for _ in range(4)]).double()
    fast = compiled(lambda x: layer(x, x.topk(2).indices % 4, x[..., :2]))
    for step, count in enumerate([4, 6, 9]):
        x = batch(step)[: 2 * count].view(2, count, WIDTH).clone()
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_close(fast(x), layer(x, x.topk(2).indices % 4, x[..., :2]))


def test_weights_that_compiled_code_swaps_in_are_used():
    block, x = Model().blocks[0], batch(0)
    weights = {name: (2 * weight).detach().requires_grad_() for name, weight in block.named_parameters()}
    swapped = partial(torch.func.functional_call, block, weights)
    assert_close(compiled(lambda x: swapped(x), fullgraph=False)(x), swapped(x))


def test_weights_that_compiled_code_changes_first_are_refused():
    block = Model().blocks[0]

    def changing(x):
        with torch.no_grad():
            block.moe.experts.htoh4.weight.mul_(2)
        return block(x)

    with pytest.raises(RuntimeError, match="compiled code has changed parameters of a RoutedExperts"):
        compiled(changing)(batch(0))


def rank_without_experts_and_bad_input():
    count = 1 - dist.get_rank()
    layer = smartmoe.RoutedExperts(smartmoe.StackedMLP(count, WIDTH, 4), num_experts=1).double()
    layer.requires_grad_(bool(count))
    x, scores, fast = share(batch(0)), torch.ones(12, 1), compiled(layer)
    results = []
    for function in layer, fast:
        layer.zero_grad()
        function(x, torch.zeros(12, 1, dtype=torch.int64), scores).square().sum().backward()
        results.append([weight.grad for weight in layer.parameters()])
    assert_close(*results)
    with pytest.raises(ValueError, match="expert id 7 on rank 1 is out of range"):
        fast(x, torch.full((12, 1), 7 * dist.get_rank()), scores)


def test_a_rank_without_experts_takes_part_and_errors_reach_all():
    on_ranks(2, rank_without_experts_and_bad_input)
