"""What to read next of a table's stream. Pure: no I/O, no threads, no clock.

One lane lists the shards, and decides when the run ends. It gives a lane to each shard that may be
read, and one to the scan during a backfill.

A gap is reported before the position moves past it, so a run that stops there finds it again.
"""

from collections.abc import Callable
from typing import Any

import attrs

from dynapoll._backoff import doubled
from dynapoll._text import quoted
from dynapoll.errors import CheckpointError, SourceError
from dynapoll.events import DynamoDbEvent
from dynapoll.polling.plans import Plan, PlanLane
from dynapoll.polling.source import End, Fail, Notice, Page, StopReason, Wait
from dynapoll.streams.backfill import SCAN, Scanner
from dynapoll.streams.lineage import Lineage
from dynapoll.streams.position import RETENTION, SAFE_REACH, SLACK, Position, Start, spelt
from dynapoll.streams.requests import (
    DescribeTable,
    KeyNames,
    ListedShard,
    Listing,
    ListShards,
    Refusal,
    TableFacts,
)
from dynapoll.streams.shards import Checkline, ShardReader

LISTING = "listing"
GAP = "Gap"
NO_STREAM = "NoStream"

# The waits between listings double, and start again when a shard ends. AWS allows ten a second.
_FIRST_LISTING_WAIT, _LONGEST_LISTING_WAIT = 0.5, 30.0
# On a quiet table, so that a crash doesn't make the time since the last event look like a gap.
_SAVE_EVERY = 1800


class TableCursor:
    def __init__(self, table: str, start: Start, skips_gaps: bool, at: Position | None) -> None:
        self.start = start
        self.position = at
        # Whether the start was refused, or the position ran into a gap.
        self.is_stuck = False
        self.keys: KeyNames = ("", None)
        self.has_new_images = True
        self.on_delivered: Callable[[DynamoDbEvent], None] = lambda event: None
        # The checklines that the finish and the scan are waiting for.
        self.open_lines: dict[str, Checkline] = {}
        self.lines_drawn = 0
        self.scanner = Scanner(self)
        self.lanes = {LISTING: PlanLane(self._watch_shards())}
        self._table = table
        self._skips_gaps = skips_gaps
        self._readers: dict[str, ShardReader] = {}
        self._finish_reason: StopReason | None = None
        self._calm_listings = 0
        self._now = 0.0

    def next_step(self, lane: str, now: float) -> Any:
        self._now = now
        return self.lanes[lane].next_step()

    def finish(self, reason: StopReason) -> None:
        self._finish_reason = self._finish_reason or reason
        # Its time comes from the next listing, since only the server knows it.
        self.draw_line(LISTING, None)

    # For the other lanes.

    def draw_line(self, lane: str, time: float | None) -> Checkline:
        self.lines_drawn += 1
        line = self.open_lines[lane] = Checkline(self.lines_drawn, time)
        return line

    def has_crossed(self, line: Checkline) -> bool:
        """Whether all that was written before the line has been delivered."""
        lineage = self._at.lineage
        return (
            all(reader.has_crossed(line) for reader in self._readers.values())
            and len(self._readers) == len(lineage.unfinished())
            and not lineage.is_incomplete()
        )

    def list_soon(self) -> None:
        self._calm_listings = 0

    def end_shard(self, name: str) -> None:
        self._at.lineage.end(name)
        self.list_soon()
        self._update_lanes()

    def end_backfill(self) -> None:
        self._at.backfill = None
        self._update_lanes()

    def aged_out(self, through: float, date: float) -> Plan[None]:
        yield from self._gap(
            f"Writes to {quoted(self._table)} from {spelt(through)} to {spelt(date - RETENTION)} "
            "may be gone unread, since its stream keeps only 24 hours"
        )
        self._at.lineage.give_up_before(date - SAFE_REACH)

    # The listing lane.

    @property
    def _at(self) -> Position:
        assert self.position is not None
        return self.position

    def _watch_shards(self) -> Plan[None]:
        yield from self._begin()
        saved_at = self._at.lineage.listed_at
        while True:
            lineage, finish = self._at.lineage, self.open_lines.get(LISTING)
            drained = not lineage.unfinished()
            listing = yield from self._list()
            if isinstance(listing, Listing):
                if listing.date - lineage.listed_at > RETENTION:
                    yield from self.aged_out(self._read_through(), listing.date)
                lineage.take_listing(listing.shards, listing.date)
            if isinstance(listing, Refusal) or (
                listing.turned_off and drained and not lineage.unfinished()
            ):
                yield from self._move_to_next_stream()
                continue
            self._update_lanes()
            if finish is not None and finish.time is None:
                finish.time = listing.date + 1
            if listing.date - saved_at >= _SAVE_EVERY:
                saved_at = listing.date
                yield Page(())
            yield from self._wait_to_list_again()

    def _begin(self) -> Plan[None]:
        while True:
            table: TableFacts = yield DescribeTable()
            if self.position is not None:
                break
            try:
                position = self.start.position(self._with_stream(table))
            except SourceError as error:
                self.is_stuck = error.code != NO_STREAM
                yield Fail(error)
                continue
            called_at, added = table.date - table.elapsed, table.stream_added or 0
            if self.start == Start() and added > called_at + SLACK:
                yield from self._gap(
                    f"Writes to {quoted(self._table)} from {spelt(called_at)} to {spelt(added)} "
                    "may be missing, since its stream was turned on only then"
                )
            self.position = position
            break
        if not self._at.stream.startswith(f"{table.arn}/"):
            foreign = CheckpointError(
                f"The checkpoint is of another stream, {quoted(self._at.stream)}: check the region "
                "and account. It is left as it is: use another one, or delete it to start over."
            )
            yield End(StopReason.SOURCE_ERROR, foreign)
        self.keys, self.has_new_images = table.keys, table.has_new_images
        yield Page(())

    def _with_stream(self, table: TableFacts) -> TableFacts:
        if table.stream is None:
            raise SourceError(
                f"The table {quoted(self._table)} has no stream. Turn one on with "
                "'dynapoll init --stream', or create_table(stream=True).",
                code=NO_STREAM,
                permanent=True,
            )
        return table

    def _list(self) -> Plan[Listing | Refusal]:
        shards: list[ListedShard] = []
        after = None
        while True:
            page: Listing | Refusal = yield ListShards(self._at.stream, after)
            if isinstance(page, Refusal):
                return page
            shards += page.shards
            if (after := page.more) is None:
                return attrs.evolve(page, shards=shards)

    def _wait_to_list_again(self) -> Plan[None]:
        listed = self._now
        incomplete = self._at.lineage.is_incomplete()
        self._calm_listings = min(self._calm_listings + 1, 1 if incomplete else 64)
        while (finish := self.open_lines.get(LISTING)) is None or finish.time is not None:
            if finish and self._at.backfill is None and self.has_crossed(finish):
                assert self._finish_reason is not None
                yield End(self._finish_reason)
            due = listed + doubled(_FIRST_LISTING_WAIT, self._calm_listings, _LONGEST_LISTING_WAIT)
            if self._now >= due:
                return
            yield Wait(due)

    def _move_to_next_stream(self) -> Plan[None]:
        table: TableFacts = yield DescribeTable()
        if table.stream == self._at.stream:  # One that has just been turned on, or off.
            message = f"The stream of {quoted(self._table)} isn't ready to be read yet."
            yield Fail(SourceError(message, code=NO_STREAM))
            return
        self._readers, self.lanes = {}, {LISTING: self.lanes[LISTING]}
        yield from self._gap(
            f"Writes to {quoted(self._table)} after {spelt(self._read_through())} may be missing, "
            f"since its stream was {'replaced' if table.stream else 'turned off'}"
        )
        while True:
            try:
                stream = self._with_stream(table).stream
                break
            except SourceError as error:
                yield Fail(error)
            table = yield DescribeTable()
        assert stream is not None
        self._at.stream, self._at.lineage = stream, Lineage(table.date - SAFE_REACH)
        self.keys, self.has_new_images = table.keys, table.has_new_images
        self.scanner = Scanner(self)  # The old one's request may have been dropped with its lane.
        yield Page(())

    def _gap(self, what: str) -> Plan[None]:
        if self._skips_gaps:
            yield Notice(SourceError(f"{what}. Going on without them.", code=GAP))
            return
        self.is_stuck = True
        cure = (
            "Start again with backfill=True (--backfill) and a new checkpoint, or go on without "
            "them with on_gap='skip' (--on-gap skip)."
        )
        yield End(StopReason.SOURCE_ERROR, SourceError(f"{what}. {cure}", code=GAP, permanent=True))

    def _read_through(self) -> float:
        lineage = self._at.lineage
        last = [shard.through for shard in lineage.shards.values() if not shard.has_children]
        frontier = [lineage.shards[name].through for name in lineage.readable()]
        return min(frontier or last, default=lineage.listed_at)

    def _update_lanes(self) -> None:
        readers = self._readers = {
            name: self._readers.get(name) or ShardReader(self, name)
            for name in self._at.lineage.readable()
        }
        lanes = {LISTING: self.lanes[LISTING]} | {name: r.lane for name, r in readers.items()}
        self.lanes = lanes if self._at.backfill is None else lanes | {SCAN: self.scanner.lane}
