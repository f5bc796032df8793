"""What a row looks like on the wire: several tensors' rows side by side in one buffer, and optionally in 8 bits."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from smartmoe.experts import ops
from smartmoe.experts.slots import Slots

Column = tuple[tuple[int, ...], torch.dtype]  # the shape and dtype of one tensor's row
WORD = torch.int64  # rows are gathered a word at a time
BLOCK = 64  # values that share one scale in 8-bit rows


class Format:
    is_lossy = False

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns, self.spans, self.bytes = columns, [], 0
        for shape, dtype in columns:
            start = self.bytes // dtype.itemsize
            self.spans.append(slice(start, start + math.prod(shape)))
            self.bytes += -(-math.prod(shape) * dtype.itemsize // 16) * 16  # GPU kernels want 16-byte alignment
        self.words = self.bytes // WORD.itemsize

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.words, dtype=WORD, device=device)

    def views(self, buffer: Tensor) -> list[Tensor]:
        parts = [buffer.view(dtype)[:, span] for (_, dtype), span in zip(self.columns, self.spans)]
        return [p if len(shape) == 1 else p.view(len(p), *shape) for p, (shape, _) in zip(parts, self.columns)]

    def pack(self, *parts: Tensor, slots: Slots | None = None) -> Tensor:
        """One buffer `[rows, words]`, with each part cast to its column's dtype. With `slots`, each slot's row."""
        first = parts[0]
        if len(parts) == 1 and slots is None and self._is_packed(first):
            return first.view(WORD)
        buffer = self.empty(first.shape[0] if slots is None else len(slots), first.device)
        columns = self.views(buffer)
        ops.pack(parts, slots, columns, columns.pop(1) if self.is_lossy else None)
        return buffer

    def _is_packed(self, rows: Tensor) -> bool:
        width = self.bytes // rows.dtype.itemsize
        aligned = rows.storage_offset() * rows.dtype.itemsize % 16 == 0
        return self.columns[0] == ((width,), rows.dtype) and rows.stride() == (width, 1) and aligned

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        return self.views(buffer)


class EightBit(Format):
    """The first column travels as int8, with a float32 scale for each block. A block with an inf or NaN stays so."""

    is_lossy = True

    def __init__(self, columns: Sequence[Column]) -> None:
        ((self.width,), self.dtype), *others = columns
        blocks = -(-self.width // BLOCK)
        super().__init__([((blocks * BLOCK,), torch.int8), ((blocks,), torch.float32), *others])

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        values, scales, *others = self.views(buffer)
        return [ops.dequantize(values, scales, self.width, self.dtype), *others]


@lru_cache(maxsize=256)
def wire_format(*columns: Column, bits: int | None = None) -> Format:
    return EightBit(columns) if bits == 8 else Format(columns)
