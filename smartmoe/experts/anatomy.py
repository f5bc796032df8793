"""Whether module experts differ in nothing but their parameters' values, so that any rank can compute any of them."""

import inspect
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from types import FunctionType, NoneType

import torch
from torch import Tensor, nn

PLAIN = NoneType, bool, int, float, str, torch.dtype
SEQUENCES, DEFINITIONS = (tuple, list), (FunctionType, type)
COLLECTIONS = {dict, OrderedDict, set}  # every module has a dozen empty ones
# FSDP2 adds hooks for saving and loading, which change no result.
IGNORED = {
    "_parameters",
    "_modules",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
}


def describe(value: object) -> Hashable:
    """A plain attribute in a form that is equal across processes. Raises TypeError for anything else."""
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, SEQUENCES):
        return tuple(map(describe, value))
    # What is defined inside a function may have captured values that its name does not show.
    if (isinstance(value, DEFINITIONS) and "<" not in value.__qualname__) or inspect.isbuiltin(value):
        return value.__module__, value.__qualname__
    raise TypeError(value)


def anatomy_of(experts: Iterable[nn.Module]) -> Hashable | None:
    """What the experts have in common, if they differ in nothing but their parameters' values: no buffers or hooks."""

    parameters: list[int] = []

    def anatomy(expert: nn.Module) -> Hashable:
        """This runs in every call of the layer, so it walks each expert only once."""
        found: list[Hashable] = []
        its_parameters: dict[int, Tensor] = {}
        for part in expert.modules():
            found.append(describe(type(part)))
            found += [
                (name, describe(value))
                for name, value in vars(part).items()
                if (type(value) not in COLLECTIONS or value) and name not in IGNORED
            ]
            its_parameters |= {id(each): each for _, each in part._parameters.items() if each is not None}
        parameters.extend(its_parameters)
        return *found, *[(each.shape, each.dtype, each.requires_grad) for each in its_parameters.values()]

    try:
        kinds = set(map(anatomy, experts))
    except TypeError:
        return None
    return kinds.pop() if len(kinds) == 1 and 0 < len(parameters) == len(set(parameters)) else None
