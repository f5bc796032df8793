"""The cost model: how long a step takes, given the speeds that the ranks agreed on. Times are in seconds."""

from dataclasses import dataclass
from typing import NamedTuple

from smartmoe.transport.link import Link

BATCH_OVERHEAD = 300e-6  # the host's time to pack, send, sort and launch one more batch
COUNTING_OVERHEAD = 400e-6  # and to count and plan
FEW_ROWS = 32
CROWDING = 0.15  # of the time in which both run is lost, as the exchange takes SMs or the network stack a core
JITTER = 0.25  # of a chunk's time is added on the wire, since ranks and links never quite keep time


@dataclass(frozen=True)
class Speed:
    """An expert's forward takes `per_visit` for each batch that it has rows in, and `per_slot` for each of those.

    Libraries multiply fewer than `FEW_ROWS` in another way, which takes `single` for one row.
    """

    per_visit: float
    per_slot: float
    single: float | None = None
    backward: float = 2  # its time over the forward's; half of it is the weight gradients

    def visit(self, rows: float) -> float:
        if self.single is None or rows >= FEW_ROWS:
            return self.per_visit + rows * self.per_slot
        return self.single + (self.visit(FEW_ROWS) - self.single) * max(0, rows - 1) / (FEW_ROWS - 1)


@dataclass(frozen=True)
class Costs:
    link: Link
    speed: Speed
    row_bytes: float  # of one row on the wire
    expert_bytes: float | None  # None where experts cannot be shadowed
    defers_weight_grad: bool = True

    def batch(self, slots: float, experts: float) -> float:
        """The forward time of `slots` slots spread evenly over `experts` experts."""
        if not slots:
            return 0.0
        visited = experts * (1 - (1 - 1 / experts) ** slots) if experts > 1 else 1
        return visited * self.speed.visit(slots / visited)


class Demand(NamedTuple):
    """What one way of serving a call asks of the busiest link and the busiest rank."""

    wire: float  # time of all rows, one way, on the slower hop
    other_hop: float  # and on the faster one, if they are relayed inside nodes
    loan: float  # time of the shadows' weights, one way
    own: float  # slots of the rank's own tokens on its own experts
    guests: float  # slots of other ranks' tokens
    shadows: float  # slots of its own tokens on borrowed experts
    experts: int
    borrowed: int


def lead_time(costs: Costs, demand: Demand, chunks: int) -> float:
    """How long the rank must be kept busy at the start, so that it never waits for a chunk afterwards."""
    hop = demand.wire / chunks
    batch = costs.batch(demand.guests / chunks, demand.experts)
    return costs.link.latency + demand.loan + demand.other_hop / chunks + max(hop, chunks * hop - (chunks - 1) * batch)


def pipelined_time(costs: Costs, demand: Demand, chunks: int, training: bool) -> float:
    """Own tokens, then each chunk as it arrives, then whatever needs no wire while the last chunks return."""
    hop, delay = demand.wire / chunks, costs.link.latency  # a chunk occupies the link for one, and arrives after both
    if demand.other_hop:
        delay += demand.other_hop / chunks + costs.link.latency + BATCH_OVERHEAD * chunks / 2
    batch = costs.batch(demand.guests / chunks, demand.experts)
    own, shadows = costs.batch(demand.own, demand.experts), costs.batch(demand.shadows, demand.borrowed)
    lead = min(own, lead_time(costs, demand, chunks))

    def one_pass(before: float, between: float, lead: float, batch: float, rest: float) -> float:
        """`before` and `between` are other uses of the link: ahead of the dispatches, and ahead of the combines."""
        batch += BATCH_OVERHEAD
        sent = before + chunks * hop
        first = max(lead, before + hop + delay) + batch
        last = max(first + (chunks - 1) * batch, sent + delay + batch)
        returned = delay + max(max(sent + between, first) + chunks * hop, last + hop)
        crowded = CROWDING * min(2 * demand.wire + before + between, lead + chunks * batch + rest)
        return max(returned + JITTER * hop, last + rest + crowded)

    # Lending an expert copies its weights about as often as three visits read them.
    copies = demand.borrowed and BATCH_OVERHEAD + 3 * demand.borrowed * costs.speed.per_visit
    forward = BATCH_OVERHEAD + copies + one_pass(demand.loan, 0, lead, batch, own - lead + shadows)
    if not training:
        return forward
    whole = costs.speed.backward
    later = whole / 2 * costs.defers_weight_grad
    now, deferred = whole - later, later * costs.batch(demand.own + demand.guests, demand.experts)
    backward = one_pass(0, demand.loan, whole * shadows + now * lead, now * batch, now * (own - lead) + deferred)
    return forward + BATCH_OVERHEAD + copies + max(backward, whole * shadows + demand.loan)


def merged_time(costs: Costs, demand: Demand, training: bool) -> float:
    """One batch for all rows, which hides nothing."""
    work = costs.batch(demand.own + demand.guests, demand.experts)
    one_pass = 2 * (demand.wire + costs.link.latency) + work + BATCH_OVERHEAD
    return 2 * one_pass + (costs.speed.backward - 1) * work if training else one_pass
