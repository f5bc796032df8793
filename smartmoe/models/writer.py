"""Write a model as one safetensors folder, a shard at a time, so that it opens as the old model or as the new one."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from smartmoe.checkpoint.folder import flush
from smartmoe.models.counterparts import Counterpart, as_counterpart
from smartmoe.models.files import read_json
from smartmoe.models.folders import CONFIG, FORMAT_VERSION, index_name, infix_of, pointer_key, shards_of, weights_file
from smartmoe.models.modeling_upcycled import REFUSAL
from smartmoe.models.remote_code import add_remote_code
from smartmoe.models.upcycle import UpcycledMLP

STAGING = ".saving-"

plain_save: Any = PreTrainedModel.save_pretrained  # before `adapt_transformers` wraps it


class Writer:
    """Collects shards in a hidden folder. The options are those of transformers' `save_pretrained`."""

    def __init__(
        self,
        model: PreTrainedModel,
        staging: Path,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        save_original_format: bool = True,
    ) -> None:
        self.model, self.staging, self.variant = model, staging, variant
        self.max_shard_size, self.is_upcycled = max_shard_size, bool(getattr(model.config, "upcycled", None))
        self.original_format = save_original_format and not self.is_upcycled  # transformers converts no remote code
        self.counterpart: Counterpart | None = None
        self.shards: list[Path] = []

    def add_rest(self, state: dict[str, Tensor]) -> None:
        """The weights that are not spread, and the configs."""
        options = {"max_shard_size": self.max_shard_size, "save_original_format": self.original_format}
        plain_save(self.model, self.staging, state_dict=state, **options)
        (self.staging / index_name({})).unlink(missing_ok=True)
        for path in sorted(self.staging.glob("*.safetensors")):
            self.shards.append(path.rename(self._next_shard()))
        if self.is_upcycled:
            settings = self._for_plain_transformers(read_json(self.staging / CONFIG))
            (self.staging / CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True))

    def _for_plain_transformers(self, settings: dict[str, Any]) -> dict[str, Any]:
        """An upcycled model's config, by which transformers builds the same model or else refuses the folder."""
        layers = [layer for layer in self.model.modules() if isinstance(layer, UpcycledMLP)]
        if not (hasattr(transformers, settings["architectures"][0]) and all(each.follows_recipe() for each in layers)):
            return settings | REFUSAL
        self.counterpart, theirs = as_counterpart(settings) or (None, None)
        return theirs or add_remote_code(settings, self.staging)

    def add(self, state: dict[str, Tensor]) -> None:
        state = revert_weight_conversion(self.model, state) if self.original_format else state
        state = dict(self.counterpart.saved(state)) if self.counterpart else state
        state = {key: tensor.contiguous() for key, tensor in state.items()}
        split = split_torch_state_dict_into_shards(state, max_shard_size=self.max_shard_size)
        for keys in split.filename_to_tensors.values():
            save_file({key: state[key] for key in keys}, self._next_shard(), {"format": "pt"})
            self.shards.append(self._next_shard())

    def _next_shard(self) -> Path:
        return self.staging / f"{len(self.shards)}.shard"

    def publish(self, folder: Path) -> None:
        """The config and the weights have to change at one stroke.

        So the new config first comes with an entry that names a temporary copy of the new index.
        """
        settings = read_json(self.staging / CONFIG)
        index = self.staging / index_name(settings, self.variant)
        self._write_index(index, folder)
        if settings.get("upcycled"):
            shutil.copy(index, self.staging / index_name({}, self.variant))
        for path in self.staging.iterdir():
            flush(path)
        for path in *self.shards, *self.staging.glob("*.py"):
            path.replace(folder / path.name)
        if (folder / CONFIG).exists() and not self.variant:  # variants share a config
            pending = f"{self.staging.name[1:]}.safetensors.index.json"
            self._put(index.read_text(), folder / pending)
            self._put(json.dumps(settings | {pointer_key(settings): pending}, indent=2), folder / CONFIG)
        for path in sorted(self.staging.iterdir(), key=lambda path: path.name == CONFIG):
            if path.name == CONFIG:  # a lone file of weights would be read in place of the index
                (folder / f"model{infix_of(self.variant)}.safetensors").unlink(missing_ok=True)
            path.replace(folder / path.name)
        flush(folder)

    def _write_index(self, index: Path, folder: Path) -> None:
        """Also names the shards, so that none takes the place of one of the old model's."""
        stem, total = index.name.split(".")[0] + infix_of(self.variant), len(self.shards)
        for attempt in count():
            tag = f"-{attempt}" if attempt else ""
            names = [f"{stem}{tag}-{number:05}-of-{total:05}.safetensors" for number in range(1, total + 1)]
            if not any((folder / name).exists() for name in names):
                break
        self.shards = [shard.rename(self.staging / name) for shard, name in zip(self.shards, names)]
        weight_map: dict[str, str] = {}
        for shard in self.shards:
            shutil.copymode(self.staging / CONFIG, shard)  # safetensors lets only the owner read
            with safe_open(shard, "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), shard.name)
        metadata = {"smartmoe_format": FORMAT_VERSION, "total_size": sum(path.stat().st_size for path in self.shards)}
        index.write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2, sort_keys=True))

    def _put(self, text: str, path: Path) -> None:
        (draft := self.staging / "draft").write_text(text)
        flush(draft)
        draft.replace(path)
        flush(path.parent)


@contextmanager
def writing(model: PreTrainedModel, folder: Path, variant: str | None = None, **options: Any) -> Iterator[Writer]:
    folder.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(folder, variant)
    try:
        yield (writer := Writer(model, Path(tempfile.mkdtemp(prefix=STAGING, dir=folder)), variant=variant, **options))
        writer.publish(folder)
    except SafetensorError as error:
        raise OSError(f"could not save to {folder}: {error}") from error
    finally:
        _remove_leftovers(folder, variant)


def is_vacant(folder: Path) -> bool:
    """Whether it is missing, or empty but for what a killed save has left."""
    if not folder.is_dir():
        return not folder.exists()
    return not any(folder.iterdir()) or (any(folder.glob(f"{STAGING}*")) and not (folder / CONFIG).exists())


def _remove_leftovers(folder: Path, variant: str | None) -> None:
    """Remove the files of unfinished and of replaced saves: those that opening the folder does not read."""
    for staging in folder.glob(f"{STAGING}*"):
        shutil.rmtree(staging, ignore_errors=True)
    infix = re.escape(infix_of(variant))
    weights = rf"(model|smartmoe){infix}((-\d+)?-\d{{5}}-of-\d{{5}})?\.safetensors"
    indices = rf"(model|smartmoe|{STAGING[1:]}\w+)\.safetensors\.index{infix}\.json"
    with suppress(OSError, ValueError):  # of a damaged folder it is unknown what is needed
        settings = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        path = weights_file(folder, settings, variant)
        if path is None and (folder / CONFIG).exists():
            return
        needed = {path, *shards_of(path)} if path else set()
        if REFUSAL.items() <= settings.items():
            needed.add(folder / index_name({}, variant))
        for other in set(folder.iterdir()) - needed:
            if re.fullmatch(f"{weights}|{indices}", other.name):
                other.unlink()


def untied(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the tied copies now: gathered from FSDP2's shards, they would no longer share memory."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    copies = {copy for copy, source in model.all_tied_weights_keys.items() if tensors.get(copy) is tensors.get(source)}
    return {key: tensor for key, tensor in state.items() if key not in copies}
