"""``EventRecorder``, which collects what a poller delivers so that a test can wait for it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable, quoted
from dynapoll.errors import DynapollError
from dynapoll.run.life import Ending
from dynapoll.run.source import E
from dynapoll.sinks.poller import Poller

T = TypeVar("T")

# A failure's message lists at most this many events, and as many errors.
_MOST_LISTED = 30
# The recorder isn't notified when a run closes, so a wait checks for that this often, in seconds.
_CHECK_EVERY = 0.02


class EventRecorder(Generic[E]):
    """Subscribes to a poller, keeps its events and errors, and lets a test wait for them.

    A poller delivers on its own thread, so call ``wait_for`` instead of sleeping. The recorder
    works with ``DynamoDbPollingService``, ``TablePoller`` and ``ChangesPoller``, and any thread may
    use it. It counts as one of the poller's subscribers until you call ``dispose``, or leave its
    ``with`` block.

    With ``max_size`` or ``max_wait`` it subscribes with ``subscribe_batch``, and keeps ``batches``.
    """

    def __init__(self, poller: Poller[E], **batching: Any) -> None:
        self._poller = poller
        self._events: list[E] = []
        self._batches: list[list[E]] = []
        self._errors: list[DynapollError] = []
        # Guards additions to the lists, which only ever grow, and is notified at each.
        self._arrived = threading.Condition()
        on_error = partial(self._keep, self._errors)
        # These callbacks have no names, so a checkpoint never takes one recorder for another.
        if batching:
            self._subscription = poller.subscribe_batch(
                partial(self._keep_batch), on_error, **batching
            )
        else:
            self._subscription = poller.subscribe(lambda e: self._keep_batch([e]), on_error)

    @property
    def events(self) -> list[E]:
        """Returns a list of the events so far, in the order that they were delivered."""
        return self._events.copy()

    @property
    def batches(self) -> list[list[E]]:
        """Returns the events so far, in one list for each call."""
        return [batch.copy() for batch in self._batches]

    @property
    def errors(self) -> list[DynapollError]:
        """Returns a list of the errors so far, in the order that they were reported."""
        return self._errors.copy()

    def in_key_order(self) -> list[E]:
        """Returns the events so far sorted by key, which puts late ones in their place.

        A whole table's events are sorted by partition key, and then by sort key.
        """
        return sorted(self.events, key=_key)

    def wait_for(
        self, match: str | Callable[[E], object] | None = None, count: int = 1, timeout: float = 5
    ) -> list[E]:
        """Waits until at least ``count`` events match, and returns all those that do.

        ``match`` is an event type, or a function that takes an event. Without it, every event
        matches. Events that arrived before this call count too.

        Raises ``AssertionError`` after ``timeout`` real seconds, or as soon as the poller has
        stopped without delivering enough. The message lists what did arrive.
        """
        __tracebackhide__ = True
        if callable(match):
            what = f"event(s) that pass {getattr(match, '__name__', match)}"
            return self._wait(self._events, match, count, timeout, what)
        what = "event(s)" if match is None else f"{match!r} event(s)"
        return self._wait(self._events, lambda e: match in {None, _type(e)}, count, timeout, what)

    def wait_for_errors(self, count: int = 1, timeout: float = 5) -> list[DynapollError]:
        """Waits until at least ``count`` errors have been reported, and returns them all.

        Raises ``AssertionError`` after ``timeout`` real seconds, or as soon as the poller has
        stopped without reporting enough.
        """
        __tracebackhide__ = True
        return self._wait(self._errors, lambda error: True, count, timeout, "error(s)")

    def dispose(self) -> None:
        """Unsubscribes from the poller. The events and errors recorded so far are kept."""
        self._subscription.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()

    def _keep_batch(self, events: list[E]) -> None:
        with self._arrived:
            self._batches.append(events)
            self._events += events
            self._arrived.notify_all()

    def _keep(self, record: list[T], arrival: T) -> None:
        with self._arrived:
            record.append(arrival)
            self._arrived.notify_all()

    def _wait(
        self, record: list[T], wanted: Callable[[T], object], count: int, timeout: float, what: str
    ) -> list[T]:
        __tracebackhide__ = True
        deadline = real_monotonic() + timeout
        found: list[T] = []
        looked = 0
        while True:
            # Ask this before reading the record, so that a run's last arrivals are counted.
            ending = self._final_ending()
            fresh = record[looked:]
            looked += len(fresh)
            found += filter(wanted, fresh)
            if len(found) >= count:
                return found
            if ending is not None:
                cause = f" ({printable(str(ending.error))})" if ending.error else ""
                raise AssertionError(
                    f"Wanted {count} {what}, and got {len(found)} before the run ended as "
                    f"{ending.reason.name}{cause}.\n" + self._summary()
                )
            if (left := deadline - real_monotonic()) <= 0:
                raise AssertionError(
                    f"Waited {timeout:g} s for {count} {what}, and got {len(found)}.\n"
                    + self._summary()
                )
            with self._arrived:
                if len(record) == looked:
                    self._arrived.wait(min(left, _CHECK_EVERY))

    def _final_ending(self) -> Ending | None:
        """Returns how the last run ended, or ``None`` if more may still arrive.

        More may arrive while a callback can still be called, or a new run is starting.
        """
        # The poller's wait() would tell us, but it refuses to be called from a callback.
        poller, run = self._poller, self._poller._run
        if run is None or not run.closed.is_set or poller._starts or poller._run is not run:
            return None
        return run.ending

    def _summary(self) -> str:
        events = [f"{quoted(_type(e))} at {quoted(_key(e))}" for e in self.events]
        errors = [
            f"{getattr(e, 'code', type(e).__name__)}: {printable(str(e))}" for e in self.errors
        ]
        lines = []
        for title, items in (("Events", events), ("Errors", errors)):
            cut = f", of which the last {_MOST_LISTED}" if len(items) > _MOST_LISTED else ""
            lines.append(f"{title} that arrived: {len(items)}{cut}")
            lines += (f"  {item}" for item in items[-_MOST_LISTED:])
        lines.append(f"The poller is {'running' if self._poller.is_polling() else 'not running'}.")
        return "\n".join(lines)


def _type(event: Any) -> object:
    return event.event_type


def _key(event: Any) -> Any:
    is_of_a_table = getattr(event, "action", None) is not None
    return (event.workflow_id, event.timestamp) if is_of_a_table else event.timestamp
