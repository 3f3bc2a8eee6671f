"""Stores a copy in a SQLite file, which other programs can query while the mirror writes to it."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence, Set
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from dynapoll._util.files import FileLock, create_private, is_locked
from dynapoll._util.times import now_micros
from dynapoll.errors import InputError
from dynapoll.mirror.columns import Column
from dynapoll.mirror.database import (
    KEY_COLUMNS,
    MARKER,
    Changes,
    Database,
    Row,
    identifier,
    normalised,
    to_json,
)
from dynapoll.mirror.original import Item, Key

# A column for numeric keys has no declared type. A number that SQLite can't hold exactly is stored
# as text, and a NUMERIC column would convert that text and round it.
_COLUMN_TYPES = {"S": "TEXT", "N": "", "B": "BLOB"}
# The seconds to wait for another writer, such as the mirror of another table in the same file.
_BUSY_TIMEOUT = 60
# The answers of json_type for each kind of column.
_JSON_TYPES = {
    "number": "'integer', 'real'",
    "text": "'text'",
    "boolean": "'true', 'false'",
    "json": "'object', 'array'",
}


class Sqlite(Database):
    """Each copy's lock is its own file beside the database, so mirrors can share a database."""

    _errors, _refusal = (sqlite3.Error, OSError), sqlite3.IntegrityError

    def __init__(self, path: str, table: str, key_types: Iterable[str]) -> None:
        super().__init__(path, None, table, key_types)
        self._path = Path(os.path.realpath(os.path.expanduser(path)))
        self._primary_key = ", ".join(KEY_COLUMNS[: len(self._key_types)])

    @property
    def _lock_path(self) -> Path:
        # SQLite ignores the case of a table's name, so the lock must too.
        return Path(f"{self._path}-{quote(self.table.lower(), safe='')}")

    def connect(self, *, read_only: bool) -> None:
        if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING
            raise InputError(
                f"A copy needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
                "Use a newer Python, or PostgreSQL."
            )
        if not read_only:
            create_private(self._path)
        address = f"{self._path.as_uri()}?mode={'ro' if read_only else 'rwc'}"
        self._db = sqlite3.connect(
            address, timeout=_BUSY_TIMEOUT, uri=True, isolation_level=None, check_same_thread=False
        )
        self._closing.callback(self._db.close)
        self._file = self._path.stat()
        if not read_only:
            # With a write-ahead log, queries don't hold the mirror up. A power cut can undo the
            # last few commits, but it undoes their rows and their position together.
            self.execute("PRAGMA journal_mode = WAL")
            self.execute("PRAGMA synchronous = NORMAL")
            # A long query makes the log grow. With this, it shrinks again afterwards.
            self.execute(f"PRAGMA journal_size_limit = {4 * 2**20}")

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
        return is_locked(self._lock_path)

    def lock_schema(self) -> None:
        """Does nothing, because SQLite allows only one writing transaction at a time."""

    def has_marker(self, table: str) -> bool | None:
        found = self.execute("SELECT sql FROM sqlite_master WHERE name = $1 COLLATE NOCASE", table)
        return f"CONSTRAINT {MARKER} " in found[0][0] if found else None

    def has_column(self, table: str, column: str) -> bool:
        return bool(
            self.execute("SELECT 1 FROM pragma_table_info($1) WHERE name = $2", table, column)
        )

    def create_table(self) -> None:
        partition_type, sort_type, *_ = (*map(_COLUMN_TYPES.get, self._key_types), "")
        self.execute(
            f"CREATE TABLE {self._quoted} (partition_key {partition_type} NOT NULL, "
            f"sort_key {sort_type}, item TEXT NOT NULL, generation INTEGER NOT NULL, "
            f"PRIMARY KEY ({self._primary_key}), CONSTRAINT {MARKER} CHECK (generation >= 0))"
        )

    def write(self, changes: Changes, new: Set[Key] = frozenset()) -> None:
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

    def sweep(self, generation: int) -> None:
        self.execute(f"DELETE FROM {self._quoted} WHERE generation <> $1", generation)

    def scrub(self) -> str | None:
        self.execute("VACUUM")
        [(is_busy, *_)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        if not is_busy:
            return None
        return (
            f"A query is keeping old versions of the rows of {self.place} on disk. To erase them, "
            "run PRAGMA wal_checkpoint(TRUNCATE) once it has ended."
        )

    def is_view_ours(self) -> bool | None:
        query = "SELECT sql FROM sqlite_master WHERE name = $1 COLLATE NOCASE AND type <> 'trigger'"
        found = self.execute(query, self.view)
        return self._view_marker in (found[0][0] or "") if found else None

    def make_view(self, columns: Sequence[Column], keys: Sequence[str]) -> bool:
        values = ", ".join(f"{self._value(c, keys)} AS {identifier(c.name)}" for c in columns)
        with self.transaction():
            self.check_view()
            self.execute(f"DROP VIEW IF EXISTS {identifier(self.view)}")
            self.execute(
                f"CREATE VIEW {identifier(self.view)} AS {self._view_marker} "
                f"SELECT {values} FROM {self._quoted}"
            )
        return True

    @property
    def _view_marker(self) -> str:
        return f"/* {MARKER} {quote(self.table.lower(), safe='')} */"

    def _value(self, column: Column, keys: Sequence[str]) -> str:
        if (key := self._key_column(column, keys)) is not None:
            return key
        # Older versions of SQLite compare a path with the name as the JSON spells it.
        types, spelled = _JSON_TYPES[column.kind], to_json(column.attribute).decode()
        if '"' in column.attribute:  # Their paths can't hold a quote at all.
            name = f"json_extract({_literal(spelled)}, '$')"
            return f"(SELECT value FROM json_each(item) WHERE key = {name} AND type IN ({types}))"
        path = _literal(f"$.{spelled}")
        return f"CASE WHEN json_type(item, {path}) IN ({types}) THEN json_extract(item, {path}) END"

    def page(self, after: Any, limit: int) -> tuple[list[Row], Any]:
        found = self.execute(
            f"SELECT rowid, partition_key, sort_key, item FROM {self._quoted} "
            "WHERE rowid > $1 ORDER BY rowid LIMIT $2",
            -(2**63) if after is None else after,
            limit,
        )
        return [self._row(*columns[1:]) for columns in found], found and found[-1][0]

    def find(self, row_id: bytes) -> Row | None:
        found = self.execute(
            f"SELECT partition_key, sort_key, item FROM {self._quoted} "
            "WHERE partition_key = $1 AND sort_key IS $2",
            *msgspec.msgpack.decode(row_id),
        )
        return self._row(*found[0]) if found else None

    def row_for(self, key: Key, item: Item) -> Row:
        return self._row(*_columns(key), to_json(item).decode())

    def _row(self, partition_key: Any, sort_key: Any, item: str) -> Row:
        key = [partition_key, sort_key]
        for index, kind in enumerate(self._key_types):
            if kind == "N" and type(key[index]) is not int:
                with contextlib.suppress(ArithmeticError):  # Anything can be put there by hand.
                    key[index] = normalised(Decimal(str(key[index])))
        return Row(msgspec.msgpack.encode((partition_key, sort_key)), (key[0], key[1]), item)


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _columns(key: Key) -> Key:
    return _column(key[0]), _column(key[1])


def _column(value: Any) -> Any:
    """Returns a key's value as it is stored. A number that SQLite would round becomes text."""
    if type(value) is int:
        return value if -(2**63) <= value < 2**63 else str(value)
    if type(value) is Decimal:
        return float(value) if Decimal(repr(float(value))) == value else f"{normalised(value):f}"
    return value
