"""Find a model's tokenizer, and make sure that it is this model's."""

import math
import os
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer, GPT2Tokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from smartmoe.models import megatron
from smartmoe.models.files import read_json, reading
from smartmoe.models.folders import CONFIG, find_folder

TRANSFORMERS_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.txt")


class NoTokenizer(FileNotFoundError):
    pass


def load_tokenizer(
    name_or_folder: str | os.PathLike[str],
    vocab_file: str | os.PathLike[str] | None = None,
    merge_file: str | os.PathLike[str] | None = None,
) -> PreTrainedTokenizerBase:
    """The tokenizer beside a checkpoint, or the GPT-2 one that the two files describe."""
    folder = find_folder(name_or_folder, weights=False)
    if not (vocab_file or merge_file) and any((folder / name).exists() for name in TRANSFORMERS_FILES):
        with reading(folder):
            # Transformers picks the class by the model's type, and an upcycled model keeps the dense one's tokenizer.
            family = read_json(folder / CONFIG).get("upcycled_from") if (folder / CONFIG).exists() else None
            config = AutoConfig.for_model(family) if family else None
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    vocab = read_json(Path(vocab_file or beside(folder, "vocab.json", "--vocab-file")))
    path = Path(merge_file or beside(folder, "merges.txt", "--merge-file"))
    with reading(path):
        lines = path.read_text("utf-8-sig").splitlines()
        merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
        return GPT2Tokenizer(vocab=vocab, merges=merges)  # type: ignore[arg-type]


def beside(folder: Path, ending: str, option: str) -> Path:
    is_step = (folder / megatron.MAIN_FILE).exists()
    for place in (folder, folder.absolute().parent) if is_step else (folder,):
        found = [place / ending] if (place / ending).exists() else sorted(place.glob(f"*{ending}"))
        if len(found) > 1:
            raise ValueError(f"{place} has {' and '.join(path.name for path in found)}; choose one with {option}")
        if found:
            return found[0]
    raise NoTokenizer(f"{folder} has no tokenizer: found no {ending}; give one with {option}")


def check_size(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Embeddings are padded, so a tokenizer may be a little smaller. Megatron records by how much."""
    tokens, rows = len(tokenizer), config.get_text_config().vocab_size
    if exact := getattr(config, "tokenizer_size", None):
        fits, rows = tokens == exact, exact
    elif multiple := getattr(config, "vocab_multiple", None):
        fits = math.ceil(tokens / multiple) * multiple == rows
    else:
        fits = tokenizer.vocab_size <= rows <= tokens + max(128, rows // 10)
    if not fits:
        raise ValueError(
            f"the tokenizer has {tokens} tokens, but the model was made for {rows}; is it another model's?"
        )
