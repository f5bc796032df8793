"""The cost model: how long a step takes from the moment that its plan is made. Times are in seconds.

A pass lasts as long as the slower of the device, which computes and waits for the link, and the host, which queues the
device's work ahead of it. Forward also starts with an idle device, as the host has just waited for the token counts.
"""

from dataclasses import dataclass
from typing import NamedTuple

from smartmoe.planner.overheads import BATCH_LAUNCHES, Overheads
from smartmoe.transport.link import Link

MOST_RESERVED = 0.25  # of a GPU, for the transfers
JITTER = 0.25  # of a chunk's time is added on the wire, since ranks and links never quite keep time
UNFILLED = 0.5  # of a chunk's time stays exposed between micro-batches, whose turns never quite fit together
SORT_LAUNCHES, SEND_LAUNCHES = 1, 2  # to sort a call's rows by rank, and to gather and send one chunk of them


@dataclass(frozen=True)
class Speed:
    """An expert's forward takes `per_visit`, to read its weights, in each batch that it has rows in, and `per_slot`.

    Libraries multiply one row without repacking the weights, which takes `single` in all. `rows` may be a mean.
    """

    per_visit: float
    per_slot: float
    single: float | None = None
    backward: float = 2  # its time over the forward's; half of it is the weight gradients

    def visit(self, rows: float) -> float:
        if self.single is None or rows >= 2:
            return self.per_visit + rows * self.per_slot
        return self.single + (self.visit(2) - self.single) * max(0, rows - 1)


@dataclass(frozen=True)
class Costs:
    """The figures that all ranks have agreed on."""

    link: Link
    speed: Speed
    row_bytes: float  # of one row on the wire
    expert_bytes: float | None  # None where experts cannot be shadowed
    defers_weight_grad: bool = True  # whether weight gradients are computed once, over all batches
    overheads: Overheads = Overheads()
    interleaved: bool = False  # whether other micro-batches compute while the rows travel

    def batch(self, slots: float, experts: float) -> float:
        """The forward time of `slots` slots spread evenly over `experts` experts."""
        if not slots:
            return 0.0
        visited = experts * (1 - (1 - 1 / experts) ** slots) if experts > 1 else 1
        return visited * self.speed.visit(slots / visited)

    def overlapped_batch(self, slots: float, experts: float, lanes: int) -> float:
        """The same in a chunked pass, which leaves part of the device to the transfers of each lane."""
        return self.batch(slots, experts) / (1 - min(MOST_RESERVED, lanes * self.overheads.reserved))


class Demand(NamedTuple):
    """What one way of serving a call asks of the busiest link and the busiest rank."""

    wire: float  # the time of all rows, one way, on the slower hop
    other_hop: float  # and on the faster one, which only hierarchical dispatch has
    weights: float  # the time of the shadows' weights, one way
    own: float  # slots of the rank's own tokens on its own experts
    remote: float  # slots of other ranks' tokens
    shadowed: float  # slots of its own tokens on borrowed experts
    experts: int
    borrowed: int

    @property
    def lanes(self) -> int:
        return 2 if self.other_hop else 1


def merged_time(costs: Costs, demand: Demand, training: bool) -> float:
    """One batch for all rows, which hides nothing but has the whole device."""
    overheads, work = costs.overheads, costs.batch(demand.own + demand.remote, demand.experts)
    idle = (SORT_LAUNCHES + SEND_LAUNCHES) * overheads.launch
    host = overheads.host_time(batches=1, transfers=2, experts=demand.experts)
    device = 2 * (demand.wire + costs.link.latency) + work + overheads.per_pass
    forward = max(idle + device, host)
    return forward + max(device + (costs.speed.backward - 1) * work, host) if training else forward


def lead_time(costs: Costs, demand: Demand, chunks: int) -> float:
    """How long the rank must be kept busy at the start, so that it never waits for a chunk afterwards."""
    hop, batch = demand.wire / chunks, costs.overlapped_batch(demand.remote / chunks, demand.experts, demand.lanes)
    ahead = costs.link.latency + demand.weights + demand.other_hop / chunks
    return ahead + max(hop, chunks * hop - (chunks - 1) * batch)


def worth_a_tail(costs: Costs, seconds: float) -> bool:
    """Whether so much work on own tokens should become a second batch, which runs while the last chunks return."""
    overheads = costs.overheads
    batch = costs.speed.per_visit + overheads.per_batch + BATCH_LAUNCHES * overheads.launch
    return seconds > 2 * batch and not costs.interleaved


def pipelined_time(costs: Costs, demand: Demand, chunks: int, training: bool) -> float:
    """Own tokens, then each chunk as it arrives, then whatever needs no wire while the last chunks return."""
    overheads, latency = costs.overheads, costs.link.latency
    hop, delay = demand.wire / chunks, latency  # a chunk occupies the link for `hop`, and arrives `delay` later
    if demand.other_hop:
        delay += demand.other_hop / chunks + latency + overheads.per_batch * chunks / 2
    batch = costs.overlapped_batch(demand.remote / chunks, demand.experts, demand.lanes)
    own = costs.overlapped_batch(demand.own, demand.experts, demand.lanes)
    shadows = costs.overlapped_batch(demand.shadowed, demand.borrowed, demand.lanes)
    needed = lead_time(costs, demand, chunks)
    has_tail = worth_a_tail(costs, own - needed)  # or else all own tokens come first, and hide no combine
    lead = needed if has_tail else own
    # Lending an expert copies its weights about as often as three visits read them.
    copies = demand.borrowed and overheads.per_batch + 3 * demand.borrowed * costs.speed.per_visit
    host = pipelined_host_time(overheads, demand, chunks, own_batches=1 + has_tail)

    def one_pass(before: float, between: float, lead: float, batch: float, rest: float) -> float:
        """The device computes `lead`, a `batch` for each chunk, and the `rest`.

        The link carries something else for `before`, then the dispatches, something else for `between`, and then the
        combines.
        """
        batch += overheads.per_batch
        sent = before + chunks * hop
        first_done = max(lead, before + hop + delay) + batch
        last_done = max(first_done + (chunks - 1) * batch, sent + delay + batch)
        returned = delay + max(max(sent + between, first_done) + chunks * hop, last_done + hop)
        on_link, on_device = 2 * demand.wire + before + between, lead + chunks * batch + rest
        lost = overheads.contention * min(on_link, on_device)
        if costs.interleaved:  # others fill this pass's gaps on both, so only the busier of the two counts
            return overheads.per_pass + copies + max(on_link, on_device + lost) + UNFILLED * hop
        return overheads.per_pass + copies + max(returned + JITTER * hop, last_done + rest + lost)

    # The link idles until the host has queued the first dispatch, and the experts until it has queued them all.
    idle = (SORT_LAUNCHES + SEND_LAUNCHES) * overheads.launch
    queueing = (chunks - 1) * SEND_LAUNCHES * overheads.launch
    forward = max(idle + one_pass(demand.weights, 0, queueing + lead, batch, own - lead + shadows), host)
    if not training:
        return forward

    # In units of the forward's time: all of backward, the weight gradients that wait until the end, and the remainder.
    whole = costs.speed.backward
    later = whole / 2 * costs.defers_weight_grad
    now, deferred = (
        whole - later,
        later * costs.overlapped_batch(demand.own + demand.remote, demand.experts, demand.lanes),
    )
    backward = one_pass(0, demand.weights, whole * shadows + now * lead, now * batch, now * (own - lead) + deferred)
    shadows_repaid = overheads.per_pass + copies + whole * shadows + demand.weights
    return forward + max(backward, shadows_repaid, host)


def pipelined_host_time(overheads: Overheads, demand: Demand, chunks: int, own_batches: int) -> float:
    """Passing a chunk on inside the node, and lending weights, each take about as many launches as a batch."""
    hops, lends = 1 + bool(demand.other_hop), bool(demand.borrowed)
    return overheads.host_time(
        batches=own_batches + hops * chunks + 2 * lends,
        transfers=2 * hops * chunks + lends,
        experts=(1 + chunks) * demand.experts + demand.borrowed,
    )
