"""Runs a server in the foreground until Ctrl-C or SIGTERM."""

import contextlib
import signal
from collections.abc import Callable

from dynapoll._util.interrupts import handling
from dynapoll.commands import exits


def serve_until_signalled(serve: Callable[[], None]) -> int:
    """Calls ``serve``, interrupts it at the first signal, and returns the exit status.

    The status is 130 after Ctrl-C. It is 0 after SIGTERM, which is how a server is meant to be
    stopped.
    """
    caught: list[int] = []

    def interrupt(number: int) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), handling(interrupt):
        serve()
    return exits.INTERRUPTED if signal.SIGINT in caught else exits.OK
