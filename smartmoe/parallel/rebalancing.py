"""Moves experts between ranks, with their optimizer state, when that repays the move."""

import gc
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
from smartmoe.parallel.experts import live_spread_layers, memory_of, spread_layers
from smartmoe.parallel.groups import replica_groups
from smartmoe.parallel.sharing import sources_among, tied_weights
from smartmoe.planner.arrange import proposals
from smartmoe.planner.choice import Choice, choose
from smartmoe.planner.counts import TokenCounts, count_tokens, slices_for
from smartmoe.planner.placement import Placement
from smartmoe.routed import RoutedExperts, routed_layers
from smartmoe.sharded import edited_whole, local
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
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    *,
    steps: int | None = None,
    copies: Iterable[nn.Module | Iterable[Tensor]] = (),
) -> dict[str, Move]:
    """Even out the ranks' loads, and gather experts that are chosen together. All ranks call it, between steps.

    A layer's experts move only if the time saved in the next `steps` forward and backward passes, by default as many
    as since the last call, exceeds that of the move. Returns the layers that changed, by name.

    Copies that do not train, such as a moving average, move too. Those made by `deepcopy` or from the model's
    `state_dict()` are found. Pass others in `copies`, as models or as lists in the order of `model.parameters()`.
    """
    given = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or ())
    names = {layer: name for name, layer in routed_layers(model) if layer.world_size > 1}
    optimizers = given if given and not sources_among(list(names)) else [*dict.fromkeys(given + live_optimizers())]
    trained = {p for each in optimizers for group in each.param_groups for p in group["params"] if p.requires_grad}
    with together():
        followers, extras = find_copies(model, list(names), trained, copies)
        teams: dict[Hashable, list[RoutedExperts]] = {}  # layers that share their experts move them as one
        for layer in (layer for layer in names if layer not in followers):
            teams.setdefault(layer if layer.experts is None else layer.experts, []).append(layer)
        stores = [Store(names[team[0]], team[0], given or optimizers, extras) for team in teams.values()]
        for first, *_ in teams.values() if given else ():
            if any(p.requires_grad and p not in trained for p in parameters_of(first)):
                raise ValueError(
                    f"the optimizer does not hold the experts of layer {names[first]!r}, so its state cannot move"
                )
    moves: dict[str, Move] = {}
    for team, store in zip(teams.values(), stores):
        along = [layer for layer, source in followers.items() if source in team]
        moved = rebalance_layers(team, store, steps, can_move(model, team, along))
        for layer in along if moved else ():
            layer.placement = team[0].placement
        moves |= {names[layer]: move for layer, move in zip(team, moved)}
    return moves


def parameters_of(layer: RoutedExperts) -> list[Tensor]:
    return [] if layer.experts is None else list(layer.experts.parameters())


def live_optimizers() -> list[Optimizer]:
    """torch keeps no list of them. Garbage is collected first, since each rank would see other garbage."""
    gc.collect()
    found = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    return [each for each in found if "param_groups" in vars(each)]  # not wrappers, whose optimizer is found too


def find_copies(
    model: nn.Module, layers: list[RoutedExperts], trained: set[Tensor], copies: Iterable[nn.Module | Iterable[Tensor]]
) -> tuple[dict[RoutedExperts, RoutedExperts], dict[Tensor, list[Tensor]]]:
    """The layers that must move with one of `layers`, each with that one, and the copies of each parameter."""

    def follows(copy: RoutedExperts, source: RoutedExperts) -> bool:
        if copy in layers and trained.isdisjoint(parameters_of(source)):  # a model may be built of copies of one block
            return False
        return trained.isdisjoint(parameters_of(copy)) and alike(copy, source)

    def alike(copy: RoutedExperts, source: RoutedExperts) -> bool:
        shapes = [[p.shape for p in parameters_of(layer) if not p.is_meta] for layer in (copy, source)]
        return shapes[0] == shapes[1] and np.array_equal(copy.placement.order, source.placement.order)

    followers = {copy: source for copy, source in sources_among(layers).items() if follows(copy, source)}
    for copy, source in followers.items():
        followers[copy] = followers.get(source, source)
    pairs: list[tuple[Tensor, Tensor]] = []
    for each in copies:
        if isinstance(each, nn.Module):
            its_layers = spread_layers(each)
            fits = len(its_layers) == len(layers) and all(map(alike, its_layers, layers))
            followers |= dict(zip(its_layers, layers))
        else:
            tensors = list(each)
            fits = [t.shape for t in tensors] == [p.shape for p in model.parameters()]
            pairs += zip(model.parameters(), tensors)
        if not fits:
            raise ValueError("each of copies= must have the model's shapes and placement, in the order of parameters()")
    for copy, source in followers.items():
        pairs += zip(parameters_of(source), parameters_of(copy))
    extras: dict[Tensor, list[Tensor]] = {}
    for parameter, tensor in pairs:
        extras.setdefault(parameter, []).append(tensor)
    return followers, extras


def can_move(model: nn.Module, team: list[RoutedExperts], along: list[RoutedExperts]) -> bool:
    """Not if anything else uses the experts' weights, since it would find other experts in their place."""
    theirs = set(parameters_of(team[0]))
    others = (layer for layer in live_spread_layers() if layer not in team and layer not in along)
    if theirs and (tied_weights(model, team[0]) or any(theirs.intersection(parameters_of(each)) for each in others)):
        return False
    return all(np.array_equal(layer.placement.order, team[0].placement.order) for layer in team)


def holds_only_stacks(layer: RoutedExperts) -> bool:
    """Of any other tensor, such as a pruning mask, it is unknown which part belongs to which expert."""
    experts = layer.experts
    names = {name for name, _ in chain(experts.named_parameters(), experts.named_buffers())}
    if experts is layer:
        return names == dict(layer.named_parameters(recurse=False)).keys()
    return experts.runs_as_written() and names <= {"htoh4.weight", "htoh4.bias", "h4toh.weight", "h4toh.bias"}


class Store:
    """Everything that belongs to a layer's local experts: parameters, gradients, optimizer state and copies."""

    def __init__(
        self, name: str, layer: RoutedExperts, optimizers: list[Optimizer], copies: dict[Tensor, list[Tensor]]
    ) -> None:
        self.name, self.optimizers, self.copies, experts = name, optimizers, copies, layer.experts
        self.stacked = isinstance(experts, StackedMLP) or experts is layer
        self.kinds: list[list[Tensor]] = []  # each is one stack [n, ...], or one tensor for each expert
        self.anatomy: Hashable | None = None
        if self.stacked and holds_only_stacks(layer):
            self.kinds = [[tensor] for p in experts.parameters() for tensor in self._belongings(p, len(p))]
            self.anatomy = "stacked"
        elif isinstance(experts, nn.ModuleList):
            each = [[t for p in expert.parameters() for t in self._belongings(p, None)] for expert in experts]
            self.kinds = [list(kind) for kind in zip(*each)]
            self.anatomy = anatomy_of(experts) if len({len(tensors) for tensors in each}) == 1 else None

    def _belongings(self, parameter: Tensor, stacked: int | None) -> list[Tensor]:
        tensors = [t for p in (parameter, *self.copies.get(parameter, ())) for t in (p, p.grad) if t is not None]
        for key, value in (item for o in self.optimizers for item in sorted(o.state.get(parameter, {}).items())):
            if not isinstance(value, Tensor):
                continue
            if stacked is None or (value.ndim and len(value) == stacked):
                tensors.append(value)
            elif value.ndim and len(value) != 1:  # what is not split by expert is common to them all, such as `step`
                raise ValueError(f"the optimizer's {key!r} for layer {self.name!r} is not laid out by expert")
        # A copy may share the parameter's memory, which must move only once.
        return list({memory_of(t) if local(t).numel() else id(t): t for t in tensors}.values())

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
            with ExitStack() as edits, ep_group.abort_on_error(f"the move of the experts of layer {self.name!r}"):
                wholes = [edits.enter_context(edited_whole(tensor)) for tensor in kind]
                rows = wholes[0] if self.stacked else wholes
                size = int(np.prod(self.row_shape(kind)))
                outgoing = torch.empty(len(leaving), size, dtype=kind[0].dtype, device=ep_group.device)
                for row, index in zip(outgoing, leaving):
                    row.copy_(rows[index].flatten())
                transfer = ep_group.prepare("move", torch.empty_like(outgoing), receives, sends)
                transfer.start(outgoing)
                for row, index in zip(transfer.wait(), arriving):
                    rows[index].copy_(row.view(self.row_shape(kind)))


def rebalance_layers(team: list[RoutedExperts], store: Store, steps: int | None, movable: bool) -> list[Move]:
    """Move the experts of these layers, which all use the same ones. Returns a `Move` for each, or none."""
    first, old = team[0], team[0].placement
    assert first.group is not None
    ep_group = first.ep_group(next((parameter.device for parameter in first.parameters()), device_of(first.group)))
    assert ep_group is not None
    passes = [layer.history.training_calls if steps is None else steps for layer in team]
    for layer in team:
        layer.history.training_calls = 0
    signatures = ep_group.share(torch.tensor([store.signature()], device=ep_group.device)).flatten().tolist()
    groups = [first.group, *replica_groups(first)]

    def over_all(values: Tensor) -> np.ndarray:
        """Replicas of a layer must all make the same move."""
        for group in groups:
            dist.all_reduce(values, group=group)
        return values.cpu().numpy()

    has_run = all(layer.history.recent and layer.history.costs for layer in team)
    stuck = not (movable and has_run and signatures[0] and len(set(signatures)) == 1)
    if over_all(torch.tensor(int(stuck), device=ep_group.device)):
        return []
    samples = [layer.history.sample(ep_group.device) for layer in team]

    def chosen_together(keys: Tensor, scale: float) -> Tensor:
        chosen = keys.new_zeros(len(keys), old.num_experts + 1, dtype=torch.float64).scatter_(1, keys, 1)[:, 1:]
        return (chosen.T @ chosen * scale).round()

    def predict(placement: Placement) -> list[Choice]:
        return [predict_layer(layer, ep_group, placement, *sample) for layer, sample in zip(team, samples)]

    def net_gain(placement: Placement, after: list[Choice]) -> float:
        assert first.history.costs is not None
        moves = np.bincount(old.holder[old.holder != placement.holder], minlength=1).max()
        saved = sum(n * (was.seconds * (1 - LEAST_GAIN) - now.seconds) for n, was, now in zip(passes, before, after))
        return saved - moves * store.expert_bytes() / first.history.costs.link.bandwidth

    pairs = over_all(torch.stack([chosen_together(*sample) for sample in samples]).sum(0))
    before = predict(old)
    options = proposals(old, ep_group.nodes, pairs.diagonal(), pairs)
    choices = [predict(option) for option in options]
    gains = over_all(torch.tensor(list(map(net_gain, options, choices)), dtype=torch.float64, device=ep_group.device))
    if gains.max() <= 0:
        return []
    new, after = options[gains.argmax()], choices[gains.argmax()]
    store.move(ep_group, old, new)
    for layer in team:
        layer.placement = new
    moved = int((old.holder != new.holder).sum())
    return [Move(moved, was.imbalance, now.imbalance) for was, now in zip(before, after)]


def predict_layer(
    layer: RoutedExperts, ep_group: ExpertGroup, placement: Placement, keys: Tensor, scale: float
) -> Choice:
    """How a training call with the sampled `keys` would run under `placement`."""
    settings, costs = layer.settings, layer.history.costs
    assert costs is not None
    slices = slices_for(ep_group.size, settings.chunks)
    table = ep_group.share(as_words(count_tokens(keys, placement, ep_group.nodes, ep_group.rank, slices, scale)))
    token_counts = TokenCounts(table.cpu().numpy().view("int32"), placement, ep_group.nodes, slices)
    return choose(token_counts, costs, True, settings.chunks, settings.overlap)
