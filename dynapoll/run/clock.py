"""Defines the clock that times a run's intervals, backoffs and retries."""

from dynapoll._util.monotonic import real_monotonic
from dynapoll.run.sync import Waker


class Clock:
    """Follows real time, even under freezegun. Tests pass the subclass ``ManualClock``."""

    def now(self) -> float:
        return real_monotonic()

    def sleep(self, waker: Waker, until: float, patience: float) -> None:
        """Sleeps on ``waker`` to the time ``until``, but for at most ``patience`` real seconds."""
        waker.sleep(min(until - real_monotonic(), patience))

    def watch(self, waker: Waker) -> None:
        """Is told of each run that begins."""
