"""The plan for scanning a table beside its stream, so that the two join with no gap. Pure.

The scan is consistent, and the stream is read from before it began. A scanned page is held until
the stream has caught up with its read. An item that the stream has delivered by then is left out:
the stream's version is no older, and all later ones follow it. Any other is current, or will be
followed by the write that changes it.

A stream with no new images can't stand in for the scan, so it is read only afterwards.
"""

from typing import TYPE_CHECKING

from dynapoll.events import DynamoDbEvent
from dynapoll.polling.plans import Plan, PlanLane
from dynapoll.polling.source import Page, Wait
from dynapoll.streams.position import SLACK, Backfill
from dynapoll.streams.requests import Items, Scan

if TYPE_CHECKING:
    from dynapoll.streams.cursor import TableCursor

SCAN = "scan"
# Catching up takes a second on a busy table, so several pages share one wait.
_PAGES_HELD = 4


class Scanner:
    def __init__(self, cursor: "TableCursor") -> None:
        self.lane = PlanLane(self._scan())
        self._cursor = cursor

    @property
    def _backfill(self) -> Backfill:
        assert self._cursor.position is not None
        assert self._cursor.position.backfill is not None
        return self._cursor.position.backfill

    def streamed(self, event: DynamoDbEvent, time: float) -> None:
        """The stream has delivered this."""
        assert self._cursor.position is not None
        self._backfill.streamed.add(key := (event.workflow_id, event.timestamp))
        if time <= (self._cursor.position.since or 0) + 2 * SLACK:
            self._backfill.early.add(key)

    def _scan(self) -> Plan[None]:
        cursor, backfill = self._cursor, self._backfill
        while True:
            pages: list[Items] = [(yield Scan(cursor.keys, backfill.after))]
            while pages[-1].more is not None and len(pages) < _PAGES_HELD:
                pages.append((yield Scan(cursor.keys, pages[-1].more)))
            line = cursor.draw_line(SCAN, pages[-1].date + 1)
            yield Wait(hurry=True)
            while cursor.has_new_images and not cursor.has_crossed(line):
                yield Wait()
            del cursor.open_lines[SCAN]
            while pages:
                if not (yield from self._deliver(pages.pop(0))):
                    cursor.end_backfill()
                    yield Page(())

    def _deliver(self, page: Items) -> Plan[bool]:
        """Returns whether there are more pages."""
        backfill = self._backfill
        self._cursor.on_delivered = self._delivered
        yield Page(
            [e for e in page.events if (e.workflow_id, e.timestamp) not in backfill.streamed]
        )
        backfill.after = page.more or backfill.after
        return page.more is not None

    def _delivered(self, event: DynamoDbEvent) -> None:
        self._backfill.after = event.workflow_id, event.timestamp
