"""The gateless core of every layer: tokens go to their experts, on whichever rank, and weighted sums come back."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.dispatch import select
from smartmoe.dispatch.call import DTYPES, Call, Meanwhile
from smartmoe.dispatch.custom_ops import OpaqueModule, like
from smartmoe.dispatch.history import History, recomputing
from smartmoe.dispatch.settings import Settings
from smartmoe.experts import ops
from smartmoe.experts.binding import Stacks, bind, row_dtype
from smartmoe.experts.linear import FMoELinear
from smartmoe.experts.modules import Fused
from smartmoe.experts.slots import wide
from smartmoe.experts.stacked import Stacked
from smartmoe.groups import GroupRef
from smartmoe.planner.placement import Placement
from smartmoe.sharded import has_shards
from smartmoe.trace.ranges import forward_span
from smartmoe.transport.group import ExpertGroup

Run = Callable[[Tensor, Tensor], Tensor]  # a layer's call, from its tokens and scores to its output
StateHook = Callable[["RoutedExperts", dict[str, Any], str, dict[str, Any]], None]


@dataclass
class Hooks:
    """Where wrappers and checkpoints attach to all layers, so that the core need not know them.

    created: `hook(layer)`, for a new, copied or unpickled layer. A subclass may assign the experts later.
    before_gate: `hook(layer)`, at the start of a call of a layer whose gate may communicate.
    before_call: `hook(layer, x)`, once the tokens have been routed and before any of them travels.
    around_call: `hook(layer, run, x, scores)` returns `run(x, scores)`. The first hook is the outermost.
    saved, loading: `hook(layer, state, prefix, metadata)`, after the layer's `state_dict` and before it loads one.
    """

    created: list[Callable[["RoutedExperts"], None]] = field(default_factory=list)
    before_gate: list[Callable[["RoutedExperts"], None]] = field(default_factory=list)
    before_call: list[Callable[["RoutedExperts", Tensor], None]] = field(default_factory=list)
    around_call: list[Callable[["RoutedExperts", Run, Tensor, Tensor], Tensor]] = field(default_factory=list)
    saved: list[StateHook] = field(default_factory=list)
    loading: list[StateHook] = field(default_factory=list)


HOOKS = Hooks()
SERIALS = itertools.count()


class RoutedExperts(OpaqueModule):
    """`y[s] = sum_j scores[s, j] * expert[expert_ids[s, j]](x[s])`, with the experts shared out over a group's ranks.

    `experts` holds this rank's: a `StackedMLP`, an `nn.ModuleList` of modules, or a fused module that is
    called as `experts(rows, counts)`. `group=None` is the default group, and `world_size=1` means no group at all.
    `num_experts` counts the experts of all ranks, and is needed only if the ranks hold different numbers. The other
    keywords are the fields of `Settings`.
    """

    # What the names of the experts' parameters start with. A subclass that holds them itself sets this to "", and has a
    # property `experts` that returns the layer.
    experts_prefix = "experts."

    def __init__(
        self,
        experts: nn.Module | None,
        group: dist.ProcessGroup | None = None,
        *,
        world_size: int | None = None,
        num_experts: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        experts = nn.ModuleList(experts) if isinstance(experts, list | tuple) else experts
        self._group = GroupRef(group)
        if world_size is None:
            world_size = dist.get_world_size(group) if dist.is_initialized() else 1
        if world_size < 1:
            raise ValueError(f"world_size must be at least 1, not {world_size}")
        if num_experts is None:
            num_experts = world_size * count_experts(experts)
        if num_experts < 1:
            raise ValueError(f"a layer needs at least one expert, not {num_experts}")
        self.world_size = world_size
        self.placement = Placement.contiguous(num_experts, world_size)
        self.settings = Settings(**{name: value for name, value in settings.items() if value is not None})
        self.history = History(num_experts)
        self.serial = next(SERIALS)
        self._outputs: dict[Hashable, Any] = {}
        if self.experts_prefix:
            self.experts: Any = experts
        self.register_state_dict_post_hook(_run_saved_hooks)
        for hook in HOOKS.created:
            hook(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for hook in HOOKS.created:
            hook(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "experts" and value is not None:  # ranks that share a seed must not start with the same experts
            for stack in (module for module in value.modules() if isinstance(module, FMoELinear)):
                stack.number_from(int(self.placement.starts[self.rank]))
        super().__setattr__(name, value)

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The process group that shares out the experts, or None if this rank holds them all."""
        return self._group.get() if self.world_size > 1 else None

    @property
    def rank(self) -> int:
        """This rank's number in `group`. It wraps if `world_size` is too small, which the first call reports."""
        group = self.group
        return 0 if group is None else dist.get_rank(group) % self.world_size

    @property
    def records_load(self) -> bool:
        """Whether a call counts towards the load statistics. One that a CUDA graph may capture does not."""
        return not self.settings.token_bound or torch.is_grad_enabled()

    def ep_group(self, device: torch.device) -> ExpertGroup | None:
        if self.world_size == 1:
            return None
        group = self.group
        if group is None:
            raise ValueError(
                f"world_size is {self.world_size}, but there is no process group: launch with `torchrun "
                f"--nproc-per-node={self.world_size}` and call torch.distributed.init_process_group()"
            )
        ep_group = ExpertGroup.of(group, device)
        if ep_group.size != self.world_size:
            ep_group.refuse(ValueError(f"world_size is {self.world_size}, but the group has {ep_group.size} ranks"))
        return ep_group

    def forward(self, x: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
        """`x [..., d]`, with global `expert_ids [..., k]` (-1 for none) and their `scores [..., k]`."""
        if torch.compiler.is_dynamo_compiling():
            return self.as_operator("_forward_eagerly", x, expert_ids, scores)
        return self._forward_eagerly(x, expert_ids, scores)

    def _forward_eagerly(self, x: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
        if x.ndim > 2 and x.shape[:-1] == expert_ids.shape[:-1] == scores.shape[:-1]:
            return self.route(*(each.flatten(0, -2) for each in (x, expert_ids, scores))).unflatten(0, x.shape[:-1])
        return self.route(x, expert_ids, scores)

    def route(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        *,
        meanwhile: Callable[[], None] | None = None,
        fused: Fused | Stacks | None = None,
    ) -> Tensor:
        """`forward` for `x [S, d]`, with what subclasses need.

        `meanwhile` is called once, while tokens travel. `fused` takes the place of `experts`: it is either `Stacks`, or
        is called as `fused(rows, counts)`.
        """
        if torch.compiler.is_compiling():  # plans depend on the data
            opaque = torch.compiler.disable(RoutedExperts.route)
            return opaque(self, x, ids, scores, meanwhile=meanwhile, fused=fused)
        ep_group = self.ep_group(x.device)
        layer = ep_group.identify(self, self.serial) if ep_group else (self.serial, 0)

        def run(x: Tensor, scores: Tensor) -> Tensor:
            try:
                call = self._call(x, ids, scores, fused, ep_group, layer, Meanwhile(meanwhile))
            except Exception as error:
                self.refuse(error, x.device)
            return select.run(call)

        hooked: Run = run
        for hook in reversed(HOOKS.around_call):
            hooked = partial(hook, self, hooked)
        with forward_span(self, layer[0], recomputing, self.settings.overlap):
            for prepare in HOOKS.before_call:
                prepare(self, x)
            return hooked(x, scores)

    def _call(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        fused: Fused | Stacks | None,
        ep_group: ExpertGroup | None,
        layer: tuple[int, int],
        meanwhile: Meanwhile,
    ) -> Call:
        check_inputs(x, ids, scores)
        rank = ep_group.rank if ep_group else 0
        count = int(self.placement.sizes[rank])
        experts = bind(self.experts, fused, self, count, x, self._outputs)
        if experts.count != count:
            raise ValueError(
                f"rank {rank} holds {experts.count} experts, but its share of {self.placement.num_experts} experts "
                f"on {self.world_size} ranks is {count}"
            )
        # Kernels are compiled for each distance between rows, which in `hidden[:, -1]` changes with every length.
        x, scores = x.to(experts.dtype).contiguous(), scores.to(wide(experts.dtype))
        output = experts.output(x) if ep_group or experts.defers_weight_grad or self.settings.max_rows else None
        keys = self.history.record(ids, self.training) if self.records_load else ops.to_keys(ids, None)
        return Call(
            experts,
            x,
            keys,
            scores,
            output,
            self.placement,
            self.settings,
            self.history,
            rank,
            ep_group,
            layer,
            meanwhile,
        )

    def serve(self, x: Tensor, ids: Tensor, scores: Tensor) -> None:
        """Take part in the other ranks' call with no tokens. A subclass that passes `fused` to `route` does so here."""
        self.route(x, ids, scores)

    def refuse(self, error: Exception, device: torch.device) -> NoReturn:
        """Raise `error`, about bad input, on this rank, and its message on all others."""
        if ep_group := self.ep_group(device):
            ep_group.refuse(error)
        raise error

    def gather_counts(self, counts: Tensor) -> Tensor:
        """Every rank's int64 `counts [m]`, as `[W, m]`, for gates that communicate."""
        ep_group = self.ep_group(counts.device)
        return ep_group.share(counts) if ep_group else counts[None]

    def as_operator(self, method: str, x: Tensor, *others: Tensor, runs_foreign_code: bool = False) -> Any:
        """In compiled code, call a `method` that returns the experts' output for `x`, if possible without a break."""
        opaque = x.ndim > 0 and self.can_be_opaque(runs_foreign_code)
        output = opaque and self.ask_while_tracing("_expected_output", operator.index(x.shape[-1]), x.dtype, x.device)
        if not output:
            return getattr(self, method)(x, *others)
        return self.call_opaquely(method, [x, *others], [like((*x.shape[:-1], output[0]), output[1], x.device)])[0]

    def _expected_output(self, width: int, dtype: torch.dtype, device: torch.device) -> tuple[int, torch.dtype] | None:
        """The output's width and dtype. They are the input's if this rank cannot tell, or will refuse the call."""
        return self._try_experts(None, width, dtype, device) or (width, row_dtype(dtype, device))

    def _try_experts(
        self, fused: Fused | None, width: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[int, torch.dtype] | None:
        rows = torch.empty(0, width, dtype=dtype, device=device)
        with suppress(Exception):
            experts = bind(self.experts, fused, self, int(self.placement.sizes[self.rank]), rows, {})
            if not has_shards(self.experts or self):
                return experts.output(rows.to(experts.dtype))
            # Sharded modules cannot be called by one rank, and FSDP2 may gather them in another dtype.
            return experts.output(rows)[0] if isinstance(experts, Stacked) else width, row_dtype(dtype, device)
        return None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.placement.is_contiguous:
            destination[f"{prefix}placement"] = torch.tensor(self.placement.order, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Experts that come without a placement were saved before any move."""
        for hook in HOOKS.loading:
            hook(self, state_dict, prefix, args[0])
        order, experts = state_dict.pop(f"{prefix}placement", None), self.placement.num_experts
        if order is not None and order.shape != (experts,):
            raise ValueError(f"{prefix}placement has the shape {list(order.shape)}, but there are {experts} experts")
        if order is not None or any(key.startswith(prefix + self.experts_prefix) for key in state_dict):
            loaded = Placement(range(experts) if order is None else order.tolist(), self.world_size)
            if loaded.order.tolist() != self.placement.order.tolist():  # CUDA graphs stay valid otherwise
                self.placement = loaded
        super()._load_from_state_dict(state_dict, prefix, *args)


def _run_saved_hooks(layer: RoutedExperts, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for hook in HOOKS.saved:
        hook(layer, state, prefix, metadata)


def count_experts(experts: nn.Module | None) -> int:
    count = len(experts) if isinstance(experts, nn.ModuleList) else getattr(experts, "num_expert", None)
    if count is None:
        raise ValueError("pass num_experts=: the experts are not a list, and have no `num_expert` attribute")
    return count


def check_inputs(x: Tensor, ids: Tensor, scores: Tensor) -> None:
    if x.ndim != 2 or ids.ndim != 2 or ids.shape != scores.shape or ids.shape[0] != x.shape[0] or not ids.shape[1]:
        shapes = f"{list(x.shape)}, {list(ids.shape)} and {list(scores.shape)}"
        raise ValueError(f"x, expert_ids and scores must have the shapes [S, d], [S, k] and [S, k], not {shapes}")
    if x.dtype not in DTYPES:
        raise ValueError(f"the input's dtype must be float64, float32, bfloat16 or float16, not {x.dtype}")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"expert ids must be integers, not {ids.dtype}")
    if not x.device == ids.device == scores.device:
        raise ValueError(
            f"x, expert_ids and scores are on different devices: {x.device}, {ids.device}, {scores.device}"
        )


def routed_layers(model: nn.Module) -> Iterator[tuple[str, RoutedExperts]]:
    """The model's MoE layers by name. A parameter is an expert's if and only if it lies under one's `experts`."""
    return ((name, module) for name, module in model.named_modules() if isinstance(module, RoutedExperts))
