"""Better placements, found by swapping experts. Pure functions: ranks with the same statistics find the same ones."""

from collections.abc import Callable

import numpy as np

from smartmoe.planner.placement import Placement
from smartmoe.transport.nodes import Nodes

EVEN_ENOUGH = 1.02  # the busiest rank's load over the mean


def swap_while_it_helps(holder: np.ndarray, gains: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """`holder` has each expert's rank, and `gains(holder)[i, j]` is the gain from swapping experts i and j."""
    holder = holder.copy()
    for _ in range(2 * len(holder)):
        table = gains(holder)
        i, j = np.unravel_index(table.argmax(), table.shape)
        if table[i, j] <= 0:
            break
        holder[[i, j]] = holder[[j, i]]
    return holder


def closeness_gains(together: np.ndarray, site: np.ndarray) -> np.ndarray:
    """How many more pairs of one token's choices would share a site, which is a node or a rank.

    `together [E, E]` counts the tokens that chose both of two experts.
    """
    pull = (together @ (site[:, None] == np.arange(site.max() + 1)))[:, site]  # of expert i towards j's site
    moving = pull - pull.diagonal()[:, None]
    return (moving + moving.T - 2 * together) * (site[:, None] != site)


def evenness_gains(load: np.ndarray, holder: np.ndarray, ranks: int) -> np.ndarray:
    """How much the sum of the ranks' squared loads would fall."""
    totals = np.bincount(holder, load, ranks)
    if totals.max() <= EVEN_ENOUGH * totals.mean():
        return np.zeros((1, 1))
    moved = load[:, None] - load
    return moved * (totals[holder, None] - totals[holder] - moved)


def proposals(placement: Placement, nodes: Nodes, load: np.ndarray, together: np.ndarray) -> list[Placement]:
    """One that evens the `load [E]` with few moves, and one that first gathers experts that are chosen `together`."""
    ranks, together = placement.world_size, together - np.diag(together.diagonal())
    site = nodes.of_rank if nodes.hierarchical else np.arange(ranks)

    def evenness_for_closeness_lost(holder: np.ndarray) -> np.ndarray:
        return evenness_gains(load, holder, ranks) / (1 + np.maximum(0, -closeness_gains(together, site[holder])))

    even = swap_while_it_helps(placement.holder, lambda holder: evenness_gains(load, holder, ranks))
    close = swap_while_it_helps(placement.holder, lambda holder: closeness_gains(together, site[holder]))
    return [moved_to(placement, holder) for holder in (even, swap_while_it_helps(close, evenness_for_closeness_lost))]


def moved_to(placement: Placement, holder: np.ndarray) -> Placement:
    """Experts that stay keep their local index, and those that arrive take the places of those that leave."""
    order = placement.order.copy()
    moving = np.flatnonzero(holder != placement.holder)
    order[(holder != placement.holder)[order]] = moving[np.argsort(holder[moving], kind="stable")]
    return Placement(order.tolist(), placement.world_size)
