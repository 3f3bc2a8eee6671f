"""Parses the answer of a Veritas Kanban server into snapshots and activity records.

Where a record means the same as one of the feed's types of change, it is given that type's name and
data here. Every ``timestamp`` is Veritas's own text.
"""

from typing import Any

import attrs
import msgspec

from dynapoll._util.times import parse_time
from dynapoll.changes import model

# The kinds of record that matter besides the feed's eight types of change. HIDDEN is for a task
# that was demoted to the backlog, or is gone with no record of why.
HIDDEN = "hidden"
PROMOTED = "task_promoted"
STATUS_CHANGED = "status_changed"
SPRINT_ARCHIVED = "sprint_archived"

# The kinds that put a task on the board, and those that take it off.
ARRIVALS = {model.CREATED, model.RESTORED, PROMOTED}
DEPARTURES = {model.ARCHIVED, model.DELETED, HIDDEN}

_KINDS = {
    "task_created": model.CREATED,
    "task_updated": model.UPDATED,
    "task_archived": model.ARCHIVED,
    "task_deleted": model.DELETED,
    "task_demoted": HIDDEN,
    "comment_added": model.COMMENTED,
}


@attrs.frozen
class Snapshot:
    """All of a task's current fields, and when the task was last written."""

    task_id: str
    time: int
    timestamp: str
    fields: dict[str, Any]


@attrs.frozen
class ActivityRecord:
    """An entry in Veritas's history, which Veritas logs after the write that it describes."""

    id: str
    kind: str  # A type of change, another kind that is named above, or else Veritas's own type.
    task_id: str  # For an archived sprint, the sprint's name.
    time: int
    timestamp: str
    actor: str | None
    data: dict[str, Any]


@attrs.frozen
class VeritasAnswer:
    """One parsed answer, with its snapshots by task id. It covers the time up to ``until``."""

    whole: bool  # Whether it was read from 1970, so that its snapshots are the whole board.
    until: str
    snapshots: dict[str, Snapshot]
    records: list[ActivityRecord]  # Oldest first.


class _WireRecord(msgspec.Struct, rename="camel"):
    """An activity record as Veritas sends it. Any empty value stands for a missing field."""

    id: str
    type: str
    timestamp: str
    task_id: Any = None
    task_title: Any = None
    actor: Any = None
    details: Any = None


def read_answer(body: Any, whole: bool) -> VeritasAnswer:
    """Parses a reply's JSON body.

    A wrong shape raises ``KeyError``, ``TypeError``, ``ValueError`` or ``ValidationError``.
    """
    until, changes = msgspec.convert(body["data"]["until"], str), body["data"]["changes"]
    parse_time(until)
    snapshots = {}
    for task in [*changes["tasks"]["created"], *changes["tasks"]["updated"]]:
        task_id = msgspec.convert(task["id"], str)
        timestamp = task["updated"] if time_of(task) else until
        snapshots[task_id] = Snapshot(task_id, parse_time(timestamp), timestamp, task)
    records = map(_read_record, reversed(msgspec.convert(changes["activity"], list[_WireRecord])))
    return VeritasAnswer(whole, until, snapshots, sorted(records, key=lambda record: record.time))


def time_of(task: dict[str, Any], field: str = "updated") -> int:
    """Returns the time in one of a task's fields, or 0 if that is missing or isn't a time.

    Veritas's tasks are files that people edit, and one bad time must not stop the feed.
    """
    try:
        return parse_time(msgspec.convert(task.get(field), str))
    except (msgspec.ValidationError, ValueError):
        return 0


def without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _read_record(record: _WireRecord) -> ActivityRecord:
    details = msgspec.convert(record.details or {}, dict[str, Any])
    kind, actor, timestamp = _KINDS.get(record.type, record.type), record.actor, record.timestamp
    if kind == STATUS_CHANGED and details.get("from") == "archived":
        kind = model.RESTORED
    elif details.get("location") == "backlog":
        # The backlog isn't part of the board. Treating its records as edits gets them ignored.
        kind = model.UPDATED
    match kind:
        case model.CREATED:
            data = details | {"title": record.task_title, "actor": None}
        case model.RESTORED:
            data = {"title": record.task_title, "status": details.get("status")}
        case model.ARCHIVED | "sprint_archived":
            data = {"archivedBy": actor, "archivedAt": timestamp}
        case model.DELETED:
            data = {"deletedBy": actor, "deletedAt": timestamp}
            data |= {name: details[name] for name in data if name in details}
        case model.COMMENTED:
            data = {"author": details.get("author"), "text": details.get("preview")}
        case _:
            data = {} if kind in (HIDDEN, PROMOTED) else details
    task_id = msgspec.convert(record.task_id or "", str)
    return ActivityRecord(
        record.id, kind, task_id, parse_time(timestamp), timestamp, actor, without_nones(data)
    )
