"""The speeds behind the cost model. All ranks measure together and take the slowest result."""

import math
from dataclasses import astuple, replace

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from smartmoe.dispatch.call import Call, Notes
from smartmoe.experts.interface import Experts
from smartmoe.experts.slots import Slots
from smartmoe.experts.sums import wide
from smartmoe.planner.costs import FEW_ROWS, Costs, Speed
from smartmoe.trace.unobserved import unobserved
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.link import Link, fastest


def nominal(device: torch.device, expert_bytes: float, dtype: torch.dtype) -> tuple[Link, Speed]:
    """Typical speeds, for runs in which nothing may depend on a clock."""
    on_cpu = device.type == "cpu"
    link = Link(1e-4, 1e9, 4e9) if on_cpu else Link(2e-5, 2.5e10, 1.5e11)
    memory, flops = (2e10, 1e11) if on_cpu else (2e12, 2e14)
    return link, Speed(2e-5 + expert_bytes / memory, 2 * max(1, expert_bytes) / dtype.itemsize / flops)


@torch.no_grad()
def time_experts(experts: Experts, x: Tensor) -> Speed:
    """The forward times of one row, a few rows and many for each expert, and the backward time of many."""
    experts, weights = experts.stand_in(x)
    if not experts.count:
        return Speed(0, 0, 0, 0)
    many, budget = (256, 1 << 24) if x.is_cpu else (2048, 1 << 28)  # rows, and elements of weights
    most = min(experts.count, 32, max(1, budget * experts.count // sum(weight.numel() for weight in weights)))

    def seconds(count: int, each: int, backward: bool = False) -> float:
        some, top_k = [weight[:count] for weight in weights], math.gcd(count, 4)
        choices = torch.arange(count, device=x.device).repeat(each).view(-1, top_k)
        slots = Slots.sort(choices, torch.ones_like(choices, dtype=wide(x.dtype)), count, [each] * count)
        rows = x.new_full((len(choices), x.shape[1]), 0.5)

        def step() -> None:
            output, tape = experts.forward(some, rows, slots, None, backward)
            if backward:
                experts.input_grad(some, tape, output.to(x.dtype), None)
                experts.weight_grad(some, [tape], [True] * len(some), 1)

        return fastest(step, x.device, 3) / count

    single, short, long = (seconds(most, each) for each in (1, FEW_ROWS, many))
    per_slot = max(long - short, long / 4) / (many - FEW_ROWS)
    backward = seconds(-(-most // 2), many, backward=True) / long - 1
    return Speed(max(short - FEW_ROWS * per_slot, single / 2), per_slot, single, min(4, max(1.5, backward)))


def measure_speed(ep_group: ExpertGroup, experts: Experts, x: Tensor) -> Speed:
    with ep_group.guarded("the measurement of the experts"):
        return Speed(*ep_group.gather(astuple(time_experts(experts, x)), torch.float64).max(0).tolist())


def agreed_costs(call: Call, ep_group: ExpertGroup, notes: dict[int, Notes]) -> Costs:
    """Measured on the first call of each kind and then frozen, so that a recomputed forward plans as the first did."""
    size, kind = max(each.expert_bytes for each in notes.values()), call.kind
    if kind not in ep_group.costs:
        if torch.are_deterministic_algorithms_enabled():
            link, speed = nominal(ep_group.device, size, call.x.dtype)
        else:
            # Timing the backward may use autograd, which the caller's inference mode or checkpoint must not touch.
            with unobserved(), torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                link, speed = ep_group.link, measure_speed(ep_group, call.experts, call.x)
        row_bytes = sum(each.bytes for each in call.formats(backward=False)) / 2
        ep_group.costs[kind] = Costs(link, speed, row_bytes, None, call.experts.defers_weight_grad)
    anatomies = {each.anatomy for each in notes.values()}
    can_shadow = len(notes) == ep_group.size and len(anatomies) == 1 and 0 not in anatomies
    return replace(ep_group.costs[kind], expert_bytes=size if can_shadow else None)
