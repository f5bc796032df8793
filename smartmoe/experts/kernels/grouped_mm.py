# mypy: allow-untyped-defs
"""torch's grouped GEMM, where it has a kernel. Elsewhere it would copy the offsets to the host and loop."""

import torch
import torch.nn.functional as F

from smartmoe.experts.kernels import choice
from smartmoe.experts.kernels.launch import kernel
from smartmoe.experts.kernels.samples import EXPERTS, IDLE_AND_HOT, gemm_trials, weight_grad_trials


def has_kernel(rows, other_width, slots):
    """Each row of each matrix has to fill whole 16 bytes."""
    supported = rows.dtype == torch.bfloat16 and choice.capability(rows.device)[0] in (9, 10)
    return supported and slots.num_experts < 1024 and rows.shape[1] % 8 == other_width % 8 == 0


def takes_weight(values, weight, slots):
    """Borrowed weights lie apart in a wire buffer."""
    (_, height, width), (apart, *strides) = weight.shape, weight.stride()
    aligned = strides in ([width, 1], [1, height]) and weight.data_ptr() % 16 == apart % 8 == 0
    return aligned and has_kernel(values, width, slots)


@kernel(gemm_trials, takes_weight)
def grouped_gemm(values, weight, slots):
    return F.grouped_mm(values.contiguous(), weight, offs=slots.ends)


def trials_on_this_gpu(samples):
    """A B200 leaves the gradients of idle experts unwritten, and the caller zeroes them."""
    return weight_grad_trials(
        samples, tuple(range(EXPERTS)) if choice.capability(samples.device)[0] > 9 else IDLE_AND_HOT
    )


@kernel(trials_on_this_gpu, lambda left, right, slots, scale: has_kernel(left, right.shape[1], slots))
def grouped_weight_grad(left, right, slots, scale):
    out = F.grouped_mm(left.contiguous().T, right.contiguous(), offs=slots.ends)
    return out if scale == 1 else out.mul_(scale)
