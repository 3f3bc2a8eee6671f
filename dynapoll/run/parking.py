"""Holds the *parked* events: those that were set aside in the checkpoint when a handler failed.

The whole event is stored, since the stream may have dropped it before its next try. Later events of
the same *item* (the same partition key and sort key) are parked behind it, to keep their order.
"""

import json
from collections import deque
from collections.abc import Hashable
from typing import Any

from dynapoll._util.text import printable
from dynapoll.events import DynamoDbEvent
from dynapoll.events.stored import dump, load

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
            self._add(number, load(stored[number]["event"]), stored[number])

    def event(self, number: str) -> DynamoDbEvent:
        """Returns a new copy of the parked event with this number, which a handler may modify."""
        return load(self.stored[number]["event"])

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
            record = {"event": dump(event), "error": _error_text(cause)}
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
