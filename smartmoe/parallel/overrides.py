"""Switches that change torch while `interleave` runs. `patches.py` says where, and why."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from smartmoe.dispatch.micro_batch import MicroBatch, Switch, current

Values = dict[tuple[object, str], Any]  # by object and name


class Hook(Switch):
    """`register(hook)` returns a handle, which removes the hook again."""

    def __init__(self, register: Callable[..., Any], hook: Callable[..., None]) -> None:
        self.register, self.hook = register, hook

    def around_all(self) -> AbstractContextManager[object]:
        return self.register(self.hook)


class Methods(Switch):
    """Calls of each method or property go to `replacement(original, *args, **kwargs)`."""

    def __init__(self, replacements: dict[tuple[type, str], Callable[..., Any]]) -> None:
        self.replacements = replacements

    @contextmanager
    def around_all(self) -> Iterator[None]:
        with ExitStack() as undo:
            for (owner, name), replacement in self.replacements.items():
                undo.callback(setattr, owner, name, original := vars(owner)[name])
                setattr(owner, name, _replaced(original, replacement))
            yield


def _replaced(original: Any, replacement: Callable[..., Any]) -> Any:
    if isinstance(original, property):
        return property(_replaced(original.fget, replacement))
    return torch._disable_dynamo(lambda *args, **kwargs: replacement(original, *args, **kwargs))


class OwnAttributes(Switch):
    """Each micro-batch starts with the value from before `interleave`, and the last one's stays unless any fails.

    The attributes become descriptors for that time. So nobody has to find the objects, and a hand-over costs nothing,
    however many of them there are.
    """

    def __init__(self, attributes: list[tuple[type, str]]) -> None:
        self.attributes = attributes
        self.values: dict[MicroBatch, Values] = {}
        self.last: Values = {}

    @contextmanager
    def around_all(self) -> Iterator[None]:
        for owner, name in self.attributes:
            setattr(owner, name, _Descriptor(name, self.values))
        try:
            yield
        finally:
            for owner, name in self.attributes:
                delattr(owner, name)
        for (instance, name), value in self.last.items():
            setattr(instance, name, value)

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        self.values[micro_batch] = self.last if micro_batch.is_last else {}
        try:
            yield
        finally:
            del self.values[micro_batch]


class _Descriptor:
    def __init__(self, name: str, values: dict[Any, Values]) -> None:
        self.name, self.values = name, values

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None or self.name not in vars(instance):
            raise AttributeError(self.name)
        shared = vars(instance)[self.name]
        if (own := self.values.get(current())) is None:
            return shared
        return own.setdefault((instance, self.name), shared.copy() if isinstance(shared, list) else shared)

    def __set__(self, instance: object, value: Any) -> None:
        if (own := self.values.get(current())) is None or self.name not in vars(instance):
            vars(instance)[self.name] = value
        else:
            own[instance, self.name] = value
