"""Moves experts between ranks, with their optimizer state, when that repays the move."""

from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from smartmoe.experts.anatomy import anatomy_of
from smartmoe.experts.mlp import StackedMLP
from smartmoe.parallel.groups import replicas
from smartmoe.planner.arrange import proposals
from smartmoe.planner.choice import Choice, choose
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import edited_whole
from smartmoe.transport.group import ExpertGroup
from smartmoe.transport.handshake import as_words, checksum
from smartmoe.transport.together import device_of, together

LEAST_GAIN = 0.02  # of a layer's time; less is within the cost model's error


class Move(NamedTuple):
    """What `rebalance` did to a layer. The loads are the busiest rank's over the mean, shadows included."""

    experts: int
    load_before: float
    load_after: float


@torch.no_grad()
def rebalance(
    model: nn.Module, optimizer: Optimizer | Iterable[Optimizer] | None = None, *, steps: int | None = None
) -> dict[str, Move]:
    """Even out the ranks' loads, and gather experts that are chosen together. All ranks call it, between steps.

    A layer's experts move only if the time saved in the next `steps` forward and backward passes, by default as many
    as since the last call, exceeds that of the move. Returns the layers that changed, by name.
    """
    optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    layers = {name: layer for name, layer in routed_layers(model) if layer.world_size > 1}
    with together():
        stores = {name: Store(name, layer, optimizers) for name, layer in layers.items()}
    moves = {name: rebalance_layer(layer, stores[name], steps) for name, layer in layers.items()}
    return {name: move for name, move in moves.items() if move}


def holds_only_stacks(experts: StackedMLP) -> bool:
    """Of any other tensor, such as a pruning mask, it is unknown which part belongs to which expert."""
    names = {name for name, _ in chain(experts.named_parameters(), experts.named_buffers())}
    return names <= {"htoh4.weight", "htoh4.bias", "h4toh.weight", "h4toh.bias"}


class Store:
    """Everything that belongs to a layer's local experts: parameters, gradients and optimizer state."""

    def __init__(self, name: str, layer: RoutedExperts, optimizers: list[Optimizer]) -> None:
        self.name, self.optimizers, experts = name, optimizers, layer.experts
        self.stacked = isinstance(experts, StackedMLP)
        self.kinds: list[list[Tensor]] = []  # each is one stack [n, ...], or one tensor for each expert
        self.anatomy: Hashable | None = None
        if self.stacked and experts.runs_as_written() and holds_only_stacks(experts):
            self.kinds = [[tensor] for p in experts.parameters() for tensor in self._belongings(p, len(p))]
            self.anatomy = "stacked"
        elif isinstance(experts, nn.ModuleList):
            each = [[t for p in expert.parameters() for t in self._belongings(p, None)] for expert in experts]
            self.kinds = [list(kind) for kind in zip(*each)]
            self.anatomy = anatomy_of(experts) if len({len(tensors) for tensors in each}) == 1 else None

    def _belongings(self, parameter: Tensor, stacked: int | None) -> list[Tensor]:
        owners = [o for o in self.optimizers if any(parameter is p for g in o.param_groups for p in g["params"])]
        if self.optimizers and parameter.requires_grad and not owners:
            raise ValueError(
                f"the optimizer does not hold the experts of layer {self.name!r}, so its state cannot move"
            )
        tensors = [parameter] if parameter.grad is None else [parameter, parameter.grad]
        for key, value in sorted(item for owner in owners for item in owner.state.get(parameter, {}).items()):
            if not isinstance(value, Tensor):
                continue
            if stacked is None or (value.ndim and len(value) == stacked):
                tensors.append(value)
            elif value.ndim and len(value) != 1:  # what is not split by expert is common to them all, such as `step`
                raise ValueError(f"the optimizer's {key!r} for layer {self.name!r} is not laid out by expert")
        return tensors

    def row_shape(self, kind: list[Tensor]) -> tuple[int, ...]:
        return tuple(kind[0].shape[self.stacked :])

    def signature(self) -> int:
        """Equal and not 0 on all ranks if the experts can trade places."""
        layout = tuple((self.row_shape(kind), kind[0].dtype) for kind in self.kinds)
        return 0 if self.anatomy is None else 1 + checksum((self.anatomy, layout))

    def expert_bytes(self) -> int:
        return sum(int(np.prod(self.row_shape(kind))) * kind[0].element_size() for kind in self.kinds)

    def move(self, ep_group: ExpertGroup, old: Placement, new: Placement) -> None:
        """In place, one kind of tensor at a time, so that little memory is needed."""
        moving = np.flatnonzero(old.holder != new.holder)

        def mine(here: Placement, there: Placement) -> tuple[list[int], list[int]]:
            experts = moving[here.holder[moving] == ep_group.rank]
            experts = experts[np.argsort(there.holder[experts], kind="stable")]
            return here.local[experts].tolist(), np.bincount(there.holder[experts], minlength=ep_group.size).tolist()

        (leaving, sends), (arriving, receives) = mine(old, new), mine(new, old)
        for kind in self.kinds:
            with ExitStack() as edits, ep_group.guarded(f"the move of the experts of layer {self.name!r}"):
                wholes = [edits.enter_context(edited_whole(tensor)) for tensor in kind]
                rows = wholes[0] if self.stacked else wholes
                size = int(np.prod(self.row_shape(kind)))
                outgoing = torch.empty(len(leaving), size, dtype=kind[0].dtype, device=ep_group.device)
                for row, local in zip(outgoing, leaving):
                    row.copy_(rows[local].flatten())
                transfer = ep_group.prepare("move", torch.empty_like(outgoing), receives, sends)
                transfer.start(outgoing)
                for row, local in zip(transfer.wait(), arriving):
                    rows[local].copy_(row.view(self.row_shape(kind)))


def rebalance_layer(layer: RoutedExperts, store: Store, steps: int | None) -> Move | None:
    history, old, settings = layer.history, layer.placement, layer.settings
    assert layer.group is not None
    ep_group = layer.ep_group(next((parameter.device for parameter in layer.parameters()), device_of(layer.group)))
    assert ep_group is not None
    steps, history.training_calls = history.training_calls if steps is None else steps, 0
    signatures = ep_group.share(torch.tensor([store.signature()], device=ep_group.device)).flatten().tolist()
    copies = replicas(layer, None)

    def over_replicas(values: Tensor) -> np.ndarray:
        """Copies of a layer must all make the same move."""
        if copies:
            dist.all_reduce(values, group=copies)
        return values.cpu().numpy()

    def over_all(values: Tensor) -> np.ndarray:
        dist.all_reduce(values, group=layer.group)
        return over_replicas(values)

    stuck = len(set(signatures)) > 1 or not signatures[0] or not history.recent or history.costs is None
    if over_all(torch.tensor(int(stuck), device=ep_group.device)):
        return None
    assert history.costs is not None
    costs, (keys, scale) = history.costs, history.sample(ep_group.device)
    chosen = keys.new_zeros(len(keys), old.num_experts + 1, dtype=torch.float64).scatter_(1, keys, 1)[:, 1:]
    pairs = over_all((chosen.T @ chosen * scale).round())
    slices = slices_for(ep_group.size, settings.chunks)

    def predict(placement: Placement) -> Choice:
        table = ep_group.share(as_words(count_tokens(keys, placement, ep_group.nodes, ep_group.rank, slices, scale)))
        token_counts = TokenCounts(table.cpu().numpy().view("int32"), placement, ep_group.nodes, slices)
        return choose(token_counts, costs, True, settings.chunks, settings.overlap)

    def net_gain(placement: Placement, after: Choice) -> float:
        moves = np.bincount(old.holder[old.holder != placement.holder], minlength=1).max()
        saved = before.seconds * (1 - LEAST_GAIN) - after.seconds
        return steps * saved - moves * store.expert_bytes() / costs.link.bandwidth

    before = predict(old)
    options = proposals(old, ep_group.nodes, pairs.diagonal(), pairs)
    choices = [predict(option) for option in options]
    gains = over_all(torch.tensor(list(map(net_gain, options, choices)), dtype=torch.float64, device=ep_group.device))
    if gains.max() <= 0:
        return None
    new, after = options[gains.argmax()], choices[gains.argmax()]
    store.move(ep_group, old, new)
    layer.placement = new
    return Move(int((old.holder != new.holder).sum()), before.imbalance, after.imbalance)
