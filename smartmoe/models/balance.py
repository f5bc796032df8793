"""Puts a transformers model's balance loss where trainers look for it, since they never collect it.

`Trainer`, and most loops, call backward on the output's `loss`. TRL makes a loss of its own, and adds the output's
`aux_loss` to it if the config looks like that of an MoE model. Upcycled and Megatron models are balanced in this way
from the start. Hugging Face's MoE models behave as without smartmoe, until `attach_balance_loss` is called.
"""

from copy import copy
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.utils import ModelOutput

from smartmoe.dispatch.custom_ops import MODULES, OpaqueModule, like
from smartmoe.gates.attached import give_gradient
from smartmoe.gates.loss import Loss
from smartmoe.gates.top_k_gate import BatchGate, TopKGate
from smartmoe.parallel.groups import DATA_PARALLEL
from smartmoe.routed import RoutedExperts

MOE_CONFIG = {"router_aux_loss_coef": 0.01, "output_router_logits": False}
IGNORED_LABEL = -100

_TAKEN: WeakSet[Loss] = WeakSet()  # a model may lie inside another, which returns the same loss


def declare_moe(config: PreTrainedConfig) -> None:
    for key, default in MOE_CONFIG.items():
        setattr(config, key, getattr(config, key, default))


def balance_through_outputs(model: nn.Module) -> None:
    """Do so for each transformers model in `model` that has gates."""
    for each in model.modules():
        if isinstance(each, PreTrainedModel) and _after_call not in each._forward_hooks.values():
            gates = [module for module in each.modules() if isinstance(module, BatchGate)]
            if any(isinstance(gate, TopKGate) for gate in gates):
                declare_moe(each.config.get_text_config())
            if gates:
                each.register_forward_hook(_after_call, with_kwargs=True)


def _after_call(model: PreTrainedModel, _: object, arguments: dict[str, Any], output: Any) -> Any:
    named = isinstance(output, ModelOutput)
    if named and arguments.get("output_router_logits") and not hasattr(output, "router_logits"):
        output.router_logits = ()  # TRL would make a loss from each rank's own, where ours is that of the whole batch
    loss = getattr(output, "loss", None) if named else output[0] if isinstance(output, tuple) else None
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad and model.training):
        return None
    parts = [module for module in model.modules() if isinstance(module, (BatchGate, RoutedExperts))]
    gate, aux_loss = next(part for part in parts if isinstance(part, BatchGate)), getattr(output, "aux_loss", None)
    weight = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
    if gate._attachment is not None:
        method = "_beside_their_own" if aux_loss is not None and aux_loss.requires_grad else "_attached"
    elif isinstance(gate, TopKGate) and (weight or aux_loss is not None):
        method = "_by_default"
    else:
        return None
    zero, numbers = loss.new_zeros((), dtype=torch.float32), torch.cat([part._operator_number for part in parts])
    inputs = loss, zero if aux_loss is None else aux_loss, numbers, zero + _share(model, arguments), zero + weight
    loss, balance = OUTPUT_LOSS(method, *inputs)
    if not named:
        return loss, *output[1:]
    output["loss"] = loss
    if aux_loss is not None:
        output["aux_loss"] = balance
    return output


def _share(model: PreTrainedModel, arguments: dict[str, Any]) -> Tensor | int:
    """This call's share of the labels that `Trainer` has counted for a whole step. The loss is weighted by it."""
    labels, in_step = arguments.get("labels"), arguments.get("num_items_in_batch")
    if labels is None or in_step is None:
        return 1
    if arguments.get("shift_labels") is not None:
        labels = arguments["shift_labels"]
    elif LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss and not model.config.is_encoder_decoder:
        labels = labels[..., 1:]
    return (labels != IGNORED_LABEL).sum() / torch.as_tensor(in_step).clamp(min=1)


class OutputLoss(OpaqueModule):
    """Makes the output's new `loss` and `aux_loss`. In compiled code that is one operator, which takes only tensors."""

    def forward(self, method: str, *inputs: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            results = [like((), each.dtype, each.device) for each in inputs[:2]]
            return self.call_opaquely(method, inputs, results, uses_parameters=False)
        return getattr(self, method)(*inputs)

    @torch._disable_dynamo
    def _by_default(self, loss: Tensor, _: Tensor, numbers: Tensor, share: Tensor, weight: Tensor) -> Any:
        """Only the gradient is added. The value would be wrong for a program that collects the balance loss itself."""
        balance, share = _balance_of_call(numbers, share)
        return loss + ((balance - balance.detach()) * (weight * share)).to(loss), balance

    @torch._disable_dynamo
    def _attached(self, loss: Tensor, _: Tensor, numbers: Tensor, share: Tensor, __: Tensor) -> Any:
        (balance, share), gates = _balance_of_call(numbers, share), _modules(numbers, BatchGate)
        weight = gates[0]._attachment.current_weight() * share
        return TellGates.apply(loss + (balance * weight).to(loss), balance, gates, (weight, 1))

    @torch._disable_dynamo
    def _beside_their_own(self, loss: Tensor, aux_loss: Tensor, numbers: Tensor, *_: Tensor) -> Any:
        """Transformers or TRL has made a balance loss from the routers' logits, so the attached one is left out."""
        return TellGates.apply(loss, aux_loss, _modules(numbers, BatchGate), (0, 0))


OUTPUT_LOSS = OutputLoss()


def _modules(numbers: Tensor, kind: Any) -> list[Any]:
    return [MODULES[number] for number in numbers.tolist() if isinstance(MODULES[number], kind)]


def _balance_of_call(numbers: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the gates' latest losses, and the mean of the ranks' shares. It takes one all-reduce."""
    latest = [loss for gate in _modules(numbers, BatchGate) for loss in gate._losses.waiting()[-1:]]
    losses: list[Any] = [loss for loss in latest if loss.finish and not (loss.is_stale or loss in _TAKEN)]
    if not losses:
        return torch.zeros_like(share), share
    _TAKEN.update(losses)
    loads = [loss.finish.load for loss in losses]
    sums, group = torch.cat([*loads, share.to(loads[0])[None]]), _ranks_in_step(_modules(numbers, RoutedExperts))
    if group:
        dist.all_reduce(sums, group=group)
    *loads, shares = sums.split([*map(len, loads), 1])
    terms, ranks = [], group.size() if group else 1
    for loss, load in zip(losses, loads):
        ours, loss.value = Either.apply(loss.value)
        (finish := copy(loss.finish)).settle(load)
        terms.append(finish(ours) * (ranks * loss.finish.share))  # the gate has reckoned with its own group
    return torch.stack(terms).sum(), shares[0] / ranks


def _ranks_in_step(layers: list[RoutedExperts]) -> dist.ProcessGroup | None:
    """The most ranks that are sure to make this call too. Others may be training another model, or none."""
    layer = next((layer for layer in layers if layer.world_size > 1), None)
    if layer is None:
        return None
    groups = [layer.group or dist.group.WORLD, *(reference() for reference in DATA_PARALLEL.get(layer, ()))]
    return max(filter(None, groups), key=dist.get_world_size)


class Either(torch.autograd.Function):
    """Two copies of a gate's loss. The first counts only if the program does not collect and train on the second."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.was_collected = False  # with compiled code, the two gradients arrive one after the other
        return loss.view_as(loss), loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Tensor | None:
        automatic, collected = gradients
        was_collected, ctx.was_collected = ctx.was_collected, automatic is None
        return collected if collected is not None or was_collected else automatic


class TellGates(torch.autograd.Function):
    """Pass two losses through. In backward, the gates' attached losses get a weighted sum of their gradients."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, aux_loss: Tensor, gates: list[nn.Module], weights: Any) -> tuple[Tensor, ...]:
        ctx.gates, ctx.weights = gates, weights
        return loss.clone(), aux_loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        give_gradient(ctx.gates, gradients[0] * ctx.weights[0] + gradients[1] * ctx.weights[1])
        return *gradients, None, None
