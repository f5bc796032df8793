"""FastMoE's data-parallel wrapper: each parameter's gradient is averaged over the ranks that hold that parameter."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.parallel.drift import DriftWatch
from smartmoe.parallel.experts import copy_from_first_rank, layers_with_experts, owners, set_model, spread_layers
from smartmoe.parallel.groups import duplicate, ranks_of, replicas, slice_group_of
from smartmoe.parallel.reducer import Averaging, Reducer
from smartmoe.parallel.sharing import settle_shared_weights
from smartmoe.parallel.state.model import under_grouped_wrapper
from smartmoe.parallel.tensor_parallel import leave_to_wrapper
from smartmoe.routed import RoutedExperts

Group = dist.ProcessGroup | None


class DistributedGroupedDataParallel(nn.Module):
    """Call `allreduce_params()` after the last `backward()` of a step.

    A parameter's `dp_comm` attribute ("dp" if it has none) picks its group, and a keyword `<tag>_group` names one;
    "dp", "gate", "moe" and "world" default to all ranks. A parameter whose tag has no group is left alone. Experts need
    no tag: they are averaged over those ranks of their tag's group, or else of "dp", that hold the same experts.
    """

    def __init__(self, module: nn.Module, auto_allreduce: bool = False, need_sync: bool = True, **kwargs: Any) -> None:
        super().__init__()
        if auto_allreduce:
            raise ValueError(
                "auto_allreduce is not supported: call allreduce_params() after backward, or use torch's DDP"
            )
        self.module = module
        self.comms: dict[str, Group] = dict.fromkeys(("dp", "gate", "moe", "world"))
        self.comms |= {key.removesuffix("_group"): group for key, group in kwargs.items() if key.endswith("_group")}
        self._reducer = Reducer()
        self._replicas: dict[tuple[RoutedExperts, Group], Callable[[], Group]] = {}
        self._drift, self._spread = DriftWatch(), spread_layers(module)
        for layer in self._spread:
            self._reducer.listen_to(layer)
            set_model(layer, module)
        under_grouped_wrapper(self._spread, self.comms["dp"])
        settle_shared_weights(module)
        for _, layer in layers_with_experts(module):
            if slice_group_of(layer):
                among = self.comms.get(getattr(layer, "expert_dp_comm", "dp"), self.comms["dp"])
                leave_to_wrapper(layer, dense=ranks_of(self.comms["gate"]), experts=ranks_of(among))
        if need_sync:
            self._sync_params()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._tick()
        return self.module(*args, **kwargs)

    @torch._disable_dynamo
    def _tick(self) -> None:
        self._reducer.tick()

    def allreduce_params(
        self, no_scale: bool = False, reduce_after: bool = False, fp32_allreduce: bool = False
    ) -> None:
        """Make every gradient that of the mean of the ranks' losses, or with `no_scale` that of their sum."""
        if not dist.is_initialized():
            return
        holders, averaged = self._holders(), {}
        for (group, ranks), parameters in holders.items():
            if trained := [p for p in parameters if p.requires_grad]:
                factor = (ranks if no_scale else 1) / (group.size() if group else 1)
                if group:
                    averaged[Averaging(weakref.ref(group), factor, reduce_after, fp32_allreduce)] = trained
                elif factor != 1:
                    for gradient in (p.grad for p in trained if p.grad is not None):
                        gradient.mul_(factor)
        self._reducer.finish(averaged)
        if self._spread and (ranks := dist.get_world_size(self.comms["dp"])) > 1:
            dense = duplicate(self.comms["dp"])
            self._drift.step(holders.get((dense, ranks), []), dense)

    allreduce_gradients = allreduce_params

    def _sync_params(self) -> None:
        """Copy each parameter from the first of the ranks that hold it."""
        for (group, _), parameters in self._holders().items() if dist.is_initialized() else ():
            if group:
                copy_from_first_rank(parameters, group)

    def _holders(self) -> dict[tuple[Group, int], list[Tensor]]:
        """Parameters by the ranks that hold them (None: only this one), and by how many ranks' losses reach them."""
        self._find_replicas()
        layer_of, untagged = owners(self.module), self._default_tags()
        sizes = {tag: dist.get_world_size(group) for tag, group in self.comms.items()}
        holders: dict[tuple[Group, int], list[Tensor]] = defaultdict(list)
        duplicate_of = cache(duplicate)
        for parameter in self.module.parameters():
            tag = getattr(parameter, "dp_comm", untagged.get(parameter, "dp"))
            if parameter in layer_of:
                tag = tag if tag in self.comms else "dp"
                holders[self._replicas[layer_of[parameter], self.comms[tag]](), sizes[tag]].append(parameter)
            elif sizes.get(tag, 1) > 1:
                holders[duplicate_of(self.comms[tag]), sizes[tag]].append(parameter)
        return holders

    def _default_tags(self) -> dict[Tensor, str]:
        """Copies lose their tags, so these follow from the layers."""
        tags: dict[Tensor, str] = {}
        for _, layer in layers_with_experts(self.module):
            if slice_group_of(layer):  # its gate and shared experts see other tokens on every rank
                tags |= dict.fromkeys(layer.parameters(), "gate")
            tags |= dict.fromkeys(layer.experts.parameters(), getattr(layer, "expert_dp_comm", "dp"))
        return tags

    def _find_replicas(self) -> None:
        # For every group, whatever the tags say: a rank that holds no expert has no tag to read, but has to take part.
        for _, layer in layers_with_experts(self.module):
            for among in self.comms.values():
                if (layer, among) not in self._replicas:
                    group = replicas(layer, among)
                    self._replicas[layer, among] = weakref.ref(group) if group else lambda: None

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedGroupedDataParallel":
        groups: dict[str, Any] = {f"{tag}_group": group for tag, group in self.comms.items()}
        return type(self)(copy.deepcopy(self.module, memo), need_sync=False, **groups).train(self.training)
