"""Provides the synchronisation tools that are safe in a signal handler or a weakref callback.

Such code can interrupt its own thread at any point. If it then took a lock that the thread was
already holding, it would deadlock, and even ``threading.Event`` has a lock inside. So code that
stops or wakes a run (one stretch of polling) may use only the classes here, and those methods of
``Scheduler`` that just record a request, such as ``stop`` and ``finish``.

Threads are told apart by ``threading.get_ident()``, which is looked up at each call. A
``threading.local`` wouldn't do: one that was made before gevent patched ``threading`` would be
shared by all the greenlets of a thread.
"""

import contextlib
import threading
from collections.abc import Iterator, Set
from math import inf

from dynapoll._util.monotonic import real_monotonic
from dynapoll.run.clock import Clock

# On Windows before Python 3.14, Ctrl-C can't interrupt a wait on a lock. So a wait that may be on
# the main thread is cut into slices of this many seconds, and Ctrl-C takes effect between two.
WAIT_SLICE = 0.1


class Section:
    """Tracks which threads are inside a stretch of code. It is not a lock, and never blocks.

    A poller uses one to tell when it is called from its own callback, where waiting would deadlock.
    """

    def __init__(self) -> None:
        self.threads: set[int] = set()

    @property
    def has_caller(self) -> bool:
        """Whether the calling thread is inside the section."""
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


class Waker(threading.Event):
    """The event that a run's thread sleeps on. Change the run's state first, then call ``wake``.

    Use ``wake`` and ``sleep``, and not the inherited methods, which take the event's lock. If a
    signal handler calls ``wake`` while its thread is already inside this object, the lock may be
    held. So that call only sets a flag. An interrupted ``wake`` sees the flag, and sets the event
    once more. An interrupted ``sleep`` doesn't look at the flag. Only a run's own thread sleeps,
    and Python runs signal handlers on the main thread, so only a weakref callback can interrupt a
    sleep. Its change is seen when that sleep ends.
    """

    def __init__(self, in_flight: Set[object]) -> None:
        super().__init__()
        # The reads and handler calls under way, each of which will wake the run when it ends. A
        # test's clock (``dynapoll.testing.ManualClock``) waits for them before it lets time pass.
        self.in_flight = in_flight
        # The threads that are inside ``wake`` or ``sleep``, and so may hold the event's lock.
        self._users: set[int] = set()
        self._owed = False

    @property
    def has_caller(self) -> bool:
        """Whether the calling thread was interrupted inside ``wake`` or ``sleep``."""
        return threading.get_ident() in self._users

    def wake(self) -> None:
        """Ends the current sleep or, if there is none, makes the next one return at once."""
        self._owed = True
        me = threading.get_ident()
        while self._owed and me not in self._users:
            try:
                self._users.add(me)
                self._owed = False
                self.set()
            finally:
                self._users.discard(me)

    def sleep(self, clock: Clock, deadline: float | None) -> None:
        """Blocks until ``wake`` is called or ``clock`` reaches ``deadline``, if there is one.

        The event is cleared on return, so the caller must look at its state again afterwards.
        """
        me = threading.get_ident()
        try:
            self._users.add(me)
            clock.wait_until(self, deadline)
            self.clear()
        finally:
            self._users.discard(me)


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
