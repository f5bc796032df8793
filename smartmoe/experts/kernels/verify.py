"""Compare a kernel with its reference implementation on the device at hand."""

from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from smartmoe.experts.kernels.launch import Kernel
from smartmoe.experts.kernels.samples import Samples
from smartmoe.experts.slots import Slots

ROUNDINGS = 4  # how far apart two results may be, in units in the last place of the largest


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Slots):
        yield from (value.experts, value.places, value.by_row, value.ends)
        yield from [value.scores] if value.scores.is_floating_point() else []  # the dispatcher has no scores
    elif isinstance(value, list | tuple):
        yield from (tensor for item in value for tensor in tensors_in(item))
    elif isinstance(value, Tensor):
        yield value


@torch.no_grad()
def disagreement(
    kernel: Kernel, reference: Callable[..., Any], device: torch.device, dtype: torch.dtype, trials: int | None = None
) -> str | None:
    """How the kernel's results and arguments differ from the reference's, or from its own on a second run.

    The first argument is left out, since a reference may use it as scratch space.
    """
    copies = zip(*(kernel.trials(Samples(device, dtype)) for _ in range(3)))
    for number, (*twice, last) in enumerate(islice((each for each in copies if kernel.fits(*each[0])), trials)):
        try:
            runs = [(kernel.run(*args), args[1:]) for args in twice]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # such as a `LaunchError`, or a `grouped_mm` that was not built for this GPU
            return str(error)
        runs.append((reference(*last), last[1:]))
        for index, (got, again, want) in enumerate(zip(*map(tensors_in, runs), strict=True)):
            if not is_close(got, want, dtype):
                return f"tensor {index} of trial {number} differs from the reference's"
            if not torch.equal(got, again):
                return f"tensor {index} of trial {number} changes from run to run"
    return None


def only_variant(kernel: Kernel, variant: Hashable) -> Kernel:
    return kernel._replace(
        trials=lambda samples: (each for each in kernel.trials(samples) if kernel.variant(*each) == variant)
    )


def is_close(got: Tensor, want: Tensor, dtype: torch.dtype) -> bool:
    if got.shape != want.shape or not got.numel():
        return got.shape == want.shape
    if got.is_floating_point():
        allowed = max(1e-5, ROUNDINGS * torch.finfo(dtype).eps) * want.abs().max().item()
    else:
        allowed = got.dtype == torch.int8  # a quantized value may round the other way
    return (got.double() - want.double()).abs().max().item() <= allowed
