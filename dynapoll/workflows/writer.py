"""Writing events, and making the table for them."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from dynapoll._text import quoted
from dynapoll._times import format_time, now_micros
from dynapoll.config import Config, load_config, values
from dynapoll.config.loader import resolve
from dynapoll.config.parts import events_table
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.table import STREAM, ensure_stream, ensure_table
from dynapoll.dynamodb.write import TOKEN, new_token, put_new
from dynapoll.errors import InputError, SourceError, TooLargeError
from dynapoll.events import DynamoDbEvent, check_workflow_id, make_event

_TTL = "ttl"
_MAX_ITEM_BYTES = 400 * 1024
# 2001 as a date, and 31 years as a duration.
_EPOCH_SECONDS = range(10**9, 10**11)

# For each workflow, the milliseconds that this process has just found taken. Without it, a burst
# (or frozen time) would walk the same taken keys for every event.
_taken: dict[tuple[str, str], range] = {}
_MAX_BURSTS = 1000


def emit(
    workflow_id: str,
    event_type: str,
    attributes: Mapping[str, Any] | None = None,
    *,
    ttl: float | timedelta | None = None,
    config: Config | None = None,
    **fields: Any,
) -> DynamoDbEvent:
    """Store one event, stamped with the time, and return it. It never overwrites another.

    Give its fields as keywords or, where a name is awkward, in ``attributes``. ``ttl`` is how many
    seconds it should live; a number from 10**9 up is the expiry itself, in epoch seconds.
    """
    check_workflow_id(workflow_id)
    if not isinstance(event_type, str) or not event_type.strip():
        raise InputError(f"The event type must be text, such as 'note', not {quoted(event_type)}.")
    if not isinstance(config, Config | None) or not isinstance(attributes, Mapping | None):
        raise InputError(
            "config must be a Config and attributes a mapping. To store a field of either name, "
            "put it in attributes: emit(id, type, {'config': ...})."
        )
    config = config or load_config()
    item = {**(attributes or {}), **fields}
    for name in (config.partition_key, config.sort_key, config.type_attribute, TOKEN):
        if name in item:
            raise InputError(f"emit() sets {quoted(name)} itself. Leave it out, or rename it.")
    now = now_micros() // 1000
    if ttl is not None:
        item[_TTL] = _expiry(ttl, now // 1000)
    keys = {config.partition_key: workflow_id, config.sort_key: _stamp(config, now)}
    wire = codec.encode_item({**keys, config.type_attribute: event_type, **item})
    wire[TOKEN] = new_token()
    if (size := codec.item_size(wire)) > _MAX_ITEM_BYTES:
        raise _too_large(size)
    try:
        _put_at_free_millisecond(config, workflow_id, wire, now)
    except SourceError as error:
        if error.code == failures.INVALID and "size" in str(error.__cause__):
            raise _too_large(size) from error
        raise
    return make_event(config, workflow_id, codec.decode_item(wire), late=False)


def _put_at_free_millisecond(config: Config, workflow_id: str, wire: codec.Wire, now: int) -> None:
    burst, moment = (config.table_name, workflow_id), now
    table = events_table(config)
    while not put_new(table, wire):
        taken = _taken.get(burst, range(0))
        moment = taken.stop if moment in taken else moment + 1
        wire[config.sort_key] = codec.encode(_stamp(config, moment))
    if len(_taken) >= _MAX_BURSTS:
        _taken.clear()
    _taken[burst] = range(now, moment + 1)


def _stamp(config: Config, millisecond: int) -> int | str:
    if config.sort_key_prefix is None:
        return millisecond
    return config.sort_key_prefix + format_time(millisecond * 1000, "milliseconds")


def _expiry(ttl: object, now: int) -> int:
    if isinstance(ttl, int | float) and _EPOCH_SECONDS.start <= ttl < _EPOCH_SECONDS.stop:
        return int(ttl)
    try:
        return now + math.ceil(values.positive_seconds(ttl))
    except ValueError:
        raise InputError(
            f"ttl must be the seconds to live, or an expiry in epoch seconds, not {quoted(ttl)}."
        ) from None


def _too_large(size: int) -> TooLargeError:
    return TooLargeError(
        f"The event is too large: about {size:,} bytes, and DynamoDB's limit for an item is "
        "400 KB. Store the bulk elsewhere, and put a reference to it in the event."
    )


def create_table(config: Config | None = None, *, stream: bool = False, **settings: Any) -> bool:
    """Make the events table, on demand, with a stream and expiry by ``ttl``, and wait for it.

    False if it was there already, in which case it is left as it is. With ``stream`` such a table,
    whatever its keys, is given a stream unless it has one.
    """
    if not isinstance(stream, bool):
        raise InputError(f"stream must be True or False, not {quoted(stream)}.")
    config = resolve(config, settings)
    table = events_table(config)
    if stream and ensure_stream(table):
        return False
    kind = "N" if config.sort_key_prefix is None else "S"
    types = {config.partition_key: "S", config.sort_key: kind}
    is_new = ensure_table(table, types, expire_by=_TTL, StreamSpecification=STREAM)
    if stream:  # A rival may have made the table first, or the server may have no streams.
        ensure_stream(table)
    return is_new
