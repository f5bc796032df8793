"""The measurement tells a GPU's time from its host's, and the ranks agree on what it found."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks

from smartmoe.dispatch import measure
from smartmoe.planner.overheads import Overheads, gpu_overheads
from smartmoe.transport import link
from smartmoe.transport.group import ExpertGroup

PER_VISIT, PER_SLOT = 4e-6, 2e-8


class QueuedExperts:
    """Takes no real time. A host's clock and a device's advance as they would for kernels in a stream."""

    count, defers_weight_grad = 16, True

    def __init__(self, launch):
        self.launch, self.host, self.device = launch, 0.0, 0.0

    def queue(self, launches, slots):
        for _ in range(launches):
            self.host += self.launch
            self.device = (
                max(self.device, self.host) + (slots.num_experts * PER_VISIT + len(slots) * PER_SLOT) / launches
            )

    def synchronize(self):
        self.host = max(self.host, self.device)

    def stand_in(self, x):
        return self, [torch.empty(self.count, 1)]

    def forward(self, weights, x, slots, onto, keep):
        self.queue(5, slots)
        return x, slots

    def prepare_backward(self, weights, batches, wanted, scale):
        pass

    def input_grad(self, weights, slots, grad, onto):
        self.queue(5, slots)

    def weight_grad(self, weights, batches, wanted, scale):
        self.queue(3, *batches)

    def timed(self, function, *args):
        clock, x = SimpleNamespace(perf_counter=lambda: self.host), torch.empty(0, 8, device="meta")
        with mock.patch.object(link, "time", clock), mock.patch("torch.accelerator.current_stream", lambda _: self):
            return function(*args, self, x)


@pytest.mark.parametrize("launch", [5e-6, 5e-5])
def test_the_experts_speed_leaves_out_the_launches(launch):
    speed = QueuedExperts(launch).timed(measure.time_experts)
    assert (speed.per_visit, speed.per_slot) == pytest.approx((PER_VISIT, PER_SLOT))
    assert speed.backward == pytest.approx(2, rel=0.2)


def agree_on_the_slowest_host_and_the_smallest_gpu():
    rank, ep_group = dist.get_rank(), ExpertGroup.of(dist.group.WORLD, torch.device("cpu"))
    experts = QueuedExperts(launch=[3e-5, 1e-6][rank])
    assert experts.timed(measure.measure_overheads, ep_group) == Overheads()
    on_gpus = SimpleNamespace(
        device=torch.device("cuda"), abort_on_error=ep_group.abort_on_error, gather=ep_group.gather
    )
    with mock.patch.object(measure, "all_sms", lambda _: [132, 108][rank]):
        overheads = experts.timed(measure.measure_overheads, on_gpus)
    assert overheads.launch == pytest.approx(3e-5)
    assert overheads == gpu_overheads(overheads.launch, reserved=16 / 108)
    return overheads


def test_ranks_agree_on_the_slowest_host_and_the_smallest_gpu():
    first, second = on_ranks(2, agree_on_the_slowest_host_and_the_smallest_gpu)
    assert first == second
