"""Caches a log's head, so that a 304 needs no read of the store.

A write by this process makes it stale at once, so only another process's change can go unnoticed.
"""

import threading

from dynapoll._util.monotonic import real_monotonic
from dynapoll.changes.history.stores import Store

# How long a watcher may still get a 304 after another process has written a change.
_HEAD_SECONDS = 0.25

# This is replaced after each write by this process. It is global because two ChangeLog objects may
# be open on the same file or table.
_last_write = object()
# These events are set after each such write, to wake the threads that serve long polls.
write_wakeups: set[threading.Event] = set()


def note_write() -> None:
    global _last_write
    _last_write = object()
    for wakeup in write_wakeups.copy():
        wakeup.set()


class HeadCache:
    """A store's head. Threads share it with no lock, since the cached tuple is replaced whole."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: tuple[int, float, object] | None = None

    def recent(self) -> int | None:
        """Returns the cached head, or ``None`` if there is none or it is stale. It does no I/O."""
        if (cached := self._cached) is None:
            return None
        head, asked_at, last_write = cached
        fresh = last_write is _last_write and real_monotonic() - asked_at < _HEAD_SECONDS
        return head if fresh else None

    def read(self) -> int:
        asked_at, last_write = real_monotonic(), _last_write
        try:
            head = self._store.head()
        except BaseException:
            self.forget()
            raise
        self._cached = head, asked_at, last_write
        return head

    def forget(self) -> None:
        """Drops the cached head, so that a store that has failed isn't taken to be working."""
        self._cached = None
