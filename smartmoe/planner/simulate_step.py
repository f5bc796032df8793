"""Predicts a whole step from one layer's prediction, by playing the micro-batches' turns on one device and one link.

The gradients' reduction and the optimizer are left out.
"""

from collections.abc import Iterator
from typing import NamedTuple

from smartmoe.planner.order import IN_FLIGHT, Order, Progress
from smartmoe.planner.simulate import Prediction


class Step(NamedTuple):
    layers: int
    micro_batches: int
    attention: float  # the seconds of one block's forward, outside its MoE layer
    training: bool


class StepTimes(NamedTuple):
    blocking: float
    loop: float
    interleaved: float


def simulate_step(layer: Prediction, step: Step) -> StepTimes:
    calls, attention = step.layers * step.micro_batches, step.attention * (3 if step.training else 1)
    loop = calls * (attention + layer.smartmoe)
    interleaved = Timeline(layer, step).play() if step.micro_batches > 1 else loop
    return StepTimes(calls * (attention + layer.blocking), loop, interleaved)


class Player(Progress):
    def __init__(self, timeline: "Timeline") -> None:
        self.script = timeline.micro_batch(self)


class Timeline:
    """Its generators follow `dispatch/pipeline.py`, and yield where that hands over."""

    def __init__(self, layer: Prediction, step: Step) -> None:
        self.costs, self.choice, self.step = layer.costs, layer.interleaved, step
        self.now = self.link_is_free = 0.0
        demand, overheads, chunks = self.choice.demand, self.costs.overheads, self.choice.chunks
        if self.choice.merged:
            self.own, self.batch = 0.0, self.costs.batch(demand.own + demand.remote, demand.experts)
        else:
            own = (demand.own, demand.experts), (demand.shadowed, demand.borrowed)
            self.own = sum(self.costs.overlapped_batch(*each, demand.lanes) for each in own)
            self.batch = self.costs.overlapped_batch(demand.remote / chunks, demand.experts, demand.lanes)
            self.batch += overheads.per_batch

    def play(self) -> float:
        order = Order(self.step.micro_batches, IN_FLIGHT, lambda _: Player(self))
        player: Player | None = order.next()
        while player:
            player = order.hand_over() if next(player.script, False) is None else order.end()
        passes = self.step.layers * self.step.micro_batches * (1 + self.step.training)
        chunks, experts = self.choice.chunks, self.choice.demand.experts
        return max(self.now, passes * self.costs.overheads.host_time(1 + chunks, 2 * chunks, experts))

    def micro_batch(self, progress: Progress) -> Iterator[None]:
        overheads, backward = self.costs.overheads, self.costs.speed.backward
        for _ in range(self.step.layers):
            self.now += self.step.attention
            counted = self.send(0) if overheads.launch else self.now + self.costs.link.latency  # gloo's overtake
            if overheads.launch:  # a GPU's host plans while another micro-batch computes
                yield
            self.now = max(self.now, counted + overheads.planning)
            yield from self.exchange(progress, 0, self.batch, self.own)
        for _ in range(self.step.layers * self.step.training):
            own, batch = backward / 2 * self.own, backward / 2 * self.batch
            yield from self.exchange(progress, own, batch, own + self.choice.chunks * batch, is_backward=True)
            self.now += 2 * self.step.attention
        yield

    def exchange(
        self, progress: Progress, before: float, batch: float, after: float, is_backward: bool = False
    ) -> Iterator[None]:
        demand, chunks = self.choice.demand, self.choice.chunks
        self.now += self.costs.overheads.per_pass
        self.send(demand.weights)
        arrivals = [self.send(demand.wire / chunks) for _ in range(chunks)]
        self.now += before
        progress.has_dispatched = True
        yield
        for arrival in arrivals:
            self.now = max(self.now, arrival + demand.other_hop / chunks) + batch
            returned = self.send(demand.wire / chunks) + demand.other_hop / chunks
        progress.in_forward = not is_backward
        self.now += after
        yield
        self.now = max(self.now, returned)

    def send(self, seconds: float) -> float:
        """Queue a transfer, and return when it arrives."""
        self.link_is_free = max(self.link_is_free, self.now) + seconds
        if self.choice.merged and self.costs.overheads.reserved:  # with no SMs of its own, it takes turns with GEMMs
            self.now = self.link_is_free
        return self.link_is_free + self.costs.link.latency
