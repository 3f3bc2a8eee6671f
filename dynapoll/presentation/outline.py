"""Picks out what a person wants to know of an event: its time, its call and whether it failed.

An item can come from any producer, so nothing here may fail on a missing field or an odd value.

To draw a row, a caller gets ``other_fields``, removes the ones that have columns of their own with
the ``take_`` functions, and shows what is left with ``as_pairs``.
"""

import json
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from dynapoll._util.times import now_micros
from dynapoll.config import Config
from dynapoll.dynamodb.write import TOKEN
from dynapoll.events import DynamoDbEvent, ToolCallEvent
from dynapoll.events.keys import recognise

FAILED_STATUSES = ("failed", "failure", "error", "errored", "timeout", "timed_out")
GOOD_STATUSES = ("completed", "complete", "success", "succeeded", "successful", "ok", "done")
ERROR_FIELDS = ("error_message", "error")
# Bookkeeping fields, which tell a reader nothing. They are still in the item's JSON.
_UNSHOWN = {TOKEN, "ttl", "trace_id", "event_id"}
_quote = json.JSONEncoder(ensure_ascii=False).encode
_YEAR = 366 * 86_400
_EARLIEST_LIKELY = datetime(2001, 1, 1, tzinfo=UTC).timestamp()
_LATEST_SHOWN = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def time_in(key: object, config: Config | None = None) -> float | None:
    """Returns the time that a sort key tells, in seconds since 1970, or ``None`` if it tells none.

    A key that would be before 2001 or over a year ahead is taken for a counter, unless
    ``sort_key_format`` is set.
    """
    prefix, name = (config.sort_key_prefix, config.sort_key_format) if config else (None, None)
    try:
        micros = recognise(key, prefix, name).time_of(key)
    except ArithmeticError:
        return None
    low, high = (0.0, _LATEST_SHOWN) if name else (_EARLIEST_LIKELY, now_micros() / 1e6 + _YEAR)
    return micros / 1e6 if micros is not None and low <= micros / 1e6 < high else None


def reported_seconds(event: DynamoDbEvent) -> float | None:
    """Returns the event's ``duration_ms`` in seconds, or ``None`` if that is missing or absurd."""
    took = getattr(event, "duration_ms", None)
    return float(took) / 1000 if took is not None and 0 <= took < 10**10 else None


def call_name(event: ToolCallEvent) -> str:
    return ".".join(filter(None, (event.system, event.operation)))


def has_error(event: DynamoDbEvent) -> bool:
    return any(map(event.data.get, ERROR_FIELDS))


def status_of(event: DynamoDbEvent) -> str:
    return "" if (status := event.data.get("status")) is None else _show(status).strip().lower()


def went_wrong(event: DynamoDbEvent) -> bool:
    """Returns True if the event, and any span that it ends, should be shown as failed."""
    return has_error(event) or status_of(event) in FAILED_STATUSES


def no_types(config: Config) -> str:
    """Returns the warning for a list of workflows in which no event has a type."""
    return (
        f"Found no event types in the attribute {config.type_attribute!r}, so no workflow can be "
        "seen to end. If the types are in another, set type_attribute (--type-attribute)."
    )


def other_fields(event: DynamoDbEvent, config: Config) -> dict[str, Any]:
    rest = {name: value for name, value in event.data.items() if name not in _UNSHOWN}
    _drop_key(rest, config.partition_key, event.workflow_id)
    if event.timestamp is not None:
        _drop_key(rest, config.sort_key, event.timestamp)
    if event.event_type is not None:
        rest.pop(config.type_attribute, None)
    return rest


def take_text(fields: dict[str, Any], name: str) -> str:
    """Removes and returns a field if it is text. Otherwise leaves it, and returns ""."""
    return fields.pop(name) if isinstance(fields.get(name), str) else ""


def take_whole(fields: dict[str, Any], name: str) -> str:
    """Removes a field of any type, and returns text as it is or anything else as ``name=value``."""
    value = fields.pop(name)
    return value if isinstance(value, str) else as_pairs({name: value})


def take_errors(fields: dict[str, Any]) -> list[str]:
    """Removes the errors, and returns them with no quotes or escapes, even inside a map."""
    found = {name: fields.pop(name) for name in ERROR_FIELDS if fields.get(name)}
    return [
        error if isinstance(error, str) else f"{name}={_spell(error, str, ' ')}"
        for name, error in found.items()
    ]


def as_pairs(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_show(value)}" for name, value in fields.items())


def _drop_key(fields: dict[str, Any], usual_name: str, key: object) -> None:
    """Finds the attribute by its value, since a stream's event doesn't name its keys."""
    names = [name for name, value in fields.items() if value == key]
    if usual_name in names or len(names) == 1:
        del fields[usual_name if usual_name in names else names[0]]


def _show(value: object) -> str:
    return value if isinstance(value, str) else _spell(value, _quote, "")


def _spell(value: object, quote: Callable[[str], str], gap: str) -> str:
    """Writes a value in the shape of JSON, with every digit. ``gap`` follows commas and colons."""
    match value:
        case str():
            return quote(value)
        case bytes():
            return quote(f"<{len(value)} bytes>")
        case dict():
            pairs = (f"{quote(name)}:{gap}{_spell(v, quote, gap)}" for name, v in value.items())
            return "{" + f",{gap}".join(pairs) + "}"
        case list() | set():
            parts = sorted(value) if isinstance(value, set) else value
            return "[" + f",{gap}".join(_spell(part, quote, gap) for part in parts) + "]"
    return str(value) if isinstance(value, Decimal) else _quote(value)
