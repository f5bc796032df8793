"""Waits for other ranks by polling. Unlike a collective, such a wait can give up and leave the ranks in step.

It can also say how many ranks are missing. `transport/waiting.py` watches the collectives, which cannot.
"""

import time
from collections.abc import Callable

import torch.distributed as dist

from smartmoe.groups import timeout_of
from smartmoe.transport.waiting import speak_up

SPEAK_UP_SECONDS = 5


def wait_until(ready: Callable[[], object], seconds: float, news: Callable[[], str] | None = None) -> bool:
    """Return whether `ready()` came true within `seconds`. The `news` is printed once the wait has grown long."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if news and waited > SPEAK_UP_SECONDS and (text := news()):
            speak_up(text)
            news = None
        time.sleep(min(0.05, 1e-4 + waited / 10))
    return True


def roll_call(
    name: str, advice: str, group: dist.ProcessGroup | None = None, unless: Callable[[], bool] = lambda: False
) -> int:
    """Wait until all ranks of `group` have called `name`, or `unless()` holds. A timeout leaves them in step.

    Returns how often they have done so before.
    """
    group = group or dist.group.WORLD
    if group is None or (ranks := group.size()) == 1:
        return 0
    store, key = group.get_group_store(), f"smartmoe/roll call/{name}"
    earlier = (store.add(key, 1) - 1) // ranks * ranks

    def present() -> int:
        return store.add(key, 0) - earlier

    def news() -> str:
        return f"only {present()} of {ranks} ranks have called {name}. {advice}"

    if not wait_until(lambda: present() >= ranks or unless(), timeout_of(group).total_seconds(), news):
        error = TimeoutError(news())
        store.add(key, -1)
        raise error
    return earlier // ranks
