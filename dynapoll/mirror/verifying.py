"""Compares a SQL copy with its DynamoDB table, for ``mirror --verify``. It changes neither.

Writers and a mirror may be running meanwhile, so a difference doesn't yet prove a fault:

1. The whole copy is read, and then the whole table. A key on which they disagree is a *suspect*.
2. If a mirror is running, it may simply not have had the latest write. So the comparison waits
   until the mirror has caught up, and then reads each suspect again. It does this up to twice.
3. The suspects that remain are reported. One that changed between the reads is only *unsettled*.

With no mirror running, the suspects are reported at once.
"""

import contextlib
import enum
import hashlib
import json
import pickle
import sqlite3
import threading
from collections.abc import Callable, Iterator
from decimal import Decimal

from dynapoll.errors import InputError, SourceError
from dynapoll.mirror.bookkeeping import State
from dynapoll.mirror.database import Row, normalised
from dynapoll.mirror.exclusions import strip
from dynapoll.mirror.following import Copy
from dynapoll.mirror.original import Item, Key

# How many times the suspects are read again. An item that is changed and changed back can fool one
# recheck, but is unlikely to fool two.
_RECHECKS = 2
# A mirror knows DynamoDB's time only in whole seconds, so it can overstate its progress by one.
_CLOCK_ERROR = 1
# The seconds between reads of the mirror's progress, while waiting for it to catch up.
_POLL_EVERY = 0.2


class Finding(enum.Enum):
    MISSING = "missing"
    EXTRA = "extra"
    DIFFERENT = "different"
    # The item changed again while it was being checked, so its row may well be right.
    UNSETTLED = "unsettled"


class Verification:
    """One comparison. It keeps keys and digests in a temporary file, so its memory doesn't grow."""

    def __init__(self, copy: Copy) -> None:
        self._original, self._database = copy.original, copy.database
        self._bookkeeping = copy.bookkeeping()
        # How many items the scan has found.
        self.items = 0
        self.state = self._read_state()
        self._bookkeeping.check_excluded(self.state, copy.excluded)
        # Whether a mirror was running throughout, so that the suspects could be read again.
        self.is_live = copy.database.is_locked()

    def findings(
        self, timeout: float, on_page: Callable[[], None]
    ) -> Iterator[tuple[Finding, Key]]:
        """Runs the comparison, and yields a finding and a key for each row that doesn't match.

        ``on_page`` is called after each page of the table's scan. Raises ``SourceError`` if a
        running mirror is backfilling, or takes over ``timeout`` seconds to catch up.
        """
        if self.is_live:
            self._refuse_if_backfilling()
        with _in_a_temporary_file() as self._scratch:
            self._compare(on_page)
            for number in range(_RECHECKS):
                has_suspects = self._scratch.execute("SELECT 1 FROM suspects").fetchone()
                with self._database.explaining_errors():
                    if not (has_suspects and self._await_mirror(timeout)):
                        break
                self._recheck(is_first=number == 0)
            for key, in_copy, in_table, has_changed in self._scratch.execute(
                "SELECT key, in_copy, in_table, has_changed FROM suspects"
            ):
                yield _finding(in_copy, in_table, has_changed), pickle.loads(key)

    def _compare(self, on_page: Callable[[], None]) -> None:
        """Fills the temporary table ``suspects`` with the keys on which the two sides disagree."""
        scratch, database = self._scratch, self._database
        scratch.execute(
            "CREATE TABLE suspects (id PRIMARY KEY, key, in_copy, in_table, has_changed DEFAULT 0)"
        )
        scratch.executemany(
            "INSERT INTO suspects (id, key, in_copy) VALUES (?, ?, ?)",
            (
                (row.id, pickle.dumps(row.key), _digest(row))
                for rows in database.pages()
                for row in rows
            ),
        )
        for page in self._original.pages():
            keys = list(map(self._original.key_of, page))
            scratch.executemany(
                "INSERT INTO suspects (id, key, in_table) VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET key = excluded.key, in_table = excluded.in_table",
                (
                    (row.id, pickle.dumps(key), _digest(row))
                    for key, row in zip(keys, map(self._row_for, keys, page), strict=True)
                ),
            )
            self.items += len(page)
            on_page()
        scratch.execute("DELETE FROM suspects WHERE in_copy = in_table")

    def _await_mirror(self, timeout: float) -> bool:
        """Waits until the copy has every write made so far. Returns False if no mirror runs."""
        began = self._database.now()
        while True:
            self.is_live, self.state = self._database.is_locked(), self._read_state()
            if not self.is_live:
                return False
            self._refuse_if_backfilling()
            if (self.state.complete_through or 0) >= began + _CLOCK_ERROR:
                return True
            if self._database.now() >= began + timeout:
                raise SourceError(
                    f"The mirror of {self._database.place} hasn't caught up within {timeout:g} "
                    "s, so the copy can't be judged. See why it is behind, or raise --timeout.",
                    code="Behind",
                )
            threading.Event().wait(_POLL_EVERY)

    def _recheck(self, *, is_first: bool) -> None:
        """Reads each suspect again, drops those that now agree, and notes those that changed."""
        scratch, database, number = self._scratch, self._database, 0
        while suspect := scratch.execute(
            "SELECT rowid, id, key, in_copy, in_table FROM suspects WHERE rowid > ? "
            "ORDER BY rowid LIMIT 1",
            (number,),
        ).fetchone():
            number, row_id, pickled, was_in_copy, was_in_table = suspect
            with database.explaining_errors():
                in_copy, in_table = _digest(database.find(row_id)), was_in_table
            if in_copy != was_in_table:
                item = self._original.get(key := pickle.loads(pickled))
                row = None if item is None else self._row_for(key, item)
                # A row that was added by hand can have the key of an item, and yet another id.
                in_table = _digest(row) if row and row.id == row_id else None
            if in_copy == in_table:
                scratch.execute("DELETE FROM suspects WHERE rowid = ?", (number,))
            else:
                # Before the first wait, the copy may have changed only because it was behind.
                has_changed = in_table != was_in_table or (in_copy != was_in_copy and not is_first)
                scratch.execute(
                    "UPDATE suspects SET in_copy = ?, in_table = ?, "
                    "has_changed = has_changed OR ? WHERE rowid = ?",
                    (in_copy, in_table, has_changed, number),
                )

    def _row_for(self, key: Key, item: Item) -> Row:
        strip(item, self.state.layout.excluded)
        return self._database.row_for(key, item)

    def _read_state(self) -> State:
        if (state := self._bookkeeping.read()) is None:
            raise InputError(
                f"There is no copy {self._database.place}. Check --table and --into, or make "
                "the copy first, by leaving out --verify."
            )
        return state

    def _refuse_if_backfilling(self) -> None:
        if self.state.is_backfilling:
            raise SourceError(
                f"The mirror of {self._database.place} is backfilling, so the copy can't be "
                "judged yet. Try again when that has finished.",
                code="Backfilling",
            )


@contextlib.contextmanager
def _in_a_temporary_file() -> Iterator[sqlite3.Connection]:
    """The block must explain the errors of a copy in SQLite, or they are blamed on this file."""
    try:
        with contextlib.closing(sqlite3.connect("")) as scratch:
            yield scratch
    except sqlite3.Error as error:
        raise SourceError(
            f"--verify can't use its temporary file: {error}. The copy isn't at fault. Make room "
            "in the temporary folder, or choose another with SQLITE_TMPDIR.",
            code="TemporaryFile",
        ) from error


def _finding(in_copy: bytes | None, in_table: bytes | None, has_changed: bool) -> Finding:
    if has_changed:
        return Finding.UNSETTLED
    if in_copy is None:
        return Finding.MISSING
    return Finding.EXTRA if in_table is None else Finding.DIFFERENT


def _digest(row: Row | None) -> bytes | None:
    """Returns a hash of the row's content that ignores the order, spacing and form of its JSON."""
    if row is None:
        return None
    try:
        text = _canonical(_parse(row.item))
    except (ValueError, TypeError, RecursionError):  # SQLite lets anything be put there by hand.
        text = ""
    return hashlib.blake2b(f"{row.key!r}{text}".encode(), digest_size=16).digest()


_parse = json.JSONDecoder(parse_float=lambda text: normalised(Decimal(text))).decode
# No attribute has an empty name, so a fraction written in this way can't equal any other value.
_canonical = json.JSONEncoder(sort_keys=True, default=lambda number: {"": str(number)}).encode
