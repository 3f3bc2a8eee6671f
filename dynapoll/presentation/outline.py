"""Picks out what a person wants to know of an event: its time, its call and whether it failed.

An item can come from any producer, so nothing here may fail on a missing field or an odd value.

To draw a row, a caller gets ``other_fields``, removes the ones that have columns of their own with
the ``take_`` functions, and shows what is left with ``as_pairs``.
"""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from dynapoll._util.times import now_micros
from dynapoll.config import Config
from dynapoll.dynamodb.write import TOKEN
from dynapoll.events import DynamoDbEvent, ToolCallEvent
from dynapoll.events.keys import recognise

FAILED_STATUSES = ("failed", "error", "timeout", "timed_out")
ERROR_FIELDS = ("error_message", "error")
# Bookkeeping fields, which tell a reader nothing. They are still in the item's JSON.
_UNSHOWN = {TOKEN, "ttl", "trace_id", "event_id"}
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
    return ".".join(part for part in (event.system, event.operation) if part)


def has_error(event: DynamoDbEvent) -> bool:
    return any(event.data.get(name) for name in ERROR_FIELDS)


def status_of(event: DynamoDbEvent) -> str:
    return status.strip().lower() if isinstance(status := event.data.get("status"), str) else ""


def went_wrong(event: DynamoDbEvent) -> bool:
    """Returns True if the event, and any span that it ends, should be shown as failed."""
    return has_error(event) or status_of(event) in FAILED_STATUSES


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
    return [take_whole(fields, name) for name in ERROR_FIELDS if fields.get(name)]


def as_pairs(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_show(value)}" for name, value in fields.items())


def _drop_key(fields: dict[str, Any], usual_name: str, key: object) -> None:
    """Finds the attribute by its value, since a stream's event doesn't name its keys."""
    names = [name for name, value in fields.items() if value == key]
    if usual_name in names or len(names) == 1:
        del fields[usual_name if usual_name in names else names[0]]


def _show(value: object) -> str:
    if isinstance(value, str | Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_stand_in)


def _stand_in(value: object) -> object:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return float(value) if isinstance(value, Decimal) else sorted(value)  # type: ignore[call-overload]
