"""A stream's records and a scan's items, as events. Pure."""

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from dynapoll.config import Config
from dynapoll.dynamodb.codec import Wire, decode_item
from dynapoll.events import DynamoDbEvent, make_table_event
from dynapoll.streams.requests import KeyNames

_ACTIONS = {"INSERT": "insert", "MODIFY": "modify", "REMOVE": "remove"}
_EXPIRY = "dynamodb.amazonaws.com"
_RECORDS = re.compile(r'"Records"\s*:\s*\[\s*').search
_SEPARATOR = re.compile(r"[\s,]*").match
_parse_at = json.JSONDecoder().raw_decode


class RecordsPage:
    """The body of a ``GetRecords`` reply, which parses a record at a time as it is iterated.

    Parsing it whole would make some 20,000 small dicts, and cost half as much CPU again.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        # Known once it has been iterated. None at the end of a closed shard.
        self.next_iterator: str | None = None

    def __iter__(self) -> Iterator[Wire]:
        # Every attribute's value is an object, so nothing else in a reply can look like this.
        if (opening := _RECORDS(text := self._text)) is None:
            raise ValueError("no Records")  # It mustn't pass for the end of the shard.
        at = opening.end()
        while text[at] != "]":
            record, at = _parse_at(text, at)
            yield record
            at = _SEPARATOR(text, at).end()  # type: ignore[union-attr]
        rest = json.loads(text[: opening.end()] + text[at:])
        self.next_iterator = rest.get("NextShardIterator") or None


def action_of(record: Wire) -> str:
    action = _ACTIONS[record["eventName"]]
    if action == "remove" and (who := record.get("userIdentity")):
        # The API and Lambda spell it differently.
        return "expire" if _EXPIRY in {who.get("PrincipalId"), who.get("principalId")} else action
    return action


def record_event(record: Wire, action: str, config: Config, keys: KeyNames) -> DynamoDbEvent:
    write = record["dynamodb"]
    old = write.get("OldImage")
    item = old if action in {"remove", "expire"} else write.get("NewImage")
    return make_table_event(
        config,
        keys,
        decode_item(item or write["Keys"]),
        action,
        decode_item(old) if old else None,
        _time(write.get("ApproximateCreationDateTime")),
        record.get("eventID") or write["SequenceNumber"],
    )


def backfill_event(item: dict[str, Any], config: Config, keys: KeyNames) -> DynamoDbEvent:
    record_id = hashlib.blake2b(_canonical(item).encode(), digest_size=16).hexdigest()
    return make_table_event(config, keys, item, "backfill", None, None, record_id)


@functools.lru_cache(maxsize=16)  # Records come in runs of the same second.
def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def _tagged(value: Any) -> object:
    """For what JSON has no type for. No item has a map with an empty name and this shape."""
    if isinstance(value, set):
        return {"": ["set", *sorted(value)]}
    if isinstance(value, bytes):
        return {"": ["bytes", value.hex()]}
    return {"": ["number", f"{value:f}".rstrip("0")]}


_canonical = json.JSONEncoder(sort_keys=True, default=_tagged).encode
