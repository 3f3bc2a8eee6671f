"""Turns the batch of stream records that AWS Lambda gives a function into dynapoll events.

Lambda keeps the position itself. This module doesn't import boto3, which keeps a cold start short.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from dynapoll._util.calling import call, check_callback
from dynapoll._util.text import printable, quoted
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.dynamodb.codec import Value, Wire, decode
from dynapoll.errors import ConfigError, InputError, name_of
from dynapoll.events import DynamoDbEvent
from dynapoll.events.filtering import TypeFilter, removal_hint, type_filter
from dynapoll.streams.records import Record, action_of, record_event, wanted_actions
from dynapoll.streams.requests import KeyNames

logger = logging.getLogger("dynapoll")

# As seconds since 1970 this is the year 5138, but as milliseconds it is only 1973. So a larger
# timestamp must be in a finer unit than seconds.
_MOST_SECONDS = 1e11
# What reading a malformed record can raise.
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError)


def lambda_handler(
    callback: Callable[[DynamoDbEvent], object],
    event_types: str | Iterable[str] | None = None,
    partial: bool = False,
    *,
    config: Config | None = None,
    **settings: Any,
) -> Callable[..., dict[str, Any] | None]:
    """Returns a Lambda handler that calls ``callback(event)`` for each write in a batch, in order.

    ``event_types``, ``config`` and ``settings`` are as for a ``TablePoller``, so removals come too
    unless ``actions`` or ``event_types`` leaves them out. A keyword for what Lambda does itself,
    such as ``retries``, raises ``ConfigError``.

    If the callback raises, so does the handler, and Lambda sends the whole batch again. With
    ``partial=True`` the handler instead logs the exception, stops, and tells Lambda to resume from
    the record that failed. Turn on ``ReportBatchItemFailures`` in the event source mapping first.
    Without that, Lambda takes the reply for a success, and the rest of the batch is lost.

    The batch may also come from EventBridge Pipes. If the mapping has a tumbling window, Lambda
    passes a ``state`` from each batch to the next, and the handler returns it unchanged.

    The handler raises ``InputError`` if a record is malformed or isn't from a DynamoDB stream, and
    ``ConfigError`` if the settings don't say which of two keys is the partition key, or if
    ``event_types`` was given and the stream has no new images. It then delivers none of the batch.
    """
    check_callback(callback)
    scopes.refuse_others("lambda_handler()", settings, scopes.KEYS, scopes.TYPES, scopes.ACTIONS)
    config = resolve(config, settings)
    wanted = type_filter(event_types, config)

    def handler(batch: Any, context: object = None) -> dict[str, Any] | None:
        events, from_pipe = _events(batch, config, wanted), isinstance(batch, list)
        reply: dict[str, Any] = {"batchItemFailures": []} if partial else {}
        if not from_pipe and "window" in batch:
            reply["state"] = batch.get("state") or {}  # Lambda counts a reply without it as failed.
        for sequence_number, event in events:
            try:
                call(callback, event)
            except Exception as cause:
                hint = removal_hint(config, [event])
                if not partial:
                    cause.add_note(f"The callback raised this on {name_of(event)}.{hint}")
                    raise
                logger.exception("The callback raised on %s.%s", name_of(event), hint)
                # A pipe knows a record by its eventID, and a mapping by its sequence number.
                failed = event.record_id if from_pipe else sequence_number
                return reply | {"batchItemFailures": [{"itemIdentifier": failed}]}
        return reply or None

    return handler


def _events(
    batch: Any, config: Config, wanted: TypeFilter | None
) -> list[tuple[str, DynamoDbEvent]]:
    """Makes every wanted event before any is delivered, so that a refused batch has no effect."""
    records = batch.get("Records") if isinstance(batch, Mapping) else batch
    if not isinstance(records, list | tuple):
        raise _wrong_trigger(batch)
    events, actions = [], wanted_actions(config)
    for number, raw in enumerate(records, 1):
        try:
            record = msgspec.convert(raw, Record[Value])
            if (action := _action(record)) in actions:
                events.append((record.dynamodb.sequence_number, _event(record, action, config)))
        except ConfigError:
            raise
        except _MALFORMED as cause:
            raise _input_error(raw, f"Record {number} of {len(records)}", cause) from cause
    return [pair for pair in events if wanted is None or wanted.matches(pair[1])]


def _action(record: Record[Value]) -> str:
    try:
        return action_of(record)
    except KeyError:
        name = quoted(record.event_name)
        raise ValueError(f"its eventName is {name}, and not INSERT, MODIFY or REMOVE") from None
    except TypeError:
        raise ValueError("the principal in its userIdentity isn't text") from None


def _event(record: Record[Value], action: str, config: Config) -> DynamoDbEvent:
    """Returns the record's event, after repairing what a test event or a pipe may have changed.

    Their images may lack the keys, and their times may not be in seconds. The repairs are made here
    so that records read straight from a stream don't pay for them.
    """
    write = record.dynamodb
    key_names = _key_names(write.keys, config)
    write.new_image = write.new_image and write.new_image | write.keys
    write.old_image = write.old_image and write.old_image | write.keys
    if (time := write.approximate_creation_date_time) is not None:
        write.approximate_creation_date_time = _in_seconds(time)
    return record_event(record, action, config, key_names)


def _in_seconds(time: float) -> float:
    for per_second in (1, 1e3, 1e6, 1e9):
        if 0 <= time / per_second < _MOST_SECONDS:
            return time / per_second
    raise ValueError(f"its dynamodb.ApproximateCreationDateTime, {time}, isn't a time since 1970")


def _key_names(keys: Wire, config: Config) -> KeyNames:
    """A record lists its keys in no particular order, so the settings must name one of two."""
    if len(keys) == 1:
        return next(iter(keys)), None
    if len(keys) != 2:
        raise ValueError(f"its dynamodb.Keys has {len(keys)} attributes, and not one or two")
    one, other = keys
    if config.partition_key == one or (config.partition_key != other and config.sort_key == other):
        return one, other
    if config.partition_key == other or config.sort_key == one:
        return other, one
    raise ConfigError(
        f"Can't tell which of {quoted(one)} and {quoted(other)} is the partition key. "
        "Set partition_key (DYNAPOLL_PARTITION_KEY) to its name."
    )


def _input_error(raw: Any, which: str, cause: Exception) -> InputError:
    fields = _members(raw)
    source = fields.get("eventSource") or fields.get("EventSource")
    # Once its payload has been decoded, a Kinesis record names DynamoDB as its source. It can still
    # be recognised by its field recordFormat.
    if source == "aws:kinesis" or "recordFormat" in fields:
        return InputError(
            "These records come from Kinesis Data Streams, which dynapoll doesn't read, because "
            "Kinesis can repeat and reorder an item's writes. Turn on the table's DynamoDB stream, "
            "and have that trigger the function instead."
        )
    if source and source != "aws:dynamodb":
        return _wrong_trigger(raw)
    fault = _bad_attribute(_members(fields.get("dynamodb"))) or printable(str(cause), 300)
    return InputError(f"{which} can't be read, so none of the batch was delivered: {fault}.")


def _bad_attribute(write: Mapping[str, Any]) -> str | None:
    """Describes the first attribute whose value is malformed. msgspec's error doesn't name it."""
    for part in ("Keys", "NewImage", "OldImage"):
        for name, value in _members(write.get(part)).items():
            try:
                decode(value)
            except _MALFORMED:
                return f"{quoted(name)} in dynamodb.{part} isn't a DynamoDB value: {quoted(value)}"
    return None


def _members(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _wrong_trigger(received: object) -> InputError:
    return InputError(
        f"This Lambda event isn't a batch of DynamoDB stream records: {quoted(received)}. Give the "
        "function an event source mapping or a pipe on the table's stream, and no other trigger."
    )
