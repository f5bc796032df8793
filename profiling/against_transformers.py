"""Race a few layers shaped like granite-3.1-1b-a400m against transformers, alone or with its own expert parallelism.

The contender "smartmoe" is `smartmoe.from_pretrained`. A plug-in is their mode with `ep_implementation="smartmoe"`.
Contenders take turns in the same processes, on the same weights and tokens. See docs/models.md for the commands.
"""

import argparse
import statistics
import subprocess
import tempfile
import time

import slow_link
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM, GraniteMoeConfig
from transformers.distributed import DistributedConfig
from transformers.utils import logging

import smartmoe
from smartmoe.groups import rank_and_size
from smartmoe.launch import launched
from smartmoe.models.generation import same_tokens
from smartmoe.routed import routed_layers

GRANITE = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
GRANITE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
MODES = ["all-to-all", "plug-in", "all-reduce", "plug-in-joined"]
JOINED = {"all-reduce", "plug-in-joined"}  # every rank gets the batches of all
PLUG_INS = {"plug-in": "all-to-all", "plug-in-joined": "all-reduce"}  # and the modes in which they replace the dispatch
WORDS_PER_LAYER = 2048  # the real model has 24 layers and 49,155 words: the head keeps its share of the work
TRAINING_BATCH, PROMPT_LENGTH, NEW_TOKENS = (4, 512), 16, 32


def contenders(folder, device, modes):
    _, ranks = rank_and_size()

    def theirs(**parallel):
        options = {"distributed_config": DistributedConfig(ep_size=ranks, **parallel)} if parallel else {}
        return AutoModelForCausalLM.from_pretrained(folder, **options)

    ours = smartmoe.from_pretrained(folder, device=device)
    if ranks == 1:
        return {"smartmoe": ours, "transformers": theirs().to(device)}
    whole = dict.fromkeys(ours.fsdp_plan, "keep_full_weight")
    parallel = {
        "all-to-all": {"fsdp_size": ranks, "fsdp_plan": whole, "ep_implementation": "all_to_all"},
        "all-reduce": {"tp_size": ranks, "tp_plan": {}, "ep_implementation": "all_reduce"},
    }
    parallel |= {name: parallel[mode] | {"ep_implementation": "smartmoe"} for name, mode in PLUG_INS.items()}
    return {"smartmoe": ours} | {mode: theirs(**parallel[mode]) for mode in modes}


def share(name, batches):
    return batches.flatten(0, 1) if name in JOINED else batches[rank_and_size()[0]]


def training(name, model, batches):
    trained = smartmoe.DistributedGroupedDataParallel(model) if name == "smartmoe" else model
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.0), share(name, batches)

    def step():
        model.train()
        trained(ids, labels=ids, use_cache=False).loss.backward()
        if name == "smartmoe":
            trained.allreduce_params()
        optimizer.step()
        optimizer.zero_grad()

    return step


def generating(model, ids):
    def step():
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.eval().generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return step


def seconds(step, device):
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    taken = torch.tensor(time.perf_counter() - start, device=device)
    if dist.is_initialized():
        dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.item()


def measure(step, device):
    before = slow_link.bytes_sent() or 0
    return seconds(step, device), (slow_link.bytes_sent() or 0) - before


def slow_the_link(model, tokens, train, device):
    """Until sending `tokens` a rank to the other rank and back takes as long as one layer's experts. In Mbit/s."""
    experts, slots = next(routed_layers(model))[1], tokens * GRANITE["num_experts_per_tok"]
    stacks = experts.gate_up_proj, experts.down_proj
    counts = torch.arange(slots).remainder(len(stacks[0])).bincount(minlength=len(stacks[0]))
    rows = torch.randn(slots, GRANITE["hidden_size"], dtype=model.dtype, requires_grad=train)
    weights = [[w.detach().requires_grad_(train) for w in stack] for stack in stacks]

    def arithmetic():
        for part, first, second in zip(rows.split(counts.tolist()), *weights):
            gate, up = F.linear(part, first).chunk(2, -1)
            y = F.linear(F.silu(gate) * up, second)
            if train:
                torch.autograd.grad(y, (part, first, second), part)

    rate = rows[:tokens].nbytes * 8 * (4 if train else 2) / min(seconds(arithmetic, device) for _ in range(3))
    subprocess.run(slow_link.shaping(str(int(rate)), "128kb" if train else "4kb"), check=True)
    return rate / 1e6


def main(args, device, folder):
    torch.manual_seed(0)
    words, (rank, ranks) = WORDS_PER_LAYER * args.layers, rank_and_size()
    config = GraniteMoeConfig(**GRANITE, num_hidden_layers=args.layers, vocab_size=words)
    config.save_pretrained(folder)  # the ranks may be on different hosts, so each writes its own copy
    save_model(AutoModelForCausalLM.from_config(config, dtype=args.dtype), f"{folder}/model.safetensors")
    models = contenders(folder, device, args.modes)

    def race(title, steps, tokens, train=False):
        if args.slow:
            title += f" at {slow_the_link(models['smartmoe'], tokens, train, device):.0f} Mbit/s"
        rounds = args.rounds * (1 if train else 3)
        turns = [{name: measure(step, device) for name, step in steps.items()} for _ in range(1 + rounds)]
        medians = {name: [*map(statistics.median, zip(*(turn[name] for turn in turns[1:])))] for name in steps}
        if rank == 0:
            print(title)
            for name, (taken, sent) in medians.items():
                ratio = taken / medians["smartmoe"][0]
                print(f"  {name:14} {taken:7.3f} s  {ratio:.2f}x  {sent / 1e6:7.2f} MB sent", flush=True)
            for name, mode in PLUG_INS.items():
                if {name, mode} <= medians.keys():
                    print(f"  {mode} takes {medians[mode][0] / medians[name][0]:.2f} times as long as {name}")

    if "generate" in args.jobs:
        for count in args.prompts:
            prompts = torch.randint(words, (ranks, count, PROMPT_LENGTH)).to(device)
            steps = {name: generating(model, share(name, prompts)) for name, model in models.items()}
            race(f"{NEW_TOKENS} tokens for {count} prompts a rank", steps, count)
        if ranks > 1:
            steps = {name: generating(models[name], prompts[0, :1]) for name in models if name in {"smartmoe", *JOINED}}
            with same_tokens(models["smartmoe"]):
                race(f"{NEW_TOKENS} tokens for one prompt in all", steps, 1)
    if "train" in args.jobs:
        batches = torch.randint(words, (ranks, *TRAINING_BATCH)).to(device)
        steps = {name: training(name, model, batches) for name, model in models.items()}
        race("a training step", steps, batches[0].numel(), train=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=["train", "generate"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="of transformers, on several ranks")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 8], help="for each rank, when generating")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slow", action="store_true", help="under slow_link.py: match the link to the experts")
    logging.disable_progress_bar()
    with launched() as device, tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), device, folder)
