"""Caches the board of a change log that is kept in DynamoDB.

The table has only changes, so finding the board means reading all of it. Each process does that
once, and afterwards reads only the new items. The copy is in a temporary SQLite file, so memory use
doesn't grow with the board.
"""

import contextlib
import os
import sqlite3
from collections.abc import Iterator

from dynapoll._util.fork import ForkSafeLock
from dynapoll.changes.history.entry import BoardTask
from dynapoll.changes.history.stores.dynamodb.items import (
    LogItems,
    LogPosition,
    entry_of,
    is_emptied,
    is_valid,
)


class BoardCopy:
    """One process's copy of the board, which includes every change up to ``_head``."""

    def __init__(self, items: LogItems) -> None:
        self._items = items
        # Guards _db, _process and _head.
        self._lock = ForkSafeLock()
        self._db: sqlite3.Connection | None = None
        self._process = os.getpid()
        self._head = LogPosition()

    @contextlib.contextmanager
    def read(self) -> Iterator[tuple[int, Iterator[BoardTask]]]:
        """Does the work of ``Store.board``, for one thread at a time."""
        with self._lock:
            db = self._caught_up()
            with contextlib.closing(db.execute("SELECT * FROM tasks ORDER BY time")) as rows:
                yield self._head.time, map(BoardTask._make, rows)

    def close(self) -> None:
        """Discards the copy and its file. A later read builds it again."""
        with self._lock:
            if self._db is not None:
                self._db.close()
            self._db, self._head = None, LogPosition()

    def _caught_up(self) -> sqlite3.Connection:
        mark, head = self._items.mark_and_head()
        if self._process != os.getpid() or not self._is_of_this_log(mark, head):
            self.close()
        if self._db is None:
            self._db, self._process = sqlite3.connect("", check_same_thread=False), os.getpid()
            self._db.execute(
                "CREATE TABLE tasks"
                " (time INTEGER PRIMARY KEY, task_id TEXT UNIQUE, status, project, fields)"
            )
        for mark, page in self._items.pages(self._head.seq + 1) if head != self._head else ():
            valid = [item for item in page if is_valid(item, mark) and not is_emptied(item)]
            with self._db:
                for entry in map(entry_of, valid):
                    self._db.execute("DELETE FROM tasks WHERE task_id = ?", (entry.task_id,))
                    if entry.on_board:
                        status, project = entry.after.status, entry.after.project
                        task = BoardTask(entry.time, entry.task_id, status, project, entry.fields)
                        self._db.execute("INSERT INTO tasks VALUES (?, ?, ?, ?, ?)", task)
            self._head = LogPosition.of(valid[-1]) if valid else self._head
        return self._db

    def _is_of_this_log(self, mark: LogPosition, head: LogPosition) -> bool:
        """Returns whether the table still has the last change that the copy has applied.

        It doesn't if the table was made anew or restored. A trim may also have dropped that change,
        which leaves no way to tell.
        """
        if self._head in (LogPosition(), mark, head):
            return True
        item = self._items.valid_at(self._head.seq)
        return item is not None and LogPosition.of(item) == self._head
