"""Decides what to read next from a table and its stream. The work is divided into these lanes:

- The listing lane describes the table, fixes the starting position, and then lists the shards again
  and again. It starts the other lanes, and notices if the stream is turned off or replaced.
- Each shard that may be read has a lane, named by the shard's id (``shards.py``).
- A backfill has several (``backfill.py``).
- The finishing lane waits for ``finish()``, and ends the run once all earlier writes are read.

A lane never resumes after an ``End`` that has an error.
"""

from collections.abc import Iterable
from typing import Any

import attrs

from dynapoll._util.backoff import doubled
from dynapoll._util.text import quoted
from dynapoll.errors import CheckpointError, SourceError
from dynapoll.run.plans import Plan, PlanLane
from dynapoll.run.source import End, Fail, Page, Retire, Rouse, StopReason, Wait
from dynapoll.streams.backfill import ITEMS, Scanner
from dynapoll.streams.context import LISTING, Context
from dynapoll.streams.lineage import RETENTION, Lineage
from dynapoll.streams.pacing import Pacer
from dynapoll.streams.position import CLOCK_SLACK, SAFE_RETENTION, Start, TablePosition, iso_time
from dynapoll.streams.requests import (
    DescribeTable,
    ErrorReply,
    ListedShard,
    Listing,
    ListShards,
    TableInfo,
)
from dynapoll.streams.shards import ShardReader

FINISH = "finish"
# The codes of the errors that this module reports.
NO_STREAM, NO_NEW_IMAGES = "NoStream", "NoNewImages"

# The seconds between listings double up to the longest wait, and go back to the first whenever a
# lane needs a listing.
_FIRST_LISTING_WAIT, _LONGEST_LISTING_WAIT = 0.5, 30.0
# AWS allows ten listing requests a second for a stream, and a stream may have two readers.
_LISTING_REQUESTS_A_SECOND = 5
# If the start is no more than this many seconds before the first listing, old shards are skipped. A
# shard that takes no writes lives for hours, so it can't have opened and closed in that time.
_RECENT_START = 60
# The position is saved at least this often, in seconds, even if nothing is written. Otherwise,
# after a crash on a quiet table, the time since the last event could look like a gap.
_SAVE_EVERY = 1800


class TableCursor:
    """Holds the lanes of one run of a table. A lane is cancelled by removing it from ``lanes``.

    ``at`` is a saved position to resume from. Without one, ``position`` is ``None`` until the table
    has been described and ``start`` has been turned into a position.
    """

    def __init__(self, context: Context, start: Start, at: TablePosition | None) -> None:
        self.start = start
        self.position = at
        self.context = context
        context.on_new_backfill = self._drop_scan
        self.lanes = {LISTING: PlanLane(self._watch_shards()), FINISH: PlanLane(self._finish())}
        # The names of the lanes that a backfill has had.
        self._scan_lanes: set[str] = set()
        self._pacer = Pacer(self.context, _LISTING_REQUESTS_A_SECOND)
        # The label that listings of our stream carry. Another label may mean another stream.
        self._label: str | None = None
        # The reason that the first call of finish() gave, and how many calls there have been.
        self._finish_reason: StopReason | None = None
        self._finishes = 0
        # How many listings have begun, and how many must be complete before a finish can go on.
        self._listings_begun = self._listings_needed = 0

    def next_step(self, lane: str, now: float) -> Any:
        self.context.now = now
        return self.lanes[lane].next_step() if lane in self.lanes else Retire()

    def finish(self, reason: StopReason) -> None:
        """Asks for the run to end once every write so far, and any backfill, is delivered."""
        self._finish_reason = self._finish_reason or reason
        self._finishes += 1

    # The finishing lane.

    def _finish(self) -> Plan[None]:
        """Waits for ``finish()``, and ends the run when every shard is read up to the call.

        Each further call starts the wait afresh. That holds even after ``End`` has been yielded: if
        the run is still waiting for unfinished events, it cancels the ``End`` and resumes here.
        """
        context = self.context
        while self._finish_reason is None or not context.listings:
            yield Wait()
        while True:
            finishes = self._finishes
            yield from context.allow_for_delay()
            # Wait for two listings that begin from now on, because one may leave out a shard.
            self._listings_needed = self._listings_begun + 2
            yield Rouse([LISTING])
            while context.listings < self._listings_needed:
                yield Wait()
            barrier = yield from context.raise_barrier(context.position.lineage.listed_at + 1)
            while finishes == self._finishes:
                if context.position.backfill is None and context.is_passed(barrier):
                    yield End(self._finish_reason)
                yield Wait()
            context.barriers.remove(barrier)

    # The listing lane.

    def _watch_shards(self) -> Plan[None]:
        context = self.context
        position = yield from self._begin()
        saved_at = position.lineage.listed_at
        while True:
            lineage = position.lineage
            was_drained = not lineage.to_read
            if (listing := (yield from self._list())) is not None:
                yield from self._take_listing(listing)
            if listing is None or (listing.turned_off and was_drained and not lineage.to_read):
                yield from self._move_to_next_stream()
                continue
            if listing.date - saved_at >= _SAVE_EVERY:
                saved_at = listing.date
                yield Page(())
            listed = context.now
            # While a shard is known to be missing from the listings, keep listing often.
            most = 1 if lineage.is_incomplete() else 64
            context.listing_backoff = min(context.listing_backoff + 1, most)
            while context.listings >= self._listings_needed:
                wait = doubled(_FIRST_LISTING_WAIT, context.listing_backoff, _LONGEST_LISTING_WAIT)
                if context.now >= listed + wait:
                    break
                yield Wait(listed + wait)

    def _begin(self) -> Plan[TablePosition]:
        """Describes the table, and returns the position to read from: a saved or a new one."""
        context = self.context
        table: TableInfo = yield DescribeTable()
        if self.position is not None and table.is_foreign(self.position.stream):
            foreign = CheckpointError(
                f"The checkpoint is of another stream, {quoted(self.position.stream)}: check the "
                "region and account. It is left as it is: use another one, or delete it to start "
                "over."
            )
            yield End(StopReason.SOURCE_ERROR, foreign)
        yield from self._check_images(table)
        if self.position is not None:
            self.position.resume_backfill(table.date, context.has_on_backfilled, context.warn)
        while self.position is None:
            try:
                if table.stream is None:
                    raise self._no_stream(table)
                position = self.start.position(table)
            except SourceError as error:
                context.is_dead_end = error.code != NO_STREAM
                yield Fail(error)
                table = yield DescribeTable()
                yield from self._check_images(table)
                continue
            called_at, added = table.called_at, table.stream_added or 0
            if has_gap := self.start == Start() and added > called_at + CLOCK_SLACK:
                yield from context.report_gap(
                    f"from {iso_time(called_at)} to {iso_time(added)} may be missing, since its "
                    "stream was turned on only then"
                )
            if self.start.backfill or (has_gap and context.on_gap == "backfill"):
                position.begin_backfill(table.date, context.has_on_backfilled)
            self.position = position
        yield from self._adopt(self.position, table)
        return self.position

    def _check_images(self, table: TableInfo) -> Plan[None]:
        """Ends the run if it needs the items, but the stream's records lack them."""
        if table.has_new_images:
            return
        if self.context.on_gap == "backfill":
            fault = "it can't keep a copy exact"
        elif self.context.filters_by_image(table):
            fault = "event_types (--type) could match nothing"
        else:
            return
        message = (
            f"The stream of {self.context.table_name} has no new images, so {fault}. Turn that "
            f"stream off, and then turn on one of NEW_AND_OLD_IMAGES with '{table.init_command}'."
        )
        yield End(StopReason.SOURCE_ERROR, SourceError(message, code=NO_NEW_IMAGES, permanent=True))

    def _adopt(self, position: TablePosition, table: TableInfo) -> Plan[None]:
        """Shares the position and the table's description with the other lanes, and saves."""
        if table.stream == position.stream:
            self._label = table.label
            position.lineage.advance_all_to(table.stream_made - CLOCK_SLACK)
        else:
            # The position is in an earlier stream of the table. ``stream_made`` is when the current
            # stream began, so it doesn't apply, and 0 marks it as unknown.
            table = attrs.evolve(table, stream_made=0)
        self.context.position, self.context.table = position, table
        yield Page(())

    def _no_stream(self, table: TableInfo) -> SourceError:
        name = self.context.table_name
        message = (
            f"The table {name} has no stream. Turn one on with "
            f"'{table.init_command}', or create_table(table_name={name}, stream=True)."
        )
        return SourceError(message, code=NO_STREAM, permanent=True)

    def _list(self) -> Plan[Listing | None]:
        """Returns all the pages of a listing as one, or ``None`` if our stream can't be found."""
        stream = self.context.position.stream
        self._listings_begun = self.context.listings + 1
        shards: list[ListedShard] = []
        after = None
        while True:
            page: Listing | ErrorReply = yield from self._pacer.ask(ListShards(stream, after))
            if isinstance(page, ErrorReply):
                return None
            shards += page.shards
            if (after := page.more) is None:
                break
        if page.label != self._label:
            # Some local servers answer for the table's present stream, whichever was asked for.
            table: TableInfo = yield DescribeTable()
            if table.stream not in {stream, None} and table.label == page.label:
                return None
            self._label = page.label
        return attrs.evolve(page, shards=shards)

    def _take_listing(self, listing: Listing) -> Plan[None]:
        context = self.context
        position, lineage = context.position, context.position.lineage
        if listing.date - lineage.listed_at > RETENTION:
            yield from context.retention_gap(lineage.read_through(), listing.date)
        is_first, known = not lineage.shards, lineage.to_read
        lineage.take_listing(listing.shards, listing.date)
        if is_first and listing.date - (position.since or 0) <= _RECENT_START:
            lineage.skip_old_ancestors(position.since or 0)
        lanes = context.note_listing()
        if position.backfill is not None and ITEMS not in self.lanes:
            scanner = Scanner(context, position.backfill)
            plans = scanner.plans() | {ITEMS: self._backfill(scanner)}
            self._scan_lanes |= plans.keys()
            lanes.update(self._add_lane(name, plan) for name, plan in plans.items())
        yield Rouse([*self._update_shards(known), *sorted(lanes), FINISH])

    def _move_to_next_stream(self) -> Plan[None]:
        """Moves to the table's new stream, waiting for one if there is none.

        Writes made between the two streams have no records, so there is always a gap.
        """
        context, position = self.context, self.context.position
        table: TableInfo = yield DescribeTable()
        # It is still the table's stream, so it must have been turned on or off only just now.
        if table.stream == position.stream:
            message = f"The stream of {context.table_name} isn't ready to be read yet."
            yield Fail(SourceError(message, code=NO_STREAM))
            return
        for name in self._shard_lanes():
            del self.lanes[name]
        while any(shard.unfinished for shard in position.lineage.shards.values()):
            yield Wait(for_events=True)
        yield from context.report_gap(
            f"after {iso_time(position.lineage.read_through())} may be missing, since its stream "
            f"was {'replaced' if table.stream else 'turned off'}"
        )
        while (stream := table.stream) is None:
            yield Fail(self._no_stream(table))
            table = yield DescribeTable()
        yield from self._check_images(table)
        yield from context.backfill_after_gap(table.date)
        position.stream, position.lineage = stream, Lineage(table.date - SAFE_RETENTION)
        yield from self._adopt(position, table)

    # Starting and ending the other lanes.

    def _add_lane(self, name: str, plan: Plan[None]) -> str:
        """Adds a lane that removes itself when ``plan`` returns, and returns the lane's name."""

        def then_retire() -> Plan[None]:
            yield from plan
            del self.lanes[name]
            yield Retire()

        self.lanes[name] = PlanLane(then_retire())
        return name

    def _shard_lanes(self) -> set[str]:
        return self.lanes.keys() - self._scan_lanes - {LISTING, FINISH}

    def _update_shards(self, known: set[str]) -> list[str]:
        """Gives a lane to each readable shard, cancels other shards' lanes, and returns new names.

        ``known`` is ``lineage.to_read`` from before the lineage changed. Every barrier must now
        wait for a shard that isn't in it, and for one that has closed, which must be read to its
        end.
        """
        context, lineage = self.context, self.context.position.lineage
        for barrier in context.barriers:
            barrier.pending = {
                name
                for name in lineage.to_read
                if name in barrier.pending
                or not (name in known and lineage.shards[name].is_growing)
            }
        for name in self._shard_lanes():
            if not lineage.is_readable(name):
                del self.lanes[name]
        return self._add_shards(lineage.shards)

    def _add_shards(self, names: Iterable[str]) -> list[str]:
        """Starts lanes for those of these shards that are readable, and returns the new names."""
        position = self.context.position
        if position.backfill is not None and not self.context.table.has_new_images:
            # This stream gives only keys, so it is read after the backfill. Otherwise a stale
            # scanned item could be delivered after the only sign that the item has changed.
            return []
        return [
            self._add_lane(name, self._read_shard(name))
            for name in names
            if name not in self.lanes and position.lineage.is_readable(name)
        ]

    def _read_shard(self, name: str) -> Plan[None]:
        context, lineage = self.context, self.context.position.lineage
        yield from ShardReader(context, name).read_to_end()
        # The reader returns early if a parent that was skipped must be read first after all.
        if name in lineage.to_read:
            yield Rouse(self._update_shards(lineage.to_read))
            return
        for barrier in context.barriers:
            barrier.pending.discard(name)
        context.list_soon()
        yield Page(())
        yield Rouse(self._add_shards(lineage.children.get(name, ())))

    def _drop_scan(self) -> None:
        for name in self._scan_lanes:
            self.lanes.pop(name, None)

    def _backfill(self, scanner: Scanner) -> Plan[None]:
        position = self.context.position
        yield from scanner.deliver()
        position.backfill = None
        yield Page(())
        yield Rouse(self._add_shards(position.lineage.shards))
