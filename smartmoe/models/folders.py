"""Find a model by name or folder, and open it whatever wrote it."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers import CONFIG_MAPPING, AutoConfig

from smartmoe.models import megatron
from smartmoe.models.counterparts import restore_upcycled
from smartmoe.models.files import Checkpoint, read_json, read_tensors, reading
from smartmoe.models.quantised import dequantise
from smartmoe.models.remote_code import forget_remote_code

FORMAT_VERSION = 1
CONFIG = "config.json"
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")


def find_folder(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """A local folder as it is, or a download of the hub's model of that name."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder of the checkpoint")
    folder = download(str(name), *SMALL_FILES, *(["*.safetensors"] if weights else []))
    if weights and not any(folder.glob("*.safetensors")):
        folder = download(str(name), *SMALL_FILES, "pytorch_model*.bin")
    return folder


def download(name: str, *patterns: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=[*patterns], ignore_patterns=["*/*", "consolidated*"]))
    except HFValidationError:
        raise FileNotFoundError(f"there is no folder {name}") from None
    except OSError as error:
        raise OSError(
            f"there is no folder {name}, and the Hugging Face hub did not give that model: {error}"
        ) from error


def open_checkpoint(name: str | os.PathLike[str], variant: str | None = None) -> Checkpoint:
    folder = find_folder(name)
    if megatron.is_checkpoint(folder):
        return megatron.open_checkpoint(folder)
    path = folder / CONFIG
    if not path.exists():
        raise FileNotFoundError(f"{folder} has neither a Hugging Face config.json nor a DeepSpeed 'latest' file")
    settings = read_json(path)
    with reading(path):
        if settings.get("model_type") not in CONFIG_MAPPING:
            raise ValueError(f"transformers has no model of type {settings.get('model_type')!r}")
        checkpoint = Checkpoint(folder, AutoConfig.from_pretrained(folder, trust_remote_code=False), {})
    forget_remote_code(checkpoint.config)
    for key in pointer_key(settings), pointer_key({}):
        vars(checkpoint.config).pop(key, None)
    if (weights := weights_file(folder, settings, variant)) is None:
        raise FileNotFoundError(f"{folder} has no weights, such as {index_name(settings, variant)}")
    checkpoint.tensors = {key: tensor for shard in shards_of(weights) for key, tensor in read_tensors(shard).items()}
    with reading(folder):
        dequantise(checkpoint)
        restore_upcycled(checkpoint)
    return checkpoint


def infix_of(variant: str | None) -> str:
    """What a variant adds to a file's name, in front of the extension."""
    return f".{variant}" if variant else ""


def index_name(settings: dict[str, Any], variant: str | None = None) -> str:
    """A model that is saved with its code has an index of its own name, and for others a copy under the usual one."""
    stem = "smartmoe" if settings.get("upcycled") else "model"
    return f"{stem}.safetensors.index{infix_of(variant)}.json"


def pointer_key(settings: dict[str, Any]) -> str:
    """The entry by which a config may name the file of its weights."""
    return "smartmoe_weights" if settings.get("upcycled") else "transformers_weights"


def weights_file(folder: Path, settings: dict[str, Any], variant: str | None) -> Path | None:
    """The file, or the index of the shards, that holds the weights for a config with these `settings`."""
    infix, names = infix_of(variant), [index_name(settings, variant)]
    if not variant and (named := settings.get(pointer_key(settings))):
        names = [Path(str(named)).name]
    elif settings.get("upcycled"):  # the usual names, if plain transformers has saved it again
        names += [f"model{infix}.safetensors", index_name({}, variant)]
    else:
        names = [
            f"model{infix}.safetensors",
            *names,
            f"pytorch_model{infix}.bin",
            f"pytorch_model.bin.index{infix}.json",
        ]
    return next((folder / name for name in names if (folder / name).exists()), None)


def shards_of(path: Path) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    index = read_json(path)
    with reading(path):
        version = index.get("metadata", {}).get("smartmoe_format", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise ValueError(f"it is in format {version!r}, and this smartmoe reads format {FORMAT_VERSION}")
        return sorted({path.parent / name for name in index["weight_map"].values()})
