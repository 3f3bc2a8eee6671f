"""Runs a server in the foreground until Ctrl-C or SIGTERM."""

import contextlib
import signal
from collections.abc import Callable

from dynapoll._util.interrupts import handling
from dynapoll.commands import exits


def serve_until_signalled(serve: Callable[[], None]) -> int:
    """Returns the exit status: 130 after Ctrl-C, and 0 after SIGTERM, a server's proper stop."""
    caught: list[int] = []

    def interrupt(number: int) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), handling(interrupt):
        serve()
    return exits.INTERRUPTED if signal.SIGINT in caught else exits.OK
