"""Load a checkpoint. Everything is checked on all ranks before anything is changed on any."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smartmoe.checkpoint.layout import Layout, Optimizers, Place, listed, share_mark
from smartmoe.checkpoint.reader import Reader
from smartmoe.parallel.groups import gathered
from smartmoe.transport.together import together


@torch.no_grad()
def load_checkpoint(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Fill `model` and `optimizer` from the folder `path`, on all ranks, and return the `extra` that was saved.

    Each rank gets the experts that its layers' placement gives it now, wherever they were when they were saved.
    """
    with together(None):
        load = _Load(Reader(Path(path)), Layout(model))
        keys = load.model_state()
        states = [load.optimizer_state(*numbered) for numbered in enumerate(listed(optimizer))]
        [extra] = load.reader.value("extra")
    wanted = set().union(*gathered(keys))
    if left := [key for key in load.reader.stored if key.startswith("model/") and key not in wanted]:
        raise ValueError(f"the checkpoint in {path} has {len(left)} entries that the model lacks: {left[:3]}")
    with together(None):
        load.layout.fill(load.copies)
        for each, state in zip(listed(optimizer), states):
            each.load_state_dict(state)
    return extra


class _Load:
    """Collects the copies to be made. They go straight into the existing tensors, so little more memory is needed."""

    def __init__(self, reader: Reader, layout: Layout) -> None:
        self.reader, self.layout = reader, layout
        self.copies: list[Callable[[], None]] = []
        self.names: dict[str, dict[str, None]] = defaultdict(dict)  # of each parameter's optimizer states
        for key in reader.stored:
            owner, _, name = key.rpartition("/")
            self.names[owner][name.partition("@")[0]] = None

    def model_state(self) -> set[str]:
        """Returns the keys that this rank reads."""
        places = {name: self.layout.place(name, value) for name, value in self.layout.entries.items()}
        for name, value in self.layout.entries.items():
            if isinstance(value, Tensor):
                self.copies += self.reader.copies(places[name], value)
            else:
                self.layout.state[name] = self.reader.value(places[name].key)
        return {place.key for place in places.values()}

    def optimizer_state(self, number: int, optimizer: Optimizer) -> dict[str, Any]:
        now, settings = optimizer.state_dict(), self.reader.value(f"optimizer{number}")
        if len(groups := now["param_groups"]) != len(settings):
            raise ValueError(f"the optimizer has {len(groups)} parameter groups, but the saved one had {len(settings)}")
        self._check_outline(number, optimizer)
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for index, (parameter, place) in enumerate(self.layout.parameters(optimizer)):
            for name in self.names[place.states(number)]:
                existing = now["state"].get(index, {}).get(name)
                state[index][name] = self._state(f"{place.states(number)}/{name}", parameter, place, existing)
        return {"state": dict(state), "param_groups": [group | saved for group, saved in zip(groups, settings)]}

    def _check_outline(self, number: int, optimizer: Optimizer) -> None:
        """Settings go to the groups by number, and state fits only the algorithm that made it."""
        kind, saved_groups = self.reader.value(f"optimizer{number}.outline")
        advice = "Build it as the saved one was, or leave it out to load the model alone."
        if kind != type(optimizer).__name__:
            raise ValueError(f"the saved optimizer is {kind!r}, but this one is {type(optimizer).__name__!r}. {advice}")
        for key, group in self.layout.groups(optimizer).items():
            if saved_groups.get(key, group) != group:
                raise ValueError(f"{key} is in the optimizer's group {group}, but was in {saved_groups[key]}. {advice}")

    def _state(self, key: str, parameter: Tensor, owner: Place, existing: Any) -> Any:
        stacked = owner.rows is not None and key in self.reader.stored
        if owner.rows is not None and not stacked:
            key += share_mark(owner.rows)
        stored = self.reader.tensor(key)
        if stored is None:
            return self.reader.value(key)
        place = Place(key, owner.rows, owner.total) if stacked and stored.size else Place(key)
        shape = stored.size if place.rows is None else (len(place.rows), *stored.size[1:])
        if isinstance(existing, Tensor) and existing.shape == shape:
            state = existing
        elif shape == parameter.shape:
            state = torch.empty_like(parameter, dtype=stored.properties.dtype)  # sharded as the parameter is
        else:
            state = torch.empty(shape, dtype=stored.properties.dtype)
        self.copies += self.reader.copies(place, state)
        return state
