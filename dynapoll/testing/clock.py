"""``ManualClock``, with which a test controls a poller's time instead of waiting for it."""

import math
import threading
import weakref

from dynapoll._util.monotonic import real_monotonic
from dynapoll.run.clock import Clock
from dynapoll.run.sync import Waker

# The real seconds that ``advance`` waits for a poller that is in a request or a callback. After
# that, time goes on without the poller, as it would during a real hang.
_PATIENCE = 5.0
# Allows for floating-point error, so that ten steps of 0.1 s reach a deadline at 1 s.
_ROUNDING = 1e-9


class ManualClock(Clock):
    """A clock that moves only when you call ``advance``. Pass it to a poller as ``clock=``.

    The poller's intervals, retries and time-outs then take no real time, so a test can cover a
    minute's outage in a moment. The clock starts at 0 and never goes back. Several pollers may
    share one.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._wakers: weakref.WeakSet[Waker] = weakref.WeakSet()
        # The runs that are asleep, each with the time at which it is due to wake.
        self._sleepers: dict[Waker, float] = {}
        # Guards the attributes above, and is notified when a run goes to sleep.
        self._changed = threading.Condition()

    def now(self) -> float:
        """Returns the seconds by which the clock has been advanced so far."""
        return self._now

    def advance(self, seconds: float) -> None:
        """Lets ``seconds`` pass, and runs each poll and retry that falls due in them, in order.

        It returns when the pollers are asleep again or have ended, so you can assert straight away.
        ``advance(0)`` waits for the first poll. If a request or a callback takes over five real
        seconds, time goes on without it. Raises ``ValueError`` if ``seconds`` is negative or
        infinite.
        """
        if not 0 <= seconds < math.inf:
            raise ValueError(f"A clock can't advance by {seconds!r} seconds.")
        with self._changed:
            target, hung = self._now + seconds, set[object]()
            while True:
                self._wait_until_idle(hung)
                due = min(self._sleepers.values(), default=math.inf)
                if due > target + _ROUNDING:
                    break
                self._now = max(self._now, due)
                for waker, deadline in self._sleepers.items():
                    if deadline <= self._now:
                        waker.wake()
            self._now = max(self._now, target)

    def sleep(self, waker: Waker, until: float, patience: float) -> None:
        """A poller calls this to sleep until ``advance`` reaches ``until``. A test needn't."""

        def on_waking() -> None:
            with self._changed:
                self._sleepers.pop(waker, None)

        with self._changed:
            if until <= self._now:
                return
            self._sleepers[waker] = until
            self._changed.notify_all()
        try:
            waker.sleep(patience, on_waking)
        finally:
            on_waking()

    def watch(self, waker: Waker) -> None:
        """A poller calls this for each run, so that ``advance`` waits for it. A test needn't."""
        with self._changed:
            self._wakers.add(waker)

    def _wait_until_idle(self, hung: set[object]) -> None:
        """Waits until no run is awake, and none has a read or a call in flight.

        Those that take too long are added to ``hung``. A run leaves it when it next goes to sleep.
        """
        give_up = real_monotonic() + _PATIENCE
        while True:
            hung.difference_update(self._sleepers)
            busy = set[object]()
            for waker in self._wakers:
                if waker in self._sleepers:
                    # A finishing read sets the event and then leaves in_flight. Looking in the
                    # opposite order means that at least one of the two shows the run as busy.
                    busy.update(waker.in_flight)
                    if not waker.event.is_set():
                        continue
                if waker.thread not in (None, threading.current_thread()):
                    busy.add(waker)
            if not (busy := busy - hung):
                return
            if real_monotonic() > give_up:
                hung |= busy
            self._changed.wait(0.005)  # Poll, since a run that closes doesn't notify.
