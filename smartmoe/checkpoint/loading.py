"""Load a checkpoint. Everything is checked on all ranks before anything is changed on any."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smartmoe.checkpoint.layout import (
    VARIANTS,
    Layout,
    Optimizers,
    Place,
    listed,
    local_state,
    plain,
    share_mark,
    variant_key,
)
from smartmoe.checkpoint.storage import Reader
from smartmoe.groups import rank_and_size
from smartmoe.parallel.groups import gathered
from smartmoe.parallel.polling import roll_call
from smartmoe.parallel.rows import is_quantised
from smartmoe.sharded import local, sharded_like
from smartmoe.transport.together import together


@torch.no_grad()
def load_checkpoint(path: str | os.PathLike, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Fill `model` and `optimizer` from the folder `path`, on all ranks, and return the `extra` that was saved.

    Each rank gets the experts that its layers' placement gives it now, wherever they were when they were saved.
    """
    roll_call("load_checkpoint", "Each rank reads its own part, so do not put it under `if rank == 0`.")
    with together(None):
        load = _Load(Reader(Path(path)), Layout(model))
        keys = load.model_state()
        states = [load.optimizer_state(*numbered) for numbered in enumerate(listed(optimizer))]
        [extra] = load.reader.value("extra")
    wanted = set().union(*gathered(keys))
    if left := [key for key in load.reader.stored if key.startswith("model/") and key.split("#")[0] not in wanted]:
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
        reader.rename(layout.former_names())
        self.copies: list[Callable[[], None]] = []
        self.names: dict[str, dict[str, None]] = defaultdict(dict)  # of each parameter's optimizer states
        for key in reader.stored:
            owner, _, name = key.rpartition("/")
            self.names[owner][re.split("[@#]", name)[0]] = None
        table: Any = reader.value(VARIANTS) if VARIANTS in reader.stored else (0, {})
        self.saved_ranks, self.variants = table

    def model_state(self) -> set[str]:
        """Returns the keys that this rank reads."""
        places = {name: self.layout.place(name, value) for name, value in self.layout.entries.items()}
        parameters = {plain(name) for name, _ in self.layout.model.named_parameters()}
        for name, value in self.layout.entries.items():
            place = self._variant(places[name], value, exact=plain(name) in parameters)
            if place is None:
                raise ValueError(f"{self.reader.folder.parent} has {places[name].key!r} only for other ranks")
            if isinstance(value, Tensor):
                self.copies += self.reader.copies(place, value)
            else:
                self.layout.state[name] = self.reader.value(place.key)
        return {place.key for place in places.values()}

    def optimizer_state(self, number: int, optimizer: Optimizer) -> dict[str, Any]:
        now, settings = local_state(optimizer), self._value(f"optimizer{number}")
        if len(groups := now["param_groups"]) != len(settings):
            raise ValueError(f"the optimizer has {len(groups)} parameter groups, but the saved one had {len(settings)}")
        self._check_outline(number, optimizer)
        state = {}
        for index, (parameter, place) in enumerate(self.layout.parameters(optimizer)):
            if states := self._states(number, parameter, place, now["state"].get(index, {})):
                state[index] = states
        return {"state": state, "param_groups": [group | saved for group, saved in zip(groups, settings)]}

    def _value(self, key: str) -> Any:
        return self.reader.value((self._variant(Place(key), None, exact=False) or Place(key)).key)

    def _check_outline(self, number: int, optimizer: Optimizer) -> None:
        """Settings go to the groups by number, and state fits only the algorithm that made it."""
        kind, saved_groups = self._value(f"optimizer{number}.outline")
        advice = "Build it as the saved one was, or leave it out to load the model alone."
        if kind != type(optimizer).__name__:
            raise ValueError(f"the saved optimizer is {kind!r}, but this one is {type(optimizer).__name__!r}. {advice}")
        for key, group in self.layout.groups(optimizer).items():
            if saved_groups.get(key, group) != group:
                raise ValueError(f"{key} is in the optimizer's group {group}, but was in {saved_groups[key]}. {advice}")

    def _states(self, number: int, parameter: Tensor, owner: Place, existing: dict[str, Any]) -> dict[str, Any]:
        states = {}
        for name in self.names[owner.states(number)]:
            place = replace(owner, key=f"{owner.states(number)}/{name}")
            if owner.rows is not None and place.key not in self.reader.stored:
                place = Place(place.key + share_mark(owner.rows))
            stored = self.reader.tensor(place.key)
            if owner.rows is not None and not (stored and stored.size):
                place = Place(place.key)
            if found := self._variant(place, parameter, exact=bool(stored and stored.size)):
                states[name] = self._state(found, parameter, existing.get(name))
        return states

    def _state(self, place: Place, parameter: Tensor, existing: Any) -> Any:
        stored = self.reader.tensor(place.key)
        if stored is None:
            return self.reader.value(place.key)
        shape = stored.size if place.rows is None else (len(place.rows), *stored.size[1:])
        if shape == parameter.shape and (quantised := self.reader.quantised(place, parameter)) is not None:
            return sharded_like(parameter, quantised.to(parameter.device))
        if isinstance(existing, Tensor) and existing.shape == shape and not is_quantised(local(existing)):
            state = existing
        elif shape == parameter.shape:
            state = torch.empty_like(parameter, dtype=stored.properties.dtype)  # sharded as the parameter is
        else:
            state = torch.empty(shape, dtype=stored.properties.dtype)
        self.copies += self.reader.copies(place, state)
        return state

    def _variant(self, place: Place, value: Any, exact: bool) -> Place | None:
        """Where this rank's version of a value is, or None if only other ranks had one.

        On another number of ranks the first rank's version serves, unless it has to be `exact`.
        """
        if (numbers := self.variants.get(place.key)) is None:
            return place
        if self.saved_ranks == rank_and_size()[1]:
            number = numbers.get(place.holder(None), numbers.get(place.holder(value)))  # state may be sharded or not
            return None if number is None else replace(place, key=variant_key(place.key, number))
        if exact:
            raise ValueError(
                f"{place.key!r} differs between the ranks that saved {self.reader.folder.parent}, as tensor-parallel "
                f"shards and pipeline stages with equal names do. Load it on {self.saved_ranks} ranks."
            )
        return place
