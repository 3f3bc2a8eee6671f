"""Delivers a table's stored items while its stream is being read.

The table goes on changing during the scan, and the danger is that a scanned item is delivered after
a newer version of it from the stream. These rules prevent that, and miss no item:

1. The stream's starting position is earlier than the start of the scan, and the scan uses
   consistent reads.
2. Each scanned page is held back until the stream has been read up to the moment of that scan.
3. When a page's delivery begins, any item that has already come from the stream is left out of it.
   The stream's version is at least as new, and any later ones will follow it.
4. Every other item is delivered. It is either current, or will be followed by the write that
   changed it.

Waiting for the stream takes seconds, so the work is split between lanes. One for each *segment* of
the table reads pages, ``JOIN`` waits for the stream once for several pages, and ``ITEMS`` delivers
the pages whose wait is over. A stream without new images can't stand in for a scanned item, so it
is read only after the backfill, and pages don't wait for it.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from dynapoll.dynamodb.scan_pace import ScanPace, segments_for
from dynapoll.run.plans import Plan
from dynapoll.run.source import End, Fail, Page, Rouse, StopReason, Wait
from dynapoll.streams.context import Context
from dynapoll.streams.position import Backfill, Segment
from dynapoll.streams.requests import Decode, DecodedItems, ErrorReply, Pause, Scan, ScannedPage

JOIN, ITEMS = "join", "items"
# Each wait for the stream costs five reads of every shard, so at least this many pages share one.
_LEAST_PAGES_A_WAIT = 4
# The bytes of scanned pages that may be held or on their way. At the default rate and stream_delay,
# that is about what is scanned during one wait.
_BUFFER = 56 * 2**20
# The most seconds that a scan waits for its generation's second to pass. One is normally enough,
# but quick restarts or a clock that jumps can put the generation further ahead.
_LONGEST_PAUSE = 5


class _Held(NamedTuple):
    segment: Segment
    page: ScannedPage
    scanned_at: float


class Scanner:
    """Holds one backfill's pages from their scan until their delivery. None is saved."""

    def __init__(self, context: Context, backfill: Backfill) -> None:
        self._context, self._backfill = context, backfill
        if not backfill.segments:
            backfill.segments = [Segment() for _ in range(segments_for(context.table.scan_rate))]
        self._pace = ScanPace(context.table.scan_rate, len(backfill.segments))
        backfill.begin_run(context.now, context.table.item_count)
        # The segments that have more to scan, and how many of them are in a request.
        self._open = {n for n, segment in enumerate(backfill.segments) if not segment.is_done}
        self._requests = 0
        # The others take turns. Or a few neighbours, which may share a partition, get all the rate.
        self._turns = deque(sorted(self._open))
        # Pages that have yet to wait for the stream, and pages whose wait is over.
        self._scanned: deque[_Held] = deque()
        self._joined: list[_Held] = []
        self._bytes_held = self._page_size = 0
        self._has_begun = False

    def plans(self) -> dict[str, Plan[None]]:
        """Returns the plan of each lane but ``ITEMS``, by the lane's name."""
        return {_lane(n): self._scan(n) for n in sorted(self._open)} | {JOIN: self._join()}

    def _is_full(self) -> bool:
        return self._bytes_held + self._requests * self._page_size >= _BUFFER

    def _scan(self, number: int) -> Plan[None]:
        context, backfill, pace = self._context, self._backfill, self._pace
        after = (segment := backfill.segments[number]).after
        while number in self._open:
            if self._turns[0] != number:
                yield Wait()
            elif not self._has_begun or self._is_full():
                backfill.held_back_by = None
                yield Wait()
            elif context.now < (due := pace.due(number)):
                backfill.held_back_by = pace.held_back_by(number, context.now)
                yield Wait(due)
            else:
                permit = pace.begin(number, context.now)
                scan = Scan(context.table.keys, after, number, len(backfill.segments), permit.limit)
                self._requests += 1
                self._turns.popleft()
                if self._turns:
                    yield Rouse([_lane(self._turns[0])])
                page: ScannedPage | ErrorReply = yield scan
                self._requests -= 1
                if isinstance(page, ErrorReply):
                    if pace.throttled(permit, context.now):
                        yield Fail(page.error)
                    self._turns.append(number)
                    continue
                pace.end(permit, context.now, page.units, page.count, page.size)
                if pace.due(number) <= context.now:
                    backfill.held_back_by = None
                context.scan_units += page.units
                self._scanned.append(_Held(segment, page, context.now))
                self._bytes_held += page.size
                self._page_size = max(page.size, self._page_size // 2)
                if (after := page.more) is None:
                    self._open.remove(number)
                else:
                    self._turns.append(number)
                del page  # Or this generator would keep its megabytes while it waits.

    def _join(self) -> Plan[None]:
        position, scanned = self._context.position, self._scanned
        # A backfill's generation is the server's time at its start, in whole seconds. The scan
        # waits until that second has passed, so that any later backfill gets a higher generation,
        # even on a new checkpoint that knows nothing of this one.
        if (rest_of_second := position.generation + 1 - position.lineage.listed_at) > 0:
            yield Pause(min(rest_of_second, _LONGEST_PAUSE))
        self._has_begun = True
        yield Rouse([_lane(number) for number in sorted(self._open)])
        while scanned or self._open:
            if not scanned or (
                len(scanned) < _LEAST_PAGES_A_WAIT and self._open and not self._is_full()
            ):
                yield Wait()
                continue
            pages = yield from self._await_stream()
            self._joined += pages
            del pages
            yield Rouse([ITEMS])

    def _await_stream(self) -> Plan[list[_Held]]:
        """Returns the oldest pages, once the stream has been read up to their scan."""
        context, scanned = self._context, self._scanned
        delay = context.table.delay if context.table.has_new_images else -inf
        through = scanned[min(_LEAST_PAGES_A_WAIT, len(scanned)) - 1].scanned_at
        if (rest := through + delay - context.now) > 0:
            yield Pause(rest)
        pages = []
        while scanned and scanned[0].scanned_at <= max(through, context.now - delay):
            pages.append(scanned.popleft())
        if context.table.has_new_images:
            yield from context.await_barrier(max(held.page.date for held in pages) + 1)
        return pages

    def deliver(self) -> Plan[None]:
        """Delivers each page once its segment's last one is finished. Returns after them all."""
        context, backfill = self._context, self._backfill
        while not all(segment.is_done for segment in backfill.segments):
            if (held := next((h for h in self._joined if not h.segment.page), None)) is None:
                yield Wait(for_events=any(segment.page for segment in backfill.segments))
                continue
            self._joined = [other for other in self._joined if other is not held]
            decode = Decode(context.table.keys, held.page, context.position.generation)
            items: DecodedItems | ErrorReply = yield decode
            if isinstance(items, ErrorReply):
                yield End(StopReason.SOURCE_ERROR, items.error)
                return
            self._bytes_held -= held.page.size
            wanted = backfill.start_page(held.segment, items.events, held.page.more, context.now)
            done = backfill.acknowledger(held.segment)
            size = items.size // max(len(items.events), 1)
            page = Page([*wanted.values()], done, [*wanted], is_separate=True, event_size=size)
            del held, decode, items, wanted
            yield page
            del page


def _lane(segment: int) -> str:
    return f"scan {segment}"
