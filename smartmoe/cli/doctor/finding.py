"""What one of the doctor's checks has found, and how serious that is."""

from enum import Enum
from typing import NamedTuple


class Level(Enum):
    OK = "ok"
    WARNING = "warning"  # results are right, but come slower than they could
    FAULT = "FAULT"


class Finding(NamedTuple):
    topic: str
    text: str
    level: Level = Level.OK
