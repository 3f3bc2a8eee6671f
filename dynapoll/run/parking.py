"""Holds the *parked* events: those that were set aside in the checkpoint when a handler failed.

The whole event is stored, since the stream may have dropped it before its next try. Later events of
the same *item* (the same partition key and sort key) are parked behind it, to keep their order.
"""

import json
from collections import deque
from collections.abc import Hashable
from datetime import datetime
from typing import Any

import msgspec

from dynapoll._util.text import printable
from dynapoll.dynamodb import codec
from dynapoll.events import DynamoDbEvent, class_for, is_removal, with_only_keys

# The limits on parked events, so that an outage of whatever the handler calls can't park a whole
# table.
MOST_EVENTS, MOST_BYTES = 1000, 4 * 2**20


class NoRoom(Exception):
    """An event can't be parked, because a limit is reached or it can't be stored as JSON."""


class ParkingLot:
    """The parked events of one checkpoint.

    Each event has a number, written as text because it is a JSON key. A higher number was parked
    later. The events of one item leave in the order in which they were parked.

    ``stored`` is what the checkpoint keeps of the parked events. It maps each number to a record
    with the ``event`` and the last ``error``. A record is replaced, and never modified, so when a
    poller is restarted, its new ``ParkingLot`` can take over the records without copying them.
    """

    def __init__(self) -> None:
        self.stored: dict[str, dict[str, Any]] = {}
        # For each item that has any, the numbers of its parked events, oldest first.
        self._by_item: dict[Hashable, deque[str]] = {}
        self._bytes = self._last_number = 0

    def restore(self, stored: dict[str, Any]) -> None:
        """Replaces the contents with those from a checkpoint. Raises if a record is damaged."""
        self.stored, self._by_item, self._bytes = {}, {}, 0
        for number in sorted(stored, key=int):
            self._add(number, _load(stored[number]["event"]), stored[number])

    def event(self, number: str) -> DynamoDbEvent:
        """Returns a new copy of the parked event with this number, which a handler may modify."""
        return _load(self.stored[number]["event"])

    def oldest_of_item(self, event: DynamoDbEvent) -> str | None:
        """Returns the number of the oldest parked event of this event's item, or ``None``."""
        numbers = self._by_item.get(_item_of(event))
        return numbers[0] if numbers else None

    def park(self, event: DynamoDbEvent, cause: BaseException | None) -> None:
        """Stores an event, with the exception that its handler raised. Raises ``NoRoom``.

        ``cause`` is ``None`` if the event hasn't been tried, and only waits behind another.
        """
        if len(self.stored) >= MOST_EVENTS:
            raise NoRoom(f"{len(self.stored):,} events are parked already, which is the limit")
        try:
            record = {"event": _dump(event), "error": _error_text(cause)}
        except ValueError as error:
            raise NoRoom(f"it can't be stored: {str(error).rstrip('.')}") from error
        if self._bytes + _size(record) > MOST_BYTES:
            raise NoRoom(f"the parked events would pass the limit of {MOST_BYTES >> 20} MB")
        self._add(str(self._last_number + 1), event, record)

    def error(self, number: str) -> str | None:
        """Returns what the event's handler last raised, as text, or ``None`` if it never has."""
        error = self.stored[number].get("error")
        return None if error is None else str(error)

    def note_failure(self, number: str, cause: BaseException | None) -> None:
        """Records the exception from the latest try of an event that stays parked."""
        self.stored[number] = self.stored[number] | {"error": _error_text(cause)}

    def unpark(self, number: str) -> str | None:
        """Removes an event, which must be the oldest that is parked for its item.

        Returns the number of that item's next parked event, or ``None`` if it has no more.
        """
        numbers = self._by_item[item := _item_of(self.event(number))]
        numbers.popleft()
        self._bytes -= _size(self.stored.pop(number))
        if not numbers:
            del self._by_item[item]
        return numbers[0] if numbers else None

    def _add(self, number: str, event: DynamoDbEvent, record: dict[str, Any]) -> None:
        self.stored[number] = record
        self._by_item.setdefault(_item_of(event), deque()).append(number)
        self._bytes += _size(record)
        self._last_number = max(self._last_number, int(number))


def _item_of(event: DynamoDbEvent) -> Hashable:
    return event.workflow_id, event.timestamp


def _size(record: dict[str, Any]) -> int:
    return len(json.dumps(record["event"], separators=(",", ":")))


def _error_text(cause: BaseException | None) -> str | None:
    return None if cause is None else printable(repr(cause), 300)


def _dump(event: DynamoDbEvent) -> dict[str, Any]:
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


def _load(stored: dict[str, Any]) -> DynamoDbEvent:
    """Rebuilds the event that ``_dump`` stored. Raises if the record is damaged.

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
