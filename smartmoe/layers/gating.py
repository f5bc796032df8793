"""How a layer builds and calls a gate, which may be any module of the user's."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from smartmoe.gates.naive_gate import NaiveGate


def build_gate(gate: Callable[..., nn.Module], sizes: tuple[int, int, int, int], gate_bias: bool) -> nn.Module:
    """`gate(d_model, num_expert, world_size, top_k)`, with `gate_bias=` if it takes one and has none yet."""
    if isinstance(gate, nn.Module):
        raise TypeError("gate= takes a class or a function, such as functools.partial(TopKGate, ...), not a module")
    parameters = inspect.signature(gate).parameters
    forwards = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    naive = isinstance(gate, type) and issubclass(gate, NaiveGate)
    takes = "gate_bias" in parameters or (forwards and (naive or not gate_bias))
    settled = isinstance(gate, partial) and "gate_bias" in gate.keywords
    return gate(*sizes, gate_bias=gate_bias) if takes and not settled else gate(*sizes)


def as_matrices(ids: Tensor, scores: Tensor, tokens: int, top_k: int) -> tuple[Tensor, Tensor]:
    """A gate's answer as two [S, k]. FastMoE's gates also give flat ids, and scores [S, 1, k]."""
    shape, other = ids.shape, scores.shape
    if shape == other and len(shape) == 2 and shape[0] == tokens:
        return ids, scores
    if len(shape) > 1 or len(other) > 1:
        top_k = shape[-1] if len(shape) > 1 else other[-1]
    elif tokens:
        top_k = ids.numel() // tokens
    if not {shape, other} <= {(tokens, top_k), (tokens, 1, top_k), (tokens * top_k,)}:
        raise ValueError(f"for {tokens} tokens the gate gave ids {list(shape)} and scores {list(other)}, not [S, k]")
    return ids.reshape(tokens, top_k), scores.reshape(tokens, top_k)
