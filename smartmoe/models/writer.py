"""Write a model as one safetensors folder, a shard at a time."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from smartmoe.models.folders import FORMAT_VERSION, INDEX, OWN_INDEX, is_upcycled

OUR_FILES = re.compile(r"(model|smartmoe)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

plain_save: Any = PreTrainedModel.save_pretrained  # before `adapt_transformers` wraps it


class Writer:
    """Collects shards in a hidden folder, so that a failed save leaves an earlier one as it was."""

    def __init__(self, model: PreTrainedModel, staging: Path) -> None:
        self.model, self.staging = model, staging
        self.shards: list[Path] = []

    def add_rest(self, state: dict[str, Tensor], max_shard_size: int | str = "5GB") -> None:
        """The weights that are not spread, and the configs."""
        plain_save(self.model, self.staging, state_dict=state, max_shard_size=max_shard_size)
        (self.staging / INDEX).unlink(missing_ok=True)
        for path in sorted(self.staging.glob("*.safetensors")):
            self.shards.append(path.rename(self.next_shard()))

    def add(self, state: dict[str, Tensor]) -> None:
        state = {key: tensor.contiguous() for key, tensor in revert_weight_conversion(self.model, state).items()}
        save_file(state, self.next_shard(), {"format": "pt"})
        self.shards.append(self.next_shard())

    def next_shard(self) -> Path:
        return self.staging / f"{len(self.shards)}.shard"

    def publish(self, folder: Path) -> None:
        index_name = OWN_INDEX if is_upcycled(self.model.config) else INDEX
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(self.shards, 1):
            name = f"{index_name.split('.')[0]}-{number:05}-of-{len(self.shards):05}.safetensors"
            with safe_open(shard.rename(self.staging / name), "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), name)
        size = sum(path.stat().st_size for path in self.staging.glob("*.safetensors"))
        index = {"metadata": {"smartmoe_format": FORMAT_VERSION, "total_size": size}, "weight_map": weight_map}
        (self.staging / index_name).write_text(json.dumps(index, indent=2, sort_keys=True))
        # Without an index the folder does not open, so old and new shards are never read as one model.
        earlier = sorted(path for path in folder.iterdir() if OUR_FILES.fullmatch(path.name))
        for path in (path for path in earlier if path.suffix == ".json"):
            path.unlink()
        new = sorted(self.staging.iterdir(), key=lambda path: path.name == index_name)
        for path in new:
            path.replace(folder / path.name)
        for name in {path.name for path in earlier} - {path.name for path in new}:
            (folder / name).unlink(missing_ok=True)


@contextmanager
def writing(model: PreTrainedModel, folder: Path) -> Iterator[Writer]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        yield (writer := Writer(model, Path(staging)))
        writer.publish(folder)


def untied(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the tied copies now: gathered from FSDP2's shards, they would no longer share memory."""
    tensors = model.state_dict(keep_vars=True)
    copies = {copy for copy, source in model.all_tied_weights_keys.items() if tensors.get(copy) is tensors.get(source)}
    return {key: tensor for key, tensor in state.items() if key not in copies}
