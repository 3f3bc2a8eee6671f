"""Lays out an event, or a change from a feed, as aligned lines for a terminal.

A line has columns, such as the time and the type, and then details. What a reader mustn't miss,
such as a status or an error, is wrapped onto more lines. Other fields are cut at the edge.
"""

from collections.abc import Iterator
from typing import Any

from wcwidth import wcswidth

from dynapoll.changes import model
from dynapoll.config import Config
from dynapoll.events import REMOVALS, DynamoDbEvent, ToolCallEvent, id_text
from dynapoll.presentation.outline import (
    FAILED_STATUSES,
    as_pairs,
    call_name,
    other_fields,
    reported_seconds,
    take_errors,
    take_text,
    take_whole,
    time_in,
)
from dynapoll.terminal.cells import Column, fit, wrap
from dynapoll.terminal.console import Cell
from dynapoll.terminal.differences import differences
from dynapoll.terminal.times import clock, duration
from dynapoll.workflows.outcome import FAILED, outcome_of

_STATUS_COLOURS = {"completed": "green"} | dict.fromkeys(FAILED_STATUSES, "red")
# Wrapped text lines up under the details if that leaves it this many cells. Otherwise it starts
# near the left margin.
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


class EventLines:
    """Lays out one event after another, and remembers column widths so that they line up."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._when, self._workflow, self._type = Column(), Column(), Column()
        self._agent, self._key, self._call = Column(), Column(), Column()

    def draw(self, event: DynamoDbEvent, width: int) -> Iterator[list[Cell]]:
        """A table's event shows the time of the write, its workflow and, if modified, how."""
        config, rest = self._config, other_fields(event, self._config)
        narrow = max(width // 6, 8) if width < 120 else width // 4
        at, agent = time_in(event.timestamp, config), take_text(rest, "agent_name")
        details: list[Cell] = [("late", "yellow")] if event.late else []
        if event.action is None:
            key = id_text(event.timestamp)
            when = self._key.shorten(key, max(width // 3, 12)) if at is None else clock(at, width)
            columns = [self._type_cell(event, width), (self._agent.cell(agent, narrow), "blue")]
        else:
            written = event.written_at.timestamp() if event.written_at else at
            when = "" if written is None else clock(written, width, exact=False)
            workflow = self._workflow.cell(id_text(event.workflow_id), narrow)
            columns = [(workflow, None), self._type_cell(event, width)]
            if event.action != "insert":
                details.append(ACTIONS[event.action])
            is_new = event.action in {"insert", "backfill"}
            if event.timestamp is not None and not (at is not None and is_new):
                details.append((self._key.shorten(id_text(event.timestamp), width // 4), None))
        # A failure's reason may be in a field of any name, so none is cut.
        is_failure = outcome_of(event, config) == FAILED
        pairs: Cell = ("", None)
        if event.action == "modify" and event.previous is not None and not event.keys_only:
            most = None if is_failure else max(width // 3, 20)
            details += differences(event.previous, event.data, most)
        else:
            if event.action is not None:
                details.append((self._agent.shorten(agent, narrow), "blue"))
            details += self._outcome(event, rest, width)
            if is_failure:
                details.append((as_pairs(rest), "dim"))
            else:
                pairs = (as_pairs(rest), "dim")
        return _lines([(self._when.cell(when, width), "dim"), *columns], details, pairs, width)

    def _type_cell(self, event: DynamoDbEvent, width: int) -> Cell:
        colour = _TYPE_COLOURS.get(event.event_type or "")
        if event.is_terminal:
            colour = "red" if outcome_of(event, self._config) == FAILED else "green"
        most = width if self._config.type_attribute == "status" else max(width * 2 // 5, 17)
        text = self._type.cell(event.event_type or "(no type)", most)
        return text, "dim" if event.action in REMOVALS else colour

    def _outcome(self, event: DynamoDbEvent, rest: dict[str, Any], width: int) -> list[Cell]:
        """Returns the call, status, duration and errors, and removes their fields from ``rest``."""
        cells: list[Cell] = []
        if isinstance(event, ToolCallEvent):
            cells.append((self._call.shorten(call_name(event), width // 2), None))
            take_text(rest, "system"), take_text(rest, "operation")
        if "status" in rest:
            status = take_whole(rest, "status")
            cells.append((status, _STATUS_COLOURS.get(status.lower())))
        if (took := reported_seconds(event)) is not None:
            cells.append((duration(took), None))
            rest.pop("duration_ms", None)
        return cells + [(error, "red") for error in take_errors(rest)]


def change_line(change: model.Change, width: int) -> list[Cell]:
    at = time_in(change.timestamp)
    columns: list[Cell] = [
        (fit(str(change.timestamp), 12) if at is None else clock(at, width), "dim"),
        (fit(change.type, 14), _TYPE_COLOURS.get(change.type)),
        (fit(Column().shorten(change.task_id, 20), 20), "blue"),
    ]
    detail = ("no longer visible", "yellow") if change.hidden else (as_pairs(change.data), None)
    return next(_lines(columns, [], detail, width))


def _lines(columns: list[Cell], whole: list[Cell], rest: Cell, width: int) -> Iterator[list[Cell]]:
    """Each piece of ``whole`` is shown in full, on more lines if need be. ``rest`` is cut."""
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
