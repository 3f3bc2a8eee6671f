"""Runs the mirrors of one command, each on a thread of its own, until they end or are stopped.

A call to a database can block for any length of time, and SQLite holds signals back meanwhile. So
the main thread makes none. It only waits for the mirrors, a signal or the timeout.
"""

import contextlib
import threading
from collections.abc import Sequence
from math import inf

from dynapoll._util.interrupts import until_signalled
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.errors import FollowTimeoutError
from dynapoll.metrics.watch import Watch
from dynapoll.mirror.bookkeeping import EmptiedError
from dynapoll.mirror.following import Copy, Mirror
from dynapoll.run.calls import Calls
from dynapoll.sinks.foreground import Foreground
from dynapoll.terminal.console import Console

# The seconds between two reports of progress to the database.
_BEAT_EVERY = 0.5
# The seconds between two checks of the timeout, or of the lock that another mirror holds.
_CHECK_EVERY = 0.1
# The seconds that a stop waits for the database. Leaving sooner than it answers is safe, because
# an unfinished transaction rolls back both the rows and the position.
_STOP_WAIT = 1
# SQLite doesn't wait for a connection that is turning its write-ahead log on.
_connecting = threading.Lock()


class Session:
    """Keeps one copy. ``resync`` copies every item afresh, and ``ends`` stops once caught up."""

    def __init__(self, copy: Copy, console: Console, *, resync: bool, ends: bool) -> None:
        self._copy, self._console, self._resync, self._ends = copy, console, resync, ends
        self._calls = Calls()
        self._mirror = Mirror(copy, console.note, self._calls)
        self.watch = Watch(lambda: self._mirror.run, self._calls)
        self.thread = threading.Thread(target=self._work, daemon=True)
        self.error: Exception | None = None
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        self._mirror.run.abandon()

    def _work(self) -> None:
        database = self._copy.database
        try:
            with contextlib.closing(database), database.explaining_errors():
                with _connecting:
                    self._copy.connect(read_only=False)
                database.on_blocked = lambda text: self._console.note(text, "yellow")
                self._wait_for_lock()
                while not self._is_stopped:
                    try:
                        return self._keep_up()
                    except EmptiedError as error:
                        self._console.note(f"{error} Starting a new backfill.")
                        self._mirror = Mirror(self._copy, self._console.note, self._calls)
        except Exception as error:
            self.error = error

    def _wait_for_lock(self) -> None:
        if not (database := self._copy.database).try_lock():
            self._mirror.run.stand_by()
            self._console.note(
                f"Another mirror is writing to {database.place}. Waiting until it stops…"
            )
            while not (self._is_stopped or database.try_lock()):
                threading.Event().wait(_CHECK_EVERY)

    def _keep_up(self) -> None:
        mirror, console, place = self._mirror, self._console, self._copy.database.place
        mirror.claim(resync=self._resync)
        console.note(f"Copying {quoted(self._copy.original.name)} to {place}.")
        foreground = Foreground(
            on_error=console.backing_off, on_backfill=console.backfill_bar, patience=_BEAT_EVERY
        )
        if self._ends:
            mirror.run.finish()
        beat_at = real_monotonic() + _BEAT_EVERY
        with contextlib.closing(foreground.turns(mirror.run)) as turns:
            for _ in turns:
                if real_monotonic() >= beat_at:
                    mirror.beat()
                    beat_at = real_monotonic() + _BEAT_EVERY
                foreground.patience = beat_at - real_monotonic()
        mirror.beat(is_last=True)
        if (ending := mirror.run.ending) and ending.error:
            raise ending.error
        if self._ends and not self._is_stopped:
            console.note(f"The copy {place} is up to date.")


def supervise(sessions: Sequence[Session], timeout: float | None) -> int | None:
    """Runs the sessions, and stops them all if one fails. Returns any signal that stopped them."""
    deadline, stopped = real_monotonic() + (inf if timeout is None else timeout), []

    def stop() -> None:
        stopped.append(True)
        for session in sessions:
            session.stop()

    def work() -> None:
        for session in sessions:
            session.thread.start()
        while not stopped and (alive := [s for s in sessions if s.thread.is_alive()]):
            if has_timed_out := real_monotonic() >= deadline:
                alive[0].error = FollowTimeoutError(f"Timed out after {timeout:g} s.")
            if has_timed_out or any(session.error for session in sessions):
                stop()
            alive[0].thread.join(_CHECK_EVERY)
        give_up_at = real_monotonic() + _STOP_WAIT
        for session in sessions:
            session.thread.join(max(give_up_at - real_monotonic(), 0))

    caught = until_signalled(work, stop)
    if error := next((session.error for session in sessions if session.error), None):
        raise error
    return caught
