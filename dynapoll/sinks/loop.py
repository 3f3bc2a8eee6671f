"""Delivers a run's events to a ``for`` loop, on the thread that iterates.

A *run* is one stretch of polling. Two threads are involved: the *run's thread*, which schedules the
reads, and the *caller's thread*, which runs the loop. The run's thread passes *jobs* to the
caller's through a queue. A job is a page of events to yield, a load or save of the checkpoint, or a
call of ``on_backfilled``. Errors and notes travel through the same queue.

The run's thread sleeps while the caller has a job, so the two never use the source at once, and a
slow loop slows the reading. Whole pages are handed over, since a thread switch for each event would
cost more than reading the event.

A ``for`` loop handles one event at a time, which is called having one *worker*. The subclass in
``handler.py``, which calls a Django command's handler, may also have several worker threads.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Set
from math import inf
from typing import Generic, TypeAlias

import attrs

from dynapoll._util.calling import check_result
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.errors import (
    CheckpointError,
    DynapollError,
    FollowTimeoutError,
    InputError,
    ReceiverError,
    SourceError,
)
from dynapoll.events.filtering import TypeFilter
from dynapoll.run.calls import Calls
from dynapoll.run.destination import Destination
from dynapoll.run.ledger import Call, Entry, Outcome
from dynapoll.run.loop import log_error
from dynapoll.run.source import Backfilled, E, StopReason
from dynapoll.run.stats import Stats
from dynapoll.run.sync import WAIT_SLICE

# Work for the caller's thread. It returns the events, if any, for the loop to yield.
_Job: TypeAlias = Callable[[], Iterable[Entry] | None]


@attrs.frozen(kw_only=True)
class LoopOptions:
    """The caller's options for a loop. The functions are all called on the caller's thread.

    Raises ``InputError`` if ``timeout`` or ``until`` is invalid.
    """

    # The seconds that the whole loop may take, after which it raises ``FollowTimeoutError``. It is
    # checked between events and while waiting, so it never interrupts the loop's body.
    timeout: float | None = None
    # Asked between pages and while waiting. Once it returns true, the loop delivers what has been
    # stored by then, and ends.
    until: Callable[[], object] | None = None
    # If given, events of other types count as done, and aren't yielded.
    event_types: TypeFilter | None = None
    # Called once a *backfill* has delivered all of a table's existing items. It is given the
    # backfill's *generation*, a number that is higher for each new backfill.
    on_backfilled: Callable[[int], object] | None = None
    # Receives each error that the loop carries on after. The error that ends the loop is raised
    # instead. A handler's failure (``ReceiverError``) always comes here, so one that ends a
    # command's loop is both passed to this function and raised.
    on_error: Callable[[DynapollError], None] = log_error
    # Receives the few log lines that should also be shown at a terminal, such as "Standing by".
    on_note: Callable[[str], None] = lambda text: None
    # Called whenever an interval passes with nothing to deliver, once a read has worked or
    # while standing by.
    on_quiet: Callable[[Stats], None] | None = None
    # Error codes that are raised, and not retried, if they come before any poll has worked. At that
    # point they most likely mean a wrong address.
    fatal_at_first: Set[str] = frozenset()

    def __attrs_post_init__(self) -> None:
        timeout, until = self.timeout, self.until
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InputError(
                f"timeout must be a number of seconds, 0 or more, not {quoted(timeout)}."
            )
        if until is not None and not callable(until):
            raise InputError(
                f"until must be a function, such as 'lambda: done', not {quoted(until)}."
            )


class Loop(Destination[E], Generic[E]):
    """Hands one run's work to the thread that iterates, through ``events`` or ``pages``.

    That thread opens the checkpoint, starts the run, and closes both when it leaves. At most one
    job is with it at a time. A loop can be iterated only once.
    """

    def __init__(self, options: LoopOptions) -> None:
        # The failure of the last save, if the loop was left early and so couldn't raise it.
        self.save_failure: CheckpointError | None = None
        self.calls = Calls()
        self._options = options
        self._longest_wait = inf
        # Messages for the caller's thread: jobs, errors and notes. None says that the run has
        # ended.
        self._inbox: queue.SimpleQueue[_Job | DynapollError | str | None] = queue.SimpleQueue()
        self._job_is_out = self._has_left = self._has_closed = False
        self._deadline = inf
        self._timed_out: FollowTimeoutError | None = None

    # These methods are called on the run's thread.

    def deliver(self, entries: Iterator[Entry]) -> None:
        """Hands a page of events to the caller's thread, and waits until it is done with them."""
        self._hand_over(lambda: entries)

    def on_handlers_thread(self, job: Callable[[], None]) -> None:
        """Has the caller's thread run ``job``, and waits for that."""
        self._hand_over(job)

    def use_store(self, job: Callable[[], None]) -> None:
        """Runs a load or save on the caller's thread. Does nothing if there is no checkpoint."""
        if self.run.checkpoint.is_kept:
            self._hand_over(job)

    def report(self, error: DynapollError) -> None:
        """Queues an error for the caller's thread."""
        self._inbox.put(error)

    def note(self, text: str) -> None:
        """Queues a line for the caller's ``on_note``."""
        self._inbox.put(text)

    def wrap_up(self) -> None:
        """Tells the caller's thread that the run has ended. That thread makes the last save."""
        self._has_closed = True
        self._inbox.put(None)

    def _hand_over(self, job: _Job) -> None:
        """Queues a job, and sleeps until the caller has done it, has left, or has no more to do."""
        self._job_is_out = True
        self._inbox.put(job)
        while self._job_is_out and not (self._has_left or self._is_over()):
            self.run.sleep()

    def _is_over(self) -> bool:
        """Returns whether the caller's thread has no more to do for the run.

        With one worker, that is as soon as the run ends. With several, the caller goes on saving
        and reporting until the workers' calls have returned.
        """
        if self.run.ledger.workers == 1:
            return self.run.ending is not None
        return self._has_closed and self._inbox.empty()

    # These methods are called on the caller's thread.

    def call_on_backfilled(self, call: Backfilled) -> Outcome:
        """Calls ``on_backfilled``. An exception leaves the loop, as one in the loop's body does."""
        assert self._options.on_backfilled is not None
        check_result(self._options.on_backfilled(call.generation))
        return Call.HANDLED

    def events(self) -> Generator[E, None, None]:
        """Starts the run, and yields its events until it ends. Raises the error that ended it.

        An event counts as finished only when the next is asked for. So if the generator is closed,
        the event that it last yielded isn't saved as done.
        """
        with self._opened():
            for entries in self._serve():
                yield from self._each_event(entries)

    def pages(self) -> Generator[Iterable[E], None, None]:
        """Starts the run, and yields its events a page at a time.

        Take all of a page before asking for the next. While there are no events, an empty page
        comes every ``WAIT_SLICE`` seconds or sooner, so that the caller can do work of its own.
        """
        self._longest_wait = WAIT_SLICE
        with self._opened():
            for entries in self._serve():
                yield self._each_event(entries)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        """Opens the checkpoint for a block. However that ends, stops the run and saves.

        If the block ends normally, this raises the error or timeout that ended the run, if any.
        """
        run = self.run
        if self._options.timeout is not None:
            self._deadline = real_monotonic() + self._options.timeout
        left_early = False
        run.checkpoint.open(run)
        try:
            yield
        except GeneratorExit:
            left_early = True
            raise
        finally:
            self._has_left = True
            run.stop(StopReason.STOPPED)
            run.close_if_threadless()
            run.wait(None)  # Brief, unless workers are in calls.
            while not self._inbox.empty():
                if isinstance(message := self._inbox.get(), ReceiverError):
                    self._options.on_error(message)
                elif isinstance(message, str):
                    self._options.on_note(message)
            try:
                run.checkpoint.close()
            except CheckpointError as error:
                if not left_early:
                    raise
                # After a break, Python would ignore an exception from the generator. So the error
                # is logged, and kept for Follower.close() to raise.
                self.save_failure = error
                log_error(error)
        if run.ending and run.ending.error:
            raise run.ending.error
        if self._timed_out is not None:
            raise self._timed_out

    def _each_event(self, entries: Iterable[Entry]) -> Iterator[E]:
        """Yields the wanted events of a page, and finishes each when the caller comes back."""
        wanted, finish = self._options.event_types, self.run.ledger.finish
        calls, me = self.calls, threading.get_ident()
        for entry in entries:
            if self._deadline != inf:
                self._time_left()
            if wanted is None or wanted.matches(entry.event):
                calls.running[me] = entry.event, real_monotonic()
                try:
                    yield entry.event
                finally:
                    calls.end(me)
                finish(entry)
            else:
                self.run.settle(entry, Call.UNWANTED)

    def _serve(self) -> Iterator[Iterable[Entry]]:
        """Starts the run, and acts on its messages until it is over. Yields each page of entries.

        The page is empty for a job that has no events, after an error, and after a quiet interval.
        """
        run, until = self.run, self._options.until
        if until is not None and check_result(until()):
            until = None
            run.finish()
        run.start()
        while not self._is_over():
            message = self._next_message()
            if callable(message):
                yield message() or ()
                self._job_is_out = False
                run.wake()
            elif isinstance(message, str):
                self._options.on_note(message)
            elif not run.ending or isinstance(message, ReceiverError):
                if message is not None:
                    self._pass_on(message)
                yield ()
            if until is not None and check_result(until()):
                until = None
                run.finish()

    def _pass_on(self, error: DynapollError) -> None:
        """Counts an error, and gives it to ``on_error`` unless ``fatal_at_first`` raises it."""
        self.run.errors += 1
        is_first = isinstance(error, SourceError) and not self.run.stats.polls
        if is_first and getattr(error, "code", None) in self._options.fatal_at_first:
            raise error
        self._options.on_error(error)

    def _next_message(self) -> _Job | DynapollError | str | None:
        """Waits for the next message. Returns ``None`` if an interval passes or the run closes."""
        left = min(self.run.pace.interval, self._longest_wait)
        quiet_at = real_monotonic() + left
        while left > 0:
            self.run.checkpoint.tend()
            try:
                return self._inbox.get(timeout=min(left, self._time_left(), WAIT_SLICE))
            except queue.Empty:
                left = quiet_at - real_monotonic()
        if self._options.on_quiet and ((stats := self.run.stats).polls or stats.standing_by):
            self._options.on_quiet(stats)
        return None

    def _time_left(self) -> float:
        """Returns the seconds until the loop's ``timeout``. If none are left, ends the loop."""
        if (left := self._deadline - real_monotonic()) > 0:
            return left
        self._timed_out = FollowTimeoutError(
            f"Gave up following {self.run.name!r} after {self._options.timeout:g} s."
        )
        if self.run.ledger.workers == 1:
            raise self._timed_out
        # The workers' running calls must still be saved and reported as they return. So only stop
        # the run here, and let ``_opened`` raise the timeout afterwards.
        self.run.stop(StopReason.STOPPED)
        self._deadline = inf
        return inf
