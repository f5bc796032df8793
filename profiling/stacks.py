"""Time a fine-tuning step through each training library, beside transformers' own expert parallelism on the same ranks.

    torchrun --nproc-per-node 2 profiling/stacks.py

A step is the time from one AdamW update to the next, with clipping and the library's own work. The result is a table.
"""

import argparse
import ctypes
import gc
import re
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import lightning
import torch
import torch.distributed as dist
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset, disable_progress_bars
from lightning.pytorch.strategies import DDPStrategy
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GraniteMoeConfig, PreTrainedTokenizerFast, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.utils import logging

import smartmoe
from smartmoe.launch import launched
from smartmoe.sharded import is_sharded

BATCH, WORDS, RATE = 2, 4096, 1e-5  # sequences for each rank and step; the vocabulary; the learning rate


class Size(NamedTuple):
    width: int
    experts: int
    top_k: int
    length: int  # of a sequence
    steps: int  # that are timed, after one that is not


SIZES = {"small": Size(128, 8, 2, 64, 15), "large": Size(1024, 32, 8, 256, 2)}  # two of granite-3.1-1b-a400m's layers
WARM_UP = Size(128, 8, 2, 8, 1)  # a library's first run would also count the memory of what it imports


def write_model(size, folder):
    torch.manual_seed(0)
    config = GraniteMoeConfig(
        architectures=["GraniteMoeForCausalLM"],
        vocab_size=WORDS,
        num_hidden_layers=2,
        hidden_size=size.width,
        intermediate_size=size.width // 2,
        num_attention_heads=size.width // 64,
        num_key_value_heads=size.width // 128,
        num_local_experts=size.experts,
        num_experts_per_tok=size.top_k,
        tie_word_embeddings=True,
    )
    config.save_pretrained(folder)  # the ranks may be on different hosts, so each writes its own copy
    save_model(AutoModelForCausalLM.from_config(config), f"{folder}/model.safetensors")


def spread_by_transformers(folder):
    """Its dense weights stay whole between forward and backward, which is the faster way."""
    with torch.device("meta"):
        plan = AutoModelForCausalLM.from_config(GraniteMoeConfig.from_pretrained(folder)).fsdp_plan
    ranks, whole = dist.get_world_size(), dict.fromkeys(plan, "keep_full_weight")
    parallel = DistributedConfig(ep_size=ranks, fsdp_size=ranks, fsdp_plan=whole)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=parallel)


def is_wrapped(model):
    """Transformers' model reduces its own gradients, so DDP must leave it alone."""
    return any(map(is_sharded, model.parameters()))


def clip(model):
    """Torch's function cannot mix the two device meshes of transformers' model."""
    if not is_wrapped(model):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    meshes = {}
    for parameter in model.parameters():
        meshes.setdefault(parameter.device_mesh, []).append(parameter)
    norms = [torch.nn.utils.get_total_norm([p.grad for p in part]).full_tensor() for part in meshes.values()]
    for part in meshes.values():
        torch.nn.utils.clip_grads_with_norm_(part, 1.0, torch.stack(norms).norm())


def tokenizer():
    words = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def arguments(kind, folder, batch=BATCH):
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    plain = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "gradient_checkpointing": False}
    return kind(folder, num_train_epochs=1, per_device_train_batch_size=batch, learning_rate=RATE, **quiet, **plain)


def with_trainer(load, folder, rows):
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(load(folder), arguments(TrainingArguments, folder), train_dataset=dataset).train()


def with_sft(load, folder, rows):
    dataset, args = Dataset.from_dict({"input_ids": rows.tolist()}), arguments(trl.SFTConfig, folder)
    trl.SFTTrainer(load(folder), args, train_dataset=dataset, processing_class=tokenizer()).train()


def with_dpo(load, folder, rows):
    """A pair counts as two sequences."""
    texts = ["".join(f" {word}" for word in row[2:]) for row in rows.tolist()]
    dataset = Dataset.from_list([{"prompt": "2", "chosen": a, "rejected": b} for a, b in zip(texts[::2], texts[1::2])])
    args = arguments(trl.DPOConfig, folder, BATCH // 2)
    trl.DPOTrainer(load(folder), load(folder), args, train_dataset=dataset, processing_class=tokenizer()).train()


def with_accelerate(load, folder, rows):
    accelerator, model = Accelerator(cpu=not torch.cuda.is_available()), load(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    optimizer, loader = accelerator.prepare(optimizer, DataLoader(rows, BATCH))
    model = model if is_wrapped(model) else accelerator.prepare(model)
    for ids in loader:
        accelerator.backward(model(ids, labels=ids, use_cache=False).loss)
        clip(model)
        optimizer.step()
        optimizer.zero_grad()


class FineTuning(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, ids):
        return self.model(ids, labels=ids, use_cache=False).loss

    def configure_gradient_clipping(self, *_, **__):
        clip(self.model)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE, fused=True)


class WithoutWrapper(DDPStrategy):
    def configure_ddp(self):
        pass

    def model_to_device(self):
        pass

    def teardown(self):
        pass


def with_lightning(load, folder, rows):
    module, quiet = FineTuning(load(folder)), {"enable_progress_bar": False, "enable_model_summary": False}
    strategy = WithoutWrapper() if is_wrapped(module) else DDPStrategy()
    options = {"devices": dist.get_world_size(), "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    lightning.Trainer(strategy=strategy, **options, **quiet).fit(module, DataLoader(rows, BATCH))


STACKS = {
    "Trainer": with_trainer,
    "SFTTrainer": with_sft,
    "DPOTrainer": with_dpo,
    "accelerate": with_accelerate,
    "Lightning": with_lightning,
}


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def keep_freed_memory():
    """As a GPU's allocator does. Otherwise the page faults of a small step depend on which run came before."""
    trim_threshold, mmap_threshold = -1, -3  # glibc's numbers for these settings
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def reset_peak(device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Linux's way to reset the peak


def measure(job, load, folder, rows, device):
    """The median step in seconds, and the most bytes in use beyond those from before loading, on the worst rank."""
    updates = []

    def note(*_):
        if device.type == "cuda":
            torch.cuda.synchronize()
        updates.append(time.perf_counter())

    reset_peak(device)
    before = peak_bytes(device)
    with register_optimizer_step_post_hook(note), redirect_stdout(sys.stderr):
        job(load, folder, rows)
    AcceleratorState._reset_state(reset_partial_state=True)
    step = statistics.median(end - start for start, end in pairwise(updates))
    dist.all_reduce(result := torch.tensor([step, peak_bytes(device) - before], device=device), dist.ReduceOp.MAX)
    return result.tolist()


def main(args, device):
    lines = ["| Library | Size | smartmoe | Transformers' expert parallelism | Times as fast |", "|---" * 5 + "|"]
    for name in "warm-up", *args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_model(size := SIZES.get(name, WARM_UP), folder)
            rows = torch.randint(2, WORDS, ((1 + size.steps) * BATCH * dist.get_world_size(), size.length))
            for stack in args.stacks:
                loaders = smartmoe.from_pretrained, spread_by_transformers
                ours, theirs = (measure(STACKS[stack], load, folder, rows, device) for load in loaders)
                cells = (f"{1e3 * seconds:,.0f} ms, {peak / 1e6:,.0f} MB" for seconds, peak in (ours, theirs))
                if name in SIZES:
                    lines.append(f"| {stack} | {name} | {' | '.join(cells)} | {theirs[0] / ours[0]:.2f} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    logging.disable_progress_bar()
    disable_progress_bars()
    keep_freed_memory()
    gc.freeze()  # the imports' objects would make each of the libraries' collections slow
    with launched() as device:
        main(parser.parse_args(), device)
    gc.unfreeze()
