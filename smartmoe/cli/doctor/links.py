"""The links between the ranks, through the transport that the layers use."""

import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

from smartmoe.cli.doctor.finding import Finding, Level
from smartmoe.transport.group import ExpertGroup

WORDS = {"cpu": 1 << 17, "cuda": 1 << 22}  # of 8 bytes, in each message
REPEATS = 3  # the first may have to connect
ODDLY_SLOW = 4  # times the median of the pairs of its kind


def _default_group(device: torch.device) -> ExpertGroup:
    assert dist.group.WORLD is not None
    return ExpertGroup.of(dist.group.WORLD, device)


def _message(sender: int, receiver: int, ep_group: ExpertGroup) -> torch.Tensor:
    """Words that differ with their place, sender and receiver."""
    words = WORDS[ep_group.device.type]
    return (torch.arange(words, device=ep_group.device) + (sender * ep_group.size + receiver) * words)[None]


def _shift(ep_group: ExpertGroup, step: int) -> tuple[float, bool]:
    """Every rank sends to the one `step` places on. Returns the time, and whether the right words came."""
    source, target = (ep_group.rank - step) % ep_group.size, (ep_group.rank + step) % ep_group.size
    outgoing, expected = _message(ep_group.rank, target, ep_group), _message(source, ep_group.rank, ep_group)
    receives, sends = ([int(rank == peer) for rank in range(ep_group.size)] for peer in (source, target))
    times, intact = [], True
    for _ in range(REPEATS):
        with ep_group.abort_on_error(f"the check of the link from rank {source}"):
            incoming = torch.zeros_like(expected)
            ep_group.gather([0])  # start together
            start = time.perf_counter()
            transfer = ep_group.prepare("check", incoming, receives, sends)
            transfer.start(outgoing)
            intact &= torch.equal(transfer.wait(), expected)  # which waits for a GPU too
            times.append(time.perf_counter() - start)
    return min(times), intact


def pairs(device: torch.device) -> Iterator[Finding]:
    ep_group = _default_group(device)
    seconds, broken = [0.0] * ep_group.size, []
    for step in range(1, ep_group.size):
        source = (ep_group.rank - step) % ep_group.size
        seconds[source], intact = _shift(ep_group, step)
        broken += [] if intact else [source]
    rates = WORDS[device.type] * 8 / np.maximum(ep_group.gather(seconds, torch.float64), 1e-9)
    for source in broken:
        yield Finding("pairs", f"rows from rank {source} arrive damaged", Level.FAULT)
    if not broken:
        yield Finding("pairs", f"rows from every other rank arrive intact, on the {ep_group.transport.name} transport")
    yield from odd_pairs(rates, ep_group.nodes.of_rank)


def odd_pairs(rates: np.ndarray, nodes: np.ndarray) -> Iterator[Finding]:
    """`rates[receiver, sender]` is in bytes per second. Pairs inside a node are compared only with each other."""
    near, others = nodes[:, None] == nodes, ~np.eye(len(nodes), dtype=bool)
    for kind, chosen in ("inside a node", near & others), ("between nodes", ~near):
        if chosen.any():
            median = np.median(rates[chosen])
            receiver, sender = np.unravel_index(np.where(chosen, rates, np.inf).argmin(), rates.shape)
            slowest = rates[receiver, sender]
            text = f"{_rate(median)} {kind}; the slowest is rank {sender} to rank {receiver}, at {_rate(slowest)}"
            yield Finding("pairs", text, Level.WARNING if slowest * ODDLY_SLOW < median else Level.OK)


def link(device: torch.device) -> Iterator[Finding]:
    ep_group = _default_group(device)
    measured = ep_group.link
    near = f" between nodes, {_rate(measured.near_bandwidth)} inside one" if ep_group.nodes.hierarchical else ""
    text = f"{measured.latency * 1e6:.0f} us of latency; while all send, each rank gets {_rate(measured.bandwidth)}"
    yield Finding("link", text + near)


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s"
