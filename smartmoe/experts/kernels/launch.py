"""What a kernel declares, and the one place that starts Triton programs. Importing it needs no Triton."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smartmoe.experts.kernels.samples import Samples

Trials = Callable[[Samples], Iterator[tuple[Any, ...]]]


class Kernel(NamedTuple):
    run: Callable[..., Any]  # takes its reference's arguments
    trials: Trials  # arguments on which to compare the two; first use tries only the first
    fits: Callable[..., object]  # whether it can take a call's arguments


def kernel(trials: Trials, fits: Callable[..., object] = lambda *_: True) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda run: Kernel(run, trials, fits)


class LaunchError(RuntimeError):
    """A program did not compile or start, and so has written nothing."""


def start(program: Any, grid: Any, reads: dict[str, Any], writes: dict[str, Any], **values: Any) -> None:
    """Launch `program`. Its tensors come apart from its other arguments, so that tools can see what it touches."""
    output: Tensor = next(tensor for tensor in writes.values() if tensor is not None)
    try:
        with torch.cuda.device_of(output):
            program[grid if callable(grid) else (grid,)](**reads, **writes, **values)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise LaunchError(f"{type(error).__name__}: {error}") from error


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def in_rows(matrix: Any) -> Any:
    """The programs take any distance between rows, but a row's elements must be neighbours."""
    return matrix if matrix is None or matrix.stride(1) == 1 else matrix.contiguous()


def row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)
