"""The reference's cases, for layers under the fake."""

import torch
from fake.timeline import HostSync, Work
from reference import Case, pretend
from torch.utils._python_dispatch import _disable_current_modes

from smartmoe.dispatch import measure
from smartmoe.planner.costs import Speed
from smartmoe.trace.labels import parse
from smartmoe.transport.link import Link


class WatchedCase(Case):
    def expected(self, step=0):
        with _disable_current_modes():  # the reference is no part of what the device runs
            return super().expected(step)

    def train(self, layer, turn=0):
        """One step, during which the host never looks at a result. Returns the output and all gradients."""
        layer.zero_grad()
        x, ids, scores, grad = self.inputs(torch.distributed.get_rank(), turn)
        y = layer(x, ids, scores)
        (y * grad).sum().backward()
        return [y.detach(), x.grad, scores.grad, *(parameter.grad for parameter in layer.parameters())]


def fix_costs(nodes=None, bandwidth=1e3):
    """The fake's speeds are noise, and a test should take the same path on every run."""
    measure.measure_speed = lambda *_: Speed(1e-5, 1e-4)
    link = Link(1e-5, bandwidth, near_bandwidth=1e9 if nodes else bandwidth)
    assert pretend(link, nodes).transport.name == "native"


def labels(entry):
    return [parse(text) for text in entry.spans]


def transfers(log):
    """The label of each transfer that reached NCCL."""
    return [labels(entry)[-1] for entry in log if isinstance(entry, Work) and entry.name == "nccl" and entry.spans]


def host_syncs(log):
    """The ranges round each wait of the host inside a layer."""
    return [[label.name for label in labels(entry)] for entry in log if isinstance(entry, HostSync) and entry.spans]
