"""Runs a command's loop until its events end, or a signal stops it between two of them."""

from collections.abc import Callable

from dynapoll._util.interrupts import until_signalled
from dynapoll.run.source import E
from dynapoll.sinks.follower import Follower


def drain(events: Follower[E], handle: Callable[[E], object]) -> int | None:
    """Calls ``handle`` for each event, and returns the number of any signal that stopped that."""

    def work() -> None:
        with events:
            for event in events:
                handle(event)

    return until_signalled(work, events.stop)
