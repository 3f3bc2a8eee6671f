"""The change log: recording changes, and knowing its head."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from dynapoll._monotonic import real_monotonic
from dynapoll._text import quoted
from dynapoll._times import format_time, now_micros
from dynapoll.changes.board import Place
from dynapoll.changes.entry import Entry, next_entry
from dynapoll.changes.model import CREATED, Change, check_change
from dynapoll.changes.stores import Store
from dynapoll.changes.stores.dynamodb import DynamoDbStore
from dynapoll.changes.stores.sqlite import SqliteStore
from dynapoll.config.loader import load_connection
from dynapoll.config.settings import parse
from dynapoll.errors import ConfigError

# How long another process's change may stay behind a 304.
_HEAD_SECONDS = 0.25

# A new object after each write by this process, through any ChangeLog: two may share a store.
_last_write = object()


class ChangeLog:
    """Get one from ``open_change_log``. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def record(self, type: str, task_id: str, data: Mapping[str, Any] | None = None) -> Change:
        """Stamp and store one change, and return it as stored.

        Raises ``InputError`` if it is ill-formed, and ``ConflictError`` (a kind of that) if it
        doesn't fit the task's state. Nothing is stored then.
        """
        return record(self._store, type, task_id, {} if data is None else data)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_change_log(location: str | os.PathLike[str] = "changes.db", **settings: Any) -> ChangeLog:
    """Open a SQLite file, or ``dynamodb://TABLE``. Either is made if it isn't there.

    ``settings`` (region, endpoint_url, …) say how to reach DynamoDB.
    """
    text = os.fspath(location)
    if match := re.fullmatch(r"dynamodb://(.*?)/?", text.strip(), re.IGNORECASE):
        table_name = parse("table_name", match[1], "the store's address")
        return ChangeLog(DynamoDbStore(load_connection(**settings), table_name))
    if "://" in text or text.strip() in {"", ":memory:"}:
        raise ConfigError(
            f"The store must be a file's path or dynamodb://TABLE, not {quoted(text)}."
        )
    if settings:
        raise ConfigError(f"{min(settings)} is for a dynamodb:// store, not for a file.")
    return ChangeLog(SqliteStore(location))


def record(
    store: Store,
    kind: Any,
    task_id: Any,
    data: Any,
    permit: Callable[[Place | None], None] | None = None,
) -> Change:
    """``permit`` may refuse the task's place before (``None``: no such task) or after."""
    global _last_write
    data = check_change(kind, task_id, data)

    def make(head: int, previous: Entry | None) -> Entry:
        # First, so that a refusal tells nothing of a task that is out of sight.
        if permit and (previous or kind != CREATED):
            permit(previous.after if previous else None)
        entry = next_entry(head, previous, kind, task_id, data, now_micros())
        if permit:
            permit(entry.after)
        return entry

    try:
        entry = store.append(task_id, make)
    finally:
        _last_write = object()  # A write that seemed to fail may have been stored.
    return Change(
        kind, task_id, format_time(entry.time), json.loads(entry.data), json.loads(entry.fields)
    )


class HeadCache:
    """Makes a 304 cost no read. It needs no lock: each fact is replaced whole."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: tuple[int, float, object] | None = None

    def recent(self) -> int | None:
        if (known := self._known) is None:
            return None
        head, asked_at, last_write = known
        fresh = last_write is _last_write and real_monotonic() - asked_at < _HEAD_SECONDS
        return head if fresh else None

    def read(self) -> int:
        asked_at, last_write = real_monotonic(), _last_write
        try:
            head = self._store.head()
        except BaseException:
            self.forget()
            raise
        self._known = head, asked_at, last_write
        return head

    def forget(self) -> None:
        self._known = None
