"""The token dispatcher: carries each chunk of rows to the ranks that need them, and one sum for each row back.

    permute -> dispatch -> experts -> combine -> unpermute

In hierarchical dispatch a row crosses to each node once, on lane 0. The rank that receives it permutes, dispatches,
combines and unpermutes once more inside its node, on lane 1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor

from smartmoe.dispatch.call import Call
from smartmoe.experts import ops
from smartmoe.experts.keys import key_table
from smartmoe.experts.slots import empty_sums
from smartmoe.experts.sums import add_rows, sum_rows
from smartmoe.planner.plan import Hop, Plan
from smartmoe.transport.interface import Transfer
from smartmoe.transport.wire import Format

# (chunk, the rows that arrived, where the reply may be written) -> the reply
Compute = Callable[[int, list[Tensor], list[Tensor] | None], Sequence[Tensor]]
AHEAD = 2  # chunks that travel between nodes at once


class Permutation:
    """The rows that leave on one hop, in the order of chunk, rank and row.

    A GPU moves all chunks in one launch. A CPU goes chunk by chunk, so that its copying overlaps with the wire.
    """

    def __init__(self, keys: Tensor, next_ranks: Tensor, hops: Sequence[Hop]) -> None:
        self.sizes, counts = [sum(hop.sends) for hop in hops], [count for hop in hops for count in hop.sends]
        self.slots = ops.sort_by_rank(keys, next_ranks, len(hops[0].sends), counts)

    def permute(self, wire: Format, parts: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Each chunk's number and packed rows."""
        if parts[0].is_cpu:
            packed = wire.pack(*parts)
            yield from enumerate(packed.index_select(0, rows) for rows in self.slots.rows.split(self.sizes))
        else:
            yield from enumerate(wire.pack(*parts, slots=self.slots).split(self.sizes))

    def unpermute(
        self, wire: Format, buffer: Tensor, combines: Sequence[Transfer], onto: Sequence[Tensor] | None
    ) -> Sequence[Tensor]:
        """Wait for the `combines` that fill `buffer`, and sum each row's replies."""
        if buffer.is_cpu and not onto and len(combines) == 1:
            return [sum_rows(self.slots.height, self.slots.rows, part) for part in wire.unpack(combines[0].wait())]
        if buffer.is_cpu:
            sums = onto or [empty_sums(self.slots.height, part.shape[1], part) for part in wire.unpack(buffer[:0])]
            for combine, rows in zip(combines, self.slots.rows.split(self.sizes)):
                for total, part in zip(sums, wire.unpack(combine.wait())):
                    add_rows(total, rows, part)
            return sums
        for combine in combines:
            combine.wait()
        parts = wire.unpack(buffer)
        sums = [part.new_empty(self.slots.height, part.shape[1]) for part in parts]
        for index, part in enumerate(parts):
            ops.unpermute(part, self.slots, onto[index] if onto else None, sums[index])
        return sums


class Dispatcher:
    """Forward finds out which rows take each hop, and backward reuses that."""

    def __init__(self, call: Call, plan: Plan) -> None:
        assert call.ep_group is not None
        self.ep_group, self.plan, self.device = call.ep_group, plan, call.x.device
        self.hierarchical = len(plan.next_ranks) > 1
        self.stays = (call.placement.holder == call.rank) & (not plan.merged)  # [E] this rank computes those itself
        if plan.loan:
            self.stays[plan.loan.borrowed] = True
        self.owner = None if plan.loan else call.placement  # of the tables, which a loan changes from call to call
        self.outer = self._permutation(call.keys, 0, range(len(plan.chunks)))
        self.inner: dict[int, Permutation] = {}  # inside the node, by chunk

    def _permutation(self, keys: Tensor, lane: int, chunks: Iterable[int]) -> Permutation:
        nowhere, ranks = self.ep_group.size, self.plan.next_ranks[lane]
        table = key_table(ranks if lane else np.where(self.stays, nowhere, ranks), nowhere, self.device, self.owner)
        return Permutation(keys, table, [self.plan.chunks[chunk].hops[lane] for chunk in chunks])

    def travelling(self, keys: Tensor) -> Tensor:
        """The keys as they travel: without the choices that stay, if a receiver could take them for its own."""
        if not (self.plan.loan or self.hierarchical):
            return keys
        return key_table(np.where(self.stays, 0, np.arange(1, len(self.stays) + 1)), 0, self.device, self.owner)[keys]

    def inside_node(self, chunk: int, wire: Format, packed: Tensor) -> Permutation:
        if chunk not in self.inner:
            self.inner[chunk] = self._permutation(wire.views(packed)[-1], 1, [chunk])
        return self.inner[chunk]


class Exchange:
    """One pass's transfers. Building it posts every receive; then come `dispatch`, `serve` and `collect`.

    A lane is a queue, so the dispatches start before the first combine, which has to wait for the experts.
    """

    def __init__(self, dispatcher: Dispatcher, out: Format, back: Format) -> None:
        self.dispatcher, self.out, self.back = dispatcher, out, back
        device, prepare, sizes = dispatcher.device, dispatcher.ep_group.prepare, dispatcher.outer.sizes
        self.returned = back.empty(sum(sizes), device)
        self.dispatches: dict[tuple[int, int], Transfer] = {}  # by chunk and lane, until they have been awaited
        self.combines: dict[tuple[int, int], Transfer] = {}
        self.returned_inside: dict[int, Tensor] = {}
        for chunk, (planned, returned) in enumerate(zip(dispatcher.plan.chunks, self.returned.split(sizes))):
            for lane, (sends, receives) in enumerate(planned.hops):
                arriving = out.empty(sum(receives), device)
                self.dispatches[chunk, lane] = prepare("dispatch", arriving, receives, sends, lane, chunk=chunk)
            for lane, (sends, receives) in enumerate(planned.hops):
                if lane:
                    returned = self.returned_inside[chunk] = back.empty(sum(sends), device)
                self.combines[chunk, lane] = prepare("combine", returned, sends, receives, lane, chunk=chunk)

    def dispatch(self, *parts: Tensor) -> None:
        """Permute the rows, and start their dispatches.

        NCCL starts kernels in the order of their issue, on all lanes. So in hierarchical dispatch only the first few
        start here, or else the first hop inside the node would wait for the last one between nodes.
        """
        self.unsent = self.dispatcher.outer.permute(self.out, parts)
        self._start_dispatches(AHEAD if self.dispatcher.hierarchical else None)

    def serve(self, compute: Compute) -> None:
        """Compute each chunk as it arrives, and start its combine.

        Hierarchical dispatch has three steps for a chunk. They are staggered, so that one chunk travels inside the
        node while its neighbour is computed.
        """
        steps: list[Callable[[int], None]] = [partial(self._compute, compute)]
        if self.dispatcher.hierarchical:
            steps = [self._dispatch_inside_node, *steps, self._combine_between_nodes]
        chunks = len(self.dispatcher.plan.chunks)
        for tick in range(chunks + len(steps)):
            for lag, step in enumerate(steps):
                if 0 <= tick - lag < chunks:
                    step(tick - lag)

    def collect(self, onto: Sequence[Tensor] | None) -> Sequence[Tensor]:
        """Wait for the combines, and return each row's sum, which includes `onto`."""
        combines, returned = list(self.combines.values()), self.returned
        del self.combines, self.returned
        return self.dispatcher.outer.unpermute(self.back, returned, combines, onto)

    def _start_dispatches(self, count: int | None) -> None:
        for chunk, rows in islice(self.unsent, count):
            self.dispatches[chunk, 0].start(rows)

    def _compute(self, compute: Compute, chunk: int) -> None:
        lane = int(self.dispatcher.hierarchical)
        arrived = self.out.unpack(self.dispatches.pop((chunk, lane)).wait())
        # Packing several columns would cost a GPU one more pass, so the experts are offered the buffer itself.
        offers = len(self.back.columns) > 1 and not (arrived[0].is_cpu or self.back.is_lossy)
        buffer = self.back.empty(len(arrived[0]), arrived[0].device) if offers else None
        columns = None if buffer is None else self.back.views(buffer)
        reply = compute(chunk, arrived, columns)
        del arrived
        self.combines[chunk, lane].start(buffer if buffer is not None and reply is columns else self.back.pack(*reply))

    def _dispatch_inside_node(self, chunk: int) -> None:
        packed = self.dispatches.pop((chunk, 0)).wait()
        permutation = self.dispatcher.inside_node(chunk, self.out, packed)
        self.dispatches[chunk, 1].start(ops.permuted(packed, permutation.slots))
        self._start_dispatches(1)

    def _combine_between_nodes(self, chunk: int) -> None:
        permutation, combine = self.dispatcher.inner[chunk], self.combines.pop((chunk, 1))
        sums = permutation.unpermute(self.back, self.returned_inside.pop(chunk), [combine], None)
        self.combines[chunk, 0].start(self.back.pack(*sums))
