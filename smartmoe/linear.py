"""The stack of linear layers, where FastMoE's programs import it from."""

from smartmoe.experts.linear import FMoELinear

__all__ = ["FMoELinear"]
