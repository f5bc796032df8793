"""Save an upcycled model with its own code, which plain transformers runs if it is given `trust_remote_code=True`."""

import shutil
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from smartmoe.models.modeling_upcycled import PREFIX, REFUSAL

MODULE = "modeling_upcycled"
CODE = [Path(__file__).with_name(name) for name in (f"{MODULE}.py", "mlp_parts.py")]


def add_remote_code(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Copy the code into `folder`, and return the config's `settings` with the entries that point to it."""
    (architecture,) = settings["architectures"]
    dense = getattr(transformers, architecture)
    for path in CODE:
        shutil.copyfile(path, folder / path.name)
    classes = {"AutoConfig": dense.config_class.__name__} | {
        name: architecture
        for name, auto in vars(modeling_auto).items()
        if name.startswith("AutoModel") and auto._model_mapping.get(dense.config_class, None) is dense
    }
    auto_map = {auto: f"{MODULE}.{PREFIX}{name}" for auto, name in classes.items()}
    return settings | REFUSAL | {"architectures": [PREFIX + architecture], "auto_map": auto_map}


def forget_remote_code(config: PreTrainedConfig) -> None:
    """smartmoe builds the model by itself, and never runs a folder's code."""
    if getattr(config, "auto_map", {}).get("AutoConfig", "").startswith(f"{MODULE}."):
        config.architectures = [name.removeprefix(PREFIX) for name in config.architectures or []]
        del config.auto_map
