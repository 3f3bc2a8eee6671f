"""Tracks which of the user's handlers are running, and for how long, in real seconds.

This is the basis of ``Stats.handling_for``, of the metrics on how long handlers take, and of the
warning about a stuck handler. Nothing here interrupts a handler.
"""

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial

from dynapoll._util.monotonic import real_monotonic
from dynapoll.errors import name_of

logger = logging.getLogger("dynapoll")


class Calls:
    """The running handler calls of one poller, ``for`` loop or command. Any thread may read them.

    There is no lock. Each thread changes only its own item of ``running``, and readers take a copy.
    A thread sets that item directly before it calls a handler, because a method for this would cost
    time at each event. There is one item for each thread, so records must not nest: an inner one
    would replace the outer one, and then remove it.
    """

    def __init__(self) -> None:
        # Maps a thread's id to the event that it is handling, and the time at which it began.
        self.running: dict[int, tuple[object, float]] = {}
        # Functions that are given each call's duration in seconds, on the thread that made the
        # call. To add or remove one, replace the whole tuple, since other threads may be looping
        # over it.
        self.observers: tuple[Callable[[float], None], ...] = ()
        self._is_over: threading.Event | None = None

    def forget(self) -> None:
        """Forgets the calls and the watching thread, of which a forked child has none."""
        self.running.clear()
        self._is_over = None

    def longest(self) -> float | None:
        """Returns the seconds that the oldest running call has taken, or ``None`` if none runs."""
        began = min((began for _, began in self.running.copy().values()), default=None)
        return None if began is None else real_monotonic() - began

    def who(self) -> str:
        """Returns words for what a stop is waiting for."""
        names = [name_of(subject) for subject, _ in self.running.copy().values()]
        return f"the handling of {', '.join(names)}" if names else "its checkpoint or its on_stop"

    def end(self, thread: int) -> None:
        """Records that this thread's call, if it had one, has ended, and tells the observers."""
        if (call := self.running.pop(thread, None)) is not None and self.observers:
            for observe in self.observers:
                observe(real_monotonic() - call[1])

    @contextlib.contextmanager
    def during(self, subject: object, *, is_timed: bool) -> Iterator[None]:
        """Counts a block as a call on ``subject``. If ``is_timed``, the observers hear of it."""
        self.running[me := threading.get_ident()] = subject, real_monotonic()
        try:
            yield
        finally:
            if is_timed:
                self.end(me)
            else:
                self.running.pop(me, None)

    def watch(self, name: str, stuck_after: float) -> None:
        """Starts a thread, unless it runs already, that logs each call that seems stuck."""
        if self._is_over is None:
            self._is_over = threading.Event()
            watch = partial(self._watch, stuck_after, self._is_over)
            threading.Thread(target=watch, name=f"dynapoll-{name}-watch", daemon=True).start()

    def stop_watching(self) -> None:
        if self._is_over is not None:
            self._is_over.set()
            self._is_over = None

    def _watch(self, stuck_after: float, is_over: threading.Event) -> None:
        # Every call that began up to ``checked_to`` has been logged already, or returned in time.
        checked_to, wait = 0.0, stuck_after
        while not is_over.wait(wait):
            now, calls = real_monotonic(), self.running.copy()
            for thread, (event, began) in calls.items():
                if checked_to < began <= now - stuck_after:
                    _log_stuck(thread, event, now - began)
            checked_to = now - stuck_after
            # Sleep until the oldest call that hasn't been logged would become stuck.
            wait = min([now, *(b for _, b in calls.values() if b > checked_to)]) - checked_to


def _log_stuck(thread: int, event: object, seconds: float) -> None:
    frame = sys._current_frames().get(thread)  # A greenlet has none.
    stack = "".join(traceback.format_stack(frame)).rstrip() if frame else "  (unknown)"
    logger.warning(
        "A handler has been running for %.0f s on %s. It is here:\n%s",
        seconds,
        name_of(event),
        stack,
    )
