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

Waiting for the stream takes seconds, so the work is split between three lanes. ``SCAN`` reads
pages, ``JOIN`` waits for the stream once for all the pages scanned so far, and ``ITEMS`` delivers
the pages whose wait is over. A stream without new images can't stand in for a scanned item, so it
is read only after the backfill, and pages don't wait for it.
"""

from collections import deque

from dynapoll.run.plans import Plan
from dynapoll.run.source import End, Page, Rouse, StopReason, Wait
from dynapoll.streams.context import Context
from dynapoll.streams.position import Backfill
from dynapoll.streams.requests import Decode, DecodedItems, ErrorReply, Pause, Scan, ScannedPage

SCAN, JOIN, ITEMS = "scan", "join", "items"
# Each wait for the stream costs five reads of every shard, so at least this many pages share one.
_LEAST_PAGES_A_WAIT = 4
# How many bytes of scanned pages may be held in memory. The limit starts at the first figure, and
# doubles whenever the buffer is full while the handler has nothing to do. The second figure is
# about five seconds of fast scanning, which covers two waits at the default stream_delay.
_LEAST_BUFFER, _MOST_BUFFER = 12 * 2**20, 96 * 2**20
# The most seconds that a scan waits for its generation's second to pass. One is normally enough,
# but quick restarts or a clock that jumps can put the generation further ahead.
_LONGEST_PAUSE = 5


class Scanner:
    """Holds one backfill's pages, in order, from their scan until their delivery. None is saved."""

    def __init__(self, context: Context, backfill: Backfill) -> None:
        self._context = context
        self._backfill = backfill
        # Pages that have yet to wait for the stream, and pages whose wait is over.
        self._scanned: list[ScannedPage] = []
        self._joined: deque[ScannedPage] = deque()
        self._bytes_held, self._buffer_size = 0, _LEAST_BUFFER
        self._has_scanned_all = False

    def _is_full(self) -> bool:
        return self._bytes_held >= self._buffer_size

    def scan(self) -> Plan[None]:
        after, position = self._backfill.after, self._context.position
        # A backfill's generation is the server's time at its start, in whole seconds. The scan
        # waits until that second has passed, so that any later backfill gets a higher generation,
        # even on a new checkpoint that knows nothing of this one.
        if (rest_of_second := position.generation + 1 - position.lineage.listed_at) > 0:
            yield Pause(min(rest_of_second, _LONGEST_PAUSE))
        while not self._has_scanned_all:
            while self._is_full():
                yield Wait()
            page: ScannedPage = yield Scan(self._context.table.keys, after)
            self._scanned.append(page)
            after = page.more
            self._bytes_held += page.size
            self._has_scanned_all = after is None

    def join(self) -> Plan[None]:
        context = self._context
        while self._scanned or not self._has_scanned_all:
            while len(self._scanned) < _LEAST_PAGES_A_WAIT and not self._has_scanned_all:
                yield Wait()
            pages, self._scanned = self._scanned, []
            if context.table.has_new_images:
                yield from context.allow_for_delay()
                yield from context.await_barrier(pages[-1].date + 1)
            self._joined += pages
            # Free these megabytes now, or this generator would keep them until the next batch.
            del pages
            yield Rouse([ITEMS])

    def deliver(self) -> Plan[None]:
        """Delivers each page once the one before is finished, and returns after the last."""
        backfill, is_last = self._backfill, False
        while not is_last:
            while not self._joined:
                if self._is_full() and self._buffer_size < _MOST_BUFFER:
                    self._buffer_size *= 2
                    yield Rouse([SCAN])
                else:
                    yield Wait()
            page = self._joined.popleft()
            keys, generation = self._context.table.keys, self._context.position.generation
            items: DecodedItems | ErrorReply = yield Decode(keys, page, generation)
            if isinstance(items, ErrorReply):
                yield End(StopReason.SOURCE_ERROR, items.error)
                return
            self._bytes_held -= page.size
            wanted = backfill.start_page(items.events)
            size = items.size // max(len(items.events), 1)
            events = [*wanted.values()]
            yield Page(events, backfill.acknowledge, [*wanted], is_separate=True, event_size=size)
            while backfill.page:
                yield Wait(for_events=True)
            backfill.after, is_last = page.more or backfill.after, page.more is None
            del page, items, wanted, events
