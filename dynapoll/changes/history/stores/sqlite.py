"""Keeps a change log in a SQLite file, which any number of threads and processes may share.

The table ``changes`` has a row for each change, keyed by its time, with the whole task as it was
afterwards. The table ``tasks`` points to each task's last row.

The table ``trim_point`` has the trim point. Rows up to that time are no longer served as changes,
and are deleted unless they are a task's last. Version 1 of the file lacks this table, and gains it
when it is opened. Queries name their columns, because a log that 0.2.0 or 0.3.0 has trimmed has an
extra one in ``changes``.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Generator, Iterator
from typing import Any

from dynapoll._util.fork import ForkSafeLock
from dynapoll.changes.board import Place
from dynapoll.changes.history.entry import BoardTask, LogEntry
from dynapoll.changes.history.stores import MakeEntry, check_reach
from dynapoll.changes.history.stores.sqlite_file import BUSY_SECONDS, SqliteFile
from dynapoll.changes.model import DELETED

_APPLICATION_ID = int.from_bytes(b"dpcl")
_VERSION_1 = (
    """CREATE TABLE changes (
        time INTEGER PRIMARY KEY, type TEXT NOT NULL, task_id TEXT NOT NULL,
        old_status TEXT, old_project TEXT, status TEXT, project TEXT,
        data TEXT NOT NULL, fields TEXT NOT NULL)""",
    """CREATE TABLE tasks (
        task_id TEXT PRIMARY KEY, time INTEGER NOT NULL, on_board INTEGER NOT NULL
    ) WITHOUT ROWID""",
    "CREATE INDEX board ON tasks (time) WHERE on_board",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
_VERSION_2 = (
    "CREATE TABLE trim_point (time INTEGER NOT NULL)",
    "INSERT INTO trim_point VALUES (0)",
    "PRAGMA user_version = 2",
)
_COLUMNS = "time, type, task_id, old_status, old_project, status, project, data, fields"
# A trim looks at this many rows in each transaction, so that writers needn't wait long.
_ROWS_PER_STEP = 1000
# VACUUM copies all that is left while writers wait. This many bytes take about a second.
_MAX_BYTES_TO_VACUUM = 100_000_000


class SqliteStore:
    """The ``Store`` for a SQLite file.

    Each change is written in one transaction that holds SQLite's write lock from the start. The
    file is in WAL mode, so each read sees one moment of the log and doesn't block writers.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool) -> None:
        self.made: str | None = None
        self._file = SqliteFile(path, create=create)
        # Writers of one process queue here, since SQLite's own wait is a sleep and a retry.
        self._write_lock = ForkSafeLock()
        # This connection isn't kept, because the file may have had no WAL when it was opened.
        with contextlib.closing(self._file), self._file.connection() as db:
            self._prepare(db)

    def head(self) -> int:
        with self._file.connection() as db:
            return _head(db)

    def append(self, task_id: str, make: MakeEntry) -> LogEntry:
        with self._writing() as db:
            row = db.execute(
                f"SELECT {_COLUMNS} FROM changes"
                " WHERE time = (SELECT time FROM tasks WHERE task_id = ?)",
                (task_id,),
            ).fetchone()
            entry = make(_head(db), row and _entry(row))
            before, after = entry.before, entry.after
            places = (before.status, before.project, after.status, after.project)
            db.execute(
                f"INSERT INTO changes ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (entry.time, entry.type, task_id, *places, entry.data, entry.fields),
            )
            db.execute("REPLACE INTO tasks VALUES (?, ?, ?)", (task_id, entry.time, entry.on_board))
        return entry

    def between(self, after: int, head: int, *, exact: bool) -> Generator[LogEntry, None, None]:
        with self._transaction("BEGIN") as db:
            is_unknown = exact and not _scalar(db, "SELECT 1 FROM changes WHERE time = ?", after)
            check_reach(after, _trim_point(db), is_unknown=is_unknown)
            query = f"SELECT {_COLUMNS} FROM changes WHERE time > ? AND time <= ? ORDER BY time"
            with contextlib.closing(db.execute(query, (after, head))) as rows:
                yield from map(_entry, rows)

    @contextlib.contextmanager
    def board(self) -> Iterator[tuple[int, Iterator[BoardTask]]]:
        query = (
            "SELECT time, tasks.task_id, status, project, fields"
            " FROM tasks CROSS JOIN changes USING (time) WHERE on_board ORDER BY tasks.time"
        )
        with self._transaction("BEGIN") as db, contextlib.closing(db.execute(query)) as rows:
            yield _head(db), map(BoardTask._make, rows)

    def trim(self, cutoff: int) -> int:
        # The trim point moves before any row is deleted. If the trim then crashes, the rows that
        # are left are no longer served, and the next trim deletes them.
        with self._transaction("BEGIN") as db:
            query = "SELECT count(*), max(time) FROM changes WHERE time > ? AND time <= ?"
            [(dropped, point)] = db.execute(query, (_trim_point(db), cutoff))
        with self._writing() as db:
            _upgrade(db)  # A backup of version 1 may have been restored since the log was opened.
            if dropped:
                db.execute("UPDATE trim_point SET time = max(time, ?)", (point,))
            point = _trim_point(db)
        done = 0
        while done < point:
            with self._writing() as db:
                done = _delete_some(db, done, point)
            threading.Event().wait(0.01)  # Or other processes' writers would never get a turn.
        with self._write_lock, self._file.connection() as db:
            _vacuum_if_worthwhile(db)
        return int(dropped)

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._file.connection() as db, db:
            db.execute(begin)
            self._check_format(db)
            yield db

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._write_lock, self._transaction("BEGIN IMMEDIATE") as db:
            yield db
        self._file.check()  # What went into a file that has just been replaced is lost.

    def _prepare(self, db: sqlite3.Connection) -> None:
        """Makes or upgrades the file's tables, and turns WAL mode on."""
        with db:
            db.execute("BEGIN IMMEDIATE")  # Others who are opening the file wait for this.
            if not _scalar(db, "SELECT count(*) FROM sqlite_master"):
                for statement in _VERSION_1:
                    db.execute(statement)
                self.made = str(self._file.path)
            self._check_format(db)
            try:
                _upgrade(db)
            except sqlite3.OperationalError as error:  # A read-only file is read as it is.
                if error.sqlite_errorcode != sqlite3.SQLITE_READONLY:
                    raise
        # Unlike other statements, this one doesn't wait for another process's lock, so retry it.
        for _ in range(BUSY_SECONDS * 100):
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
            threading.Event().wait(0.01)

    def _check_format(self, db: sqlite3.Connection) -> None:
        if _scalar(db, "PRAGMA application_id") != _APPLICATION_ID:
            raise self._file.failure("it is another program's database. Choose another file")
        if (version := _scalar(db, "PRAGMA user_version")) > 2:
            raise self._file.failure(f"it has version {version}, which needs a newer dynapoll")


def _upgrade(db: sqlite3.Connection) -> None:
    if _scalar(db, "PRAGMA user_version") == 1:
        for statement in _VERSION_2:
            db.execute(statement)


def _delete_some(db: sqlite3.Connection, after: int, point: int) -> int:
    """Trims the next batch of rows after ``after``, and returns the time that it reached."""
    step = "SELECT time FROM changes WHERE time > ? ORDER BY time LIMIT 1 OFFSET ?"
    end = min(_scalar(db, step, after, _ROWS_PER_STEP) or point, point)
    span = "time > ? AND time <= ?"
    db.execute(
        f"DELETE FROM changes WHERE {span}"
        " AND time != (SELECT time FROM tasks WHERE tasks.task_id = changes.task_id)",
        (after, end),
    )
    db.execute(
        f"UPDATE changes SET data = '{{}}', fields = '{{}}' WHERE {span}"
        " AND type = ? AND fields != '{}'",
        (after, end, DELETED),
    )
    return end


def _vacuum_if_worthwhile(db: sqlite3.Connection) -> None:
    free = _scalar(db, "PRAGMA freelist_count")
    used = _scalar(db, "PRAGMA page_count") - free
    if free > used and used * _scalar(db, "PRAGMA page_size") <= _MAX_BYTES_TO_VACUUM:
        db.execute("VACUUM")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _scalar(db: sqlite3.Connection, query: str, *values: object) -> int:
    """Returns the first value of a query's first row, or 0 if that is missing or NULL."""
    rows = db.execute(query, values).fetchall()
    return (rows and rows[0][0]) or 0


def _head(db: sqlite3.Connection) -> int:
    return _scalar(db, "SELECT max(time) FROM changes")


def _trim_point(db: sqlite3.Connection) -> int:
    if _scalar(db, "PRAGMA user_version") == 1:
        return 0
    return _scalar(db, "SELECT time FROM trim_point")


def _entry(row: Any) -> LogEntry:
    time, kind, task_id, old_status, old_project, status, project, data, fields = row
    before, after = Place(old_status, old_project), Place(status, project)
    return LogEntry(time, kind, task_id, data, fields, before, after)
