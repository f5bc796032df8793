"""A gate in front of routed experts, with FastMoE's signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain, count, takewhile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.dispatch.history import recomputing
from smartmoe.experts.mlp import StackedMLP
from smartmoe.experts.modules import takes_count
from smartmoe.experts.seeding import expert_seeds
from smartmoe.gates import BaseGate, NaiveGate
from smartmoe.gates.context import CONTEXT, CallingLayer, padding_of
from smartmoe.gates.recompute import Replay, Stamped
from smartmoe.groups import GroupRef
from smartmoe.layers import nested, slices
from smartmoe.layers.nested import Form, Nest, route_fused
from smartmoe.layers.padding import PaddingAware
from smartmoe.routed import HOOKS
from smartmoe.trace.ranges import span

MakeExpert = Callable[[int], nn.Module]


def mark_module_parallel_comm(module: nn.Module, comm: str) -> None:
    """Name the group over which the grouped wrapper reduces this module's gradients."""
    for parameter in module.parameters():
        parameter.dp_comm = comm  # type: ignore[attr-defined]


class FMoE(PaddingAware):
    """`num_expert` experts on each of `world_size` ranks, and a gate that sends each token to `top_k` of them.

    expert: builds one expert from `d_model`, or is a list of such builders. With None, a subclass assigns
        `self.experts`, which is called as `experts(rows, counts)`, or overrides `expert_fn`.
    gate: builds the gate from `(d_model, num_expert, world_size, top_k)`. `gate_hook(ids, scores, None)` watches it.
    mask, mask_dict: a token marked m, not 0, skips the experts, and `mask_dict[m]` stands in for their outputs. It
        is padding, which balancing and load statistics leave out.
    moe_group: the ranks that share out the experts. slice_group (once mp_group): ranks that pass the same input.
    shared_experts: a module that sees every token while the tokens travel. Its output is added.
    The other keywords are the fields of `Settings`.
    """

    def __init__(
        self,
        num_expert: int | None = 32,
        d_model: int = 1024,
        world_size: int = 1,
        mp_group: dist.ProcessGroup | None = None,
        slice_group: dist.ProcessGroup | None = None,
        moe_group: dist.ProcessGroup | None = None,
        top_k: int = 2,
        gate: Callable[..., nn.Module] = NaiveGate,
        expert: MakeExpert | Sequence[MakeExpert] | None = None,
        gate_hook: Callable[[Tensor, Tensor, None], object] | None = None,
        mask: Tensor | None = None,
        mask_dict: Mapping[int, Tensor] | None = None,
        gate_bias: bool = True,
        *,
        shared_experts: nn.Module | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(expert, Sequence):
            num_expert = len(expert)
        if num_expert is None:
            raise ValueError("num_expert can be None only if expert= is a list")
        super().__init__(None, moe_group, world_size=world_size, num_experts=num_expert * world_size, **settings)
        self.num_expert, self.d_model, self.top_k, self.experts_fused = num_expert, d_model, top_k, expert is None
        self.gate_hook, self.mask, self.mask_dict, self.expert_dp_comm = gate_hook, mask, mask_dict, "none"
        self._masks = Replay()
        slicers = slice_group or mp_group
        self.slice_size, self.slice_rank = (slicers.size(), slicers.rank()) if slicers else (1, 0)
        self._slicers = GroupRef(slicers) if slicers else None
        if self.slice_size > 1 and self.settings.same_tokens:
            raise ValueError("slice_group and same_tokens=True are two ways to share one input: choose one")
        if expert is not None:
            self.experts = self._build_experts(expert if isinstance(expert, Sequence) else [expert] * num_expert)
        self.gate = _build_gate(gate, (d_model, num_expert, world_size, top_k), gate_bias)
        self.shared_experts = shared_experts
        self._form: Form | None = None  # of the latest call through `expert_fn`, for serving

    def _build_experts(self, builders: Sequence[MakeExpert]) -> nn.ModuleList:
        if any(isinstance(builder, nn.Module) for builder in builders):
            raise TypeError("expert= takes a class or a function that builds an expert from d_model, not a module")
        seeded = expert_seeds(self.rank * len(builders), len(builders))
        return nn.ModuleList([builders[local](self.d_model) for local in seeded])

    @property
    def mask(self) -> Tensor | None:
        return self._stamped_mask.value

    @mask.setter
    @torch._disable_dynamo
    def mask(self, mask: Tensor | None) -> None:
        self._stamped_mask = Stamped(mask)

    @property
    def moe_group(self) -> dist.ProcessGroup | None:
        return self._group.group

    @property
    def slice_group(self) -> dist.ProcessGroup | None:
        return self._slicers.get() if self._slicers else None

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        """Tag the experts' parameters with `expert_dp_comm` and the gate's with "gate", for the grouped wrapper."""
        self.expert_dp_comm = expert_dp_comm  # a copy of the layer keeps this, but not the tags
        if self.experts is not None:
            mark_module_parallel_comm(self.experts, expert_dp_comm)
        mark_module_parallel_comm(self.gate, "gate")

    def expert_fn(self, inp: Nest, fwd_expert_count: Tensor) -> Nest:
        """Apply local expert i to the i-th run of rows. `fwd_expert_count` is int64 [n], on the CPU."""
        if self.experts is None:
            raise ValueError("the layer has no experts: pass expert=, or assign self.experts in the subclass")
        if not isinstance(self.experts, nn.ModuleList):
            return self.experts(inp, fwd_expert_count)
        outputs, start = [], 0
        for expert, size in zip(self.experts, fwd_expert_count.split(1)):
            rows = nested.each(partial(torch.narrow_copy, dim=0, start=start, length=int(size)), inp)
            outputs.append(expert(rows, size) if takes_count(type(expert)) else expert(rows))  # type: ignore[arg-type]
            start += int(size)
        return nested.each(lambda *parts: torch.cat(parts), *outputs)

    def forward(self, moe_inp: Nest) -> Nest:  # type: ignore[override]
        """Tokens `[..., d_model]`, or lists and dicts of tensors with one row for each token."""
        if torch.compiler.is_dynamo_compiling() and isinstance(moe_inp, Tensor):
            ours = isinstance(self.gate, BaseGate) and self.gate.is_built_in and type(self).expert_fn is FMoE.expert_fn
            return self.as_operator(
                "_forward_eagerly", moe_inp, runs_foreign_code=not ours or self.gate_hook is not None
            )
        return self._forward_eagerly(moe_inp)

    def _expected_output(self, width: int, dtype: torch.dtype, device: torch.device) -> tuple[int, torch.dtype] | None:
        if self._core_calls_experts():
            return super()._expected_output(width, dtype, device)
        return self._try_experts(self.expert_fn, width, dtype, device)  # None unless it returns a single matrix

    @torch._disable_dynamo
    def _forward_eagerly(self, moe_inp: Nest) -> Nest:  # type: ignore[override]
        for hook in HOOKS.before_gate:
            hook(self)
        slicers = self.slice_group if self.slice_size > 1 else None
        with slices.lock_of(slicers) if slicers else nullcontext():
            return self._gate_and_route(moe_inp, slicers)

    def _gate_and_route(self, moe_inp: Nest, slicers: dist.ProcessGroup | None) -> Nest:
        try:
            if slicers:
                slices.agree(moe_inp, slicers, self._device(moe_inp))
            tokens, batch = self._tokens(moe_inp)
            mask, padding = self._mask(batch.numel(), moe_inp), padding_of(nested.first(tokens))
            if mask is not None:
                padding = mask != 0 if padding is None else padding | (mask != 0)
            if slicers:
                tokens = nested.each(partial(slices.take, group=slicers), tokens)
                mask, padding = (None if each is None else slices.take(each, slicers) for each in (mask, padding))
            if mask is not None:
                tokens = nested.each(partial(_finite_where_masked, mask), tokens)
            ids, scores = self._choose(tokens, padding)
            if mask is not None:
                ids = ids.masked_fill(mask != 0, -1)
        except Exception as error:
            if recomputing():  # checkpointing ends a recomputation with an exception
                raise
            self.refuse(error, self._device(moe_inp))
        output = self._compute(tokens, ids, scores)
        self.count_padding(ids, padding)
        if mask is not None:
            output = nested.each(partial(self._add_masked, mask, scores), output)
        if slicers:
            output = nested.each(partial(slices.join, rows=batch.numel(), group=slicers), output)
        return output if len(batch) == 1 else nested.each(lambda part: part.reshape(batch + part.shape[1:]), output)

    def _device(self, inp: Nest) -> torch.device:
        tensors = (part for part in chain(self.parameters(), nested.leaves(inp)) if isinstance(part, Tensor))
        return next(tensors, torch.empty(0)).device

    def _tokens(self, inp: Nest) -> tuple[Nest, torch.Size]:
        """One row for each token, and the dimensions that were folded into the rows."""
        if not isinstance(inp, Tensor):
            tokens = nested.count_rows(inp, "the input")
            if self.settings.wire_bits and not all(part.is_floating_point() for part in nested.leaves(inp)):
                raise ValueError("wire_bits rounds the rows, which would garble the input's integers")
            return inp, torch.Size([tokens])
        shape = inp.shape
        if not shape or shape[-1] != self.d_model:
            raise ValueError(f"the input has the shape {list(shape)}, but its width must be d_model={self.d_model}")
        if not inp.is_floating_point():
            raise ValueError(f"the input must be floating point, not {inp.dtype}")
        return inp if len(shape) == 2 else inp.reshape(-1, self.d_model), shape[:-1]

    def _mask(self, tokens: int, inp: Nest) -> Tensor | None:
        mask = self._masks.read(self._stamped_mask)
        if mask is None or self.mask_dict is None:
            return None
        if mask.numel() != tokens:
            raise ValueError(f"the mask has {mask.numel()} entries, but there are {tokens} tokens")
        return mask.to(self._device(inp), non_blocking=True).reshape(tokens, 1)

    def _add_masked(self, mask: Tensor, scores: Tensor, output: Tensor) -> Tensor:
        assert self.mask_dict is not None
        shape = len(output), *[1] * (output.ndim - 1)
        for mark, value in self.mask_dict.items():
            if mark != 0:
                term = scores.sum(1).view(shape) * torch.as_tensor(value).to(output.device, non_blocking=True)
                output = output + term.where(mask.view(shape) == mark, 0).to(output.dtype)
        return output

    def _choose(self, tokens: Nest, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        outer, CONTEXT.layer = CONTEXT.layer, CallingLayer(self._gather, padding)
        try:
            with span("gate"):
                ids, scores = self.gate(tokens)
        finally:
            CONTEXT.layer = outer
        if self.gate_hook is not None:
            self.gate_hook(ids, scores, None)
        return _as_matrices(ids, scores, len(nested.first(tokens)), self.top_k)

    def _gather(self, counts: Tensor) -> tuple[Tensor, int]:
        if self.settings.same_tokens:  # the ranks are one sender, and must drop alike
            return counts[None], 0
        return self.gather_counts(counts), self.rank

    def _compute(self, tokens: Nest, ids: Tensor, scores: Tensor) -> Nest:
        shared: list[Nest] = []
        dense = self.shared_experts
        meanwhile = None if dense is None else lambda: shared.append(dense(tokens))
        if isinstance(tokens, Tensor) and self._core_calls_experts():
            output = self.route(tokens, ids, scores, meanwhile=meanwhile)
        else:
            rows = nested.pack(tokens)
            self._form = Form.of(tokens, rows.device)
            output = route_fused(self, self.expert_fn, self._form, rows, ids, scores, meanwhile)
        return nested.each(torch.add, output, *shared) if shared else output

    def _core_calls_experts(self) -> bool:
        """It can then split the rows into chunks, which an `expert_fn` that mixes rows would notice."""
        plain = getattr(self.expert_fn, "__func__", None) is FMoE.expert_fn
        return plain and isinstance(self.experts, StackedMLP | nn.ModuleList)

    def serve(self, x: Tensor, ids: Tensor, scores: Tensor) -> None:
        if self._form is None and self._core_calls_experts():
            self.route(x, ids, scores)
        else:
            route_fused(self, self.expert_fn, self._form or Form.of(x, x.device), x, ids, scores)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.experts is not None and not isinstance(self.experts, nn.ModuleList):
            _stack_experts(state_dict, f"{prefix}experts.", dict(self.experts.named_parameters()))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _build_gate(gate: Callable[..., nn.Module], sizes: tuple[int, int, int, int], gate_bias: bool) -> nn.Module:
    """`gate(d_model, num_expert, world_size, top_k)`, with `gate_bias=` if it takes one and has none yet."""
    if isinstance(gate, nn.Module):
        raise TypeError("gate= takes a class or a function, such as functools.partial(TopKGate, ...), not a module")
    parameters = inspect.signature(gate).parameters
    forwards = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    naive = isinstance(gate, type) and issubclass(gate, NaiveGate)
    takes = "gate_bias" in parameters or (forwards and (naive or not gate_bias))
    settled = isinstance(gate, partial) and "gate_bias" in gate.keywords
    return gate(*sizes, gate_bias=gate_bias) if takes and not settled else gate(*sizes)


def _as_matrices(ids: Tensor, scores: Tensor, tokens: int, top_k: int) -> tuple[Tensor, Tensor]:
    """A gate's answer as two [S, k]. FastMoE's gates also give flat ids, and scores [S, 1, k]."""
    shape, other = ids.shape, scores.shape
    if shape == other and len(shape) == 2 and shape[0] == tokens:
        return ids, scores
    if len(shape) > 1 or len(other) > 1:
        top_k = shape[-1] if len(shape) > 1 else other[-1]
    elif tokens:
        top_k = ids.numel() // tokens
    if not {shape, other} <= {(tokens, top_k), (tokens, 1, top_k), (tokens * top_k,)}:
        raise ValueError(f"for {tokens} tokens the gate gave ids {list(shape)} and scores {list(other)}, not [S, k]")
    return ids.reshape(tokens, top_k), scores.reshape(tokens, top_k)


def _finite_where_masked(mask: Tensor, rows: Tensor) -> Tensor:
    """The gate and the shared experts still see masked rows, and a NaN in one would reach their gradients."""
    if not rows.is_floating_point():
        return rows
    return rows.masked_fill((mask != 0).view(-1, *[1] * (rows.ndim - 1)) & ~rows.isfinite(), 0)


def _stack_experts(state: dict[str, Tensor], prefix: str, names: Iterable[str]) -> None:
    """GroupLock each `{prefix}{i}.{name}` [1, ...] of `state` into one `{prefix}{name}` [n, ...], in place.

    FastMoE has saved its MLP experts in both layouts: stacked, as here, and since 1.0.1 as a list of stacks of one.
    """
    for name in names:
        keys = list(takewhile(state.__contains__, (f"{prefix}{i}.{name}" for i in count())))
        if keys and prefix + name not in state:
            state[prefix + name] = torch.cat([state.pop(key) for key in keys])
