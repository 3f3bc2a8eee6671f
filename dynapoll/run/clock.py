"""Defines the clock that times a poller's intervals, backoffs and retries.

A poller uses ``SystemClock`` unless it is given ``clock=``. Tests pass
``dynapoll.testing.ManualClock``, so that they can move time forward without waiting.
"""

import threading
from typing import Protocol

from dynapoll._util.monotonic import real_monotonic


class Clock(Protocol):
    """What a poller needs from the object given as ``clock=``."""

    def now(self) -> float:
        """Returns the seconds since some fixed moment. The value never decreases."""

    def wait_until(self, event: threading.Event, deadline: float | None) -> None:
        """Blocks until ``event`` is set or ``now()`` reaches ``deadline``.

        The poller sets ``event`` whenever it has something to act on, such as a reply or a stop. So
        a stop is prompt only if this returns as soon as the event is set. A deadline of ``None``
        means no limit. Returning early is harmless, because the poller checks the time again.
        """

    def watch(self, thread: threading.Thread) -> None:
        """Registers a polling thread that has just started and will wait on this clock.

        This is called once for each start of polling, with the thread that schedules the work. The
        threads that make requests, and worker threads, are never passed here. A manual clock uses
        this to let the thread finish its work before time moves on.
        """


class SystemClock:
    """The default clock. It follows real time, even under ``freezegun.freeze_time``."""

    def now(self) -> float:
        """Returns the system's monotonic time, in seconds."""
        return real_monotonic()

    def wait_until(self, event: threading.Event, deadline: float | None) -> None:
        """Blocks until ``event`` is set or ``deadline`` comes. ``None`` means no deadline."""
        event.wait(None if deadline is None else min(deadline - self.now(), threading.TIMEOUT_MAX))

    def watch(self, thread: threading.Thread) -> None:
        """Does nothing, because real time passes whatever the thread is doing."""
