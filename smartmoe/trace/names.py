"""Finds a layer's name in its model, such as `blocks.3.moe`. A module does not know what holds it."""

import inspect
import re
import sys
from weakref import WeakKeyDictionary

from torch import nn

WRAPPERS = re.compile(r"^(_orig_mod\.)?module\.|\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\b\.?")
_NAMES: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def module_name(layer: nn.Module) -> str:
    """The layer's longest name in any module that is being called, or that is a global of the script.

    A layer that none of them holds takes the name of the module that calls it. The name may be empty.
    """
    if layer not in _NAMES:
        callers, names = _being_called(), dict[nn.Module, str]()
        script = list(vars(sys.modules["__main__"]).values())
        for holder in dict.fromkeys(each for each in callers + script if issubclass(type(each), nn.Module)):
            for name, module in holder.named_modules():
                names[module] = max(names.get(module, ""), WRAPPERS.sub("", name).rstrip("."), key=len)
        _NAMES.update({module: name for module, name in names.items() if type(module) is type(layer) and name})
        _NAMES.setdefault(layer, names[callers[0]] if callers else "")
    return _NAMES[layer]


def _being_called() -> list[nn.Module]:
    """The innermost comes first. Other frames are left alone, since reading a frame's locals keeps them alive."""
    modules, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("forward", "_call_impl"):
            modules.append(frame.f_locals.get("self"))
    return [module for module in modules if isinstance(module, nn.Module)]
