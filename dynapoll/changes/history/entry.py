"""Defines an entry of the log, and the rules by which every store makes the next one."""

import json
from typing import Any, NamedTuple

import attrs

from dynapoll._util.text import quoted
from dynapoll._util.times import format_time
from dynapoll.changes import model
from dynapoll.changes.board import OFF_THE_BOARD, Place, merge
from dynapoll.errors import ConflictError

_MAX_TASK_BYTES = 128 * 1024
_MAX_COMMENT_LENGTH = 200
# The field in which the log puts the time of each of these types of change.
_TIME_FIELDS = {
    model.ARCHIVED: "archivedAt",
    model.RESTORED: "restoredAt",
    model.DELETED: "deletedAt",
}
# How far these types of change may take a task over its limit. A full task can still be archived
# and restored, with the time and the name of who did it, and can always be deleted.
_EXTRA_BYTES = {
    model.ARCHIVED: 1024,
    model.RESTORED: 2048,
    model.DELETED: 2 * model.MAX_CHANGE_BYTES,
}


class BoardTask(NamedTuple):
    """A task on the board. ``time`` is that of its last change, and ``fields`` is JSON text."""

    time: int
    task_id: str
    status: str | None
    project: str | None
    fields: str


@attrs.frozen
class LogEntry:
    """A change with the whole task after it, so that a task's last entry is its current state.

    ``data`` is the change's own data, and ``fields`` is the task. Both are JSON text, so they can
    be served without being parsed. ``before`` and ``after`` decide who is sent the change.
    """

    time: int
    type: str
    task_id: str
    data: str
    fields: str
    before: Place
    after: Place

    @property
    def on_board(self) -> bool:
        return self.type not in OFF_THE_BOARD


def next_entry(
    head: int, previous: LogEntry | None, kind: str, task_id: str, data: dict[str, Any], now: int
) -> LogEntry:
    """Returns the entry to store for a change that has passed ``check_change``.

    ``previous`` is the task's last entry. Raises ``ConflictError`` if the change doesn't fit the
    task's state, or would make the task too large.
    """
    _check_fit(previous, kind, task_id)
    time = max(now, head + 1)  # Times must rise, even if this writer's clock is behind.
    data = dict(data)
    if kind in _TIME_FIELDS:
        data[_TIME_FIELDS[kind]] = format_time(time)
    elif kind == model.COMPLETED:
        data["status"] = "done"
    elif kind == model.COMMENTED and "text" in data:
        data["text"] = data["text"][:_MAX_COMMENT_LENGTH]
    fields = merge({} if previous is None else json.loads(previous.fields), kind, data)
    stored = model.compact(fields)
    size = len(stored.encode())
    grows = previous is None or size > len(previous.fields.encode())
    if grows and size > _MAX_TASK_BYTES + _EXTRA_BYTES.get(kind, 0):
        raise ConflictError(
            f"Task {quoted(task_id)} would grow to {size:,} bytes, and a task may have 128 KB. "
            "Set some of its fields to null first."
        )
    after = Place.of(fields)
    sent = stored if kind == model.RESTORED else model.compact(data)
    return LogEntry(time, kind, task_id, sent, stored, previous.after if previous else after, after)


def _check_fit(previous: LogEntry | None, kind: str, task_id: str) -> None:
    if previous is None:
        problem = "" if kind == model.CREATED else f"is unknown: record {model.CREATED} first"
    elif previous.type == model.DELETED:
        problem = "was deleted, and its id can't be used again"
    elif kind == model.CREATED:
        problem = "already exists, and an id is created once"
    elif previous.type == model.ARCHIVED:
        allowed = kind in {model.RESTORED, model.DELETED}
        problem = "" if allowed else "is archived: it can only be restored or deleted"
    else:
        problem = "isn't archived, so it can't be restored" if kind == model.RESTORED else ""
    if problem:
        raise ConflictError(f"Task {quoted(task_id)} {problem}.")
