"""The plan for reading one shard to its end. Pure."""

from collections import deque
from typing import TYPE_CHECKING

import attrs

from dynapoll.errors import restated
from dynapoll.events import DynamoDbEvent
from dynapoll.polling.plans import Plan, PlanLane
from dynapoll.polling.source import CaughtUp, Fail, Page, Wait
from dynapoll.streams.position import RETENTION, SLACK
from dynapoll.streams.requests import (
    TRIMMED,
    GetRecords,
    Opened,
    OpenShard,
    Place,
    Records,
    Refusal,
)

if TYPE_CHECKING:
    from dynapoll.streams.cursor import TableCursor

# Empty pages can come before records, with no stated bound. This many in a row count as the end.
_EMPTY_READS = 5
# The most reads without a rest that one checkline earns. A busy shard is never empty, and crosses
# only when the next second begins.
_MOST_HURRIED_READS = 20


@attrs.define
class Checkline:
    """A moment that a shard has *crossed* once it has delivered all that was written before it.

    It shows that by a record stamped ``time`` or later, or by a run of empty reads begun since.
    """

    number: int
    time: float | None = None


class ShardReader:
    def __init__(self, cursor: "TableCursor", name: str) -> None:
        assert cursor.position is not None
        self.lane = PlanLane(self._read_to_end())
        self._cursor = cursor
        self._at = cursor.position
        self._name = name
        self._shard = self._at.lineage.shards[name]
        self._undelivered: deque[Place] = deque()
        # The empty reads in a row: the last checkline drawn before each, and its date.
        self._empties: deque[tuple[int, float]] = deque(maxlen=_EMPTY_READS)
        self._empty_since_line = -1
        self._newest = 0.0
        self._is_behind = True
        self._hurried = (0, 0)

    def has_crossed(self, line: Checkline) -> bool:
        by_record = line.time is not None and self._newest >= line.time
        return by_record or (self._shard.is_growing and self._empty_since_line >= line.number)

    def _read_to_end(self) -> Plan[None]:
        while self._at.backfill is not None and not self._cursor.has_new_images:
            yield Wait()  # Or a scanned item could follow the only news that it has changed.
        refusal = None
        while (opened := (yield from self._open())) is not None:
            while self._shard.awaits_listing:
                yield Wait()  # It exists, so it may have a parent that must go first.
            self._shard.begun = True
            before, (refusal, has_read) = refusal, (yield from self._read(opened))
            if refusal is None:
                break
            if before is not None and not has_read:  # Even a new iterator is refused.
                yield Fail(restated(refusal.error, permanent=False))
        self._cursor.end_shard(self._name)
        yield Page(())

    def _open(self) -> Plan[Opened | None]:
        """``None`` if the shard is gone."""
        shard, after = self._shard, self._shard.after
        while True:
            reply = yield OpenShard(self._at.stream, self._name, after, self._at.since)
            trimmed = isinstance(reply, Refusal) and reply.error.code == TRIMMED
            if after is not None and isinstance(reply, Opened):
                return reply  # Its position is still there, and so is all that follows.
            if after is not None and trimmed:
                after = None  # That is no gap yet: on a quiet table, nothing may have followed it.
                continue
            if reply.date - shard.through > RETENTION and not shard.rumoured:
                yield from self._cursor.aged_out(shard.through, reply.date)
            if isinstance(reply, Opened):
                return reply
            if trimmed or shard.misses:
                return None
            self._cursor.list_soon()
            yield Fail(restated(reply.error, permanent=False))

    def _read(self, opened: Opened) -> Plan[tuple[Refusal | None, bool]]:
        """To the shard's end, or until its iterator is refused. Also says if any read worked."""
        cursor, shard = self._cursor, self._shard
        iterator, date = opened.iterator, opened.date
        self._empties.clear()
        self._is_behind, has_read = True, False
        while True:
            line = cursor.lines_drawn
            page: Records | Refusal = yield GetRecords(
                iterator, cursor.keys, shard.after, self._at.since
            )
            if isinstance(page, Refusal):
                return page, has_read
            if page.last is None:
                self._take_empty(line, page.date)
            else:
                yield from self._take(page, page.last, date)
            if page.iterator is None:
                return None, True
            iterator, date, has_read = page.iterator, page.date, True
            del page  # It is megabytes.
            if not (self._is_behind or shard.closed or self._must_hurry()):
                yield CaughtUp()

    def _take(self, page: Records, last: Place, last_read: float) -> Plan[None]:
        if page.events:
            self._undelivered = deque(page.places)
            self._cursor.on_delivered = self._delivered
            yield Page(page.events)
        if self._shard.after is None or int(last[0]) > int(self._shard.after):
            self._advance(last)
        self._empties.clear()
        self._newest = last[1]
        # If it was there to be had at the read before, there may well be more.
        self._is_behind = page.is_large or last[1] < last_read - 1

    def _take_empty(self, line: int, date: float) -> None:
        self._empties.append((line, date))
        if len(self._empties) == _EMPTY_READS:
            self._empty_since_line, first_date = self._empties[0]
            self._is_behind = False
            if self._shard.is_growing:
                self._shard.through = max(self._shard.through, first_date - SLACK)

    def _delivered(self, event: DynamoDbEvent) -> None:
        self._advance(place := self._undelivered.popleft())
        if self._at.backfill is not None:
            self._cursor.scanner.streamed(event, place[1])

    def _advance(self, place: Place) -> None:
        self._shard.after, self._shard.through = place[0], max(place[1], self._at.since or 0)

    def _must_hurry(self) -> bool:
        if all(map(self.has_crossed, self._cursor.open_lines.values())):
            return False
        line, reads = self._hurried
        self._hurried = (
            self._cursor.lines_drawn,
            reads + 1 if line == self._cursor.lines_drawn else 1,
        )
        return self._hurried[1] <= _MOST_HURRIED_READS
