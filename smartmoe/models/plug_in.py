"""smartmoe as one of the ways in which transformers' own expert parallelism brings tokens to their experts.

    AutoModelForCausalLM.from_pretrained(name, distributed_config=DistributedConfig(..., ep_implementation="smartmoe"))

Transformers loads, shards, reduces and saves the weights. Only the experts' forward and backward are ours.
"""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import EPImplementation

from smartmoe.layers import slices
from smartmoe.models.hf_experts import LAYOUT_FLAGS, ExpertsLayout
from smartmoe.routed import RoutedExperts


class SmartMoeEP(EPImplementation):
    """Transformers builds one for each block's experts, and shows it this rank's weights during each call.

    If all ranks of the expert group have the same batch, no token travels and one sum completes the output. Otherwise
    the ranks of a tensor-parallel group each dispatch one slice of the batch that they share.
    """

    def __init__(self, experts: nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        if not all(hasattr(experts, flag) for flag in LAYOUT_FLAGS):
            raise ValueError(f"{type(experts).__name__} does not declare its layout, so smartmoe cannot run it")
        self.experts, self.layout = experts, ExpertsLayout.of(experts)
        count = len(experts.get_parameter(self.layout.names[0]))  # of a DTensor, so over all ranks
        self.layer = RoutedExperts(None, ep_mesh.get_group(), num_experts=count, same_tokens=self.shares_batch)
        self.slice_group = tp_mesh.get_group() if tp_mesh.size() > 1 and not self.shares_batch else None
        # The layer's gradients are means over the group's batches. Transformers expects sums, which FSDP2 divides.
        self.batches = ep_mesh.size() // tp_mesh.size()

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.layer.training = self.experts.training
        stacks = self.layout.stacks([getattr(self.experts, name) for name in self.layout.names], self.batches)
        if (group := self.slice_group) is None:
            return self.layer.route(hidden_states, top_k_index, top_k_weights, fused=stacks)
        x, ids, scores = (slices.take(each, group) for each in (hidden_states, top_k_index, top_k_weights))
        return slices.join(self.layer.route(x, ids, scores, fused=stacks), len(hidden_states), group)
