"""What a kernel declares, and the one place that starts Triton programs. Importing it needs no Triton."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from smartmoe.experts.kernels.samples import Samples

Trials = Callable[[Samples], Iterator[tuple[Any, ...]]]


class Kernel(NamedTuple):
    run: Callable[..., Any]  # takes its reference's arguments
    trials: Trials  # arguments on which to compare the two
    fits: Callable[..., object]  # whether it can take a call's arguments
    variant: Callable[..., Hashable]  # which part of its code they reach; first use runs one trial that does too


def kernel(
    trials: Trials, fits: Callable[..., object] = lambda *_: True, variant: Callable[..., Hashable] = lambda *_: None
) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda run: Kernel(run, trials, fits, variant)


class LaunchError(RuntimeError):
    """A program did not compile or start, and so has written nothing."""


def start(program: Any, grid: Any, reads: dict[str, Any], writes: dict[str, Any], **values: Any) -> None:
    """Launch `program`. Its tensors come apart from its other arguments, so that tools can see what it touches."""
    output: Tensor = next(tensor for tensor in writes.values() if tensor is not None)
    try:
        with torch.cuda.device_of(output):
            # Triton 3.9 warns unless it is told whether to fuse multiplications with additions.
            program[grid if callable(grid) else (grid,)](**reads, **writes, **values, enable_fp_fusion=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise LaunchError(f"{type(error).__name__}: {error}") from error


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def is_plain(tensor: Tensor) -> bool:
    """A subclass may only wrap its data, as the result of an asynchronous collective does. Its address is then 0."""
    return type(tensor) in (Tensor, nn.Parameter)


def plain(tensor: Tensor) -> Tensor:
    return (
        tensor
        if is_plain(tensor)
        else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    )


def in_rows(matrix: Any) -> Any:
    """The programs take any distance between rows, but a row's elements must be neighbours."""
    return None if matrix is None else plain(matrix if matrix.stride(1) == 1 else matrix.contiguous())


def row_stride(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.stride(0)
