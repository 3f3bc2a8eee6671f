"""Keeps dynapoll working in a child process after ``os.fork``, on systems that have it.

A forked child inherits every lock, but only the thread that forked. A lock that another thread held
would stay locked for ever.
"""

import logging  # noqa: F401 - see ForkSafeLock.hold_during_fork
import os
import sys
import threading
import weakref
from collections.abc import Callable


def in_child(hook: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=hook)


def before_fork(hook: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=hook)


class ForkSafeLock:
    """A re-entrant lock for ``with`` blocks, which no vanished thread can hold in a forked child.

    Only the lock is reset, and whatever it guards may have been left half changed. If that matters,
    call ``hold_during_fork``.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def hold_during_fork(self) -> None:
        """Makes every fork, for the life of the process, wait until no other thread has this lock.

        ``logging`` takes its own lock before a fork, and this lock's holder may need that one in
        order to finish. So our hook has to run first. The hook that was registered last runs first,
        which is why this module imports ``logging``.
        """
        if sys.platform != "win32":
            os.register_at_fork(
                before=self.__enter__, after_in_parent=self.__exit__, after_in_child=self.__exit__
            )


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks() -> None:
    for lock in list(_locks):
        # If the lock can be taken, it is free or belongs to the thread that forked, which lives on
        # and will release it. Otherwise its holder is gone, and it must be replaced.
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


in_child(_free_locks)
