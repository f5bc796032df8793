"""Rewrite any checkpoint that we can load as one safetensors folder, one layer's experts at a time."""

from contextlib import suppress
from itertools import groupby
from pathlib import Path

import torch
from transformers.utils import logging

from smartmoe.models.folders import open_checkpoint
from smartmoe.models.opening import open_model
from smartmoe.models.tokenizer import NoTokenizer, check_size, load_tokenizer
from smartmoe.models.writer import is_vacant, untied, writing


def convert(
    source: str,
    folder: Path,
    dtype: torch.dtype | str | None = None,
    vocab_file: Path | None = None,
    merge_file: Path | None = None,
) -> None:
    if not is_vacant(folder):
        raise FileExistsError(f"{folder} exists already; give a new or an empty folder")
    checkpoint, tokenizer = open_checkpoint(source), None
    with suppress(*([] if vocab_file or merge_file else [NoTokenizer])):
        tokenizer = load_tokenizer(checkpoint.folder, vocab_file, merge_file)
        check_size(tokenizer, checkpoint.config)
    opened = open_model(checkpoint, dtype)
    model, weights, dtype = opened.model, opened.weights, opened.model.config.dtype
    replaced = {name for site in opened.sites for name in site.replaced()}
    with writing(model, folder) as writer:
        writer.add_rest({key: t for key, t in untied(model, model.state_dict()).items() if key not in replaced})
        modules = [list(names) for _, names in groupby(sorted(weights), lambda name: name.rpartition(".")[0])]
        for names in logging.tqdm(modules, "Writing experts", disable=not modules):
            writer.add({name: weights[name][...].to(dtype) for name in names})
        if tokenizer is not None:
            tokenizer.save_pretrained(writer.staging)
