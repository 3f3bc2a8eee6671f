"""``make_event``, which builds an event so that a test can call a table's handler directly."""

import json
import time
import uuid
from collections.abc import Mapping
from typing import Any

from dynapoll._util.text import quoted
from dynapoll.config import Config, scopes
from dynapoll.config.loader import resolve
from dynapoll.dynamodb.codec import Wire, decode_item, encode_item, to_json_values
from dynapoll.errors import InputError
from dynapoll.events import REMOVALS, DynamoDbEvent, kind_of
from dynapoll.streams import records
from dynapoll.streams.requests import KeyNames

_ACTIONS = ("insert", "modify", "remove", "expire", "backfill")


def make_event(
    item: Mapping[str, Any],
    action: str | None = None,
    previous: Mapping[str, Any] | None = None,
    *,
    generation: int | None = 0,
    keys_only: bool = False,
    config: Config | None = None,
    **settings: Any,
) -> DynamoDbEvent:
    """Returns the event that a ``TablePoller`` would deliver for a write, without using a server.

    - ``item`` is the item after the write or, for a removal, the item that was removed. As in a
      real removal, that becomes the event's ``previous``, and its ``data`` is only the keys.
    - ``action`` is ``"insert"``, ``"modify"``, ``"remove"``, ``"expire"`` or ``"backfill"``. The
      default is ``"modify"`` if there is a ``previous``, and otherwise ``"insert"``.
    - ``previous`` is the item before a modification. For a removal it may be the removed item, if
      ``item`` is only the keys.
    - ``generation`` is the number of the latest backfill, which is a delivery of all the stored
      items. A real event has 0 before any backfill, and ``None`` in Lambda.
    - ``keys_only`` imitates a stream that doesn't hold ``item``, so only its keys are kept.
    - The settings ``partition_key`` and ``sort_key`` name the keys, and ``sort_key=None`` is for a
      table that has none. ``config`` replaces the settings in force.

    Values come back as they would from DynamoDB, so ``0.1`` becomes a ``Decimal``. Raises
    ``InputError`` if the item lacks a key or couldn't be stored, or if the arguments contradict one
    another.
    """
    if action is None:
        action = "insert" if previous is None else "modify"
    if action not in _ACTIONS:
        raise InputError(f"action must be one of {', '.join(_ACTIONS)}, not {quoted(action)}.")
    if generation is not None and (type(generation) is not int or generation < 0):
        raise InputError(f"generation must be a whole number, 0 or more, not {quoted(generation)}.")
    scopes.refuse_others("make_event()", settings, scopes.KEYS, scopes.TYPES)
    has_sort_key = settings.get("sort_key", "") is not None
    config = resolve(config, {k: v for k, v in settings.items() if has_sort_key or k != "sort_key"})
    names = config.partition_key, config.sort_key if has_sort_key else None
    stored, keys = _stored("item", item, names)
    images = {} if keys_only else {"OldImage" if action in REMOVALS else "NewImage": stored}
    if previous is not None:
        old, old_keys = _stored("previous", previous, names)
        if action != "modify" and not (action in REMOVALS and stored in (old, keys)):
            raise InputError(
                f"previous is for the action 'modify', not {quoted(action)}. Leave it out."
            )
        if old_keys != keys:
            raise InputError("item and previous must have the same keys, since no write moves one.")
        images["OldImage"] = old
    if action == "backfill":
        if keys_only or generation is None:
            raise InputError("A backfill's event always has a generation and the whole item.")
        return records.backfill_event(decode_item(stored), config, names, generation)
    # The event is made by the code that reads a real stream, so it can't differ from a real one.
    write = {"Keys": keys, "SequenceNumber": "1", "ApproximateCreationDateTime": int(time.time())}
    reply = {
        "Records": [{"eventName": "", "eventID": uuid.uuid4().hex, "dynamodb": write | images}]
    }
    [record] = records.parse_batch(json.dumps(reply).encode()).records
    return records.record_event(record, action, config, names, generation)


def _stored(argument: str, item: object, names: KeyNames) -> tuple[Wire, Wire]:
    """Returns the item and its keys in DynamoDB's JSON. Errors call the item ``argument``."""
    if not isinstance(item, Mapping):
        raise InputError(f"{argument} must be a dict of attributes, not {quoted(item)}.")
    wire = to_json_values(encode_item(item))
    values = decode_item(wire)
    for name in filter(None, names):
        if kind_of(values.get(name)) is None or values[name] in {"", b""}:
            raise InputError(
                f"{argument} needs the key {quoted(name)}, with text, a number or bytes. To name "
                "other keys, give partition_key and sort_key, or sort_key=None if there is none."
            )
    return wire, {name: wire[name] for name in names if name}
