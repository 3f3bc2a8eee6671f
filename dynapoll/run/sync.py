"""Provides the synchronisation tools that are safe in a signal handler or a weakref callback.

Such code can interrupt its own thread at any point. If it then took a lock that the thread was
already holding, it would deadlock, and even ``threading.Event`` has a lock inside.

Threads are told apart by ``threading.get_ident()``. A ``threading.local`` wouldn't do: one that was
made before gevent patched ``threading`` would be shared by all the greenlets of a thread.
"""

import _thread
import contextlib
import threading
from collections.abc import Callable, Iterator
from math import inf

from dynapoll._util.monotonic import real_monotonic

# A signal doesn't always interrupt a wait on a lock, and on Windows it never does. So a wait on the
# main thread is cut into slices of this many seconds, and the handler runs between two.
WAIT_SLICE = 0.1


class Section:
    """Tracks which threads are inside a stretch of code. It is not a lock, and never blocks."""

    def __init__(self) -> None:
        self.threads: set[int] = set()

    @property
    def has_caller(self) -> bool:
        return threading.get_ident() in self.threads

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        """Marks the calling thread as inside the section for a ``with`` block, which may nest."""
        me, nested = threading.get_ident(), self.has_caller
        try:
            self.threads.add(me)
            yield
        finally:
            if not nested:
                self.threads.discard(me)


class Waker:
    """Holds the event that a run's loop sleeps on. Change the run first, and then call ``wake``."""

    def __init__(self) -> None:
        # A manual clock lets time pass only once these are at rest: the thread that is turning the
        # loop, and the reads and calls under way, each of which will wake it.
        self.thread: threading.Thread | None = None
        self.in_flight: set[object] = set()
        self.after_fork()

    def after_fork(self) -> None:
        """Makes a new event, since a thread of the parent may have held the old one's lock."""
        self.event = threading.Event()
        # The threads that may hold the event's lock.
        self.users = Section()

    def wake(self) -> None:
        """Ends the current sleep or, if there is none, makes the next one return at once."""
        if self.users.has_caller:
            # This thread may hold the lock, so another must wait for it. ``threading.Thread`` has
            # locks of its own. No thread can be started while Python exits.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self.event.set, ())
            return
        with self.users.enter():
            self.event.set()

    def sleep(self, seconds: float, on_waking: Callable[[], None] = lambda: None) -> None:
        """Waits for ``wake``, for at most this long. The caller must then look at the run again."""
        me, end = threading.get_ident(), real_monotonic() + seconds
        most = WAIT_SLICE if me == threading.main_thread().ident else threading.TIMEOUT_MAX
        with self.users.enter():
            while (left := end - real_monotonic()) > 0 and not self.event.wait(min(left, most)):
                pass
            on_waking()
            self.event.clear()


class Latch:
    """A flag that is set once, is never cleared, and can be waited for.

    Each waiter blocks on a lock of its own. So a signal handler can wait on a latch even if the
    code that it interrupted is waiting on the same one.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: set[threading.Lock] = set()

    def set(self) -> None:
        """Sets the flag and releases every waiter. Never blocks."""
        self.is_set = True
        with contextlib.suppress(KeyError):
            while True:
                self._waiters.pop().release()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits up to ``timeout`` seconds, if given, and returns whether the flag is set."""
        deadline = inf if timeout is None else real_monotonic() + timeout
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.add(waiter)
        try:
            while not self.is_set and (left := deadline - real_monotonic()) > 0:
                waiter.acquire(timeout=min(left, WAIT_SLICE))
        finally:
            self._waiters.discard(waiter)
        return self.is_set
