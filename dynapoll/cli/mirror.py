"""Defines ``mirror``, which keeps a SQL copy of a table or, with ``--verify``, checks one.

The copying and comparing are done by the package ``dynapoll.mirror``. This module checks the flags,
handles signals and the timeout, and prints progress. A database's address may hold a password, so
no message here quotes it.
"""

import collections
import contextlib
import math
import signal
import sys
import threading
from typing import Any

import click

from dynapoll._util.interrupts import until_signalled
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable, quoted
from dynapoll.cli.arguments import takes
from dynapoll.commands import exits, flags
from dynapoll.commands.following import serving_metrics
from dynapoll.config import load_config
from dynapoll.errors import FollowTimeoutError, InputError
from dynapoll.events import id_text
from dynapoll.mirror.bookkeeping import Bookkeeping, EmptiedError
from dynapoll.mirror.database import Database
from dynapoll.mirror.following import Mirror
from dynapoll.mirror.original import Original
from dynapoll.mirror.targets import POSTGRES, database_at, sql_name
from dynapoll.mirror.verifying import Finding, Verification
from dynapoll.sinks.foreground import Foreground
from dynapoll.terminal.console import Console, silence_stdout
from dynapoll.terminal.times import duration

# The seconds between two reports of progress to the database.
_REPORT_EVERY = 0.5
# The seconds between two checks of the timeout, or of the lock that another mirror holds.
_CHECK_EVERY = 0.1
# The seconds that a stop waits for the database. Leaving sooner than it answers is safe, because
# an unfinished transaction rolls back both the rows and the position.
_STOP_WAIT = 1
_VERIFY_TIMEOUT = 60
_DIFFERS = 1


@click.command()
# Extra targets are accepted here and refused below, since click's error would print a password.
@click.argument("targets", metavar="TARGET", nargs=-1)
@takes(*flags.FOR_MIRROR)
def mirror(targets: tuple[str, ...], **options: Any) -> int:
    """Keep an exact copy of the table in TARGET, a SQLite file or a postgresql:// address.

    Exit status: 0 done, 1 --verify found differences, 2 usage or settings, 3 can't read or write,
    124 timed out, 130 interrupted.
    """
    if len(targets) != 1:
        raise InputError("Give one TARGET, such as copy.db. Name the DynamoDB table with --table.")
    # The error for a flag's bad value would quote it.
    if any(POSTGRES.search(str(value)) for value in options.values()):
        raise InputError("Give the database's address as TARGET, and not as the value of a flag.")
    if options["verify"] and (unfit := [n for n in ("resync", "metrics") if options[n]]):
        raise InputError(f"--verify only reads the copy, so it can't go with --{unfit[0]}.")
    config, timeout = load_config(**flags.settings_from(options)), flags.timeout_from(options)
    table, original = sql_name(options["into"], config.table_name), Original.describe(config)
    database = database_at(targets[0], table, original.key_types.values())
    bookkeeping = Bookkeeping(database, original.identity)
    console = Console(sys.stdout, sys.stderr)
    with contextlib.ExitStack() as stack:
        stack.enter_context(database.explaining_errors())
        stack.callback(console.progress, "")
        if options["verify"]:
            stack.callback(database.close)
            database.connect(read_only=True)
            verification = Verification(original, database, bookkeeping)
            return _verify(verification, original, database, console, timeout)
        resync, ends = options["resync"], options["resync"] or options["no_follow"]
        began = real_monotonic()
        while True:
            copy, port = Mirror(config, original, database, bookkeeping), options["metrics"]
            session = _Session(copy, original, database, bookkeeping, console, timeout, began)
            try:
                with serving_metrics(copy.run, port):
                    return session.run(resync=resync, ends=ends)
            except EmptiedError as error:
                console.note(f"{error} Starting a new backfill.")


class _Session:
    """One run of the mirror, from connecting to the database until closing it.

    A call to a database can block for any length of time, and SQLite holds signals back meanwhile.
    So a worker thread makes every such call of the session's. The main thread only waits for the
    worker, a signal or the timeout, and so can always exit promptly.
    """

    def __init__(
        self,
        copy: Mirror,
        original: Original,
        database: Database,
        bookkeeping: Bookkeeping,
        console: Console,
        timeout: float | None,
        began: float,
    ) -> None:
        self._copy, self._original, self._database = copy, original, database
        self._bookkeeping, self._console, self._timeout = bookkeeping, console, timeout
        self._deadline = math.inf if timeout is None else began + timeout
        self._is_stopped = False
        self._backfills_told = 0
        self._error: Exception | None = None

    def run(self, *, resync: bool, ends: bool) -> int:
        """Runs the mirror, and returns the exit status or raises the error that ended it.

        ``resync`` copies every item afresh. ``ends`` stops once the copy has caught up.
        """
        worker = threading.Thread(target=self._work_and_close, args=(resync, ends), daemon=True)
        caught = until_signalled(lambda: self._supervise(worker), self._stop)
        error = self._error
        # The caller would answer an emptying with another run, and so ignore the signal.
        if error is not None and not (caught and isinstance(error, EmptiedError)):
            raise error
        if caught == signal.SIGINT:
            return exits.INTERRUPTED
        # SIGTERM is how a supervisor is meant to stop a mirror that would never end by itself.
        return exits.TERMINATED if caught and ends else exits.OK

    def _supervise(self, worker: threading.Thread) -> None:
        """Starts the worker, and waits until it ends, a stop is asked for, or the time is up."""
        worker.start()
        while worker.is_alive() and not self._is_stopped:
            if real_monotonic() >= self._deadline:
                self._error = FollowTimeoutError(f"Timed out after {self._timeout:g} s.")
                self._stop()
            worker.join(_CHECK_EVERY)
        worker.join(_STOP_WAIT)

    def _stop(self) -> None:
        self._is_stopped = True
        self._copy.run.abandon()

    # The methods below run on the worker's thread.

    def _work_and_close(self, resync: bool, ends: bool) -> None:
        try:
            self._work(resync, ends)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._database.close()

    def _work(self, resync: bool, ends: bool) -> None:
        """Waits for the copy's lock, which one mirror holds at a time, and then copies."""
        copy, console, place = self._copy, self._console, self._bookkeeping.place
        self._database.connect(read_only=False)
        if not self._database.try_lock():
            console.note(f"Another mirror is writing to {place}. Waiting until it stops…")
            while not (self._is_stopped or self._database.try_lock()):
                threading.Event().wait(_CHECK_EVERY)
        if self._is_stopped:
            return
        copy.claim(resync=resync)
        console.note(f"Copying {quoted(self._original.arn.rpartition('/')[2])} to {place}.")
        foreground = Foreground(
            on_error=console.backing_off, on_backfill=console.backfill_bar, patience=_REPORT_EVERY
        )
        if ends:
            copy.run.finish()
        report_at = real_monotonic() + _REPORT_EVERY
        with contextlib.closing(foreground.turns(copy.run)) as turns:
            for _ in turns:
                if real_monotonic() >= report_at:
                    self._report_progress()
                    report_at = real_monotonic() + _REPORT_EVERY
                foreground.patience = report_at - real_monotonic()
        self._report_progress()
        if (ending := copy.run.ending) and ending.error:
            raise ending.error
        if ends and not self._is_stopped:
            console.note("The copy is up to date.")

    def _report_progress(self) -> None:
        copy = self._copy
        copy.beat()
        if self._backfills_told < copy.backfills:
            self._backfills_told = copy.backfills
            self._console.note("The backfill has finished, so the copy has every item.")


def _verify(
    verification: Verification,
    original: Original,
    database: Database,
    console: Console,
    timeout: float | None,
) -> int:
    """Prints each key at which the copy differs, and then a verdict. Returns the exit status.

    An item is unsettled if it changed again while being checked. That isn't a difference.
    """
    counts = collections.Counter[Finding]()
    try:
        for finding, key in verification.findings(
            _VERIFY_TIMEOUT if timeout is None else timeout,
            lambda: console.progress(_progress(verification.items, original)),
        ):
            console.progress("")
            counts[finding] += 1
            if finding is not Finding.UNSETTLED:
                parts = (printable(id_text(part)) for part in key if part is not None)
                console.text("\t".join([finding.value, *parts]))
        _sum_up(counts.copy(), verification, database, console)
    except BrokenPipeError:  # Other commands then exit with 0, which here would mean "agrees".
        silence_stdout()
    return _DIFFERS if counts.keys() - {Finding.UNSETTLED} else exits.OK


def _sum_up(
    counts: collections.Counter[Finding],
    verification: Verification,
    database: Database,
    console: Console,
) -> None:
    """Prints the verdict of ``--verify``, and what to do about it, to standard error."""
    unsettled = counts.pop(Finding.UNSETTLED, 0)
    found = ", ".join(f"{counts[kind]:,} {kind.value}" for kind in Finding if kind in counts)
    verdict = f"differs from the table: {found}" if found else "agrees with the table"
    items = f"{verification.items:,} item{'s' * (verification.items != 1)}"
    console.note(f"The copy {verdict}. The table has {items}.", "red" if found else "green")
    if unsettled:
        console.note(f"Unsettled: {unsettled:,}, which changed again while being checked.")
    if not verification.is_live:
        state = verification.state
        if state.is_backfilling or state.complete_through is None:
            age = "the last one stopped before its backfill had finished"
        else:
            age = f"the copy is {duration(max(database.now() - state.complete_through, 0))} old"
        console.note(f"No mirror is running, and {age}.")
    elif found:
        console.note("To mend it, stop the mirror and run it once with --resync.")


def _progress(count: int, original: Original) -> str:
    """Returns a line of progress, with a percentage while DynamoDB's estimate is plausible."""
    if count > (estimate := original.estimated_items) or not estimate:
        return f"Comparing: {count:,} items"
    return f"Comparing: {count:,} of about {estimate:,} items ({count / estimate:.0%})"
