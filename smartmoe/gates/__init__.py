"""Gates turn tokens into (expert ids, scores), and leave a balance loss for the program to collect."""

from smartmoe.gates.base_gate import BaseGate
from smartmoe.gates.context import padding_of
from smartmoe.gates.dc_gate import DCGate
from smartmoe.gates.faster_gate import FasterGate, gen_faster_gate
from smartmoe.gates.gshard_gate import GShardGate
from smartmoe.gates.naive_gate import NaiveGate
from smartmoe.gates.noisy_gate import NoisyGate
from smartmoe.gates.swipe_gate import SwipeGate
from smartmoe.gates.switch_gate import SwitchGate
from smartmoe.gates.top_k_gate import TopKGate
from smartmoe.gates.zero_gate import ZeroGate

__all__ = [
    "BaseGate",
    "DCGate",
    "FasterGate",
    "GShardGate",
    "NaiveGate",
    "NoisyGate",
    "SwipeGate",
    "SwitchGate",
    "TopKGate",
    "ZeroGate",
    "gen_faster_gate",
    "padding_of",
]
