"""Opens a change log, and records changes in it, for both ``ChangeLog`` and the server."""

import json
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from dynapoll._util.text import is_address, quoted
from dynapoll._util.times import format_time, now_micros
from dynapoll.changes.board import Place
from dynapoll.changes.history.entry import LogEntry, next_entry
from dynapoll.changes.history.head import note_write
from dynapoll.changes.history.stores import Store
from dynapoll.changes.history.stores.dynamodb.store import DynamoDbLogStore
from dynapoll.changes.history.stores.sqlite import SqliteStore
from dynapoll.changes.model import CREATED, Change, check_change
from dynapoll.config import scopes, values
from dynapoll.config.loader import load_connection
from dynapoll.config.settings import parse
from dynapoll.errors import ConfigError, InputError

# Later than any change's time, and still a 64-bit integer.
_END_OF_TIME = 2**63 - 1


class ChangeLog:
    """The ordered changes to a board of tasks, kept in SQLite or DynamoDB.

    Get one from ``open_change_log``, and close it with ``close`` or a ``with`` block. Threads may
    share it, and other processes may open the same log. Its methods raise ``SourceError`` if the
    file or table can't be used.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def record(self, type: str, task_id: str, data: Mapping[str, Any] | None = None) -> Change:
        """Stores one change, and returns it as stored, with its timestamp and its task's fields.

        ``type`` is ``task.created``, ``task.updated``, ``task.completed``, ``task.archived``,
        ``task.restored``, ``task.deleted``, ``agent.assigned`` or ``comment.added``. ``data`` is up
        to 64 KB of JSON values, such as the fields to set.

        Raises ``InputError`` if the change is ill-formed. Raises ``ConflictError``, a kind of
        ``InputError``, if it doesn't fit the task's state, as when an id is created twice. Nothing
        is stored in either case. After a ``SourceError``, the change may or may not have been
        stored.
        """
        return record(self._store, type, task_id, {} if data is None else data)

    def tasks(self) -> dict[str, dict[str, Any]]:
        """Returns the board: the fields of each task that isn't archived or deleted, by id.

        The tasks are in the order of their last changes, oldest first.
        """
        with self._store.board() as (_, tasks):
            return {task.task_id: json.loads(task.fields) for task in tasks}

    def trim(self, keep: timedelta | str | Literal[0]) -> int:
        """Drops the changes that are older than ``keep``, and returns how many there were.

        ``keep`` is 0, a ``timedelta``, or text with a unit, such as ``"30d"`` or ``"90min"``.
        Anything else raises ``InputError``. Every task is kept, and a deleted task's id still can't
        be used again.
        """
        return self._store.trim(cutoff(keep, now_micros()))

    def close(self) -> None:
        """Closes the files that the log has open."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def open_change_log(location: str | os.PathLike[str] = "changes.db", **settings: Any) -> ChangeLog:
    """Opens the change log at ``location``, and makes an empty one if there is none.

    ``location`` is the path of a SQLite file, or ``dynamodb://TABLE``. A table isn't read or made
    until the log is first used. ``settings``, such as ``region`` and ``endpoint_url``, say how to
    reach DynamoDB, and are refused for a file.

    Raises ``ConfigError`` if an argument is wrong, and ``SourceError`` if the file can't be used.
    """
    scopes.refuse_others("open_change_log()", settings, scopes.CONNECTION)
    return ChangeLog(open_store(location, settings, create=True))


def open_store(
    location: str | os.PathLike[str], settings: dict[str, Any], *, create: bool
) -> Store:
    """Returns the store at ``location``. Without ``create``, a missing one is an error."""
    text = os.fspath(location)
    if match := re.fullmatch(r"dynamodb://([^@]*?)/?", text.strip(), re.IGNORECASE):
        table_name = parse("table_name", match[1], "the store's address")
        return DynamoDbLogStore(load_connection(**settings), table_name, create=create)
    if is_address(text) or text.strip() in {"", ":memory:"}:
        raise ConfigError(
            f"The store must be a file's path or dynamodb://TABLE, not {quoted(text)}."
        )
    if settings:
        raise ConfigError(f"{min(settings)} is for a dynamodb:// store, not for a file.")
    return SqliteStore(location, create=create)


def record(
    store: Store,
    kind: Any,
    task_id: Any,
    data: Any,
    permit: Callable[[Place | None], None] | None = None,
) -> Change:
    """Checks a change, appends it to ``store``, and returns it as stored.

    ``permit`` can refuse the change by raising. It is given the task's place before the change
    (``None`` if there is no such task, and no call if this change creates it), and then its place
    after.
    """
    data = check_change(kind, task_id, data)

    def make(head: int, previous: LogEntry | None) -> LogEntry:
        # This comes first, or a conflict would reveal the state of a task that the key can't see.
        if permit and (previous or kind != CREATED):
            permit(previous.after if previous else None)
        entry = next_entry(head, previous, kind, task_id, data, now_micros())
        if permit:
            permit(entry.after)
        return entry

    try:
        entry = store.append(task_id, make)
    finally:
        note_write()  # A write that seemed to fail may have been stored.
    return Change(
        kind, task_id, format_time(entry.time), json.loads(entry.data), json.loads(entry.fields)
    )


def cutoff(keep: object, now: int, name: str = "keep") -> int:
    """Returns the latest time that a trim should drop, so as to keep the last ``keep`` of the log.

    A ``keep`` of 0 drops every change. Any other must have a clear unit, because what a trim drops
    is gone for good. Raises an ``InputError`` that calls the value ``name``.
    """
    try:
        if (seconds := values.lifetime(keep)) and not values.has_unit(keep):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{name} must be 0, or a length of time with its unit, such as 30d, 12h or 90min; "
            f"not {quoted(keep)}."
        ) from None
    # A change's time can be ahead of this machine's clock, so keeping 0 can't just use now.
    return now - round(seconds * 1_000_000) if seconds else _END_OF_TIME
