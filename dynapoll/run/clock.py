"""Defines the clock that times a run's intervals, backoffs and retries."""

from typing import Protocol

from dynapoll._util.monotonic import real_monotonic
from dynapoll.run.sync import Waker


class Clock(Protocol):
    """What ``clock=`` takes. Tests pass ``dynapoll.testing.ManualClock``."""

    def now(self) -> float:
        """Returns the seconds since some fixed moment. The value never decreases."""

    def sleep(self, waker: Waker, until: float, patience: float) -> None:
        """Sleeps on ``waker`` to the time ``until``, but for at most ``patience`` real seconds."""

    def watch(self, waker: Waker) -> None:
        """Is told of each new run's waker."""


class SystemClock:
    """The default clock. It follows real time, even under ``freezegun.freeze_time``."""

    def now(self) -> float:
        return real_monotonic()

    def sleep(self, waker: Waker, until: float, patience: float) -> None:
        waker.sleep(min(until - real_monotonic(), patience))

    def watch(self, waker: Waker) -> None:
        pass
