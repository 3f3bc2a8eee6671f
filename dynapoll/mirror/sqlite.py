"""Stores a copy in a SQLite file, which other programs can query while the mirror writes to it."""

import contextlib
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from dynapoll._util.files import FileLock, create_private
from dynapoll._util.times import now_micros
from dynapoll.mirror.database import MARKER, Changes, Database, Row, normalised, to_json
from dynapoll.mirror.original import Item, Key

if sys.platform != "win32":
    import fcntl

# A column for numeric keys has no declared type. A number that SQLite can't hold exactly is stored
# as text, and a NUMERIC column would convert that text and round it.
_COLUMN_TYPES = {"S": "TEXT", "N": "", "B": "BLOB"}
# The seconds to wait for another writer, such as the mirror of another table in the same file.
_BUSY_TIMEOUT = 60


class Sqlite(Database):
    """Each copy's lock is its own file beside the database, so mirrors can share a database."""

    _errors = (sqlite3.Error, OSError)

    def __init__(self, path: str, table: str, key_types: Iterable[str]) -> None:
        super().__init__(path, table, key_types)
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        # SQLite ignores the case of a table's name, so the lock must too.
        self._lock_path = Path(f"{self._path}-{quote(table.lower(), safe='')}")
        self._primary_key = ", ".join(["partition_key", "sort_key"][: len(self._key_types)])

    def connect(self, *, read_only: bool) -> None:
        if not read_only:
            create_private(self._path)
        address = f"{self._path.as_uri()}?mode={'ro' if read_only else 'rwc'}"
        self._db = sqlite3.connect(
            address, _BUSY_TIMEOUT, uri=True, isolation_level=None, check_same_thread=False
        )
        self._closing.callback(self._db.close)
        self._file = self._path.stat()
        if not read_only:
            # With a write-ahead log, queries don't hold the mirror up. A power cut can undo the
            # last few commits, but it undoes their rows and their position together.
            self.execute("PRAGMA journal_mode = WAL")
            self.execute("PRAGMA synchronous = NORMAL")

    def execute(self, statement: str, *params: object) -> Sequence[Any]:
        named = {str(number): value for number, value in enumerate(params, 1)}
        return self._db.execute(statement, named).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        # If the file has been deleted or replaced, SQLite would go on writing to the old one, which
        # nobody can open any more.
        if not os.path.samestat(self._file, self._path.stat()):
            raise OSError("the file has been replaced")
        self.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def now(self) -> float:
        return now_micros() / 1e6

    def try_lock(self) -> bool:
        try:
            self._closing.callback(FileLock(self._lock_path, wait=False).close)
        except BlockingIOError:
            return False
        return True

    def is_locked(self) -> bool:
        try:
            with contextlib.suppress(FileNotFoundError), open(f"{self._lock_path}.lock") as file:
                if sys.platform == "win32":
                    FileLock(self._lock_path, wait=False).close()
                else:
                    # A shared lock needs no right to write, and another verifier can't mistake it
                    # for a mirror's lock.
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def lock_schema(self) -> None:
        """Does nothing, because SQLite allows only one writing transaction at a time."""

    def has_marker(self, table: str) -> bool | None:
        found = self.execute("SELECT sql FROM sqlite_master WHERE name = $1 COLLATE NOCASE", table)
        return f"CONSTRAINT {MARKER} " in found[0][0] if found else None

    def create_table(self) -> None:
        partition_type, sort_type, *_ = (*map(_COLUMN_TYPES.get, self._key_types), "")
        self.execute(
            f"CREATE TABLE {self._quoted} (partition_key {partition_type} NOT NULL, "
            f"sort_key {sort_type}, item TEXT NOT NULL, generation INTEGER NOT NULL, "
            f"PRIMARY KEY ({self._primary_key}), CONSTRAINT {MARKER} CHECK (generation >= 0))"
        )

    def write(self, changes: Changes) -> None:
        self._db.executemany(
            f"DELETE FROM {self._quoted} WHERE partition_key = ? AND sort_key IS ?",
            (_columns(key) for key, change in changes.items() if change is None),
        )
        self._db.executemany(
            f"INSERT INTO {self._quoted} (partition_key, sort_key, item, generation) "
            f"VALUES (?, ?, CAST(? AS TEXT), ?) ON CONFLICT ({self._primary_key}) "
            "DO UPDATE SET item = excluded.item, generation = excluded.generation",
            (
                (*_columns(key), to_json(change[0]), change[1])
                for key, change in changes.items()
                if change is not None
            ),
        )

    def rows(self, limit: int | None = None) -> Iterator[Row]:
        return self._select("LIMIT ?", limit or -1)

    def find(self, row_id: bytes) -> Row | None:
        where = "WHERE partition_key = ? AND sort_key IS ?"
        return next(iter([*self._select(where, *msgspec.msgpack.decode(row_id))]), None)

    def row_for(self, key: Key, item: Item) -> Row:
        return self._row(*_columns(key), to_json(item).decode())

    def _select(self, where: str, *params: object) -> Iterator[Row]:
        statement = f"SELECT partition_key, sort_key, item FROM {self._quoted} {where}"
        return (self._row(*columns) for columns in self._db.execute(statement, params))

    def _row(self, partition_key: Any, sort_key: Any, item: str) -> Row:
        key = [partition_key, sort_key]
        for index, kind in enumerate(self._key_types):
            if kind == "N" and type(key[index]) is not int:
                with contextlib.suppress(ArithmeticError):  # Anything can be put there by hand.
                    key[index] = normalised(Decimal(str(key[index])))
        return Row(msgspec.msgpack.encode((partition_key, sort_key)), (key[0], key[1]), item)


def _columns(key: Key) -> Key:
    return _column(key[0]), _column(key[1])


def _column(value: Any) -> Any:
    """Returns a key's value as it is stored. A number that SQLite would round becomes text."""
    if type(value) is int:
        return value if -(2**63) <= value < 2**63 else str(value)
    if type(value) is Decimal:
        return float(value) if Decimal(repr(float(value))) == value else f"{normalised(value):f}"
    return value
