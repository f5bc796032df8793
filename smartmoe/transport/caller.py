"""Who is using a group: an ordinary thread, or a micro-batch that takes turns with others (`dispatch/turns.py`)."""

import threading
from typing import Any


class Caller:
    """An ordinary thread, which has nobody to take turns with."""

    takes_turns = False

    @property
    def thread(self) -> int:
        """The thread of the program on whose behalf it runs."""
        return threading.get_ident()

    def before_step(self, group: Any) -> None:
        """It is about to begin a handshake or a backward in `group`. No transfer is harmed if this raises."""

    def hand_over(self) -> None:
        """Let the others run, since it would now wait for the wire."""


class ThisThread(threading.local):
    caller = Caller()


THIS_THREAD = ThisThread()
