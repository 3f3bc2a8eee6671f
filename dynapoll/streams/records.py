"""Turns a stream's records and a scan's items into events.

The poller and the Lambda handler both use this, so they give the same event for the same write.
"""

import functools
import hashlib
import json
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

import msgspec

from dynapoll.config import Config, values
from dynapoll.dynamodb.codec import Scalar, Value, unwrap_item
from dynapoll.events import REMOVALS, DynamoDbEvent, make_table_event
from dynapoll.streams.requests import KeyNames

_ACTIONS = {"INSERT": "insert", "MODIFY": "modify", "REMOVE": "remove"}
# The principal that a record names when an item was removed by its time to live.
_EXPIRY = "dynamodb.amazonaws.com"

V = TypeVar("V", bound=Scalar)


class RecordBody(msgspec.Struct, Generic[V], rename="pascal", gc=False):
    keys: dict[str, V]
    sequence_number: str
    approximate_creation_date_time: float | None = None
    new_image: dict[str, V] | None = None
    old_image: dict[str, V] | None = None


class Record(msgspec.Struct, Generic[V], rename="camel", gc=False):
    """One write, as the stream reports it. ``V`` is the type of its attributes' values."""

    event_name: str
    dynamodb: RecordBody[V]
    event_id: str | None = msgspec.field(default=None, name="eventID")
    user_identity: dict[str, Any] | None = None


class Batch(msgspec.Struct, Generic[V], rename="pascal"):
    # This has no default. Otherwise any JSON object would parse as an empty page with no next
    # iterator, which means that the shard has ended, and its remaining records could be lost.
    records: list[Record[V]]
    next_shard_iterator: str | None = None


_parse_scalars = msgspec.json.Decoder(Batch[Scalar]).decode
_parse_values = msgspec.json.Decoder(Batch[Value]).decode


def parse_batch(body: bytes) -> Batch[Any]:
    """Parses a ``GetRecords`` reply. The faster parser, of text and numbers only, goes first."""
    try:
        return _parse_scalars(body)
    except msgspec.ValidationError:
        return _parse_values(body)


def action_of(record: Record[Any]) -> str:
    """Raises ``KeyError`` if the record's ``eventName`` is unknown."""
    action = _ACTIONS[record.event_name]
    if action == "remove" and (who := record.user_identity):
        # The Streams API and Lambda capitalise this key differently.
        return "expire" if _EXPIRY in {who.get("PrincipalId"), who.get("principalId")} else action
    return action


def wanted_actions(config: Config) -> tuple[str, ...]:
    return config.actions or values.actions("all")


def record_event(
    record: Record[Any], action: str, config: Config, keys: KeyNames, generation: int | None = None
) -> DynamoDbEvent:
    """Returns the record's event. Don't use the record again: its images are decoded in place."""
    write = record.dynamodb
    old = unwrap_item(write.old_image) if write.old_image else None
    if old and action in REMOVALS:
        # The image is preferred, because moto encodes a binary value in ``Keys`` twice.
        item, keys_only = {name: old[name] for name in write.keys}, True
    else:
        item, keys_only = unwrap_item(write.new_image or write.keys), not write.new_image
    at = _time(write.approximate_creation_date_time)
    record_id = record.event_id or write.sequence_number
    return make_table_event(config, keys, item, action, old, at, record_id, generation, keys_only)


def backfill_event(
    item: dict[str, Any], config: Config, keys: KeyNames, generation: int, has_id: bool = True
) -> DynamoDbEvent:
    """Returns a scanned item's event. Its id is a hash of the item, so every backfill agrees."""
    record_id = hashlib.blake2b(_canonical(item), digest_size=16).hexdigest() if has_id else ""
    return make_table_event(
        config, keys, item, "backfill", None, None, record_id, generation, False
    )


@functools.lru_cache(maxsize=16)  # Records come in runs of the same second.
def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _tagged(value: Any) -> object:
    """Returns a JSON stand-in for hashing, which its empty key tells from any ordinary value."""
    if isinstance(value, set):
        return {"": ["set", *sorted(value)]}
    if isinstance(value, bytes):
        return {"": ["bytes", value.hex()]}
    return {"": ["number", f"{value:f}".rstrip("0")]}


_encode = json.JSONEncoder(sort_keys=True, default=_tagged).encode
_encode_quickly = msgspec.json.Encoder(order="sorted").encode
_PLAIN_TYPES = frozenset({str, int, bool, type(None)})


def _canonical(item: dict[str, Any]) -> bytes:
    """Returns the JSON that an id is the hash of. Users store ids, so no byte of it may change."""
    if _PLAIN_TYPES.issuperset(map(type, item.values())):
        # This takes half the time, and differs only in leaving characters after "~" unescaped.
        text = msgspec.json.format(_encode_quickly(item), indent=0)
        if text.isascii() and 0x7F not in text:
            return text
    return _encode(item).encode()
