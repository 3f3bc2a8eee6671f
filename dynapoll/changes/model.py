"""Defines a change, the checks that it must pass alone, and what server and client agree on."""

import contextlib
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.errors import InputError, TooLargeError

CREATED = "task.created"
UPDATED = "task.updated"
COMPLETED = "task.completed"
ARCHIVED = "task.archived"
RESTORED = "task.restored"
DELETED = "task.deleted"
ASSIGNED = "agent.assigned"
COMMENTED = "comment.added"
TYPES = (CREATED, UPDATED, COMPLETED, ARCHIVED, RESTORED, DELETED, ASSIGNED, COMMENTED)

DEFAULT_PATH = "/api/changes"
HEALTH = "/health"
# The longest that the server holds a long poll open, in seconds.
MAX_WAIT = 60
# Each API key's quota: how many GETs a minute may be answered with 200.
DEFAULT_RATE = 100
# Headers on the answer to a long poll. The first says it was held, and the second gives the quota.
HELD_HEADER, RATE_HEADER = "Preference-Applied", "X-RateLimit-Limit"
MAX_CHANGE_BYTES = 64 * 1024
_MAX_DEPTH = 16
# An id must fit in a DynamoDB sort key, with a sequence number.
_MAX_ID_BYTES = 512
_MAX_NAME_LENGTH = 256


@attrs.frozen
class Change:
    """One thing that happened to one task.

    - ``type`` says what happened, such as ``"task.created"`` or ``"comment.added"``.
    - ``task_id`` names the task.
    - ``timestamp`` is the time of the change in ISO 8601, as the server sent it. It can be used as
      a ``since``.
    - ``data`` is what the change itself carries, such as the fields that it sets.
    - ``task`` has the task's fields just after this change.
    - ``hidden`` is true if the watcher can no longer see the task, as when it has moved to a
      project that the API key may not see. The change is then a ``task.updated`` with empty
      ``data``.
    """

    type: str
    task_id: str
    timestamp: str
    data: dict[str, Any] = attrs.field(hash=False)
    task: dict[str, Any] = attrs.field(factory=dict, hash=False)
    hidden: bool = False

    @property
    def event_type(self) -> str:
        """The same as ``type``, under the name that a workflow's events use for it."""
        return self.type

    @property
    def _name(self) -> str:
        """What log lines and error messages call this change."""
        return (
            f"the change {quoted(self.type)} of {quoted(self.task_id)} at {quoted(self.timestamp)}"
        )

    def to_json(self) -> str:
        """Returns the change as one line of JSON, as the feed sends it, without ``task``."""
        document = {"type": self.type, "taskId": self.task_id, "timestamp": self.timestamp}
        return json.dumps(
            document | {"data": self.data} | ({"hidden": True} if self.hidden else {})
        )


def compact(value: object) -> str:
    """Returns ``value`` as JSON without spaces, which is how the log stores and measures it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def exact_float(number: str) -> float:
    """Converts a JSON number as the log stores it. Raises ``InputError`` if that would round it."""
    with contextlib.suppress(ArithmeticError):
        if Decimal(repr(float(number))) == Decimal(number):
            return float(number)
    raise InputError(
        f"The feed would have to round the number {quoted(number)} in data. Give it with at most "
        "15 digits, or as text, in double quotes."
    )


def check_change(kind: object, task_id: object, data: object) -> dict[str, Any]:
    """Returns a new change's ``data`` as plain JSON values, or raises ``InputError``."""
    if kind not in TYPES:
        raise InputError(f"type must be one of {', '.join(TYPES)}; not {quoted(kind)}.")
    if not isinstance(task_id, str) or not task_id.strip() or not task_id.isprintable():
        raise InputError(f"taskId must be printable text that isn't blank, not {quoted(task_id)}.")
    if len(task_id.encode()) > _MAX_ID_BYTES:
        raise InputError(f"taskId is over {_MAX_ID_BYTES} bytes. Use a shorter one.")
    if not isinstance(data, Mapping):
        raise InputError(f"data must be an object of fields, not {quoted(data)}.")
    _check_depth(dict(data), 1)
    try:
        encoded = compact(dict(data)).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"data must hold only JSON values: {quoted(str(error))}.") from None
    if len(encoded) > MAX_CHANGE_BYTES:
        raise TooLargeError(f"data is {len(encoded):,} bytes, and a change may have 64 KB.")
    fields: dict[str, Any] = json.loads(encoded)
    _check_fields(kind, fields)
    return fields


def _check_depth(value: object, depth: int) -> None:
    if isinstance(value, dict | list | tuple):
        if depth > _MAX_DEPTH:
            raise InputError(f"data is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, depth + 1)


def _check_fields(kind: object, data: dict[str, Any]) -> None:
    """Checks the few fields that filters, permissions and merging depend on."""
    for name in ("status", "project"):
        value = data.get(name)
        if value is not None and not (isinstance(value, str) and len(value) <= _MAX_NAME_LENGTH):
            raise InputError(
                f"data.{name} must be null or text of up to {_MAX_NAME_LENGTH} characters, "
                f"not {quoted(value)}."
            )
    if not isinstance(data.get("assignedAgents"), list | None):
        raise InputError(
            f"data.assignedAgents must be a list, not {quoted(data['assignedAgents'])}."
        )
    if kind == ASSIGNED and not (isinstance(data.get("agent"), str) and data["agent"]):
        raise InputError(f"data.agent must name the agent, not {quoted(data.get('agent'))}.")
    if kind == COMMENTED and not isinstance(data.get("text", ""), str):
        raise InputError(f"data.text must be text, not {quoted(data['text'])}.")
