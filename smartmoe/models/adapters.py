"""Prepares a model for a PEFT adapter of any kind.

PEFT finds its targets by name, and passes over those that it does not find. A split or upcycled MLP has lost its linear
layers, so that part of an adapter would be dropped without a word.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from smartmoe.models.split import SplitMLP
from smartmoe.models.upcycle import UpcycledMLP
from smartmoe.parallel.state.share import Contract, contract
from smartmoe.routed import routed_layers

INSTEAD = "To train upcycled experts beside an adapter, name their layers in modules_to_save."


def inject_adapter(
    original: Callable[..., None], tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """Join the split MLPs that the adapter changes, and refuse one that names parts of an upcycled MLP."""
    names = [name for name, layer in routed_layers(model) if isinstance(layer, SplitMLP | UpcycledMLP)]
    config = tuner.peft_config[adapter_name]
    if names:
        config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))  # fills in the default targets
    all_linear = str(getattr(config, "target_modules", "")).lower() == "all-linear"
    for name in names:
        layer: Any = model.get_submodule(name)
        linears = [layer.parts.owner(name) + path for path in (*layer.parts.inputs, layer.parts.down)]
        weights = [f"{linear}.{kind}" for linear in linears for kind in ("weight", "bias")]
        named = [linear for linear in linears if _is_target(tuner, config, linear, kwargs.get("state_dict"))]
        saved = _matches([each for linear in linears for each in _with_parents(linear)], config, "modules_to_save")
        if isinstance(layer, SplitMLP):
            if all_linear or named or saved or _matches(weights, config, "target_parameters"):
                layer.put_back(model, name)
            continue
        stacks = [key for key, _ in layer.experts.named_parameters()] + ["gate_up_proj", "down_proj"]  # also as saved
        if named := named + _matches([*weights, *(f"{name}.experts.{s}" for s in stacks)], config, "target_parameters"):
            raise ValueError(f"PEFT cannot adapt {named[0]}, because that MLP has been upcycled. {INSTEAD}")
        if all_linear and not saved:
            warnings.warn(f'"all-linear" leaves the experts of upcycled MLPs frozen. {INSTEAD}', stacklevel=1)
    original(tuner, model, adapter_name, *args, **kwargs)


def _is_target(tuner: Any, config: Any, module: str, state: dict[str, Any] | None) -> bool:
    if state is not None:  # PEFT then goes by the adapter's weights
        return any(f".{module}." in f".{key}" for key in state)
    return bool(config.target_modules and tuner._check_target_module_exists(config, module))


def _matches(names: Iterable[str], config: Any, option: str) -> list[str]:
    endings = tuple(f".{ending}" for ending in getattr(config, option, None) or ())
    return [name for name in names if f".{name}".endswith(endings)]


def _with_parents(name: str) -> list[str]:
    return [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]


def with_whole_experts(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For getting and setting an adapter's state, which has the experts that `modules_to_save` names."""
    with contract(Contract.WHOLE):
        return original(*args, **kwargs)
