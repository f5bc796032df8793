"""smartmoe as one of the ways in which transformers' own expert parallelism brings tokens to their experts.

    AutoModelForCausalLM.from_pretrained(name, distributed_config=DistributedConfig(..., ep_implementation="smartmoe"))

Transformers loads, shards, reduces and saves the weights. Only the experts' forward and backward are ours.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

from smartmoe.layers import slices
from smartmoe.models.hf_experts import LAYOUT_FLAGS, ExpertsLayout
from smartmoe.routed import RoutedExperts
from smartmoe.sharded import is_sharded


class SmartMoeEP(EPImplementation):
    """Transformers builds one for each block's experts."""

    def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        if not all(hasattr(experts, flag) for flag in LAYOUT_FLAGS):
            raise ValueError(f"{type(experts).__name__} does not declare its layout, so smartmoe cannot run it")
        self.layer = BorrowedExperts(experts, ep_mesh, tp_mesh, self.shares_batch)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.layer.forward(hidden_states, top_k_index, top_k_weights)


class BorrowedExperts(RoutedExperts):
    """A layer that runs on the weights of transformers' module, its `owner`.

    If all ranks of the expert group have the same batch, no token travels and one sum completes the output. Otherwise
    the ranks of a tensor-parallel group each dispatch one slice of the batch that they share.
    """

    def __init__(self, owner: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh, same_tokens: bool) -> None:
        layout = ExpertsLayout.of(owner)
        count = len(owner.get_parameter(layout.names[0]))  # of a DTensor, so over all ranks
        super().__init__(None, ep_mesh.get_group(), num_experts=count, same_tokens=same_tokens)
        self.layout, self.owner = layout, weakref.ref(owner)
        self.slices = tp_mesh.get_group() if tp_mesh.size() > 1 and not same_tokens else None
        # The layer's gradients are means over the group's batches. Transformers expects sums, which FSDP2 divides.
        self.batches = ep_mesh.size() // tp_mesh.size()

    @torch._disable_dynamo
    def route(self, x: Tensor, ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        owner: Any = self.owner()
        self.training = owner.training
        weights = (getattr(owner, name) for name in self.layout.names)  # DTensors, unless the call is eager
        stacks = self.layout.stacks([each.to_local() if is_sharded(each) else each for each in weights], self.batches)
        if self.slices is None:
            return super().route(x, ids, scores, fused=stacks)
        mine = (slices.take(each, self.slices) for each in (x, ids, scores))
        return slices.join(super().route(*mine, fused=stacks), len(x), self.slices)
