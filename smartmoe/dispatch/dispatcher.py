"""Carries chunks of rows to the ranks that need them, and one sum for each row back."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from smartmoe.dispatch.tables import by_key
from smartmoe.experts.slots import stable_order
from smartmoe.experts.sums import add_rows, empty_sums
from smartmoe.planner.counts import slice_of_tokens
from smartmoe.planner.plan import Plan
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.wire import Format

Work = Callable[[int, list[Tensor]], Sequence[Tensor]]  # (chunk, the rows that arrived) -> the rows to return


class Dispatcher:
    """Forward finds out which rows take each hop, and backward reuses that."""

    def __init__(self, ep_group: ExpertGroup, plan: Plan, keys: Tensor) -> None:
        """`keys` are 0 for the choices that stay on this rank."""
        self.ep_group, self.plan, self.device = ep_group, plan, keys.device
        sizes = [sum(chunk.hops[0].sends) for chunk in plan.chunks]
        taken = self._rows_by_peer(keys, 0, len(plan.chunks))[: sum(sizes)]
        self.taken = {(chunk, 0): rows for chunk, rows in enumerate(taken.clone().split(sizes))}

    def _rows_by_peer(self, keys: Tensor, hop: int, chunks: int) -> Tensor:
        """Each row once for every rank that it goes to, in the order of chunk, rank and row; then unused entries."""
        nowhere = self.ep_group.size
        ranks = by_key(self.plan.next_ranks[hop], nowhere, self.device)[keys].sort(dim=1).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], nowhere)
        order = torch.add(ranks, slice_of_tokens(len(keys), chunks, self.device)[:, None], alpha=nowhere)
        order.masked_fill_(ranks == nowhere, chunks * nowhere)
        return stable_order(order.flatten(), chunks * nowhere + 1) // keys.shape[1]

    def journey(
        self, chunk: int, rows: Tensor, formats: tuple[Format, Format], work: Work, sums: Sequence[Tensor]
    ) -> Iterator[None]:
        """One chunk's round trip, from packed `rows` to their `sums`. It pauses wherever it would have to wait."""
        out, back = formats
        hops, prepare = list(enumerate(self.plan.chunks[chunk].hops)), self.ep_group.prepare
        dispatches = [
            prepare("dispatch", out.empty(sum(hop.receives), self.device), hop.receives, hop.sends, lane, chunk=chunk)
            for lane, hop in hops
        ]
        combines = [
            prepare("combine", back.empty(sum(hop.sends), self.device), hop.sends, hop.receives, lane, chunk=chunk)
            for lane, hop in hops
        ]
        yield
        for lane, hop in hops:
            if (chunk, lane) not in self.taken:
                self.taken[chunk, lane] = self._rows_by_peer(out.views(rows)[-1], lane, 1)[: sum(hop.sends)]
            dispatches[0].start(rows.index_select(0, self.taken[chunk, lane]))
            del rows
            yield
            rows = dispatches.pop(0).wait()
        results = work(chunk, out.unpack(rows))
        del rows
        for lane, _ in reversed(hops):
            combines[-1].start(back.pack(*results))
            del results
            yield
            returned = back.unpack(combines.pop().wait())
            hierarchical = sum(hops[0][1].receives)
            results = [empty_sums(hierarchical, part.shape[1], part) for part in returned] if lane else sums
            for total, part in zip(results, returned):
                add_rows(total, self.taken[chunk, lane], part)
