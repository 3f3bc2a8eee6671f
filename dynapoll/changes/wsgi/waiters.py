"""Holds long polls until there is a change for them.

A *long poll* is a GET that asks the server to wait if there is nothing new. Each such request is a
``Waiter``, and sleeps on the thread that is handling it. One background thread polls the log's
store for them all, so the number of reads doesn't grow with the number of requests. It wakes only
the waiters that a change concerns, and hands them the entries that it has read.
"""

import contextlib
import threading
from collections.abc import Callable
from itertools import islice

import attrs

from dynapoll._util.monotonic import real_monotonic
from dynapoll.changes.history.entry import LogEntry
from dynapoll.changes.history.head import HeadCache, write_wakeups
from dynapoll.changes.history.stores import Store
from dynapoll.changes.wsgi.view import View

# How long another process's change may go unnoticed. This process's own are noticed at once.
_POLL_SECONDS = 0.2
# How long a caller that has hung up may go on taking up one of the places.
_HANG_UP_CHECK_SECONDS = 2.0
_ENTRIES_PER_READ = 100


@attrs.frozen
class NewEntries:
    """Every entry after ``after`` and up to ``head``, so that answering needs no further read."""

    after: int
    head: int
    entries: list[LogEntry]


@attrs.define(eq=False)
class Waiter:
    """One request that is being held.

    The background thread writes ``position`` and ``batch``, and then sets ``woken``. A request that
    wakes with no ``batch`` must read the store itself.
    """

    view: View
    # Up to this time, the log has no change for this request.
    position: int
    batch: NewEntries | None = None
    woken: threading.Event = attrs.field(factory=threading.Event)

    def wait(self, seconds: float, hung_up: Callable[[], bool]) -> None:
        deadline = real_monotonic() + seconds
        while (left := deadline - real_monotonic()) > 0:
            if self.woken.wait(min(left, _HANG_UP_CHECK_SECONDS)) or hung_up():
                return

    def offer(self, batch: NewEntries, *, reaches_head: bool) -> None:
        """Wakes the waiter if the batch has a change for it, or else moves it past the batch.

        ``reaches_head`` says that the batch goes to the end of the log. Only then is it kept for
        the answer. The waiter is also woken if the log no longer has its position.
        """
        if self.position > batch.head and not reaches_head:
            return  # The background thread hasn't read as far as this waiter yet.
        entries = [entry for entry in batch.entries if entry.time > self.position]
        if self.position not in (batch.after, *(entry.time for entry in batch.entries)):
            self.woken.set()  # The log was replaced or restored.
        elif any(map(self.view.concerns, entries)):
            self.batch = NewEntries(self.position, batch.head, entries) if reaches_head else None
            self.woken.set()
        else:
            self.position = batch.head


class Waiters:
    """The requests that one app is holding, which are never more than ``capacity``.

    The background thread starts with the first waiter, and ends when it finds none left. Any thread
    may call any method.
    """

    def __init__(self, store: Store, head: HeadCache, capacity: int) -> None:
        self._store = store
        self._head = head
        self._wakeup = threading.Event()
        # Guards _capacity, _held and _is_watching.
        self._lock = threading.Lock()
        self._capacity = capacity
        self._held: set[Waiter] = set()
        self._is_watching = False

    def admit(self, waiter: Waiter) -> bool:
        """Watches the log for a waiter until ``dismiss``, or returns False if there is no room."""
        with self._lock:
            if len(self._held) >= self._capacity:
                return False
            if not self._is_watching:
                threading.Thread(target=self._watch, name="dynapoll-waiters", daemon=True).start()
                self._is_watching = True
            self._held.add(waiter)
        # A write may have come after the request read the log, but before it was admitted.
        if self._head.recent() != waiter.position:
            self._wakeup.set()
        return True

    def dismiss(self, waiter: Waiter) -> None:
        with self._lock:
            self._held.remove(waiter)

    def close(self) -> None:
        """Wakes every waiter and admits no more, so that the server can stop."""
        with self._lock:
            self._capacity = 0
            for waiter in self._held:
                waiter.woken.set()

    def _watch(self) -> None:
        while True:
            with self._lock:
                if not self._held:
                    write_wakeups.discard(self._wakeup)
                    self._is_watching = False
                    return
                write_wakeups.add(self._wakeup)
                self._wakeup.clear()
                waiting = [waiter for waiter in self._held if not waiter.woken.is_set()]
            try:
                if waiting and not self._poll_store(waiting):
                    continue
            except Exception:
                # Each request then reads the store itself, and answers with the error it gets.
                for waiter in waiting:
                    waiter.woken.set()
            self._wakeup.wait(_POLL_SECONDS)

    def _poll_store(self, waiting: list[Waiter]) -> bool:
        """Offers the waiters one batch of new entries, and returns whether it reached the head."""
        head = self._head.read()
        if all(waiter.position == head for waiter in waiting):
            return True
        after = min(waiter.position for waiter in waiting)
        with contextlib.closing(self._store.between(after, head, exact=True)) as changes:
            entries = list(islice(changes, _ENTRIES_PER_READ))
        reaches_head = len(entries) < _ENTRIES_PER_READ
        batch = NewEntries(after, head if reaches_head else entries[-1].time, entries)
        for waiter in waiting:
            waiter.offer(batch, reaches_head=reaches_head)
        return reaches_head
