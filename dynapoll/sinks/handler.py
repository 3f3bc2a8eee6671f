"""Delivers a run's events to a command's handler function, such as a Django ``handle_event``.

A *run* is one stretch of polling. As with a ``for`` loop (``loop.py``), the *run's thread* is a
background thread that only schedules the work. The *caller's thread*, which calls ``handle_all``,
loads and saves the checkpoint. The ``workers`` setting is how many events may be handled at once.
With one worker the caller's thread calls the handler too, and with more, that many worker threads
call it instead.

The difference from a ``for`` loop is that dynapoll makes the call and sees what it raises, so a
failed event can be retried, skipped or *parked* (set aside in the checkpoint for a later try). By
default, a failure stops the run.
"""

import contextlib
from collections.abc import Callable, Iterator
from math import inf
from typing import Generic

from dynapoll.run.ledger import Call, Entry, Failed, Outcome
from dynapoll.run.source import Backfilled, E
from dynapoll.sinks.loop import Loop, LoopOptions
from dynapoll.sinks.policy import Action


class HandlerLoop(Loop[E], Generic[E]):
    """A loop that calls ``handle`` with each event, instead of yielding the event.

    What ``handle`` does decides what becomes of the event:

    - If it returns True, the event is handled.
    - If it returns False or ``None``, it is saying that its work was undone, as by a rollback. The
      event is offered again, and this isn't counted as a failure.
    - If it raises an ``Exception``, the event has failed, and ``retries`` and ``on_failure`` apply.
    - If it raises anything else, such as ``KeyboardInterrupt``, the run ends whatever the settings
      say, and the event stays unfinished. On the caller's thread the exception passes straight out
      of ``handle_all``. From a worker thread it arrives as the cause of a ``ReceiverError``.

    When a backfill (the delivery of a table's existing items) ends, ``handle`` is given a
    ``Backfilled`` in place of an event, always on the caller's thread. A failure of that call
    always ends the run.
    """

    on_failure = Action.STOP

    def __init__(
        self,
        options: LoopOptions,
        handle: Callable[[E | Backfilled], bool],
        leave_thread: Callable[[], None],
    ) -> None:
        """Makes a loop whose worker threads each call ``leave_thread`` as they end.

        That function frees what the handler left on the thread, such as a database connection. The
        caller's thread never calls it, since its connections belong to the application. Nor does
        the run's thread, which neither calls the handler nor uses the checkpoint's store.
        """
        super().__init__(options)
        self._leave_thread = leave_thread
        self._handle = handle

    @contextlib.contextmanager
    def thread_scope(self) -> Iterator[None]:
        """Calls ``leave_thread`` when the thread ends, unless the run has closed by then.

        The run's thread and each worker thread live inside this scope. Workers end before the run
        closes, unless it was abandoned while they were in calls. The run's thread closes the run
        before it leaves the scope, so it never calls ``leave_thread``.
        """
        try:
            yield
        finally:
            # In a child process that the handler forked, the run is marked as closed. What the
            # thread holds there, such as a database connection, belongs to the parent.
            if not self.run.closed.is_set:
                self._leave_thread()

    def handle_all(self) -> None:
        """Starts the run, and handles its events until it ends.

        Raises the error that ended the run, if one did, or ``FollowTimeoutError`` if the time ran
        out. A handler's failure that calls for a stop is raised even if the run was stopping
        anyway.
        """
        with self._opened():
            for entries in self._serve():
                self.call_each(map(self._in_time, entries), self._pass_on)
        if self.run.failure is not None:
            raise self.run.failure

    def call(self, entry: Entry) -> Outcome:
        """Calls ``handle`` with one event, and returns the outcome."""
        return self._try(entry.event)

    def call_on_backfilled(self, call: Backfilled) -> Outcome:
        """Calls ``handle`` with the end of a backfill, and returns the outcome."""
        return self._try(call)

    def _try(self, subject: E | Backfilled) -> Outcome:
        try:
            return Call.HANDLED if self._handle(subject) else Call.NOT_MADE
        except Exception as cause:
            return Failed([cause])

    def _in_time(self, entry: Entry) -> Entry:
        """Returns ``entry``, but raises ``FollowTimeoutError`` if the loop's time has run out."""
        if self._deadline != inf:
            self._time_left()
        return entry
