"""Veritas Kanban's activity records, as the eight types of change. Pure."""

from typing import Any

import attrs

from dynapoll._shapes import expect
from dynapoll._times import parse_time
from dynapoll.changes import model

_PLAIN_TYPES = {
    "task_created": model.CREATED,
    "task_archived": model.ARCHIVED,
    "task_deleted": model.DELETED,
    "comment_added": model.COMMENTED,
}


@attrs.frozen
class Activity:
    id: str
    time: int
    timestamp: str
    type: str
    task_id: str
    details: dict[str, Any]
    record: dict[str, Any]

    @property
    def changes_status(self) -> bool:
        return self.record["type"] == "status_changed" and self.type != model.RESTORED


def creation_id(task_id: str) -> str:
    return f"created {task_id}"


def read_activity(record: dict[str, Any]) -> Activity:
    task_id, details = (
        expect(record.get("taskId") or "", str),
        expect(record.get("details") or {}, dict),
    )
    kind, stamp = _type(record, details), expect(record["timestamp"], str)
    identity = creation_id(task_id) if kind == model.CREATED else expect(record["id"], str)
    return Activity(identity, parse_time(stamp), stamp, kind, task_id, details, record)


def _type(record: dict[str, Any], details: dict[str, Any]) -> str:
    kind = expect(record["type"], str)
    if kind == "status_changed":
        if details.get("from") == "archived":
            return model.RESTORED
        return model.COMPLETED if details.get("status") == "done" else model.UPDATED
    if kind == "task_updated":
        return model.ASSIGNED if record.get("agent") else model.UPDATED
    return _PLAIN_TYPES.get(kind, kind)


def change_data(item: Activity, before: dict[str, Any], snapshot: dict[str, Any]) -> dict[str, Any]:
    """A snapshot is the task as it is now, so what the activity says of that moment wins."""
    details, actor = item.details, item.record.get("actor")
    status = {"status": details.get("status")}
    match item.type:
        case model.CREATED:
            said = {name: value for name, value in details.items() if name != "actor"}
            data = snapshot | {"title": item.record.get("taskTitle")} | said
        case model.COMPLETED:
            data = status | {"completedBy": actor}
        case model.ARCHIVED:
            data = {"archivedBy": actor, "archivedAt": item.timestamp}
        case model.RESTORED:
            data = snapshot | status | {"restoredBy": actor, "restoredAt": item.timestamp}
        case model.DELETED:
            data = {
                "deletedBy": details.get("deletedBy", actor),
                "deletedAt": details.get("deletedAt", item.timestamp),
            }
        case model.ASSIGNED:
            data = {"agent": item.record["agent"], "assignedBy": actor}
        case model.COMMENTED:
            data = {"author": details.get("author"), "text": details.get("preview")}
        case model.UPDATED if item.changes_status:
            data = status
        case model.UPDATED:
            # If an earlier poll brought the snapshot, which fields changed can't be told.
            data = {name: value for name, value in snapshot.items() if before.get(name) != value}
            data = data or snapshot
        case _:
            data = details
    return {name: value for name, value in data.items() if value is not None}
