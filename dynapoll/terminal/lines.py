"""One aligned line for an event or a change. Pure, and ready for any values at all."""

import contextlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from wcwidth import wcswidth

from dynapoll._text import printable
from dynapoll._times import parse_time, to_datetime
from dynapoll.changes import model
from dynapoll.config import Config
from dynapoll.dynamodb.codec import to_base64
from dynapoll.dynamodb.write import TOKEN
from dynapoll.events import DynamoDbEvent, ToolCallEvent
from dynapoll.terminal.console import Cell

# Plumbing that says nothing to a reader. --json has it all.
_UNSHOWN = {TOKEN, "ttl", "trace_id", "event_id"}
_STATUS_COLOURS = {"completed": "green", "failed": "red", "error": "red"}
_TYPE_COLOURS = {
    "tool_call": "cyan",
    "agent_start": "magenta",
    "agent_end": "magenta",
    model.CREATED: "cyan",
    model.COMPLETED: "green",
    model.ARCHIVED: "yellow",
    model.DELETED: "red",
    model.ASSIGNED: "magenta",
}
# The word for each action of a table's events, and its colour.
ACTIONS: dict[str, Cell] = {
    "backfill": ("stored", "dim"),
    "insert": ("inserted", None),
    "modify": ("modified", "yellow"),
    "remove": ("removed", "red"),
    "expire": ("expired", "red"),
}
REMOVALS = {"remove", "expire"}


def moment(key: object) -> float | None:
    """A sort key as epoch seconds, if it looks like a time."""
    if isinstance(key, int | Decimal):
        # From 1973 to 5138, whatever the unit.
        scaled = (float(key) / 1000**power for power in range(4))
        return next((seconds for seconds in scaled if 1e8 <= seconds < 1e11), None)
    pattern = r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[+-]\d\d:\d\d)?"
    if isinstance(key, str) and (match := re.search(pattern, key)):
        with contextlib.suppress(ValueError):
            if 1e8 <= (seconds := parse_time(match[0]) / 1e6) < 1e11:
                return seconds
    return None


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def reported_seconds(event: DynamoDbEvent) -> float | None:
    took = getattr(event, "duration_ms", None)
    return float(took) / 1000 if took is not None and 0 <= took < 10**10 else None


def call_name(event: ToolCallEvent) -> str:
    return ".".join(part for part in (event.system, event.operation) if part)


def event_line(event: DynamoDbEvent, config: Config, width: int) -> list[Cell]:
    rest = dict(event.data)
    _drop_key(rest, config.partition_key, event.workflow_id)
    if event.timestamp is not None:
        _drop_key(rest, config.sort_key, event.timestamp)
    for name in _UNSHOWN:
        rest.pop(name, None)
    colour = _TYPE_COLOURS.get(event.event_type or "")
    if event.event_type is not None:
        rest.pop(config.type_attribute, None)
    if event.is_terminal:
        colour = "red" if event.event_type in config.error_types else "green"
    kind = (event.event_type or "(no type)", 17, "dim" if event.action in REMOVALS else colour)
    agent = _take_text(rest, "agent_name")
    details: list[Cell] = [("late", "yellow")] if event.late else []
    if event.action is None:
        when, columns = _clock(event.timestamp), [kind, (agent, 10, "blue")]
    else:
        size = max(min(width // 6, 36), 8)
        columns = [(_both_ends(_key_text(event.workflow_id), size), size, None), kind]
        when, details = _of_write(event, event.action)
        details.append((agent, "blue"))
    if isinstance(event, ToolCallEvent):
        details.append((call_name(event), None))
        _take_text(rest, "system"), _take_text(rest, "operation")
    status = _take_text(rest, "status")
    details.append((status, _STATUS_COLOURS.get(status)))
    if (took := reported_seconds(event)) is not None:
        details.append((duration(took), None))
        rest.pop("duration_ms", None)
    details += (_take_text(rest, "error_message"), "red"), (_pairs(rest), "dim")
    return _line(when, columns, details, width)


def change_line(change: model.Change, width: int) -> list[Cell]:
    columns = [(change.type, 14, _TYPE_COLOURS.get(change.type)), (change.task_id, 20, "blue")]
    detail = ("no longer visible", "yellow") if change.hidden else (_pairs(change.data), None)
    return _line(_clock(change.timestamp), columns, [detail], width)


def fit(text: str, width: int) -> str:
    """Printable, and exactly ``width`` terminal cells wide."""
    text = printable(text[: width * 2 + 1])
    if wcswidth(text) > width:
        while text and wcswidth(text) >= width:
            text = text[:-1]
        text += "…" * (width > 0)
    return text + " " * (width - wcswidth(text))


def _of_write(event: DynamoDbEvent, action: str) -> tuple[str, list[Cell]]:
    """When a table's item was written, to the second, and what sets it apart from a new event."""
    is_timed = moment(event.timestamp) is not None
    when = ""
    if event.written_at is not None:
        when = _clock(int(event.written_at.timestamp()))
    elif is_timed:
        when = _clock(event.timestamp)
    details = [] if action == "insert" else [ACTIONS[action]]
    if event.timestamp is not None and not (is_timed and action in {"insert", "backfill"}):
        details.append((_key_text(event.timestamp), None))
    return when[:8].ljust(8), details


def _clock(key: object) -> str:
    if (seconds := moment(key)) is None:
        return fit(str(key), 12)
    return to_datetime(round(seconds * 1e6)).astimezone().time().isoformat("milliseconds")


def _key_text(key: object) -> str:
    return to_base64(key) if isinstance(key, bytes) else str(key)


def _both_ends(text: str, size: int) -> str:
    """Ids often differ only at their start, or only at their end."""
    head = (size - 1) // 2
    return text if len(text) <= size else f"{text[:head]}…{text[head + 1 - size :]}"


def _drop_key(fields: dict[str, Any], usual_name: str, key: object) -> None:
    """A table's events don't say what their keys are called, but their values mostly tell."""
    names = [name for name, value in fields.items() if value == key]
    if usual_name in names or len(names) == 1:
        del fields[usual_name if usual_name in names else names[0]]


def _line(
    when: str, columns: list[tuple[str, int, str | None]], details: list[Cell], width: int
) -> list[Cell]:
    cells: list[Cell] = [(when, "dim")]
    cells += (("  " + fit(text, size), colour) for text, size, colour in columns)
    room = width - 1 - sum(wcswidth(text) for text, _ in cells)
    for text, colour in details:
        if text and room > 3:
            cells.append((shown := " " + fit(text, room - 1).rstrip(), colour))
            room -= wcswidth(shown)
    return cells


def _take_text(fields: dict[str, Any], name: str) -> str:
    return fields.pop(name) if isinstance(fields.get(name), str) else ""


def _pairs(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_show(value)}" for name, value in fields.items())


def _show(value: object) -> str:
    if isinstance(value, str | Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_stand_in)


def _stand_in(value: object) -> object:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return float(value) if isinstance(value, Decimal) else sorted(value)  # type: ignore[call-overload]
