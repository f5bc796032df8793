"""Stacked experts on a few batches, as the pipeline calls them, beside autograd in float64."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from smartmoe import RoutedExperts, StackedMLP
from smartmoe.experts import ops
from smartmoe.experts.activations import Activation, activate
from smartmoe.experts.kernels import choice
from smartmoe.experts.mlp import stacked_mlps
from smartmoe.experts.slots import wide

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SCALE = 0.25


@dataclass
class Batches:
    rows: tuple = (9, 30)  # in each batch
    experts: int = 4
    top_k: int = 2
    d: int = 16
    h: int = 24
    d_out: int = 8
    among: tuple = (0, 0, 0, 1, 3, 4)  # the choices, with repeats; `experts` stands for none
    activation: object = F.gelu
    gated: bool = False
    biased: bool = True
    dtype: torch.dtype = torch.float32
    counted: bool = True  # whether the host knows the counts
    may_wait: bool = True
    transposed: bool = False  # whether the weights lie by columns, as gpt-oss's do

    def __post_init__(self):
        torch.manual_seed(0)
        n, units = self.experts, self.h * (1 + self.gated)
        shapes = [(n, units, self.d), (n, self.d_out, self.h), (n, units), (n, self.d_out)][: 2 + 2 * self.biased]
        self.weights = [self.random(*shape) / shape[-1] ** 0.5 for shape in shapes]
        if self.transposed:
            self.weights[:2] = [weight.mT.contiguous().mT for weight in self.weights[:2]]
        self.inputs = [
            (
                self.random(rows, self.d + 3)[:, : self.d],  # rows arrive with their scores and keys behind them
                torch.tensor(self.among)[torch.randint(len(self.among), (rows, self.top_k))],
                self.random(rows, self.top_k).to(wide(self.dtype)),
                self.random(rows, self.d_out),
            )
            for rows in self.rows
        ]

    def random(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def slots(self, choices, scores):
        counts = choices.flatten().bincount(minlength=self.experts).tolist()[: self.experts]
        table = torch.arange(self.experts + 1)
        slots = ops.sort_by_expert(choices, scores, table, self.experts, counts if self.counted else None)
        slots.may_wait = self.may_wait
        return slots

    @torch.no_grad()
    def run(self, keep=True, wanted=(True,) * 4):
        """The outputs, then the gradients of the inputs, the scores and the weights. Later batches add onto ones."""
        experts = stacked_mlps(self.weights, Activation.of(self.activation, self.gated), self.dtype)
        outputs, x_grads, score_grads, tapes, wanted = [], [], [], [], wanted[: len(self.weights)]

        def ones(like):
            return torch.ones_like(like, dtype=wide(self.dtype))

        for x, choices, scores, grad in self.inputs:
            onto = ones(grad) if tapes else None
            output, tape = experts.forward(self.weights, x, self.slots(choices, scores), onto, keep)
            outputs.append(output - float(bool(tapes)))
            tapes.append(tape)
        if not keep:
            return [torch.cat(outputs)]
        experts.prepare_backward(self.weights, tapes, wanted, SCALE)
        for tape, (x, _, scores, grad) in zip(tapes, self.inputs):
            onto = [ones(x), torch.zeros_like(scores)] if x_grads else None
            x_grad, score_grad = experts.input_grad(self.weights, tape, grad, onto)
            x_grads.append(x_grad - float(bool(onto)))
            score_grads.append(score_grad)
        grads = experts.weight_grad(self.weights, tapes, wanted, SCALE)
        return [torch.cat(outputs), torch.cat(x_grads), torch.cat(score_grads), *grads]

    def expected(self):
        x, choices, scores, grad = (torch.cat(parts) for parts in zip(*self.inputs))
        x, scores, *weights = (each.detach().double().requires_grad_() for each in (x, scores, *self.weights))
        y = 0
        for expert in range(self.experts):
            w1, w2, b1, b2, *_ = *(weight[expert] for weight in weights), None, None
            output = F.linear(activate(self.activation, self.gated, F.linear(x, w1, b1)), w2, b2)
            y = y + output * (scores * (choices == expert)).sum(1, keepdim=True)
        x_grad, score_grad, *grads = torch.autograd.grad(y, [x, scores, *weights], grad.double())
        return [y.detach(), x_grad, score_grad, *(SCALE * each for each in grads)]

    def check(self, keep=True, wanted=(True,) * 4):
        results = zip(self.run(keep, wanted), self.expected(), (True, True, True, *wanted))
        for index, (got, want, is_wanted) in enumerate(results):
            assert (got is not None) == is_wanted
            if is_wanted:
                assert got.shape == want.shape
                if self.transposed and got.ndim == 3:  # or autograd would copy it
                    assert got.mT.is_contiguous()
                error = (got - want).norm() / want.norm().clamp(min=1)
                assert error <= TOLERANCE[self.dtype], f"result {index} is off by {error:.1e} in {self}"


def forget_kernels():
    choice.PROBLEMS.clear()
    for operation in choice.OPERATIONS:
        operation.verdicts.clear()
        operation.loaded.clear()


@contextmanager
def as_on_a_gpu(capability=(8, 0), triton=False):
    """CPU tensors take a GPU's branches. Triton's kernels then need its interpreter."""
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False),
        mock.patch.object(choice, "capability", return_value=capability),
        mock.patch.object(choice, "unavailable", return_value=None if triton else "this test has no Triton"),
    ):
        try:
            yield
        finally:
            forget_kernels()


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += not operator.is_view
        return operator(*args, **kwargs or {})


@mock.patch.object(torch, "is_autocast_enabled", lambda *_: False)  # autocast does not know meta tensors
@mock.patch.object(torch, "autocast", lambda *_, **__: nullcontext())
@mock.patch.object(choice, "disagreement", lambda *_: None)
def count_launches(experts, dtype, tokens=512, training=True, **settings):
    """The operators in one rank's step. Meta tensors have no values, so a host sync raises."""
    layer = RoutedExperts(StackedMLP(experts, 16, 32, device="meta", dtype=dtype), world_size=1, **settings)
    x, scores = (torch.empty(tokens, width, device="meta", dtype=dtype, requires_grad=True) for width in (16, 8))
    ids = torch.empty(tokens, 8, device="meta", dtype=torch.int64)
    for _ in range(2):  # the first call fills the layer's tables
        with Launches() as launches, torch.set_grad_enabled(training):
            y = layer(x, ids, scores)
            if training:
                y.backward(torch.ones_like(y))
    return +launches.counts
