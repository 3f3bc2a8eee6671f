"""Writes events with ``emit``, and makes a table for them with ``create_table``.

An event's sort key is made from the present time, so two events can get the same key. Each write is
therefore conditional, and moves to the next free key instead of overwriting.
"""

import contextlib
import math
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

from dynapoll._util.text import quoted
from dynapoll._util.times import format_time, now_micros
from dynapoll.config import Config, load_config, scopes, values
from dynapoll.config.loader import resolve
from dynapoll.dynamodb import codec, failures
from dynapoll.dynamodb.table import STREAM, ensure_stream, ensure_table
from dynapoll.dynamodb.target import events_table
from dynapoll.dynamodb.write import TOKEN, check_sort_key, new_token, put_new
from dynapoll.errors import InputError, SourceError, TooLargeError
from dynapoll.events import DynamoDbEvent, Key, check_workflow_id, make_event, type_of
from dynapoll.events.keys import KeyFormat
from dynapoll.workflows import new_keys
from dynapoll.workflows.schema import Schema, retry_with_table_keys

_TTL = "ttl"
_MAX_ITEM_BYTES = 400 * 1024
# A ttl in this range is an expiry time. As a date 10**9 is in 2001, and as a duration it would be
# 31 years, so the two meanings are unlikely to be confused.
_EPOCH_SECONDS = range(10**9, 10**11)

# For each table and workflow, the times whose keys this process has just used or found taken.
# Without it, every event in a burst, or under a frozen clock, would try the same taken keys again.
# It needs no lock, because it is only a hint: the conditional write is what prevents overwriting.
_taken: dict[tuple[str, Key], range] = {}
# ``_taken`` is emptied when it has this many workflows.
_MAX_BURSTS = 1000
# After this many taken keys in a row, check that the table has a sort key. If it has none, every
# key would seem to be taken, and the search would never end.
_CHECK_TABLE_AFTER = 3
# The settings for the connection and for the table's layout. Someone who gives one to ``emit``
# expects it to apply, as it does for ``follow``.
_NOT_FIELDS = {name for scope in scopes.LAYOUT for name in scope.names.split()}


def emit(
    workflow_id: Key,
    event_type: str,
    attributes: Mapping[str, Any] | None = None,
    *,
    ttl: float | str | timedelta | None = None,
    config: Config | None = None,
    **fields: Any,
) -> DynamoDbEvent:
    """Stores one event in a workflow, with a sort key made from the present time, and returns it.

    The key is in the format of the workflow's last one. It never overwrites another event: if the
    key is taken, it uses the next free one. Temporary failures are retried for a few seconds, and a
    retry never stores a second copy.

    - ``workflow_id`` is the value of the partition key, and ``event_type`` is text such as
      ``"progress"``.
    - ``fields`` are the event's other attributes. Put any whose name can't be a keyword here, such
      as ``config``, in the mapping ``attributes``.
    - ``ttl`` is how long the event should live: seconds, a ``timedelta``, or text such as
      ``"30d"``. A number from 10**9 up is the expiry time itself, in epoch seconds.
    - ``config`` replaces the settings in force, as in ``config=load_config(table_name=...)``. A
      keyword that is named like a setting for the connection or the table's layout is refused.

    Raises ``InputError`` if the event can't be stored as given, for example because it is over
    400 KB, and ``SourceError`` if DynamoDB fails.
    """
    if not isinstance(config, Config | None) or not isinstance(attributes, Mapping | None):
        raise InputError(
            "config must be a Config and attributes a mapping. To store a field of either name, "
            "put it in attributes: emit(id, type, {'config': ...})."
        )
    if name := min(fields.keys() & _NOT_FIELDS, default=None):
        raise InputError(
            f"{name} could be a setting or a field of the event. For the setting, give "
            f"config=dynapoll.load_config({name}=...). For a field, give "
            f"attributes={{{name!r}: ...}}."
        )
    item = {**(attributes or {}), **fields}
    return write(config or load_config(), workflow_id, event_type, item, ttl)


def write(
    config: Config, workflow_id: Key, event_type: str, fields: Mapping[str, Any], ttl: object
) -> DynamoDbEvent:
    """Stores one event as ``emit`` does, with its fields already gathered in one mapping."""
    check_workflow_id(workflow_id)
    if not isinstance(event_type, str) or not event_type.strip():
        raise InputError(f"The event type must be text, such as 'note', not {quoted(event_type)}.")
    if ttl is not None:
        fields = {**fields, _TTL: _expiry(ttl, now_micros() // 10**6)}
    schema = Schema.assumed(config, workflow_id)
    _item(schema, workflow_id, event_type, fields, 0)  # A bad event needs no request to refuse it.
    schema, last = retry_with_table_keys(
        schema, partial(new_keys.last_key, workflow_id=workflow_id)
    )
    return retry_with_table_keys(schema, partial(_store, workflow_id, event_type, fields, last))[1]


def _store(
    workflow_id: Key, event_type: str, fields: Mapping[str, Any], last: Key | None, schema: Schema
) -> DynamoDbEvent:
    config, workflow_id = schema.config, schema.partition(workflow_id)
    format = new_keys.format_for(schema, last)
    now = now_micros() // format.step * format.step
    # If the last key is of this same moment, a fraction or a suffix may make it sort above the new
    # one. Moving on by one step keeps the new event last.
    if now <= (format.time_of(last) or 0) < now + format.step:
        now += format.step
    wire = _item(schema, workflow_id, event_type, fields, format.key_at(now))
    try:
        _put_at_free_key(config, workflow_id, wire, format, now)
    except SourceError as error:
        if error.code == failures.INVALID and "size" in str(error.__cause__):
            raise _too_large(codec.item_size(wire)) from error
        raise
    return make_event(config, workflow_id, codec.decode_item(wire), late=False)


def _item(
    schema: Schema, workflow_id: Key, event_type: str, fields: Mapping[str, Any], key: Key
) -> codec.Wire:
    config = schema.config
    for name in (config.partition_key, config.sort_key, config.type_attribute, TOKEN):
        if name in fields:
            raise InputError(f"emit() sets {quoted(name)} itself. Leave it out, or rename it.")
    keys = {config.partition_key: workflow_id, config.sort_key: key}
    wire = codec.encode_item({**keys, config.type_attribute: event_type, **fields})
    wire[TOKEN] = new_token()
    if (size := codec.item_size(wire)) > _MAX_ITEM_BYTES:
        raise _too_large(size)
    return wire


def _put_at_free_key(
    config: Config, workflow_id: Key, wire: codec.Wire, format: KeyFormat, now: int
) -> None:
    """Stores the item at the first free key from ``now`` on, and leaves that key in ``wire``."""
    burst, moment, collisions = (config.table_name, workflow_id), now, 0
    table = events_table(config)
    while not put_new(table, wire):
        if (collisions := collisions + 1) == _CHECK_TABLE_AFTER:
            check_sort_key(table, wire)
        taken = _taken.get(burst, range(0))
        moment = taken.stop if moment in taken else moment + format.step
        wire[config.sort_key] = codec.encode(format.key_at(moment))
    if len(_taken) >= _MAX_BURSTS:
        _taken.clear()
    _taken[burst] = range(now, moment + format.step)


def _expiry(ttl: object, now: int) -> int:
    """Returns the expiry time that ``ttl`` means. Both that and ``now`` are in epoch seconds."""
    if isinstance(ttl, int | float) and _EPOCH_SECONDS.start <= ttl < _EPOCH_SECONDS.stop:
        if ttl < now:
            raise InputError(
                f"From 10**9 up, ttl is a time in epoch seconds, and {ttl} is in the past: "
                f"{format_time(int(ttl) * 10**6, 'seconds')}. For a time to live, give seconds, "
                "not milliseconds."
            )
        return int(ttl)
    with contextlib.suppress(ValueError):
        if seconds := values.lifetime(ttl):
            return now + math.ceil(seconds)
    raise InputError(
        "ttl must be the seconds to live, a length of time such as 90min, 12h or 180d, or an "
        f"expiry in epoch seconds; not {quoted(ttl)}."
    )


def _too_large(size: int) -> TooLargeError:
    return TooLargeError(
        f"The event is too large: about {size:,} bytes, and DynamoDB's limit for an item is "
        "400 KB. Store the bulk elsewhere, and put a reference to it in the event."
    )


def create_table(config: Config | None = None, *, stream: bool = False, **settings: Any) -> bool:
    """Makes the events table unless it exists, and waits until it can be used.

    A new table has on-demand billing and a stream, and its items expire by the attribute ``ttl``.
    Its name and keys come from the settings: ``config`` replaces those in force, and ``settings``
    override single ones.

    Returns True if this call made the table. A table that already exists is left as it is, except
    that ``stream=True`` gives it a stream if it has none, whatever its keys are. Raises
    ``SourceError`` if DynamoDB fails or, without ``stream``, if the table exists with other keys.
    """
    if not isinstance(stream, bool):
        raise InputError(f"stream must be True or False, not {quoted(stream)}.")
    scopes.refuse_others("create_table()", settings, *scopes.LAYOUT)
    config = resolve(config, settings)
    table = events_table(config)
    if stream and ensure_stream(table):
        return False
    kind = type_of(new_keys.format_from_settings(config).key_at(now_micros()))
    types = {config.partition_key: "S", config.sort_key: kind}
    is_new = ensure_table(table, types, expire_by=_TTL, StreamSpecification=STREAM)
    # Check again: another process may have made the table first, or the server may lack streams.
    if stream:
        ensure_stream(table)
    return is_new
