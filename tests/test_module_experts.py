"""Experts that are the user's modules: those that mix rows, and those that several threads use."""

import copy
import io
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from reference import SLOW_LINK, pretend
from torch import nn
from torch.testing import assert_close

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.experts.binding import bind
from smartmoe.groups import rank_and_size


class Apply(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


MIXING = {
    "functional batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "centring": lambda x: x - x.mean(0),
    "norm of the batch": lambda x: x / x.norm(),
    "softmax": lambda x: x.softmax(0),
    "normalize": lambda x: F.normalize(x, dim=0),
    "running sum": lambda x: torch.cumsum(x, dim=-2),
    "products": lambda x: (x @ x.T) @ x,
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
}
ROW_WISE = {
    "softmax": lambda x: x.softmax(-1) + F.normalize(x) + x.cumsum(1),
    "norms": lambda x: F.layer_norm(x, [4]) + x * x.square().mean(-1, keepdim=True).rsqrt(),
    "constants": lambda x: F.dropout(x) + x.new_ones(4) + torch.ones(4).to(x),
    "halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1) + x.max(1).values[:, None],
    "batch norm in eval": nn.BatchNorm1d(4).eval(),
}


def is_row_wise(function):
    x, module = torch.randn(3, 4), nn.ModuleList([Apply(function)])
    experts = bind(module, None, module, 1, x, {})
    experts.output(x)
    return experts.row_wise


def test_mixing_is_told_from_its_absence():
    assert [name for name, function in MIXING.items() if is_row_wise(function)] == []
    assert [name for name, function in ROW_WISE.items() if not is_row_wise(function)] == []


def mixing_experts():
    rank, size = rank_and_size()
    pretend(SLOW_LINK)
    inputs = (torch.randn(size, 40, 4) + torch.arange(size)[:, None, None]).double()
    ids = torch.randint(size, (size, 40, 1))
    norm = nn.BatchNorm1d(4, momentum=None)
    for mixer in norm, MIXING["centring"]:
        for settings in {}, {"chunks": 3}, {"max_rows": 8}:
            # Only the first rank's expert mixes, and the others must plan accordingly.
            whole = [Apply(copy.deepcopy(mixer) if expert == 0 else torch.tanh).double() for expert in range(size)]
            layer = RoutedExperts([copy.deepcopy(whole[rank])], **settings)
            with torch.no_grad():
                layer.eval()(inputs[rank], ids[rank], torch.ones(40, 1))
            output = layer.train()(inputs[rank], ids[rank], torch.ones(40, 1))
            output.pow(3).sum().backward()
            expected = torch.zeros_like(inputs)
            for number, expert in enumerate(whole):
                expected[ids[..., 0] == number] = expert(inputs[ids[..., 0] == number])
            (expected.pow(3).sum() / size).backward()
            assert_close(output, expected[rank])
            assert_close(layer.experts[0].state_dict(), whole[rank].state_dict())
            assert_close(layer.experts[0].weight.grad, whole[rank].weight.grad)
    layer = RoutedExperts(StackedMLP(1, 4, 4, norm), chunks=3)
    layer(inputs[rank].float(), ids[rank], torch.ones(40, 1))
    assert norm.num_batches_tracked == 1
    dist.barrier()


@pytest.mark.parametrize("size", [1, 2])
def test_experts_that_mix_rows_get_them_all_at_once(size):
    on_ranks(size, mixing_experts)


class Fused(nn.Module):
    num_expert = 1

    def __init__(self, expert):
        super().__init__()
        self.expert = expert

    def forward(self, rows, counts):
        return self.expert(rows)


def call(layer, x):
    return layer(x, torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1))


@pytest.mark.parametrize("wrap", [lambda expert: [expert], Fused], ids=["modules", "fused"])
def test_another_thread_sees_the_real_parameters(wrap):
    seen, x = [], torch.randn(3, 4)

    def look():
        seen.extend([expert.weight, *layer.parameters()])
        expert(x).sum().backward()

    def meanwhile(rows):
        if threading.current_thread() is not other and other.ident is None:
            other.start()
            other.join()
        return rows

    other, expert = threading.Thread(target=look), Apply(meanwhile)
    layer, weight, bias = RoutedExperts(wrap(expert)), expert.weight, expert.bias
    call(layer, x).sum().backward()
    assert list(map(id, seen)) == [id(weight), id(weight), id(bias)]
    assert expert.weight is weight
    assert_close(bias.grad, torch.full((4,), 6.0))  # three rows from each thread


def calls_functionally(x):
    return torch.func.functional_call(INNER, {"bias": INNER.bias * 2}, x)


INNER = nn.Linear(4, 4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["compiled", "scripted", "functional"])
def test_stand_ins_reach_every_kind_of_module(kind):
    expert, x = Apply(nn.Linear(4, 4)), torch.randn(3, 4)
    if kind == "compiled":
        expert.compile(backend="aot_eager", fullgraph=True)
    elif kind == "scripted":
        expert.function = torch.jit.script(expert.function)
    else:
        expert = Apply(calls_functionally)
        expert.inner = INNER
    parameters = list(expert.parameters())
    expected = torch.autograd.grad(expert(x).square().sum(), parameters)
    layer = RoutedExperts([expert], max_rows=100)
    for _ in range(2):
        assert_close(torch.autograd.grad(call(layer, x).square().sum(), parameters), expected)
    assert list(map(id, expert.parameters())) == list(map(id, parameters))


def test_a_used_expert_is_copied_and_pickled_as_a_plain_module():
    expert, file = nn.Linear(4, 4), io.BytesIO()
    call(RoutedExperts([expert]), torch.randn(3, 4))
    torch.save(expert, file)
    assert b"smartmoe" not in file.getvalue()
    assert_close(copy.deepcopy(expert).state_dict(), expert.state_dict())
