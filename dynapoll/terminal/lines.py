"""Aligned lines for an event or a change. Ready for any values at all."""

import json
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from wcwidth import wcswidth

from dynapoll.changes import model
from dynapoll.config import Config
from dynapoll.dynamodb.codec import to_base64
from dynapoll.dynamodb.write import TOKEN
from dynapoll.events import DynamoDbEvent, ToolCallEvent
from dynapoll.terminal.cells import Column, fit, wrap
from dynapoll.terminal.console import Cell
from dynapoll.terminal.times import clock, duration, time_in

# Plumbing that says nothing to a reader. --json has it all.
_UNSHOWN = {TOKEN, "ttl", "trace_id", "event_id"}
FAILED_STATUSES = ("failed", "error")
_STATUS_COLOURS = {"completed": "green"} | dict.fromkeys(FAILED_STATUSES, "red")
_ERROR_FIELDS = ("error_message", "error")
# What wraps goes under the details if they have this many cells, and otherwise near the margin.
_ROOM_TO_WRAP = 40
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


def reported_seconds(event: DynamoDbEvent) -> float | None:
    took = getattr(event, "duration_ms", None)
    return float(took) / 1000 if took is not None and 0 <= took < 10**10 else None


def call_name(event: ToolCallEvent) -> str:
    return ".".join(part for part in (event.system, event.operation) if part)


def has_error(event: DynamoDbEvent) -> bool:
    return any(event.data.get(name) for name in _ERROR_FIELDS)


class EventLines:
    """Remembers the columns from one event to the next."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._when, self._workflow, self._type = Column(), Column(), Column()
        self._agent, self._key, self._call = Column(), Column(), Column()

    def draw(self, event: DynamoDbEvent, width: int) -> Iterator[list[Cell]]:
        config, rest = self._config, self._fields(event)
        narrow = max(width // 6, 8) if width < 120 else width // 4
        at, agent = time_in(event.timestamp, config), _take_text(rest, "agent_name")
        details: list[Cell] = [("late", "yellow")] if event.late else []
        if event.action is None:
            key = _key_text(event.timestamp)
            when = self._key.shorten(key, max(width // 3, 12)) if at is None else clock(at, width)
            columns = [self._type_cell(event, width), (self._agent.cell(agent, narrow), "blue")]
        else:
            written = event.written_at.timestamp() if event.written_at else at
            when = "" if written is None else clock(written, width, exact=False)
            workflow = self._workflow.cell(_key_text(event.workflow_id), narrow)
            columns = [(workflow, None), self._type_cell(event, width)]
            if event.action != "insert":
                details.append(ACTIONS[event.action])
            is_new = event.action in {"insert", "backfill"}
            if event.timestamp is not None and not (at is not None and is_new):
                details.append((self._key.shorten(_key_text(event.timestamp), width // 4), None))
            details.append((self._agent.shorten(agent, narrow), "blue"))
        details += self._outcome(event, rest, width)
        pairs: Cell = (_pairs(rest), "dim")
        # A failure's reason may be in a field of any name, so none is cut.
        if event.event_type in config.error_types:
            details, pairs = [*details, pairs], ("", None)
        return _lines([(self._when.cell(when, width), "dim"), *columns], details, pairs, width)

    def _fields(self, event: DynamoDbEvent) -> dict[str, Any]:
        """Those that the columns don't show."""
        rest = {name: value for name, value in event.data.items() if name not in _UNSHOWN}
        _drop_key(rest, self._config.partition_key, event.workflow_id)
        if event.timestamp is not None:
            _drop_key(rest, self._config.sort_key, event.timestamp)
        if event.event_type is not None:
            rest.pop(self._config.type_attribute, None)
        return rest

    def _type_cell(self, event: DynamoDbEvent, width: int) -> Cell:
        colour = _TYPE_COLOURS.get(event.event_type or "")
        if event.is_terminal:
            colour = "red" if event.event_type in self._config.error_types else "green"
        most = width if self._config.type_attribute == "status" else max(width * 2 // 5, 17)
        text = self._type.cell(event.event_type or "(no type)", most)
        return text, "dim" if event.action in REMOVALS else colour

    def _outcome(self, event: DynamoDbEvent, rest: dict[str, Any], width: int) -> list[Cell]:
        """The call, status, duration and error, which it takes out of ``rest``."""
        cells: list[Cell] = []
        if isinstance(event, ToolCallEvent):
            cells.append((self._call.shorten(call_name(event), width // 2), None))
            _take_text(rest, "system"), _take_text(rest, "operation")
        if "status" in rest:
            status = _take_whole(rest, "status")
            cells.append((status, _STATUS_COLOURS.get(status.lower())))
        if (took := reported_seconds(event)) is not None:
            cells.append((duration(took), None))
            rest.pop("duration_ms", None)
        return cells + [
            (_take_whole(rest, name), "red") for name in _ERROR_FIELDS if rest.get(name)
        ]


def change_line(change: model.Change, width: int) -> list[Cell]:
    at = time_in(change.timestamp)
    columns: list[Cell] = [
        (fit(str(change.timestamp), 12) if at is None else clock(at, width), "dim"),
        (fit(change.type, 14), _TYPE_COLOURS.get(change.type)),
        (fit(Column().shorten(change.task_id, 20), 20), "blue"),
    ]
    detail = ("no longer visible", "yellow") if change.hidden else (_pairs(change.data), None)
    return next(_lines(columns, [], detail, width))


def _lines(columns: list[Cell], whole: list[Cell], rest: Cell, width: int) -> Iterator[list[Cell]]:
    """Each cell of ``whole`` is shown in full, on more lines if need be. ``rest`` is cut to fit."""
    line = [cell for cell in columns if cell[0]]
    line[1:] = [("  " + text, colour) for text, colour in line[1:]]
    line.append((" ", None))

    def room() -> int:
        # One cell for the space before, and one so that no terminal wraps the line itself.
        return width - 2 - sum(wcswidth(text) for text, _ in line)

    wrapped = room() if room() >= _ROOM_TO_WRAP else width - 5
    for text, colour in whole:
        for index, part in enumerate(wrap(text, wrapped)):
            if index or wcswidth(part) > room():
                yield line
                line = [(" " * (width - 2 - wrapped), None)]
            line.append((" " + part, colour))
    if rest[0] and room() > 0:
        line.append((" " + fit(rest[0], room()).rstrip(), rest[1]))
    yield line


def _key_text(key: object) -> str:
    return to_base64(key) if isinstance(key, bytes) else str(key)


def _drop_key(fields: dict[str, Any], usual_name: str, key: object) -> None:
    """A table's events don't say what their keys are called, but their values mostly tell."""
    names = [name for name, value in fields.items() if value == key]
    if usual_name in names or len(names) == 1:
        del fields[usual_name if usual_name in names else names[0]]


def _take_text(fields: dict[str, Any], name: str) -> str:
    return fields.pop(name) if isinstance(fields.get(name), str) else ""


def _take_whole(fields: dict[str, Any], name: str) -> str:
    """Text speaks for itself, and any other value needs its name."""
    value = fields.pop(name)
    return value if isinstance(value, str) else _pairs({name: value})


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
