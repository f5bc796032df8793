"""Small batches without gradients. The handshake carries the rows themselves, which saves a round trip.

Every rank gets every token, computes its own experts' share, and returns one partial sum for each. All rows share
one batch: the time goes into reading weights, and computing own tokens apart would read them twice.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from smartmoe.dispatch.call import Call, Payload
from smartmoe.trace.ranges import span
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import Handshake, State


class Decode:
    """With a token bound the host never looks at the data, so that the step can be captured in a CUDA graph."""

    def __init__(self, call: Call, ep_group: ExpertGroup) -> None:
        self.call, self.ep_group, self.out = call, ep_group, call.outward_format()

    def handshake(self) -> Handshake:
        call, bound = self.call, self.call.bound
        notes = call.notes(Payload.ROWS)
        rows = self.out.pack(call.x.detach(), call.scores.detach(), call.keys)
        if bound:
            notes = notes._replace(tokens=bound)
            rows = rows if len(rows) == bound else F.pad(rows, (0, 0, 0, bound - len(rows)))
        with span("count exchange"):
            state, blind = State.BOUNDED if bound else State.CALLING, bool(bound and call.output)
            return self.ep_group.handshake(
                call.name, call.subject(), notes, rows.flatten(), state, blind, hand_over=call.hands_over_in_handshake
            )

    def finish(self, handshake: Handshake, tokens: int) -> Tensor:
        """`tokens` is the most that any rank has. Padding has key 0, and so goes to no expert."""
        call = self.call

        def rows_in(payloads: Tensor) -> Tensor:
            return payloads[:, : tokens * self.out.words].reshape(-1, self.out.words)

        arrived = self.out.unpack(rows_in(handshake.payloads))
        if handshake.payloads_on_host is None:
            call.require_valid(arrived[-1])
            return self._serve(arrived, None)
        keys = (arrived if arrived[-1].is_cpu else self.out.views(rows_in(handshake.payloads_on_host)))[-1].numpy()
        by_rank = keys.reshape(self.ep_group.size, tokens * keys.shape[1])
        call.check_keys(list(zip(by_rank.min(1, initial=0).tolist(), by_rank.max(1, initial=0).tolist())))
        loads = np.bincount(keys.ravel(), minlength=call.placement.num_experts + 1)
        return self._serve(arrived, loads[1:][call.placement.experts_of(call.rank)].tolist())

    def _serve(self, arrived: list[Tensor], counts: list[int] | None) -> Tensor:
        call, ep_group, (rows, scores, keys) = self.call, self.ep_group, arrived
        back, each = call.formats(backward=False)[1], [len(rows) // ep_group.size] * ep_group.size
        with ep_group.abort_on_error(f"{call.name}, forward"):
            combine = ep_group.prepare("combine", back.empty(len(rows), rows.device), each, each, chunk=0)
            if call.experts.count:
                slots = call.slots(keys, scores, counts)
                with span("experts", chunk=0, slots=len(slots)), torch.no_grad():
                    sums = call.experts.forward(call.weights, rows, slots, None, False)[0]
            else:
                sums = call.no_output(len(rows))
            combine.start(back.pack(sums))
            call.hand_over()
            call.meanwhile.run()
            call.hand_over()  # as often as a counted call, which another expert group may be making
            partial = back.unpack(combine.wait())[0].unflatten(0, (ep_group.size, each[0]))
        # torch sums 16-bit values in float32. Without a dtype, CUDA's autocast would also return float32.
        return partial[:, : len(call.x)].sum(0, dtype=partial.dtype)
