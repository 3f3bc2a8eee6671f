"""Defines ``mirror``, which keeps a SQL copy of a table or, with ``--verify``, checks one.

The copying and comparing are done by the package ``dynapoll.mirror``. This module checks the flags,
handles signals and the timeout, and prints progress. A database's address may hold a password, so
no message here quotes it.
"""

import collections
import contextlib
import gc
import signal
import sys
from collections.abc import Mapping
from typing import Any

import click

from dynapoll._util.text import printable, quoted
from dynapoll.cli.arguments import one_name, takes
from dynapoll.commands import exits, flags
from dynapoll.config import load_config
from dynapoll.errors import InputError
from dynapoll.events import id_text
from dynapoll.metrics import serve_watches
from dynapoll.metrics.watch import Watch
from dynapoll.mirror.database import Database
from dynapoll.mirror.following import Copy
from dynapoll.mirror.original import Original
from dynapoll.mirror.session import Session, supervise
from dynapoll.mirror.targets import POSTGRES, database_at
from dynapoll.mirror.verifying import Finding, Verification
from dynapoll.terminal.console import Console, silence_stdout
from dynapoll.terminal.times import duration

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
    timeout, console = flags.timeout_from(options), Console(sys.stdout, sys.stderr)
    copies = _copies(targets[0], options)
    with contextlib.ExitStack() as stack:
        stack.callback(console.progress, "")
        if options["verify"]:
            return max(_verify(copy, console, timeout, len(copies) > 1) for copy in copies)
        resync, ends = options["resync"], options["resync"] or options["no_follow"]
        sessions = [Session(copy, console, resync=resync, ends=ends) for copy in copies]
        if options["metrics"] is not None:
            watches: dict[str | None, Watch] = {
                c.original.name: s.watch for c, s in zip(copies, sessions, strict=True)
            }
            stack.enter_context(serve_watches(watches, options["metrics"]))
        # A backfill makes objects by the page, and the collector would look at each several times.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(10_000)
        caught = supervise(sessions, timeout)
    if caught == signal.SIGINT:
        return exits.INTERRUPTED
    # SIGTERM is how a supervisor is meant to stop a mirror that would never end by itself.
    return exits.TERMINATED if caught and ends else exits.OK


def _copies(target: str, options: Mapping[str, Any]) -> list[Copy]:
    """Describes each table, and returns where it is to be copied."""
    tables, names, copies = options["table_name"] or [None], options["into"], list[Copy]()
    if names and len(names) != len(tables):
        raise InputError("Give --into once for each --table, in the same order, or not at all.")
    excluded = frozenset(one_name("--exclude", [path]) or "" for path in options["exclude"])
    if any(not path or path != path.strip() for path in excluded):
        raise InputError("--exclude needs an attribute's name, with no space around it.")
    for table, into in zip(tables, names or [None] * len(tables), strict=True):
        config = load_config(**flags.settings_from({**options, "table_name": table}))
        original = Original.describe(config)
        if keys := excluded & original.key_types.keys():
            raise InputError(
                f"{quoted(min(keys))} is a key of {quoted(original.name)}, so it can't be excluded."
            )
        database = database_at(target, into, config.table_name, original.key_types.values())
        copy = Copy(config, original, database, excluded, into is None)
        for other in copies:
            if other.original.name == original.name:
                raise InputError(f"--table {quoted(original.name)} is given twice.")
            if shared := other.names & copy.names:
                raise InputError(
                    f"The copies of {quoted(other.original.name)} and {quoted(original.name)} "
                    f"would both use the name {min(shared, key=len)}. Name each with --into."
                )
        copies.append(copy)
    return copies


def _verify(copy: Copy, console: Console, timeout: float | None, is_one_of_many: bool) -> int:
    """Prints each key at which the copy differs, and then a verdict. Returns the exit status.

    An item is unsettled if it changed again while being checked. That isn't a difference.
    """
    original, database, counts = copy.original, copy.database, collections.Counter[Finding]()
    with contextlib.closing(database), database.explaining_errors():
        copy.connect(read_only=True)
        verification = Verification(copy)
        if is_one_of_many:
            console.note(f"Comparing {quoted(original.name)} with {database.place}.")
        try:
            for finding, key in verification.findings(
                _VERIFY_TIMEOUT if timeout is None else timeout,
                lambda: console.progress(_progress(verification.items, original)),
            ):
                console.progress("")
                counts[finding] += 1
                if finding is not Finding.UNSETTLED:
                    table = [printable(original.name)] * is_one_of_many
                    parts = (printable(id_text(part)) for part in key if part is not None)
                    console.text("\t".join([finding.value, *table, *parts]))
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
