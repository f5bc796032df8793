"""Let one thread compute with stand-ins for a module's parameters, while all others go on seeing the real ones.

`torch.func.functional_call` writes its tensors into the module itself. Another thread would then save, clip or train
the stand-ins, and a second such call could put the first one's back for good. It also takes longer than a small expert.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

TORCHSCRIPT = threading.RLock()  # its modules keep their parameters in C++, so their callers take turns


class ThreadsOwn(threading.local):
    def __init__(self) -> None:
        self.parameters: dict[str, Any] | None = None  # not a class attribute, which torch.compile would read


class ParametersByThread(dict[str, Any]):
    """Takes the place of a module's `_parameters`. A thread that has parameters of its own reads and writes those."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__(parameters)
        self.own = ThreadsOwn()

    def __getitem__(self, name: str) -> Any:
        own = self.own.parameters
        return super().__getitem__(name) if own is None else own[name]

    def __setitem__(self, name: str, value: Any) -> None:
        own = self.own.parameters
        if own is None or name not in own:
            super().__setitem__(name, value)
        if own is not None:
            own[name] = value

    def items(self) -> Any:
        own = self.own.parameters
        return super().items() if own is None else own.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)  # copies and pickles are plain


class StandIns:
    """The `parameters` of some modules, each once, and a way to replace them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.parts = list(dict.fromkeys(part for module in modules for part in module.modules()))
        self.tables: list[tuple[ParametersByThread, dict[str, Any]]] = []
        self.scripted: list[tuple[Any, str, Tensor]] = []
        found: dict[int, Tensor] = {}
        for part in self.parts:
            if not len(table := part._parameters):
                continue
            if isinstance(table, dict):
                if not isinstance(table, ParametersByThread):
                    table = part._parameters = ParametersByThread(table)
                real = dict(table.items())
                self.tables.append((table, real))
            else:
                with TORCHSCRIPT:
                    real = dict(table.items())
                self.scripted += [(table, name, parameter) for name, parameter in real.items()]
            found |= {id(parameter): parameter for parameter in real.values() if parameter is not None}
        self.parameters = list(found.values())

    @contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Within the block, this thread finds `weights` in the place of `parameters`."""
        stand_ins = dict(zip(map(id, self.parameters), weights))
        before = [table.own.parameters for table, _ in self.tables]
        with TORCHSCRIPT if self.scripted else nullcontext():
            try:
                for table, real in self.tables:
                    table.own.parameters = {name: stand_ins.get(id(each)) for name, each in real.items()}
                for table, name, parameter in self.scripted:
                    table[name] = stand_ins[id(parameter)]
                yield
            finally:
                for (table, _), own in zip(self.tables, before):
                    table.own.parameters = own
                for table, name, parameter in self.scripted:
                    table[name] = parameter
