"""Holds the *parked* events: those that were set aside in the checkpoint when a handler failed.

The whole event is stored, since the stream may have dropped it before its next try. Each later
event of the same *item* (the same partition key and sort key) is stored behind it, even if most
takers have had it. So whoever is given an item's *series* ends with its latest value.
"""

import json
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import takewhile
from math import inf
from typing import Any

import attrs
import msgspec

from dynapoll._util.text import printable
from dynapoll.errors import name_of
from dynapoll.events import DynamoDbEvent
from dynapoll.events.stored import dump, load
from dynapoll.run.takers import Taken, names_in

# The limits on parked events, so that an outage of whatever the handler calls can't park a whole
# table.
MOST_EVENTS, MOST_BYTES = 1000, 4 * 2**20
# The seconds before a series is tried again by itself. Each wait is twice the last.
_FIRST_WAIT, _LONGEST_WAIT = 60.0, 3600.0


class NoRoom(Exception):
    """An event can't be parked, because a limit is reached or it can't be stored as JSON."""


@attrs.define(eq=False)
class Parked:
    # It is text because it is a JSON key. A higher number was parked later.
    number: str
    item: Hashable
    taken: Taken
    # Whether it is out for another try, and whether everyone has had it since that began.
    is_out: bool = False
    is_done: bool = False


@attrs.define(eq=False)
class _Series:
    records: deque[Parked] = attrs.Factory(deque)
    # When to try it next. -inf means that a try was asked for, which doesn't lengthen the wait.
    due: float = -inf
    wait: float = _FIRST_WAIT


class ParkingLot:
    """The parked events of one checkpoint. It does no I/O, and is told the time.

    ``stored`` is what the checkpoint keeps: for each number, the ``event``, its last ``error``, and
    the names of those who have ``taken`` it. A record there is replaced, and never modified.
    """

    def __init__(self) -> None:
        self.restore({})

    def restore(self, stored: dict[str, Any], earlier: "ParkingLot | None" = None) -> None:
        """Replaces the contents, or raises if they are damaged. ``earlier`` had the same ones."""
        known = {p.number: p.taken for p in earlier._all()} if earlier else {}
        self.stored: dict[str, dict[str, Any]] = {}
        self._series: dict[Hashable, _Series] = {}
        self._bytes = self._last_number = 0
        for number in sorted(stored, key=int):
            names: Taken = {*msgspec.convert(stored[number].get("taken", []), list[str])}
            item = item_of(load(stored[number]["event"]))
            self._add(Parked(number, item, known.get(number, names)), stored[number])
        # No series is due before this time.
        self.due = -inf if stored else inf

    def event(self, number: str) -> DynamoDbEvent:
        """Returns a new copy of a parked event, which a handler may modify."""
        return load(self.stored[number]["event"])

    def error(self, number: str) -> str | None:
        """Returns what a handler last raised on the event, or ``None`` if it only waits."""
        error = self.stored[number].get("error")
        return None if error is None else str(error)

    def before(self, event: DynamoDbEvent, parked: Parked | None = None) -> list[Parked]:
        """Returns the parked events of an item that precede ``parked``, or all of them."""
        series = self._series.get(item_of(event))
        return [*takewhile(lambda other: other is not parked, series.records)] if series else []

    def park(
        self, event: DynamoDbEvent, cause: BaseException | None, taken: Taken, now: float
    ) -> Parked:
        """Stores an event that raised ``cause``, or waits behind another. Raises ``NoRoom``."""
        try:
            record = {"event": dump(event), "error": _error_text(cause)}
        except ValueError as error:
            raise NoRoom(f"it can't be stored: {str(error).rstrip('.')}") from error
        if len(self.stored) >= MOST_EVENTS:
            raise self._full(f"{len(self.stored):,} events are parked already, which is the limit")
        if self._bytes + _size(record) > MOST_BYTES:
            raise self._full(f"the parked events would pass the limit of {MOST_BYTES >> 20} MB")
        if (item := item_of(event)) not in self._series:
            self._series[item] = _Series(due=now + _FIRST_WAIT)
            self.due = min(self.due, now + _FIRST_WAIT)
        self._add(parked := Parked(str(self._last_number + 1), item, taken), record)
        self.note_takers(parked)
        return parked

    def note_takers(self, parked: Parked) -> None:
        if names := names_in(parked.taken):
            self.stored[parked.number] = self.stored[parked.number] | {"taken": names}

    def note_error(self, parked: Parked, cause: BaseException | None) -> None:
        self.stored[parked.number] = self.stored[parked.number] | {"error": _error_text(cause)}

    def ask_for_tries(self) -> None:
        """Makes every series due for one try that begins after this call."""
        for series in self._series.values():
            self.due = series.due = -inf

    def take_due(self, now: float) -> list[Parked]:
        """Returns the events of each series that is due and isn't out, oldest first."""
        due, self.due = list[Parked](), inf
        for series in self._series.values():
            if any(parked.is_out for parked in series.records):
                continue  # ``bring_back`` lowers ``due``.
            if series.due <= now:
                if series.due > -inf:
                    series.wait = min(2 * series.wait, _LONGEST_WAIT)
                series.due = now + series.wait
                due += series.records
            self.due = min(self.due, series.due)
        return sorted(due, key=lambda parked: int(parked.number))

    def begin_try(self, parked: Parked, now: float) -> None:
        series = self._series[parked.item]
        if series.due == -inf and parked is series.records[0]:
            series.due = now + series.wait

    def bring_back(self, parked: Parked, *, is_done: bool) -> int:
        """Ends a try. Returns how many events then leave, which they do from the front only."""
        parked.is_out, parked.is_done = False, is_done
        series, count = self._series[parked.item], len(self.stored)
        while series.records and series.records[0].is_done:
            self._bytes -= _size(self.stored.pop(series.records.popleft().number))
        if not series.records:
            del self._series[parked.item]
        elif not series.records[-1].is_out:
            self.due = min(self.due, series.due)
        return count - len(self.stored)

    def _add(self, parked: Parked, record: dict[str, Any]) -> None:
        self.stored[parked.number] = record
        self._series.setdefault(parked.item, _Series()).records.append(parked)
        self._bytes += _size(record)
        self._last_number = max(self._last_number, int(parked.number))

    def _all(self) -> Iterator[Parked]:
        return (parked for series in self._series.values() for parked in series.records)

    def _full(self, why: str) -> NoRoom:
        """Names the failure that holds up the most events, as the one in hand may be innocent."""
        if longest := max((s.records for s in self._series.values()), key=len, default=None):
            first = longest[0].number
            why += (
                f". The longest wait is behind {name_of(self.event(first))}, which failed with "
                f"{self.error(first)}: it has {len(longest) - 1:,} later writes waiting behind it"
            )
        return NoRoom(why)


def item_of(event: DynamoDbEvent) -> Hashable:
    return event.workflow_id, event.timestamp


def _size(record: dict[str, Any]) -> int:
    return len(json.dumps(record["event"], separators=(",", ":")))


def _error_text(cause: BaseException | None) -> str | None:
    return None if cause is None else printable(repr(cause), 300)
