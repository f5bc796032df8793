"""The first rank's part in loading and saving a model."""

import sys
import time

import torch.distributed as dist

from smartmoe.groups import rank_and_size

SPEAK_UP_SECONDS, GIVE_UP_SECONDS = 5, 60


def is_first_rank() -> bool:
    return rank_and_size()[0] == 0


def roll_call(name: str, advice: str) -> None:
    """Make sure that the first rank has not come alone. A collective would wait, without a word, for its long timeout.

    The other ranks only sign in: they often have to wait for the first, which has more to do.
    """
    rank, ranks = rank_and_size()
    assert dist.group.WORLD is not None
    store, key = dist.group.WORLD.get_group_store(), f"smartmoe/{name}"
    if rank:
        store.add(key, 1)
        return
    start, spoken = time.monotonic(), False
    while (present := 1 + store.add(key, 0)) < ranks:
        waited = time.monotonic() - start
        news = f"after {waited:.0f} s, only {present} of {ranks} ranks have called {name}. {advice}."
        if waited > GIVE_UP_SECONDS:
            raise TimeoutError(news)
        if waited > SPEAK_UP_SECONDS and not spoken:
            spoken = True
            print(f"smartmoe: {news} Still waiting.", file=sys.stderr, flush=True)
        time.sleep(0.01)
    store.add(key, 1 - ranks)
