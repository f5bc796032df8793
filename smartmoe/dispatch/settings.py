"""A layer's settings. The defaults need no tuning."""

import os
from dataclasses import dataclass, field


def switch(variable: str) -> bool:
    return os.environ.get(variable, "").strip().upper() not in ("0", "OFF")


@dataclass(slots=True)
class Settings:
    """They may change between steps, alike on all ranks."""

    chunks: int | None = None  # None lets the cost model choose
    overlap: bool = field(default_factory=lambda: switch("FMOE_FASTER_SCHEDULE_ENABLE"))
    shadow: bool = field(default_factory=lambda: switch("FMOE_FASTER_SHADOW_ENABLE"))
    max_rows: int | None = None  # the most pairs of a token and an expert that a rank holds at once
    wire_bits: int | None = None  # 8 makes rows smaller on the wire, and lossy
    token_bound: int | None = None  # no rank passes more tokens, so inference needs no host sync
    same_tokens: bool = False  # all ranks pass the same tokens

    def __setattr__(self, name: str, value: object) -> None:
        positive = value is None or (type(value) is int and value > 0)
        if name in ("chunks", "max_rows", "token_bound") and not positive:
            raise ValueError(f"{name} must be a positive integer or None, not {value!r}")
        if name == "chunks" and isinstance(value, int) and value > 256:
            raise ValueError(f"chunks must be at most 256, not {value}")
        if name == "wire_bits" and value not in (None, 8):
            raise ValueError(f"wire_bits must be 8 or None, not {value!r}")
        object.__setattr__(self, name, value)
