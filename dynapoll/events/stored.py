"""Converts a table's event to and from the JSON values that a checkpoint keeps for parking."""

from datetime import datetime
from typing import Any

import msgspec

from dynapoll.dynamodb import codec
from dynapoll.events import DynamoDbEvent, class_for, is_removal, with_only_keys


def dump(event: DynamoDbEvent) -> dict[str, Any]:
    """Returns an event as JSON values. Keys and items use DynamoDB's typed JSON, to stay exact."""
    values = {
        "keys": [codec.encode(key) for key in (event.workflow_id, event.timestamp)],
        "data": codec.encode_item(event.data),
        "previous": event.previous and codec.encode_item(event.previous),
    }
    return {
        **codec.to_json_values(values),
        "event_type": event.event_type,
        "is_terminal": event.is_terminal,
        "action": event.action,
        "written_at": event.written_at and event.written_at.isoformat(),
        "record_id": event.record_id,
        "generation": event.generation,
        "keys_only": event.keys_only,
    }


def load(stored: dict[str, Any]) -> DynamoDbEvent:
    """Rebuilds the event that ``dump`` stored. Raises if the record is damaged.

    A field that is added to both functions needs a default here, since older checkpoints lack it.
    """
    partition_key, sort_key = map(codec.decode, stored["keys"])
    event = class_for(stored["event_type"])(
        partition_key,
        sort_key,
        stored["event_type"],
        codec.decode_item(stored["data"]),
        is_terminal=msgspec.convert(stored["is_terminal"], bool),
        action=msgspec.convert(stored["action"], str),
        previous=stored["previous"] and codec.decode_item(stored["previous"]),
        written_at=stored["written_at"] and datetime.fromisoformat(stored["written_at"]),
        record_id=msgspec.convert(stored["record_id"], str),
        generation=msgspec.convert(stored["generation"], int),
        keys_only=msgspec.convert(stored["keys_only"], bool),
    )
    return with_only_keys(event) if is_removal(event) and not event.keys_only else event
