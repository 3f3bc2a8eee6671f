"""A run whose pages go to a loop, on the caller's thread.

Whole pages are handed over, since a thread switch for each event would cost more than reading
it. The polling thread sleeps while the caller has a job, so the two never share the source.
"""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Set
from math import inf
from typing import Generic, Self, TypeAlias, TypeVar

import attrs

from dynapoll._monotonic import real_monotonic
from dynapoll._text import quoted
from dynapoll.config.parts import Pace
from dynapoll.errors import (
    CheckpointError,
    DynapollError,
    FollowTimeoutError,
    InputError,
    SourceError,
)
from dynapoll.polling.checkpoint import Checkpoint
from dynapoll.polling.clock import Clock, SystemClock
from dynapoll.polling.machine import Stats
from dynapoll.polling.run import Run, log_error, logger
from dynapoll.polling.signals import wanted_types
from dynapoll.polling.source import E, Source, StopReason
from dynapoll.polling.sync import WAIT_SLICE

T = TypeVar("T")

# Work for the caller's thread. It gives the events, if any, for the loop to yield.
_Job: TypeAlias = Callable[[], Iterable[E] | None]


@attrs.frozen(kw_only=True)
class LoopOptions:
    """What the caller asks of a loop. The functions are called on the caller's thread."""

    timeout: float | None = None
    until: Callable[[], object] | None = None
    # Events of other types count as done, and aren't yielded.
    event_types: frozenset[str] | None = attrs.field(default=None, converter=wanted_types)
    on_error: Callable[[DynapollError], None] = log_error
    # Called whenever an interval passes with nothing to deliver, once a read has worked or
    # while standing by.
    on_quiet: Callable[[Stats], None] | None = None
    # Error codes that mean a wrong address, if they come before any read has worked.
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


class LoopRun(Run[E], Generic[E]):
    def __init__(
        self,
        name: str,
        source: Source[E],
        pace: Pace,
        clock: Clock,
        checkpoint: Checkpoint,
        options: LoopOptions,
    ) -> None:
        super().__init__(name, source, pace, clock, checkpoint)
        self.save_failure: CheckpointError | None = None
        self._options = options
        self._interval = pace.interval
        # None says that the run has ended.
        self._mail: queue.SimpleQueue[_Job[E] | DynapollError | None] = queue.SimpleQueue()
        self._job_is_out = False
        self._deadline = inf

    # On the run's thread.

    def _is_heard(self) -> bool:
        return True

    def _deliver(self, events: Iterator[E]) -> None:
        self._hand_over(lambda: events)

    def _use_store(self, job: Callable[[], None]) -> None:
        if self._checkpoint.is_kept:
            self._hand_over(job)

    def _report(self, error: DynapollError) -> None:
        self._mail.put(error)

    def _wrap_up(self) -> None:
        self._mail.put(None)

    def _hand_over(self, job: _Job[E]) -> None:
        self._job_is_out = True
        self._mail.put(job)
        while self._job_is_out and not self.ending:
            self._doorbell.sleep(self._clock, None)

    # On the caller's thread.

    def events(self) -> Generator[E, None, None]:
        return self._while_open(self._each_event())

    def pages(self) -> Generator[Iterable[E], None, None]:
        """Take all of a page before asking for the next. An empty one comes at least every
        ``WAIT_SLICE``, so that the caller can get on with work of its own."""
        self._interval = min(self._interval, WAIT_SLICE)
        return self._while_open(self._serve())

    def _while_open(self, results: Iterator[T]) -> Generator[T, None, None]:
        if self._options.timeout is not None:
            self._deadline = real_monotonic() + self._options.timeout
        left_early = False
        self._checkpoint.open(self)
        try:
            yield from results
        except GeneratorExit:
            left_early = True
            raise
        finally:
            self.stop(StopReason.STOPPED)
            self.close_if_threadless()
            self.wait(None)  # Brief: its thread runs none of the user's code.
            try:
                self._checkpoint.close()
            except CheckpointError as error:
                if not left_early:
                    raise
                # After a break, Python would ignore it. close() raises it instead.
                self.save_failure = error
                log_error(error)
        if self.ending and self.ending.error:
            raise self.ending.error

    def _each_event(self) -> Iterator[E]:
        wanted = self._options.event_types
        for page in self._serve():
            for event in page:
                if self._deadline != inf:
                    self._time_left()
                if wanted is None or event.event_type in wanted:
                    yield event

    def _serve(self) -> Iterator[Iterable[E]]:
        until = self._options.until
        if until is not None and until():
            until = None
            self.finish()
        self.start()
        while not self.ending:
            message = self._next_message()
            if callable(message):
                yield message() or ()
                self._job_is_out = False
                self.wake()
            elif not self.ending:
                if message is not None:
                    self._pass_on(message)
                yield ()
            if until is not None and until():
                until = None
                self.finish()

    def _pass_on(self, error: DynapollError) -> None:
        is_first = isinstance(error, SourceError) and not self.stats.polls
        if is_first and getattr(error, "code", None) in self._options.fatal_at_first:
            raise error
        self._options.on_error(error)

    def _next_message(self) -> _Job[E] | DynapollError | None:
        """``None`` if an interval passes without one."""
        quiet_at = real_monotonic() + self._interval
        left = self._interval
        while left > 0:
            self._checkpoint.tend()
            try:
                return self._mail.get(timeout=min(left, self._time_left(), WAIT_SLICE))
            except queue.Empty:
                left = quiet_at - real_monotonic()
        if self._options.on_quiet and ((stats := self.stats).polls or stats.standing_by):
            self._options.on_quiet(stats)
        return None

    def _time_left(self) -> float:
        if (left := self._deadline - real_monotonic()) <= 0:
            raise FollowTimeoutError(
                f"Gave up following {self.name!r} after {self._options.timeout:g} s."
            )
        return left


class Follower(Generic[E]):
    """The events of one run, as an iterator and a context manager. It starts at the first ``next``.

    An event counts as done when the next is asked for. Inside ``with`` it is a plain iterator,
    which the end of the block closes. Outside, leaving a loop over it closes it.
    """

    def __init__(
        self,
        name: str,
        source: Source[E],
        pace: Pace,
        checkpoint: Checkpoint,
        options: LoopOptions,
        clock: Clock | None = None,
    ) -> None:
        self._run = LoopRun(name, source, pace, clock or SystemClock(), checkpoint, options)
        # Only this object refers to it, so dropping this object closes it at once.
        self._events = self._run.events()
        self._in_with = self._was_left = False

    @property
    def reason(self) -> StopReason | None:
        """Why the loop ended, once it has."""
        return None if (ending := self._run.ending) is None else ending.reason

    def stop(self) -> None:
        """End the loop once the event in hand is done. Safe in a thread or a signal handler."""
        self._run.stop(StopReason.STOPPED)

    def close(self) -> None:
        """Leave now, as ``break`` does. Call it on the thread that iterates.

        Raises if the last save of the checkpoint failed.
        """
        self._events.close()
        failure, self._run.save_failure = self._run.save_failure, None
        if failure is not None:
            raise failure

    def __iter__(self) -> Iterator[E]:
        return self if self._in_with else self._until_left()

    def __next__(self) -> E:
        if self._was_left:
            self._warn_of_leaving()
        return next(self._events)

    def __enter__(self) -> Self:
        self._in_with = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _until_left(self) -> Iterator[E]:
        """A generator that only the loop holds, so Python closes it when the loop is left."""
        if self._was_left:
            self._warn_of_leaving()
        try:
            yield from self._events
        except GeneratorExit:
            self._was_left = True
            raise

    def _warn_of_leaving(self) -> None:
        self._was_left = False
        logger.warning(
            "Following %s ended when a loop over it was left, so it has no more events. To read "
            "it in parts, use it in a 'with' block.",
            self._run.name,
        )
