"""Which library multiplies on a CPU. The rule reads no clock, so that every run gives the same bits.

torch's float32 GEMM is MKL's, which on AMD's cores leaves AVX-512 unused. oneDNN, which torch also ships, uses it.
"""

import sys
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 4  # up to here a GEMM only streams the weight, and oneDNN's repacking of it does not pay
LONGEST_RUN = 1024  # slots in one GEMM
SMALLEST_WEIGHT = 1 << 14  # elements; below that, calling oneDNN costs more than it saves
TILE = 1 << 18  # elements of a weight gradient that oneDNN computes at once


class Gemm:
    """torch's own choice."""

    band = sys.maxsize  # the most hidden units in one product of a weight gradient

    def padded(self, rows: int) -> int:
        """How many rows to compute, given that `rows` are needed."""
        return rows

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight, bias)

    def transposed(self, rows: Tensor) -> Tensor:
        return rows.T

    def product(self, out: Tensor, left: Tensor, right: Tensor, scale: float, add: bool) -> None:
        """Set `out` to `scale * left @ right`, or `add` that to it."""
        out.addmm_(left, right, beta=int(add), alpha=scale)


class FewShapes(Gemm):
    """oneDNN generates and keeps code for each shape, which takes longer than a small GEMM. Routing never repeats."""

    def padded(self, rows: int) -> int:
        if rows <= FEW_ROWS:
            return rows
        step = 8 if rows <= 128 else 16 if rows <= 256 else max(32, 1 << (rows.bit_length() - 5))
        return -(-rows // step) * step


class OneDnn(FewShapes):
    band = 512  # its products cannot be written in place, so they come in tiles

    def padded(self, rows: int) -> int:
        return max(2, super().padded(rows))  # MKL streams a weight faster for two rows than for one

    def linear(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if rows.shape[0] > FEW_ROWS:
            # The public way, through to_mkldnn(), copies the rows both ways and a transposed weight too.
            return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
        if not weight.is_contiguous():
            return F.linear(rows, weight, bias)
        product = torch.mm(weight, rows.T).T  # in this order MKL does not repack the weight
        return product if bias is None else product.add_(bias)

    def transposed(self, rows: Tensor) -> Tensor:
        return rows.T.contiguous()

    def product(self, out: Tensor, left: Tensor, right: Tensor, scale: float, add: bool) -> None:
        if left.shape[1] <= 4 * FEW_ROWS:
            return super().product(out, left, right, scale, add)
        height = max(self.band // 2, TILE // out.shape[1])
        for tile, rows in zip(out.split(height), left.split(height)):
            if add:
                tile.add_(self.linear(rows, right.T, None), alpha=scale)
            else:
                torch.mul(self.linear(rows, right.T, None), scale, out=tile)


@cache
def mkl_holds_back() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # no Intel core has these instructions
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def torch_takes_onednn(dtype: torch.dtype) -> bool:
    """torch sends 16-bit GEMMs there itself, if the CPU has the instructions. It has no public way to ask."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return bool(
        name and torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )


def is_dense(stack: Tensor) -> bool:
    """Whether one expert's values lie without gaps, by rows or by columns."""
    return stack[:1].is_contiguous() or stack[:1].mT.is_contiguous()


def gemm_for(weights: Sequence[Tensor]) -> Gemm:
    first = weights[0]
    if first.shape[1] * first.shape[2] < SMALLEST_WEIGHT or not torch.backends.mkldnn.enabled:
        return Gemm()
    if torch_takes_onednn(first.dtype):
        return FewShapes()
    if first.dtype == torch.float32 and mkl_holds_back() and all(map(is_dense, weights)):
        return OneDnn()
    return Gemm()
