"""The figures behind the cost model. All ranks measure together and take the slowest result."""

import math
from collections.abc import Callable
from dataclasses import astuple, replace

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from smartmoe.dispatch.call import Call, Notes
from smartmoe.experts.interface import Experts, Weights
from smartmoe.experts.reserved_sms import all_sms, exchange_sms
from smartmoe.experts.slots import Slots, wide
from smartmoe.planner.costs import Costs, Speed
from smartmoe.planner.overheads import BATCH_LAUNCHES, Overheads, gpu_overheads
from smartmoe.trace.unobserved import unobserved
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.link import Link, fastest

REPEATS = 3
FEW_ROWS = 32
SHORTEST = 1e-6  # seconds, in place of a difference of two times that noise has made smaller

Step = Callable[[], None]


def agreed_costs(call: Call, ep_group: ExpertGroup, notes: dict[int, Notes]) -> Costs:
    """Measured on the first call of each kind and then frozen, so that a recomputed forward plans as the first did."""
    size, kind, experts = max(each.expert_bytes for each in notes.values()), call.kind, call.experts
    if kind not in ep_group.costs:
        if torch.are_deterministic_algorithms_enabled():
            link, speed, overheads = nominal(ep_group.device, size, call.x.dtype, experts.defers_weight_grad)
        else:
            # Timing the backward may use autograd, which the caller's inference mode or checkpoint must not touch.
            with unobserved(), torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                link, speed = ep_group.link, measure_speed(ep_group, experts, call.x)
                overheads = measure_overheads(ep_group, experts, call.x)
        row_bytes = sum(each.bytes for each in call.formats(backward=False)) / 2
        ep_group.costs[kind] = Costs(link, speed, row_bytes, None, experts.defers_weight_grad, overheads)
    anatomies = {each.fingerprint for each in notes.values()}
    can_shadow = len(notes) == ep_group.size and len(anatomies) == 1 and 0 not in anatomies
    return replace(ep_group.costs[kind], expert_bytes=size if can_shadow else None)


def nominal(
    device: torch.device, expert_bytes: float, dtype: torch.dtype, stacked: bool
) -> tuple[Link, Speed, Overheads]:
    """Typical figures, for runs in which nothing may depend on a clock."""
    if device.type == "cpu":
        link, memory, flops, overheads = Link(1e-4, 1e9, 4e9), 2e10, 1e11, Overheads()
    else:
        link, memory, flops, overheads = Link(2e-5, 2.5e10, 1.5e11), 2e12, 2e14, gpu_overheads(stacked=stacked)
    return link, Speed(2e-5 + expert_bytes / memory, 2 * max(1, expert_bytes) / dtype.itemsize / flops), overheads


def measure_speed(ep_group: ExpertGroup, experts: Experts, x: Tensor) -> Speed:
    with ep_group.abort_on_error("the measurement of the experts"):
        return Speed(*ep_group.gather(astuple(time_experts(experts, x)), torch.float64).max(0).tolist())


def measure_overheads(ep_group: ExpertGroup, experts: Experts, x: Tensor) -> Overheads:
    device = ep_group.device
    if device.type == "cpu":
        return Overheads()
    sms = all_sms(device) if device.type == "cuda" and not torch.version.hip else 0
    with ep_group.abort_on_error("the measurement of the host"):
        figures = time_launch(experts, x), exchange_sms(sms) / max(1, sms)
        launch, reserved = ep_group.gather(figures, torch.float64).max(0).tolist()
    return gpu_overheads(launch, reserved, stacked=experts.defers_weight_grad)


@torch.no_grad()
def time_experts(experts: Experts, x: Tensor) -> Speed:
    """The forward times of one row, a few rows and many for each expert, and the backward time of many."""
    experts, weights = experts.stand_in(x)
    if not experts.count:
        return Speed(0, 0, 0, 0)
    many, budget = (256, 1 << 24) if x.is_cpu else (2048, 1 << 28)  # rows, and elements of weights
    most = min(experts.count, 32, max(1, budget * experts.count // sum(weight.numel() for weight in weights)))

    def seconds(count: int, rows: int, backward: bool = False) -> float:
        step = trial_batch(experts, weights, x, count, rows, backward)
        if x.is_cpu:
            return fastest(step, x.device, REPEATS) / count
        return device_time(step, trial_batch(experts, weights, x, most, many, backward=False), x.device) / count

    single, short, long = (seconds(most, rows) for rows in (1, FEW_ROWS, many))
    per_slot = max(long - short, long / 4) / (many - FEW_ROWS)
    backward = seconds(-(-most // 2), many, backward=True) / long - 1
    return Speed(max(short - FEW_ROWS * per_slot, single / 2), per_slot, single, min(4, max(1.5, backward)))


def device_time(step: Step, long_step: Step, device: torch.device) -> float:
    """The step's time without its launches, which the host makes while the device is still busy with `long_step`."""

    def both() -> None:
        long_step()
        step()

    return max(fastest(both, device, REPEATS) - fastest(long_step, device, REPEATS), SHORTEST)


@torch.no_grad()
def time_launch(experts: Experts, x: Tensor) -> float:
    """The host's time for one launch, from queueing a small batch's forward and backward without waiting for them."""
    experts, weights = experts.stand_in(x)
    if not experts.count:
        return 0.0
    step = trial_batch(experts, weights, x, 1, FEW_ROWS, backward=True)
    return fastest(step, torch.device("cpu"), REPEATS) / (2 * BATCH_LAUNCHES)


def trial_batch(experts: Experts, weights: Weights, x: Tensor, count: int, rows: int, backward: bool) -> Step:
    """A step of the first `count` experts, each on that many `rows` like those of `x`."""
    weights, top_k = [weight[:count] for weight in weights], math.gcd(count, 4)
    choices = torch.arange(count, device=x.device).repeat(rows).view(-1, top_k)
    slots = Slots.sort(choices, torch.ones_like(choices, dtype=wide(x.dtype)), count, [rows] * count)
    tokens = x.new_full((len(choices), x.shape[1]), 0.5)

    def step() -> None:
        output, tape = experts.forward(weights, tokens, slots, None, backward)
        if backward:
            experts.prepare_backward(weights, [tape], [True] * len(weights), 1)
            experts.input_grad(weights, tape, output.to(x.dtype), None)
            experts.weight_grad(weights, [tape], [True] * len(weights), 1)

    return step
