"""Defines what a run needs from its *destination*, the object that takes its events to user code.

A *run* is one stretch of polling, and has a thread of its own. There are three destinations, all in
``dynapoll.delivery``: a poller's callbacks, a ``for`` loop, and a command's handler.

Each event arrives wrapped in an ``Entry``, and handing it to user code gives an ``Outcome``. To
*settle* an entry is to give that outcome to the run, which then marks the event as finished,
schedules a retry, or stops. Who does that depends on the number of *workers*, which is how many
events may be handled at once:

- With one worker, the run's thread calls ``deliver``, and the destination settles each entry.
- With more, the run starts worker threads. Each calls ``call`` and queues the outcome, which the
  run's thread then settles.
"""

import abc
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Generic

from dynapoll._util.monotonic import real_monotonic
from dynapoll.errors import DynapollError
from dynapoll.run.calls import Calls
from dynapoll.run.ledger import Call, Entry, Outcome
from dynapoll.run.source import Backfilled, E
from dynapoll.sinks.policy import Action

if TYPE_CHECKING:
    from dynapoll.run.loop import Run


class Destination(abc.ABC, Generic[E]):
    """The base class for whatever receives one run's events, errors and ending.

    The run calls these methods on its own thread, except where a method says otherwise.
    """

    # Set by the run when it is constructed.
    run: "Run[E]"
    # Records which handlers are running. The subclass must set this before the run is constructed.
    calls: Calls
    # What happens to an event whose handler raised, unless the settings say otherwise. None means
    # that the destination calls no handler, as with a ``for`` loop.
    on_failure: Action | None = None

    def thread_scope(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that the run's thread, and each worker, lives inside."""
        return contextlib.nullcontext()

    def has_listeners(self) -> bool:
        """Returns whether anyone is listening for events. If not, the run delivers none."""
        return True

    def prepare(self) -> None:
        """Does whatever must come before the checkpoint is loaded. Called before each load."""

    def on_handlers_thread(self, job: Callable[[], None]) -> None:
        """Runs ``job`` on the thread that handles events when there is one worker, and waits.

        By default that is the run's own thread. A ``for`` loop or a command overrides this to use
        the thread that iterates, or that runs the command.
        """
        job()

    def use_store(self, job: Callable[[], None]) -> None:
        """Runs ``job``, which loads or saves the checkpoint, on the thread that handles events.

        The thread matters because a save may share a database transaction with the handler.
        """
        self.on_handlers_thread(job)

    @abc.abstractmethod
    def deliver(self, entries: Iterator[Entry]) -> None:
        """Hands these events to user code, in order. Used only when there is one worker.

        Each entry must be settled before the next is taken from the iterator.
        """

    def call(self, entry: Entry) -> Outcome:
        """Gives one event to the user's handlers, and returns the outcome without settling it.

        The handlers run on the calling thread, which may be a worker.
        """
        raise NotImplementedError("A for loop has no handler to call.")

    @abc.abstractmethod
    def call_on_backfilled(self, call: Backfilled) -> Outcome:
        """Calls the user's ``on_backfilled``, to say that a table's existing items were delivered.

        The run calls this through ``on_handlers_thread``.
        """

    @abc.abstractmethod
    def report(self, error: DynapollError) -> None:
        """Tells the user of an error. The run may or may not be ending because of it."""

    def note(self, text: str) -> None:
        """Shows a line that a person at a terminal must not miss. It has already been logged."""

    @abc.abstractmethod
    def wrap_up(self) -> None:
        """Does the destination's last work, after the run has ended. Called exactly once."""

    def call_each(self, entries: Iterable[Entry], report: Callable[[DynapollError], None]) -> None:
        """Passes each entry to ``call`` and settles it, giving any errors to ``report``.

        This is the body of ``deliver`` for a destination that has handlers.

        It returns early after ``Call.NOT_MADE``, which means that no callback is subscribed or that
        the handler's transaction was rolled back. Settling that outcome puts the event back at the
        front, so ``entries`` could yield it again at once, and for ever. Returning lets the run
        first wait for a subscriber, stop, or reload its checkpoint.
        """
        call, finish, handled = self.call, self.run.ledger.finish, Call.HANDLED
        calls, me = self.calls, threading.get_ident()
        running = calls.running
        for entry in entries:
            running[me] = entry.event, real_monotonic()
            try:
                outcome = call(entry)
            finally:
                calls.end(me)
            if outcome is handled:
                finish(entry)
                continue
            for error in self.run.settle(entry, outcome):
                report(error)
            if outcome is Call.NOT_MADE:
                return
