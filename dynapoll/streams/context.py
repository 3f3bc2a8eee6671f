"""The state that a table's lanes share, how they wait for each other, and how they report gaps.

A gap is always reported before the position moves past it, so if the run stops, the next run finds
the same gap.
"""

from collections.abc import Callable

import attrs

from dynapoll._util.text import quoted
from dynapoll.errors import SourceError
from dynapoll.run.plans import Plan
from dynapoll.run.source import Drain, End, Notice, Page, Rest, Rouse, StopReason, Wait
from dynapoll.streams.lineage import RETENTION
from dynapoll.streams.position import SAFE_RETENTION, TablePosition, iso_time
from dynapoll.streams.requests import Pause, TableInfo

LISTING = "listing"  # The name of the lane that lists shards
GAP = "Gap"  # The code of the error that reports a gap

_GAP_ADVICE = {
    "skip": "Going on without them.",
    "backfill": "Starting a new backfill, to deliver every item as it is now.",
    "stop": (
        "Start again on the same checkpoint with on_gap='backfill' (--on-gap backfill), which "
        "delivers every stored item again. If you keep a copy of the table, update its rows by "
        "key, and remove those of deleted items in on_backfilled. Or go on without the lost "
        "writes, with on_gap='skip' (--on-gap skip)."
    ),
}


@attrs.define(eq=False)
class Barrier:
    """A moment up to which every shard must be read.

    A shard passes the barrier when it gives a record stamped ``time`` or later, or when it gives
    enough empty pages in a row. An empty page counts only if its read began after the barrier was
    raised. Barriers are therefore numbered in order, and each read notes the latest ``number`` as
    it begins.
    """

    number: int
    time: float
    # The shards that have neither passed the barrier nor been read to their end.
    pending: set[str]


class Context:
    """Lanes take their steps one at a time, but others may change this state at any ``yield``."""

    # The listing lane sets these two before any other lane uses them.
    position: TablePosition
    table: TableInfo

    def __init__(self, table_name: str, on_gap: str, has_on_backfilled: bool) -> None:
        self.on_gap, self.has_on_backfilled = on_gap, has_on_backfilled
        # Called when a gap starts a new backfill, so that the cursor can drop any earlier scan.
        self.on_new_backfill: Callable[[], None] = lambda: None
        # Called with the time of each write whose event is finished, to measure the lag.
        self.on_written_at: Callable[[float], None] = lambda time: None
        # Whether an ``event_types`` filter needs more of this table's items than their keys.
        self.filters_by_image: Callable[[TableInfo], bool] = lambda table: False
        self.warn: Callable[[str], None] = lambda text: None
        self.table_name = quoted(table_name)
        # The time of the current step, on the run's own clock and not the server's.
        self.now = 0.0
        # True if the requested start was refused, or the run stopped at a gap. Starting again from
        # the same place would fail again, so the poller's next run may be given another start.
        self.is_dead_end = False
        # The barriers that lanes are waiting for, and how many have ever been raised.
        self.barriers: set[Barrier] = set()
        self.barriers_raised = 0
        # How many listings have been made, and how many times the wait between them has doubled.
        self.listings = self.listing_backoff = 0
        self.scan_units = 0.0
        self._awaiting_listing: set[str] = set()
        # This is remembered so that it can be removed if a gap abandons the backfill.
        self._backfill_barrier: Barrier | None = None

    # Listings.

    def list_soon(self) -> None:
        self.listing_backoff = 0

    def next_listing(self, lane: str) -> Plan[None]:
        """Asks for the shards to be listed soon, and suspends ``lane`` until they have been."""
        self.list_soon()
        yield Rouse([LISTING])
        listings = self.listings
        self._awaiting_listing.add(lane)
        while self.listings == listings:
            yield Rest()

    def note_listing(self) -> set[str]:
        """Counts a listing, and returns the names of the lanes that were waiting for it."""
        self.listings += 1
        lanes, self._awaiting_listing = self._awaiting_listing, set()
        return lanes

    # Barriers.

    def allow_for_delay(self) -> Plan[None]:
        """Waits for ``stream_delay``, by when all writes so far should have reached the stream."""
        if self.table.delay:
            yield Pause(self.table.delay)

    def raise_barrier(self, time: float) -> Plan[Barrier]:
        """Returns a new barrier at the server's ``time``, and wakes the shards' lanes to pass it.

        Call ``allow_for_delay`` first, or an empty page could count while a write is still on its
        way to the stream. Remove the barrier from ``barriers`` once it ``is_passed``.
        """
        lineage = self.position.lineage
        self.barriers_raised += 1
        barrier = Barrier(self.barriers_raised, time, lineage.to_read.copy())
        self.barriers.add(barrier)
        yield Rouse(lineage.readable())
        return barrier

    def is_passed(self, barrier: Barrier) -> bool:
        """Returns False too while a shard is known to be missing, since it could hold writes."""
        return not (barrier.pending or self.position.lineage.is_incomplete())

    def await_barrier(self, time: float) -> Plan[None]:
        """Raises a barrier for the backfill, and waits until it is passed."""
        barrier = self._backfill_barrier = yield from self.raise_barrier(time)
        while not self.is_passed(barrier):
            yield Wait()
        self.barriers.remove(barrier)

    # Gaps.

    def gap(self, what: str, date: float) -> Plan[None]:
        """Does as ``on_gap`` says. If this returns, the caller must move the position on."""
        yield from self.report_gap(what)
        yield from self.backfill_after_gap(date)

    def report_gap(self, what: str) -> Plan[None]:
        """Reports "Writes to TABLE ``what``". With ``on_gap="stop"``, this never returns."""
        message = f"Writes to {self.table_name} {what}. {_GAP_ADVICE[self.on_gap]}"
        if self.on_gap == "stop":
            self.is_dead_end = True
            yield End(StopReason.SOURCE_ERROR, SourceError(message, code=GAP, permanent=True))
        else:
            yield Notice(SourceError(message, code=GAP))

    def backfill_after_gap(self, date: float) -> Plan[None]:
        if self.on_gap != "backfill":
            return
        # Wait until every event that has been read is finished. Otherwise, after a crash, such an
        # event would be read again and given the new generation. That would keep its row in a copy,
        # although the item's deletion may have been lost in the gap.
        yield Drain()
        self.position.begin_backfill(date, self.has_on_backfilled)
        self.barriers -= {self._backfill_barrier}
        self.on_new_backfill()
        self.list_soon()  # The next listing starts the scan.
        yield Page(())
        yield Rouse([LISTING])

    def retention_gap(self, through: float, date: float) -> Plan[None]:
        """Reports one gap for all the shards that are over 24 hours behind, and moves them on."""
        yield from self.gap(
            f"from {iso_time(through)} to {iso_time(date - RETENTION)} may be gone unread, since "
            "its stream keeps only 24 hours",
            date,
        )
        self.position.lineage.note_gap(date - SAFE_RETENTION)
        self.position.lineage.advance_all_to(date - SAFE_RETENTION)
