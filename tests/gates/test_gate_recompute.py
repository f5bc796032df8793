"""Activation checkpointing changes nothing: not the routing, the gradients, the counts or the bias."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from every_gate import GATES, build_gate, build_layer, tokens
from ranks import on_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import smartmoe

REENTRANT, PLAIN = (partial(checkpoint, use_reentrant=kind) for kind in (True, False))
WRAPS = {"reentrant": REENTRANT, "non-reentrant": PLAIN}
NESTED = [lambda block, x, a=a, b=b: a(partial(b, block), x) for a in WRAPS.values() for b in WRAPS.values()]


def usual(wrap, layer, x):
    (wrap(layer, x).square().sum() + 0.3 * smartmoe.balance_loss(layer)).backward()


def loss_returned_by_the_block(wrap, layer, x):
    y, loss = wrap(lambda x: (layer(x), smartmoe.balance_loss(layer) + 0 * x.sum()), x)
    (y.square().sum() + 0.3 * loss).backward()


def micro_batches_in_flight(wrap, layer, x):
    losses = [wrap(layer, x * n).square().sum() + n * smartmoe.balance_loss(layer) for n in (1, 2, 3)]
    losses[0].backward()
    (losses[1] + losses[2]).backward()


def one_layer_called_three_times(wrap, layer, x):
    y = wrap(layer, x)
    first = smartmoe.balance_loss(layer)
    y = wrap(lambda x: layer(layer(x) + x), y + x)
    (y.square().sum() + 2 * first + 3 * smartmoe.balance_loss(layer)).backward()


def two_backward_passes(wrap, layer, x):
    total = wrap(layer, x).square().sum() + smartmoe.balance_loss(layer)
    total.backward(retain_graph=True)
    total.backward()


def train(name, program, wrap, world_size):
    layer = build_layer(name, world_size)
    optimizer, results = torch.optim.SGD(layer.parameters(), lr=0.1), []
    for step in range(2):
        x = tokens(12, step + 2 * layer.rank).requires_grad_()
        optimizer.zero_grad()
        program(wrap, layer, x)
        assert not layer.gate.has_loss
        optimizer.step()
        results += x.grad, [p.grad for p in layer.parameters()], list(layer.buffers())
    return results, tuple(smartmoe.load_statistics(layer)[""])


def assert_unchanged(name, program, wraps, world_size):
    want = train(name, program, lambda block, x: block(x), world_size)
    for wrap in wraps:
        assert_close(train(name, program, wrap, world_size), want, msg=lambda text: f"{name}: {text}")


def every_gate_unchanged():
    for name in GATES:
        assert_unchanged(name, usual, WRAPS.values(), dist.get_world_size())


def test_every_gate_on_two_ranks():
    on_ranks(2, every_gate_unchanged)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "program", [usual, loss_returned_by_the_block, micro_batches_in_flight, one_layer_called_three_times]
)
@pytest.mark.parametrize("name", ["naive", "noisy", "deepseek"])
def test_programs(name, program):
    assert_unchanged(name, program, [*WRAPS.values(), *NESTED], 1)


@pytest.mark.parametrize("frozen", [False, True])
def test_selective_checkpointing_meets_the_same_operators_again(frozen):
    """What it saved is handed out by counting, so an operator that only one run has would shift the results."""
    kept = [torch.ops.aten.view.default, torch.ops.aten.add.Tensor, torch.ops.aten.slice.Tensor]
    selective = partial(PLAIN, context_fn=partial(create_selective_checkpoint_contexts, kept))

    def gradient(wrap):
        torch.manual_seed(0)
        gate, x = build_gate("deepseek").double().requires_grad_(not frozen), tokens(6, 0).requires_grad_()

        def block(x):
            for _ in range(3):
                x = (x.view(6, 4, 2) + gate(x)[1][:, None]).view(6, 8)[:, :8].sin()
            return x

        return torch.autograd.grad(wrap(block, x).sum() + gate.get_loss(), x)

    assert_close(gradient(selective), gradient(lambda block, x: block(x)))


def test_two_backward_passes():
    assert_unchanged("switch", two_backward_passes, WRAPS.values(), 1)


@pytest.mark.parametrize("loss_first", [True, False])
def test_a_loss_that_misses_the_recomputation_is_an_error(loss_first):
    layer = build_layer("switch", 1)
    y, loss = REENTRANT(layer, tokens(6, 0).requires_grad_()), smartmoe.balance_loss(layer)
    if not loss_first:
        y.sum().backward()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        loss.backward()


@pytest.mark.parametrize("kind", WRAPS)
def test_a_gate_keeps_no_recomputed_activation(kind):
    gate, inner = build_gate("switch"), []

    def block(x):
        hidden = x.tanh()
        inner.append(weakref.ref(hidden.untyped_storage()))
        return gate(hidden)[1].exp()

    WRAPS[kind](block, torch.randn(6, 8, requires_grad=True)).sum().backward()
    gate.get_loss()
    gc.collect()
    assert [alive() for alive in inner] == [None, None]
