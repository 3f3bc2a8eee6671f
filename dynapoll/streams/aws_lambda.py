"""The same callback, behind AWS Lambda's event source mapping. It imports no boto3."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from dynapoll._text import quoted
from dynapoll.config import Config
from dynapoll.config.loader import resolve
from dynapoll.dynamodb.codec import Wire
from dynapoll.errors import ConfigError, InputError
from dynapoll.events import DynamoDbEvent
from dynapoll.polling.signals import check_callback, only_of_types
from dynapoll.streams.records import Batch, action_of, record_event
from dynapoll.streams.requests import KeyNames

logger = logging.getLogger("dynapoll")


def lambda_handler(
    callback: Callable[[DynamoDbEvent], object],
    event_types: str | Iterable[str] | None = None,
    partial: bool = False,
    *,
    config: Config | None = None,
    **settings: Any,
) -> Callable[..., dict[str, Any] | None]:
    """A Lambda handler that calls ``callback(event)`` for each write in its batch, in order.

    If the callback raises, so does the handler, and Lambda sends the whole batch again. With
    ``partial`` it reports that record instead, and goes no further. That needs
    ``ReportBatchItemFailures`` on the mapping, or the rest of the batch is lost.
    """
    check_callback(callback)
    receive, config = only_of_types(callback, event_types), resolve(config, settings)

    def handler(batch: Any, context: object = None) -> dict[str, Any] | None:
        for number, event in _events(batch, config):
            try:
                receive(event)
            except Exception:
                if not partial:
                    raise
                logger.exception("The callback raised on %s", quoted(event.key))
                return {"batchItemFailures": [{"itemIdentifier": number}]}
        return {"batchItemFailures": []} if partial else None

    return handler


def _events(batch: Any, config: Config) -> list[tuple[str, DynamoDbEvent]]:
    """All at once, so that a batch that is refused has had no effect."""
    try:
        return [
            (
                record.dynamodb.sequence_number,
                record_event(record, action, config, _key_names(record.dynamodb.keys, config)),
            )
            for record in msgspec.convert(batch, Batch).records
            if (action := action_of(record)) in config.actions
        ]
    except ConfigError:
        raise
    except (LookupError, ValueError, ArithmeticError) as cause:
        raise InputError(
            f"This Lambda event isn't a batch of DynamoDB stream records: {quoted(batch)}. "
            "Give the function an event source mapping on the table's stream, and no other trigger."
        ) from cause


def _key_names(keys: Wire, config: Config) -> KeyNames:
    """A record's keys come in no order, so of two, the settings must name one."""
    if len(keys) == 1:
        return next(iter(keys)), None
    one, other = keys
    if config.partition_key == one or (config.partition_key != other and config.sort_key == other):
        return one, other
    if config.partition_key == other or config.sort_key == one:
        return other, one
    raise ConfigError(
        f"Can't tell which of {quoted(one)} and {quoted(other)} is the partition key. "
        "Set partition_key (DYNAPOLL_PARTITION_KEY) to its name."
    )
