"""One call of a layer, and what the ranks tell each other about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smartmoe.dispatch.history import History, in_reentrant_forward, recomputing
from smartmoe.dispatch.micro_batch import current
from smartmoe.dispatch.settings import Settings
from smartmoe.experts import ops
from smartmoe.experts.interface import Experts
from smartmoe.experts.keys import key_table
from smartmoe.experts.slots import Slots, empty_sums
from smartmoe.planner.placement import Placement
from smartmoe.trace.ranges import span
from smartmoe.transport.caller import THIS_THREAD
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import Handshake, Subject, told_to_all
from smartmoe.transport.wire import Format, wire_format

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


class Payload(IntEnum):
    NOTHING = 0  # also what an idle rank and a gate send
    COUNTS = 1
    ROWS = 2


class Gradients(IntEnum):
    DISABLED = 0
    POSSIBLE = 1
    NEEDED = 2
    LATER = 3  # a reentrant checkpoint's first run. It plans as the second will, so that dropout draws alike


class Notes(NamedTuple):
    """What a rank says about its call in the handshake, and may differ in. An idle rank learns what to serve."""

    payload: int
    layer: int
    tokens: int
    width: int
    top_k: int
    dtype: int
    autocast: int
    gradients: int
    output: int  # the width times the number of dtypes, plus the dtype; 0 if unknown
    row_wise: int
    mixes_rows: int
    expert_bytes: int
    # A checksum that the ranks compare, or 0 for none. With counts it is of the experts' anatomy, and shadowing needs
    # it equal on all ranks. With the same tokens it is of the request, and a difference is an error.
    fingerprint: int


class Meanwhile:
    """Work of the caller's that needs no wire, such as shared experts. It runs once, wherever it hides the most."""

    def __init__(self, work: Callable[[], None] | None) -> None:
        self.work, self.grad_enabled = work, torch.is_grad_enabled()
        self.error: Exception | None = None

    def run(self) -> None:
        """An exception waits for `finish`, since the other ranks are owed the rest of the call."""
        work, self.work = self.work, None
        try:
            if work:
                with span("shared experts"), torch.set_grad_enabled(self.grad_enabled):
                    work()
        except Exception as error:
            self.error = error

    def finish(self) -> None:
        self.run()
        error, self.error = self.error, None
        if error:
            raise error


@dataclass
class Call:
    experts: Experts
    x: Tensor  # [S, d] in the experts' dtype
    keys: Tensor  # [S, k]
    scores: Tensor  # [S, k] in at least float32
    output: tuple[int, torch.dtype] | None  # its width and dtype, once known
    placement: Placement
    settings: Settings
    history: History
    rank: int
    ep_group: ExpertGroup | None
    layer: tuple[int, int]
    meanwhile: Meanwhile
    interleaved: bool = False  # it is planned for other micro-batches to run while its rows travel

    @cached_property
    def weights(self) -> list[Tensor]:
        return self.experts.weights()

    @property
    def bound(self) -> int | None:
        """The `token_bound`, which holds only for calls without gradients."""
        bound = self.settings.token_bound
        return bound if bound and self.gradients < Gradients.NEEDED else None

    @property
    def takes_turns(self) -> bool:
        return self.interleaved and THIS_THREAD.caller.takes_turns

    @property
    def hands_over_in_handshake(self) -> bool:
        """A GPU would idle while its host plans. A CPU does not, and would only start its rows a round later."""
        return self.takes_turns and not self.x.is_cpu

    def hand_over(self) -> None:
        """Every pass calls this twice, whatever its plan: when its rows have left, and when their replies have."""
        if self.takes_turns and self.ep_group and (micro_batch := current()):
            micro_batch.has_dispatched = True
            self.ep_group.hand_over()

    @property
    def output_dtype(self) -> torch.dtype:
        return self.output[1] if self.output else self.x.dtype

    def no_output(self, rows: int) -> Tensor:
        """Zeros, onto which outputs can be summed."""
        assert self.output is not None
        return empty_sums(rows, self.output[0], self.scores)

    @property
    def grad_scale(self) -> float:
        """Makes an expert's gradient that of the mean of the ranks' losses. With the same tokens there is one loss."""
        return self.experts.grad_factor / (1 if self.settings.same_tokens else self.placement.world_size)

    @property
    def name(self) -> str:
        return f"MoE layer {self.layer[0]}"

    @property
    def gradients(self) -> Gradients:
        if not torch.is_grad_enabled():
            return Gradients.LATER if in_reentrant_forward() else Gradients.DISABLED
        needed = any(tensor.requires_grad for tensor in (self.x, self.scores, *self.experts.parameters))
        return Gradients.NEEDED if needed else Gradients.POSSIBLE

    @property
    def kind(self) -> tuple[object, ...]:
        """Calls of one kind have the same costs."""
        rows = self.x.shape[1], self.x.dtype, self.keys.shape[1], self.settings.wire_bits
        return rows, self.placement.num_experts, self.experts.signature(), torch.are_deterministic_algorithms_enabled()

    def subject(self) -> Subject:
        """What all ranks must agree on, with the names by which an error reports a difference."""
        return (
            ("layer", self.layer[0]),
            ("the layer's place in the order of construction", self.layer[1]),
            ("being recomputed in a backward", recomputing()),
            ("the number of experts", self.placement.num_experts),
            ("the input's width", self.x.shape[1]),
            ("top-k", self.keys.shape[1]),
            ("the dtype", self.x.dtype),
            ("the experts' shape", self.experts.signature()),
            ("the active adapters", self.experts.adapters),
            ("the placement's checksum", self.placement.checksum),
            ("torch.use_deterministic_algorithms", torch.are_deterministic_algorithms_enabled()),
            *((name, getattr(self.settings, name)) for name in self.settings.__slots__),
        )

    def notes(self, payload: Payload, expert_bytes: int = 0, fingerprint: int = 0) -> Notes:
        output = self.output[0] * len(DTYPES) + DTYPES.index(self.output[1]) if self.output else 0
        autocast = torch.is_autocast_enabled(self.x.device.type)
        shape = *self.x.shape, self.keys.shape[1], DTYPES.index(self.x.dtype)
        experts = output, self.experts.row_wise, self.experts.mixes_rows, expert_bytes, fingerprint
        return Notes(payload, self.layer[0], *shape, autocast, self.gradients, *experts)  # type: ignore

    def hear(self, handshake: Handshake) -> dict[int, Notes]:
        """The notes of the ranks that are not idle. Settles the output's shape, which a rank without experts lacks."""
        notes = {rank: Notes(*each) for rank, each in enumerate(handshake.notes) if not handshake.idle[rank]}
        codes = {each.output for each in notes.values()} - {0}
        outputs = {(code // len(DTYPES), DTYPES[code % len(DTYPES)]) for code in codes}
        if len(outputs) > 1:
            kinds = sorted(map(str, outputs))
            raise told_to_all(ValueError(f"the ranks disagree in {self.name}: their experts' outputs are {kinds}"))
        self.output = outputs.pop() if outputs else self.output
        return notes

    def check_keys(self, extremes: Sequence[Sequence[int]]) -> None:
        """`extremes` has each rank's lowest and highest key."""
        experts = self.placement.num_experts
        for rank, (lowest, highest) in enumerate(extremes):
            if lowest < 0 or highest > experts:
                place = f" on rank {rank}" if len(extremes) > 1 else ""
                error = ValueError(
                    f"expert id {(lowest if lowest < 0 else highest) - 1}{place} is out of range: "
                    f"{self.name} has the experts 0 to {experts - 1}, and -1 stands for none"
                )
                raise error if self.settings.same_tokens else told_to_all(error)

    def require_valid(self, keys: Tensor) -> None:
        """For paths without a count exchange. On a GPU the sort stops the device, since the host must not wait."""
        if keys.is_cpu and keys.numel():
            self.check_keys([[int(extreme) for extreme in keys.aminmax()]])

    def slots(self, keys: Tensor, scores: Tensor, counts: Sequence[int] | None = None) -> Slots:
        """The slots that this rank's experts serve."""
        placement, count = self.placement, self.experts.count
        local = np.where(placement.holder == self.rank, placement.local, count)
        slots = ops.sort_by_expert(keys, scores, key_table(local, count, keys.device, placement), count, counts)
        slots.may_wait = not self.settings.token_bound
        return slots

    def outward_format(self) -> Format:
        """A token with its scores and keys."""
        rows, choices = (self.x.shape[1],), (self.keys.shape[1],)
        columns = (rows, self.x.dtype), (choices, self.scores.dtype), (choices, torch.int32)
        return wire_format(*columns, bits=self.settings.wire_bits)

    def formats(self, backward: bool) -> tuple[Format, Format]:
        """The rows on their way out and on their way back."""
        assert self.output is not None
        bits = self.settings.wire_bits
        outputs = wire_format(((self.output[0],), self.output[1]), bits=bits)
        if not backward:
            return self.outward_format(), outputs
        rows, choices = (self.x.shape[1],), (self.keys.shape[1],)
        return outputs, wire_format((rows, self.x.dtype), (choices, self.scores.dtype), bits=bits)
