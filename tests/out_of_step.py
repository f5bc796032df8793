"""Ways in which the ranks' backwards can differ. They run on gloo, and on the native transport under the fake."""

import pytest
import torch
import torch.distributed as dist

import smartmoe
from smartmoe.transport.together import together

BACKWARD = "out of step: .* backward .* the same backwards in the same order"


def is_odd_one():
    return dist.get_rank() == 1


def forward(case, layer, step=0):
    x, ids, scores, grad = case.inputs(dist.get_rank(), step)
    y = layer(x, ids, scores)
    return lambda **options: y.backward(grad, **options)


def in_another_order(case, layer):
    backwards = [forward(case, layer, step) for step in range(2)]
    with pytest.raises(ValueError, match=BACKWARD):
        backwards[is_odd_one()]()


def skipped_for_the_next_forward(case, layer):
    backward = forward(case, layer)
    with pytest.raises(ValueError, match=BACKWARD):
        forward(case, layer) if is_odd_one() else backward()


def run_by_one_rank_only(case, layer):
    backward = forward(case, layer)
    with pytest.raises(ValueError, match=BACKWARD), torch.no_grad():
        backward() if is_odd_one() else forward(case, layer)


def repeated_on_a_retained_graph(case, layer):
    """The ranks can also go back to the very backward that failed."""
    backward = forward(case, layer)
    backward(retain_graph=True)
    once = [weight.grad.clone() for weight in layer.parameters()]
    with pytest.raises(ValueError, match=BACKWARD):
        if is_odd_one():
            backward(retain_graph=True)
        with together():
            pass
    backward()
    torch.testing.assert_close([weight.grad for weight in layer.parameters()], [2 * grad for grad in once])


def skipped_for_serving(case, layer):
    backward = forward(case, layer)
    with pytest.raises(ValueError, match=BACKWARD):
        if not is_odd_one():
            backward()
        with smartmoe.serving(layer):
            pass


MISTAKES = [
    in_another_order,
    skipped_for_the_next_forward,
    run_by_one_rank_only,
    repeated_on_a_retained_graph,
    skipped_for_serving,
]


def make_every_mistake(case):
    """Each is an error on all ranks that leaves no gradient behind, and the next step is right."""
    layer = case.layer()
    for mistake in MISTAKES:
        layer.zero_grad()
        mistake(case, layer)
        assert mistake is repeated_on_a_retained_graph or all(weight.grad is None for weight in layer.parameters())
        case.check(layer)
