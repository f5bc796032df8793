import gc
import os
from contextlib import suppress

# With fewer cores than threads, gloo's network thread pre-empts the one whose lock it then spins for. Under this
# policy, which every rank inherits, a thread that wakes waits its turn. That takes a third off the tests on ranks.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all that the tests have imported


def pytest_sessionfinish():
    gc.unfreeze()  # Triton would report what is frozen as leaked
