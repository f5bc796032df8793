"""Time saving and loading a model with its Adam state, beside two ways that load only on the same ranks.

    torchrun --nproc-per-node=2 profiling/checkpoint_time.py FOLDER --experts 64 --width 256

Every save is flushed to the disk. Loads come from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

import smartmoe
from smartmoe.launch import launched
from smartmoe.parallel.groups import gathered


def save_plain(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    with open(f"{path}{dist.get_rank()}", "wb") as file:
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        file.flush()
        os.fsync(file.fileno())


def load_plain(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    for target, state in zip((model, optimizer), torch.load(f"{path}{dist.get_rank()}")):
        target.load_state_dict(state)


def by_rank(model: nn.Module, optimizer: Optimizer) -> dict[str, dict]:
    """Under the same keys, torch would take the ranks' experts for copies and keep only one."""
    return {str(dist.get_rank()): dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))}


def save_with_dcp(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    dcp.save(by_rank(model, optimizer), checkpoint_id=path)


def load_with_dcp(path: Path, model: nn.Module, optimizer: Optimizer) -> None:
    dcp.load(state := by_rank(model, optimizer), checkpoint_id=path)
    set_state_dict(model, optimizer, **state[str(dist.get_rank())])


WAYS = {
    "smartmoe": (smartmoe.save_checkpoint, smartmoe.load_checkpoint),
    "torch.distributed.checkpoint, keys by rank": (save_with_dcp, load_with_dcp),
    "torch.save, a file per rank": (save_plain, load_plain),
}


def seconds(action: Callable[..., object], *args: object) -> float:
    dist.barrier()
    start = time.perf_counter()
    action(*args)
    return max(gathered(time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the file system to measure; it is left as it was")
    for name, default in ("--layers", 2), ("--experts", 64), ("--width", 256), ("--rounds", 3):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    with launched() as device, tempfile.TemporaryDirectory(dir=args.folder) as own:
        if not dist.is_initialized():
            parser.error("launch this with torchrun")
        folder, ranks = Path(gathered(own)[0]), dist.get_world_size()
        sizes = args.experts // ranks, args.width, 4 * args.width
        model = nn.Sequential(*(smartmoe.FMoETransformerMLP(*sizes, world_size=ranks) for _ in range(args.layers)))
        optimizer = torch.optim.Adam(model.to(device).parameters(), fused=True)
        model(torch.randn(8, args.width, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        lines = [f"{3 * ranks * sum(p.nbytes for p in model.parameters()) / 2**20:.0f} MiB on {ranks} ranks"]
        for number, (name, actions) in enumerate(WAYS.items()):
            paths = [folder / f"{number}-{turn}-" for turn in range(args.rounds)]
            save, load = (statistics.median(seconds(do, path, model, optimizer) for path in paths) for do in actions)
            lines.append(f"{name:44} save {save * 1e3:7.0f} ms   load {load * 1e3:7.0f} ms")
        if dist.get_rank() == 0:
            print(*lines, sep="\n")


if __name__ == "__main__":
    main()
