"""The speed of the links between the ranks, which they measure together."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from smartmoe.transport.interface import Transport
from smartmoe.transport.nodes import Nodes

LONG_ENOUGH = 0.02  # seconds; a transfer this long shows the bandwidth, past any burst that the link allows


@dataclass(frozen=True)
class Link:
    """Bytes per second that a rank sends while all ranks send, to other nodes and inside its own."""

    latency: float
    bandwidth: float
    near_bandwidth: float


def fastest(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def measure_link(
    transport: Transport, nodes: Nodes, rank: int, device: torch.device, gather: Callable[..., np.ndarray]
) -> Link:
    """`gather(values, dtype)` returns all ranks' values."""
    others = np.arange(len(nodes.of_rank)) != rank
    near = (nodes.of_rank == nodes.of_rank[rank]) & nodes.hierarchical

    def seconds(to: np.ndarray, size: int, lane: int, repeats: int) -> float:
        """The slowest rank's time for about `size` bytes from each rank, shared among those that it sends `to`."""
        each = max(1, size // max(1, int(gather([to.sum()]).max())) // 8)
        counts = to.astype(int).tolist()
        outgoing = torch.zeros(sum(counts), each, dtype=torch.int64, device=device)

        def exchange() -> None:
            transfer = transport.prepare(torch.empty_like(outgoing), counts, counts, lane)
            transfer.start(outgoing)
            transfer.wait()

        # The slowest rank of each repeat, since one that comes late finds its rows waiting.
        times = [fastest(exchange, device, 1) for _ in range(repeats)]
        return float(gather(times, torch.float64).max(0).min())

    def bandwidth(to: np.ndarray, lane: int) -> float:
        size, largest = 1 << 16, 1 << (22 if device.type == "cpu" else 26)
        before, taken = seconds(to, size // 4, lane, 3), seconds(to, size, lane, 3)
        while taken < LONG_ENOUGH and size < largest:
            size *= 4
            before, taken = taken, seconds(to, size, lane, 3)
        return 0.75 * size / max(taken - before, taken / 2)

    latency, far = seconds(others, 8, 0, 9), bandwidth(others & ~near, 0)
    return Link(latency, far, bandwidth(others & near, 1) if nodes.hierarchical else far)
