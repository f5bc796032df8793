"""A model's balance losses and load statistics, each in one call."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from smartmoe.gates import BaseGate
from smartmoe.gates.attached import Attachment, Weight
from smartmoe.gates.base_gate import attach
from smartmoe.gates.utils import precise
from smartmoe.layers.padding import PaddingAware
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.transport.waiting import waiting_for_ranks


def balance_loss(model: nn.Module, clear: bool = True) -> Tensor:
    """The sum of the gates' losses since the last collection, as a scalar. Every rank must call it."""
    gates = _gates(model)
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and all(isinstance(gate, BaseGate) and not gate.has_eager_loss for gate in gates):
        weight = next(model.parameters(), torch.empty(0))
        dtype = torch.promote_types(weight.dtype, torch.float32)
        losses = [gate.loss_as_operator(clear, dtype, weight.device) for gate in gates]
    else:
        losses = [gate.get_loss() if clear else gate.get_loss(clear=False) for gate in gates]
    terms = [precise(loss) if loss.ndim == 0 else precise(loss).sum() for loss in losses if loss is not None]
    return sum(terms[1:], terms[0].clone()) if terms else torch.zeros((), device=_device(model))


def attach_balance_loss(model: nn.Module, weight: Weight, *, scaler: torch.amp.GradScaler | None = None) -> None:
    """From now on each gate's loss, times `weight`, joins the backward pass without being collected.

    A gate cannot see how the program scales its loss. So pass the loss `scaler`, if there is one, and put any other
    factor into `weight`. That may be a function without arguments, which is called during backward. Calling this again
    replaces both. `balance_loss` then gives the losses' value without a gradient, for logging.

    A transformers model that is given labels adds the losses to its output's `loss`, and so needs no `scaler`.
    """
    if not (callable(weight) or isinstance(weight, int | float) or (isinstance(weight, Tensor) and weight.ndim == 0)):
        raise TypeError(f"weight must be a number, or a function that returns one, not {weight!r}")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a GradScaler, not {scaler!r}")
    gates = _gates(model)
    if not gates and any(routed_layers(model)):  # a pipeline stage may well have neither
        raise ValueError("the model's MoE layers have no gate with a loss: derive your router from gates.BaseGate")
    attachment = Attachment(weight, scaler)
    for gate in gates:
        attach(gate, attachment)


def _gates(model: nn.Module) -> list[Any]:
    """Every `BaseGate`, in a layer or not, and any other module with a `get_loss` that a layer has as its gate."""
    in_layers = {getattr(layer, "gate", None) for _, layer in routed_layers(model)}
    gates = [
        module
        for module in model.modules()
        if isinstance(module, BaseGate) or (module in in_layers and hasattr(module, "get_loss"))
    ]
    if not gates and any(hasattr(module, "has_gate") and hasattr(module, "down_proj") for module in model.modules()):
        raise ValueError(
            "smartmoe does not see the routers of this Hugging Face model. Load it with smartmoe.from_pretrained, or "
            "pass output_router_logits=True and let transformers add its own balance loss."
        )
    return gates


class Load(NamedTuple):
    """The slots, which are pairs of a token and a choice, that one layer has routed. Padding is left out."""

    experts: Tensor  # [E] by global expert
    ranks: Tensor  # [W] by the rank that now holds the expert
    dropped: int  # over capacity, or otherwise sent to no expert

    @property
    def imbalance(self) -> float:
        """The busiest expert's load over the mean: 1 is even."""
        total = int(self.experts.sum())
        return int(self.experts.max()) * len(self.experts) / total if total else 1.0

    @property
    def dropped_share(self) -> float:
        return self.dropped / max(1, self.dropped + int(self.experts.sum()))


def load_statistics(model: nn.Module, group: dist.ProcessGroup | None = None, reset: bool = True) -> dict[str, Load]:
    """Each MoE layer's load since the last reset, by name. Every rank must call it, and it waits for the device.

    The counts are summed over `group`, by default the layer's own.
    """
    return {name: _load(layer, group, reset) for name, layer in routed_layers(model)}


def _load(layer: RoutedExperts, group: dist.ProcessGroup | None, reset: bool) -> Load:
    counts = torch.cat([layer.history.load, layer.history.dropped[None]])
    if isinstance(layer, PaddingAware) and layer.padding_load is not None:
        counts = counts - layer.padding_load.roll(-1).to(counts.device)
        if reset:
            layer.padding_load = None
    if reset:
        layer.history.reset()
    if senders := group or (None if layer.settings.same_tokens else layer.group):
        with waiting_for_ranks("load_statistics"):
            dist.all_reduce(counts := counts.to(_device(layer)), group=senders)
            counts = counts.cpu()  # where a GPU's host waits
    experts = counts[:-1].cpu()
    ranks = torch.stack([experts[layer.placement.experts_of(rank)].sum() for rank in range(layer.world_size)])
    return Load(experts, ranks, int(counts[-1]))


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
