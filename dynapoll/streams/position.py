"""Records how far a table has been delivered, and works out where a new run starts.

``TablePosition`` is what a checkpoint saves, and ``Start`` is what the caller asked for, which
applies only when nothing has been saved.

Each backfill has a *generation*, a number higher than any before it, which events carry. A copy of
the table stores it in each row. When the backfill ends, ``on_backfilled`` tells the copy to delete
the rows with a lower generation, since their items no longer exist. This module has all the rules
for when that call is owed.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import TypeAlias

import attrs

from dynapoll._util.text import quoted
from dynapoll._util.times import format_time
from dynapoll.errors import InputError, SourceError
from dynapoll.events import DynamoDbEvent
from dynapoll.events.since import WRONG_SINCE, When
from dynapoll.run.stats import BackfillProgress
from dynapoll.streams.lineage import RETENTION, Lineage
from dynapoll.streams.requests import ItemKey, RecordRef, TableInfo

Since: TypeAlias = str | datetime | timedelta | None

# How many seconds back a stream can be relied on: 23 of its 24 hours. DynamoDB is always deleting
# the oldest records, so with since="oldest", a gap is reported only in the last 23 hours.
SAFE_RETENTION = RETENTION - 3600
# The seconds allowed for DynamoDB's times to disagree with each other. For example, a record's
# timestamp can trail the Date header of a reply.
CLOCK_SLACK = 5


# The most keys to remember of writes that precede a backfill. See ``Backfill.leave_out``.
_MOST_OLD_KEYS = 10_000


@attrs.define(eq=False)
class Segment:
    """How far one part of the table has been delivered."""

    # Every item up to this key, in the order of the scan, is finished or was left out.
    after: ItemKey | None = None
    is_done: bool = False
    # The keys in the current page that ``after`` hasn't passed yet, and where the next page starts.
    page: deque[ItemKey] = attrs.Factory(deque)
    more: ItemKey | None = None


@attrs.define
class Backfill:
    """How far a backfill has been delivered, and which items it must leave out."""

    # It is empty until the scan begins. After that the number of segments can't change.
    segments: list[Segment] = attrs.Factory(list)
    # The items whose writes have been read from the stream, which the scan leaves out.
    streamed: set[ItemKey] = attrs.Factory(set)
    # Those of ``streamed`` that were written within seconds of the start. Only these are saved, to
    # keep the checkpoint small. They are the ones that matter after a restart: an item written just
    # before the start is both stored and in the stream, and would otherwise come twice. Saving
    # relies on this list only ever being appended to.
    early: list[ItemKey] = attrs.Factory(list)
    # The keys beyond their segments' ``after`` whose events are finished, in any run.
    finished: dict[ItemKey, None] = attrs.Factory(dict)
    # How many items all its runs have scanned, and how many this run has delivered.
    scanned: int = 0
    delivered: int = 0
    held_back_by: str | None = None
    # DynamoDB's count of the items, and a time with ``scanned`` at this run's start and last page.
    _expected: int = 0
    _first: tuple[float, int] = (0, 0)
    _last_at: float = 0

    def begin_run(self, now: float, expected: int) -> None:
        self._expected, self._first, self._last_at = expected, (now, self.scanned), now
        self.delivered = 0
        for segment in self.segments:
            segment.page = deque()

    def start_page(
        self, segment: Segment, events: Sequence[DynamoDbEvent], more: ItemKey | None, now: float
    ) -> dict[ItemKey, DynamoDbEvent]:
        """Makes this the segment's page, and returns the events to deliver, by their keys."""
        by_key = {(event.workflow_id, event.timestamp): event for event in events}
        segment.page = deque(k for k in by_key if k in self.finished or k not in self.streamed)
        wanted = {key: by_key[key] for key in segment.page if key not in self.finished}
        segment.more, self._last_at = more, now
        self.scanned += len(events) - len(segment.page)
        self._pass_finished(segment)
        return wanted

    def acknowledger(self, segment: Segment) -> Callable[[ItemKey], None]:
        def acknowledge(key: ItemKey) -> None:
            self.finished[key] = None
            self.delivered += 1
            self._pass_finished(segment)

        return acknowledge

    def _pass_finished(self, segment: Segment) -> None:
        page, finished = segment.page, self.finished
        while page and page[0] in finished:
            segment.after = page.popleft()
            del finished[segment.after]
            self.scanned += 1
        if not page:
            segment.after, segment.is_done = segment.more or segment.after, segment.more is None

    def leave_out(self, event: DynamoDbEvent, *, is_early: bool, is_old: bool) -> None:
        """Has the scan omit an item. If its write is older than the scan, that only saves a repeat.

        So there is a limit on those, or healing a gap would keep every key of the stream's backlog.
        """
        if is_old and len(self.streamed) >= _MOST_OLD_KEYS:
            return
        if (key := (event.workflow_id, event.timestamp)) not in self.streamed:
            self.streamed.add(key)
            if is_early:
                self.early.append(key)

    def progress(self) -> BackfillProgress:
        """Any thread may call this."""
        (began_at, at_first), scanned, share, left = self._first, self.scanned, None, None
        if scanned < self._expected:
            share = scanned / self._expected
            if scanned > at_first:
                left = (
                    (self._last_at - began_at) * (self._expected - scanned) / (scanned - at_first)
                )
        return BackfillProgress(self.delivered, share, left, self.held_back_by)


@attrs.define
class TablePosition:
    """Everything that must outlive a run. Any thread may call ``progress``."""

    stream: str  # Its ARN
    # Records stamped before this time give no events. None means from the oldest record.
    since: float | None
    lineage: Lineage
    # None unless a backfill is under way.
    backfill: Backfill | None = None
    # A recent result of ``progress``, saved so that other processes can see how far behind it is.
    handled_through: float | None = None
    # The latest backfill's generation. It is 0 if there was none, or if release 0.2.0 began it.
    generation: int = 0
    # Whether on_backfilled is still to be called for the latest backfill. False means that the call
    # was cancelled because a parked event was dropped. None means that the call has been made, or
    # that a run of the backfill had no on_backfilled.
    owes_on_backfilled: bool | None = None

    def begin_backfill(self, date: float, has_on_backfilled: bool) -> None:
        """Starts a new backfill at the server's time ``date``, and forgets any earlier one."""
        self.backfill = Backfill()
        self.generation = max(math.floor(date), self.generation + 1)
        self.owes_on_backfilled = has_on_backfilled or None

    def resume_backfill(
        self, date: float, has_on_backfilled: bool, warn: Callable[[str], None]
    ) -> None:
        """Adapts any unfinished backfill to whether this run has an ``on_backfilled``.

        The call promises that every item was handled, which holds only if every run of the backfill
        had the callback, and so had no filter and skipped nothing. So a run without it cancels the
        call, and a run with it restarts a backfill that went on without it.
        """
        if self.backfill is None:
            return
        if self.owes_on_backfilled and not has_on_backfilled:
            self.owes_on_backfilled = None
            warn("This run has no on_backfilled, so this backfill won't end with one.")
        elif self.owes_on_backfilled is None and has_on_backfilled:
            self.owes_on_backfilled = True
            # No row has a generation below 0, so there the call is harmless without a restart.
            if self.generation:
                self.begin_backfill(date, True)

    def assign_generation(
        self, events: Sequence[DynamoDbEvent], refs: Sequence[RecordRef]
    ) -> Sequence[DynamoDbEvent]:
        """Returns a shard's events with the right generation, and has the scan omit their items.

        They were made with the generation at the time of their request, and a gap may have started
        a new backfill since.
        """
        if (backfill := self.backfill) is None:
            return events
        marked = []
        for event, (_, time) in zip(events, refs, strict=True):
            if time >= (generation := self.generation) - SAFE_RETENTION:
                is_early = time <= (self.since or 0) + 2 * CLOCK_SLACK
                is_old = time < generation - 2 * CLOCK_SLACK
                backfill.leave_out(event, is_early=is_early, is_old=is_old)
            else:
                # This record was about to expire when the backfill began. The record of the item's
                # deletion could expire unread too, with no further gap reported. So this event
                # doesn't prove that the item exists, and gets an older generation. If the item does
                # exist, the scan delivers it with the current one.
                generation -= 1
            is_right = event.generation == generation
            marked.append(event if is_right else attrs.evolve(event, generation=generation))
        return marked

    def progress(self) -> float:
        """Returns the server's time before which every write has been handled or parked.

        It doesn't pass the start of a running backfill, since stored items are still to come.
        """
        through = self.lineage.handled_through()
        if self.backfill is None:
            return through
        return min(through, max(self.since or 0, self.generation - CLOCK_SLACK))


@attrs.frozen
class Start:
    """Where the caller asked to start. At most one field is set, and none means now."""

    # ``time`` is a moment, and ``age`` is a number of seconds before the call that started the run.
    time: float | None = None
    age: float | None = None
    oldest: bool = False
    backfill: bool = False

    @classmethod
    def of(cls, since: object, backfill: object) -> "Start":
        if not isinstance(backfill, bool):
            raise InputError(f"backfill must be True or False, not {quoted(backfill)}.")
        if since is None:
            return cls(backfill=backfill)
        if backfill:
            raise InputError(
                "A backfill delivers every item, so it takes no since. Give one of them."
            )
        return cls.at(When.parse(since))

    @classmethod
    def at(cls, when: When) -> "Start":
        return cls(None if when.time is None else when.time / 1e6, when.age, when.oldest)

    def position(self, table: TableInfo) -> TablePosition:
        """Returns the position at which a new run begins, or raises ``SourceError``.

        "Now" and an age count from the call that started the run. The default start is
        ``CLOCK_SLACK`` before that, rounded down, which takes in the 5 to 6 seconds before the
        call.
        """
        assert table.stream is not None
        if self.oldest:
            return TablePosition(table.stream, None, Lineage(table.date - SAFE_RETENTION))
        if self.time is None and self.age is None:
            since = table.called_at - CLOCK_SLACK
        else:
            since = table.called_at - (self.age or 0) if self.time is None else self.time
            _check_in_stream(since, table)
        since = math.floor(since)
        return TablePosition(
            table.stream, since, Lineage(since), Backfill() if self.backfill else None
        )


def iso_time(time: float) -> str:
    return format_time(round(time * 1e6), "seconds")


def reach(table: TableInfo) -> float:
    """Returns the time from which the table's stream has every write."""
    return max(table.date - RETENTION, table.stream_added or 0)


def _check_in_stream(since: float, table: TableInfo) -> None:
    if since > table.date + CLOCK_SLACK:
        problem = (
            f"in the future: it is {iso_time(table.date)} at DynamoDB. Check this machine's clock "
            "and the time zone"
        )
    elif since < (oldest := reach(table)):
        problem = (
            f"before the stream's reach, which goes back to {iso_time(oldest)}. Use "
            "since='oldest' for all that it has, or backfill=True (--backfill) for every stored "
            "item"
        )
    else:
        return
    raise SourceError(f"since is {problem}.", code=WRONG_SINCE, permanent=True)
