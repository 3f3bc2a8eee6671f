"""Turns a run's loop on the thread of a ``for`` loop or a command."""

import threading
from collections.abc import Callable, Generator, Set
from math import inf
from typing import Any

import attrs

from dynapoll._util.calling import check_result
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.errors import DynapollError, FollowTimeoutError, InputError, ReceiverError
from dynapoll.run.loop import Run
from dynapoll.run.narration import log_error
from dynapoll.run.stats import BackfillProgress, Stats


@attrs.define(kw_only=True)
class Foreground:
    """How one run is to be turned. Raises ``InputError`` for a wrong ``timeout`` or ``until``."""

    # The seconds that the whole run may take. It never interrupts the handling of an event.
    timeout: float | None = None
    # Asked between pages and at each interval. Once it returns true, the run is asked to finish.
    until: Callable[[], object] | None = None
    # Is given each error that the run carries on after, and each handler's failure.
    on_error: Callable[[DynapollError], None] = log_error
    on_note: Callable[[str], None] = lambda text: None
    # Called when an interval passes with no event, once a read has worked or while standing by.
    on_quiet: Callable[[Stats], None] | None = None
    # Is given a running backfill's progress every ``backfill_every`` seconds, and then ``None``.
    on_backfill: Callable[[BackfillProgress | None], None] | None = None
    backfill_every: float = 0.5
    # The codes of errors that most likely mean a wrong address if no poll has worked yet.
    fatal_at_first: Set[str] = frozenset()
    # The most seconds that one turn may sleep.
    patience: float = inf
    # The failure of the last save, if the run was left early and so couldn't raise it.
    save_failure: DynapollError | None = attrs.field(default=None, init=False)
    # When ``on_backfill`` is next due. It is infinite unless a backfill's progress is showing.
    _progress_at: float = attrs.field(default=inf, init=False)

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

    def turns(self, run: Run[Any]) -> Generator[None, None, None]:
        """Opens the run, yields after each turn, and closes the run however that ends.

        Then raises the error that ended it, a handler's failure, or ``FollowTimeoutError``.
        """
        run.report, run.note = lambda error: self._report(run, error), self.on_note
        if self.timeout is not None:
            run.deadline = real_monotonic() + self.timeout
        run.open()
        was_left = False
        try:
            run.begin(threading.current_thread())
            has_timed_out = yield from self._until_ended(run)
        except GeneratorExit:
            was_left = True
            raise
        finally:
            failure = run.close()
            self._tell_of_backfill(None)
            if failure and not was_left:
                raise failure
            if failure:  # After a break, Python would ignore an exception from the generator.
                self.save_failure = failure
                log_error(failure)
        if error := (run.ending and run.ending.error) or run.life.failure:
            raise error
        if has_timed_out:
            raise FollowTimeoutError(f"Gave up following {run.name!r} after {self.timeout:g} s.")

    def _until_ended(self, run: Run[Any]) -> Generator[None, None, bool]:
        interval, has_timed_out = run.config.interval, False
        self._ask_until(run)
        events, quiet_at = 0, real_monotonic() + interval
        while True:
            wake_at = min(quiet_at if self.until or self.on_quiet else inf, self._progress_at)
            wake_at = wake_at if run.ending else min(wake_at, run.deadline)
            if not run.turn(min(wake_at - real_monotonic(), self.patience)):
                return has_timed_out
            yield
            if (now := real_monotonic()) >= run.deadline and not run.ending:
                has_timed_out = True
                run.stop()
            if self.on_backfill and not now < self._progress_at < inf:
                self._tell_of_backfill(run.source.backfill and run.stats.backfill)
            if (is_quiet := run.ledger.events == events) and now < quiet_at:
                continue
            events, quiet_at = run.ledger.events, now + interval
            if is_quiet and self.on_quiet and ((stats := run.stats).polls or stats.standing_by):
                self.on_quiet(stats)
            self._ask_until(run)

    def _tell_of_backfill(self, progress: BackfillProgress | None) -> None:
        if self.on_backfill and (progress or self._progress_at < inf):
            self._progress_at = real_monotonic() + self.backfill_every if progress else inf
            self.on_backfill(progress)

    def _ask_until(self, run: Run[Any]) -> None:
        if self.until is not None and check_result(self.until()):
            self.until = None
            run.finish()

    def _report(self, run: Run[Any], error: DynapollError) -> None:
        if run.ending and not isinstance(error, ReceiverError):
            return  # It is raised instead, or no longer matters.
        if getattr(error, "code", None) in self.fatal_at_first and not run.stats.polls:
            raise error
        self.on_error(error)
