"""Chooses the format of a new event's sort key, such as epoch milliseconds or ISO 8601.

A new key is made from the present time, and has to sort after the workflow's earlier keys. So it
copies the format of the workflow's last key if there is one, and otherwise follows the settings.
"""

import logging
from functools import partial

from dynapoll._util.text import quoted
from dynapoll.config import Config
from dynapoll.dynamodb import failures
from dynapoll.dynamodb.retry import call_with_retries
from dynapoll.errors import SourceError
from dynapoll.events import Key, type_of
from dynapoll.events.keys import OPAQUE, KeyFormat, named, recognise
from dynapoll.workflows.queries import LAST_KEY
from dynapoll.workflows.reader import read
from dynapoll.workflows.schema import Schema

logger = logging.getLogger("dynapoll")


def last_key(schema: Schema, workflow_id: Key) -> Key | None:
    """Returns ``None`` also if reading is denied, since a writer may have only ``PutItem``."""
    # This only states DynamoDB's default. By it, a test's fail_next() knows the query for part of a
    # write, and lets it through.
    send = partial(call_with_retries, ReturnConsumedCapacity="NONE")
    try:
        return next(iter(read(schema, workflow_id, LAST_KEY, send).keys), None)
    except SourceError as error:
        if error.code not in failures.DENIED:
            raise
        return None


def format_from_settings(config: Config, *, is_text: bool = False) -> KeyFormat:
    name, prefix = config.sort_key_format, config.sort_key_prefix
    if name is None or name == OPAQUE:
        name = "iso" if prefix or is_text else "milliseconds"
    return named(name, prefix, is_text=is_text)


def format_for(schema: Schema, last: Key | None) -> KeyFormat:
    """Raises ``SourceError`` if the settings' format is needed, and doesn't fit the sort key."""
    config = schema.config
    if last is not None:
        format = recognise(last, config.sort_key_prefix, config.sort_key_format)
        if format.tells_time:
            return format
        logger.warning(
            "Keys such as %s don't tell the time, so this event, whose key does, may not sort "
            "where you expect. If they do tell it, set sort_key_format.",
            quoted(last),
        )
        return format_from_settings(config, is_text=isinstance(last, str))
    # A time can be written as text in many ways, and a wrong guess would sort apart from the
    # table's other keys. So a text sort key needs a setting that says which way to use.
    format = format_from_settings(
        config, is_text=schema.sort_type == "S" and bool(config.sort_key_format)
    )
    if schema.sort_type not in {None, type_of(example := format.key_at(10**15))}:
        advice = {
            "S": "Set sort_key_format (DYNAPOLL_SORT_KEY_FORMAT) to how its text tells the time: "
            "iso, ulid, uuid7, or a unit such as milliseconds.",
            "N": "It holds numbers: leave sort_key_prefix unset, and sort_key_format unset or a "
            "unit such as seconds.",
            "B": "It holds bytes, so write the item with boto3.",
        }[schema.sort_type]
        raise SourceError(
            f"A key such as {quoted(example)} doesn't fit the sort key {quoted(config.sort_key)} "
            f"of table {quoted(config.table_name)}. {advice}",
            code=failures.WRONG_KEYS,
            permanent=True,
        )
    return format
