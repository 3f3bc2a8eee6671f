"""Turns an event or a workflow into the JSON that the viewer's page draws.

Keys and whole items are sent as text, because JavaScript would round their numbers. Times are
seconds since 1970, or ``None`` if the sort key doesn't tell a time. Nothing here does any I/O.
"""

from collections import defaultdict
from decimal import Decimal
from typing import Any

from dynapoll.config import Config
from dynapoll.events import DynamoDbEvent, Key, ToolCallEvent, id_text
from dynapoll.presentation.outline import (
    as_pairs,
    call_name,
    other_fields,
    reported_seconds,
    take_errors,
    take_text,
    time_in,
    went_wrong,
)
from dynapoll.presentation.spans import Mark, Span, mark_of, spans_of
from dynapoll.workflows.listing import WorkflowInfo
from dynapoll.workflows.outcome import FAILED, outcome_of

_SUMMARY_LENGTH = 200
_COMPLEMENT = str.maketrans("0123456789", "9876543210")


class SpanChanges:
    """Keeps a page's timeline up to date, pairing again only the groups that have a new mark."""

    def __init__(self) -> None:
        self._groups: defaultdict[object, list[Mark]] = defaultdict(list)
        self._changed: set[object] = set()
        self._sent: dict[str, Span | None] = {}

    def add(self, mark: Mark) -> None:
        self._groups[mark.group].append(mark)
        self._changed.add(mark.group)

    def take(self) -> list[tuple[str, dict[str, Any] | None]]:
        """Returns the ``order`` of each event that has news, and the span that it begins if any."""
        marks = [mark for group in self._changed for mark in self._groups[group]]
        spans = {span.marks[0].key: span for span in spans_of(marks)}
        now = {mark.key: spans.get(mark.key) for mark in marks}
        news = {key: span for key, span in now.items() if span != self._sent.get(key, "unsent")}
        self._changed.clear()
        self._sent |= news
        return [(key, _of_span(span) if span else None) for key, span in news.items()]


def _of_span(span: Span) -> dict[str, Any]:
    names = "agent", "call", "start", "end", "failed", "unpaired", "remark"
    return {name: getattr(span, name) for name in names} | {
        "doubtful": bool(span.odd_status),
        "events": [mark.key for mark in span.marks],
    }


def of_event(event: DynamoDbEvent, config: Config, spans: SpanChanges) -> dict[str, Any]:
    """Returns the columns of an event's row and its whole item, and adds its mark to ``spans``.

    ``summary`` has the fields that no other column shows. ``order`` is text that sorts as the key
    does.
    """
    rest, at, call = other_fields(event, config), time_in(event.timestamp, config), ""
    if isinstance(event, ToolCallEvent):
        call = call_name(event)
        take_text(rest, "system"), take_text(rest, "operation")
    if (took := reported_seconds(event)) is not None:
        rest.pop("duration_ms", None)
    order = sortable(event.timestamp)
    if mark := None if at is None else mark_of(event, at, order):
        spans.add(mark)
    ending = outcome_of(event, config)
    return {
        "key": id_text(event.timestamp),
        "order": order,
        "at": at,
        "type": event.event_type,
        "agent": take_text(rest, "agent_name"),
        "call": call,
        "status": take_text(rest, "status"),
        "took": took,
        "late": event.late,
        "ending": ending,
        "failed": ending == FAILED or went_wrong(event),
        "error": "\n".join(take_errors(rest)),
        "summary": as_pairs(rest)[:_SUMMARY_LENGTH],
        "stage": mark and mark.stage,
        "item": event.to_json(),
    }


def of_workflow(workflow: WorkflowInfo, config: Config) -> dict[str, Any]:
    """Returns a workflow's row in the list. The type and error are its ending's, if it has one."""
    event = workflow.ending or workflow.last_event
    return {
        "id": id_text(workflow.workflow_id),
        "state": workflow.state,
        "first": id_text(workflow.first),
        "order": sortable(workflow.first),
        "start": time_in(workflow.first, config),
        "end": time_in(workflow.last, config),
        "type": (event.event_type or "")[:_SUMMARY_LENGTH],
        "error": " ".join(take_errors(dict(event.data))),  # Whole, for the filter.
    }


def sortable(key: Key) -> str:
    """Returns ASCII text that sorts in the order in which DynamoDB sorts keys of this type.

    Text and bytes become hex. A number starts with "n", "o" or "p", for negative, zero or positive,
    and goes on with its exponent and digits. Those of a negative number are complemented, so that
    they sort in reverse.
    """
    if isinstance(key, str | bytes):
        return (key.encode() if isinstance(key, str) else key).hex()
    if not (number := Decimal(key)):
        return "o"
    # DynamoDB's exponents are within 130 of 0, so adding 500 always gives three digits.
    size = f"{number.adjusted() + 500}" + f"{number:f}".replace(".", "").strip("-0")
    return f"p{size}" if number > 0 else f"n{size.translate(_COMPLEMENT)}~"
