"""Gates turn tokens into (expert ids, scores), and leave a balance loss for the program to collect.

Each gate has a file of its own, `*_gate.py`. `top_k_gate.py` is the one for new models, and the others are FastMoE's.

base_gate.py        what all gates share
router.py           the arithmetic of `TopKGate`
selection_bias.py   moves its selection bias after an optimizer's step
utils.py            counts slots and limits them to a capacity
context.py          tells a gate about padding and the other ranks
loss.py             the loss of one call, and when it lapses
losses.py           keeps a gate's losses until the program collects them
attached.py         lets a loss join the backward pass without being collected
deferred.py         gets a gradient to a loss inside a reentrant checkpoint or compiled code
recompute.py        keeps a gate right under activation checkpointing
"""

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
