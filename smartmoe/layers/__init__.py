"""A gate in front of the core, under FastMoE's names, and what concerns all of a model's layers.

fmoe.py          `FMoE`, which calls the gate and then the core
nested.py        its tokens that are made of several tensors
slices.py        its `slice_group`, for tensor parallelism
padding.py       keeps the padding of an `attention_mask` out of balancing
balance.py       a model's balance losses and load statistics
interleaved.py   gives each micro-batch of `interleave` its own losses and masks
serving.py       `serving`, in which the ranks may run different numbers of forward passes
"""

from smartmoe.layers.fmoe import FMoE, mark_module_parallel_comm

__all__ = ["FMoE", "mark_module_parallel_comm"]
