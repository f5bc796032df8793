"""Whether a kernel or its reference implementation runs. A kernel does, once it has matched its reference."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from smartmoe.experts.kernels.launch import Kernel, LaunchError
from smartmoe.experts.kernels.verify import disagreement, only_variant

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
DTYPES = torch.bfloat16, torch.float16, torch.float32
OPERATIONS: list["Operation"] = []


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@cache
def unavailable(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on `device`, if they cannot."""
    if capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    return None if find_spec("triton") else "Triton is not installed"


class Operation(Generic[Arguments, Result]):
    """Runs the first of its kernels that fits the call and has proved right, and otherwise the reference.

    The device and dtype of a call are those of its first tensor. Integer operations count as float32.
    """

    def __init__(self, reference: Callable[Arguments, Result], modules: tuple[str, ...]) -> None:
        update_wrapper(self, reference)
        self.reference, self.name, self.modules = reference, reference.__name__, modules
        self.verdicts: dict[tuple[str, torch.device, torch.dtype], dict[Hashable, bool]] = defaultdict(dict)
        self.loaded: dict[torch.device, dict[str, Kernel]] = {}
        OPERATIONS.append(self)

    def __call__(self, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        first: Any = args[0] if isinstance(args[0], Tensor) else args[0][0]  # type: ignore[index]
        if not first.is_cpu and first.dtype != torch.float64:
            device, dtype = first.device, first.dtype if first.dtype in DTYPES else torch.float32
            for module, kernel in self.kernels(device).items():
                if not kernel.fits(*args, **keywords):
                    continue
                if self._is_right(module, first, dtype, variant := kernel.variant(*args, **keywords)):
                    try:
                        return kernel.run(*args, **keywords)
                    except LaunchError as error:  # each shape is compiled on its own
                        self._reject(module, device, dtype, variant, str(error))
        return self.reference(*args, **keywords)

    def kernels(self, device: torch.device) -> dict[str, Kernel]:
        if device not in self.loaded:
            self.loaded[device] = dict(self._load(device))
        return self.loaded[device]

    def _load(self, device: torch.device) -> Iterator[tuple[str, Kernel]]:
        for module in self.modules:
            if module == "grouped_mm" or not unavailable(device):  # that one is torch's
                try:
                    yield module, getattr(import_module(f"smartmoe.experts.kernels.{module}"), self.name)
                except Exception as error:  # a Triton that does not suit this torch fails in many ways
                    warn_once(f"`{self.name}` cannot be loaded: {error}")

    def _is_right(self, module: str, like: Tensor, dtype: torch.dtype, variant: Hashable) -> bool:
        verdicts = self.verdicts[module, like.device, dtype]
        if variant not in verdicts:
            if is_capturing(like):  # the comparison would wait for the device, so the other variants have to vouch
                return set(verdicts.values()) == {True}
            kernel = only_variant(self.kernels(like.device)[module], variant)
            # A new thread has none of the caller's autocast, dispatch modes or saved-tensor hooks.
            with ThreadPoolExecutor(1) as thread:
                problem = thread.submit(disagreement, kernel, self.reference, like.device, dtype, 1).result()
            verdicts[variant] = True
            if problem:
                self._reject(module, like.device, dtype, variant, problem)
        return verdicts[variant]

    def _reject(self, module: str, device: torch.device, dtype: torch.dtype, variant: Hashable, problem: str) -> None:
        self.verdicts[module, device, dtype][variant] = False
        warn_once(f"`{module}.{self.name}` in {dtype} on {device}: {problem}")


def accelerated(*modules: str) -> Callable[[Callable[Arguments, Result]], Operation[Arguments, Result]]:
    """Marks a reference implementation, and names the files in this folder that have a kernel for it, best first."""
    return lambda reference: Operation(reference, modules)


PROBLEMS: list[str] = []


def warn_once(problem: str) -> None:
    """What stops one kernel, such as a missing C compiler, tends to stop all of them."""
    PROBLEMS.append(problem)
    if len(PROBLEMS) == 1:
        advice = "Plain torch runs in its place, which is slower. `smartmoe doctor` checks every kernel."
        warnings.warn(f"smartmoe cannot use its kernel {problem}. {advice}", stacklevel=2)


def describe(device: torch.device) -> str:
    """What computes the experts on `device`, as far as this process has found."""
    if reason := unavailable(device):
        return f"plain torch: {reason}"
    gemms = "grouped_mm for bfloat16, Triton's for float16" if capability(device)[0] in (9, 10) else "Triton's"
    return "; ".join([f"Triton kernels, and as GEMMs {gemms}", *(f"but not {problem}" for problem in PROBLEMS)])


def compare_with_references(device: torch.device, dtypes: tuple[torch.dtype, ...] = DTYPES) -> list[str]:
    """Run every trial of every kernel, and return one line for each kernel that differs from its reference."""
    return [
        f"`{module}.{operation.name}` in {dtype}: {problem}"
        for operation in OPERATIONS
        for module, kernel in operation.kernels(device).items()
        for dtype in dtypes
        if (problem := disagreement(kernel, operation.reference, device, dtype))
    ]
