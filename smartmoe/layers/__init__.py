"""A gate in front of the core, under FastMoE's names, and what concerns all of a model's layers."""

from smartmoe.layers.fmoe import FMoE, mark_module_parallel_comm

__all__ = ["FMoE", "mark_module_parallel_comm"]
