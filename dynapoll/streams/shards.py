"""Reads one shard of a stream to its end, and delivers its events.

A stream can answer late or inconsistently, so no single reply is believed:

- A shard has ended only when a listing has shown it closed or with children, and two reads in a row
  have then said that there is no more.
- An empty page doesn't mean that there is nothing more to read. After being opened, a shard has
  *caught up* only once it has given 30 empty pages in a row, or a record written after the opening.
  From then on, five empty pages in a row mean that it is *drained*: everything has been read.
- A shard that can't be found is asked for again. If it stays missing, it is given up, and a gap is
  reported unless the shard was old enough to have expired.
"""

from collections import deque
from collections.abc import Callable
from itertools import compress
from math import inf

from dynapoll._util.text import quoted
from dynapoll.errors import restated
from dynapoll.run.plans import Plan
from dynapoll.run.source import CaughtUp, Fail, Page, Wait
from dynapoll.streams.context import Context
from dynapoll.streams.lineage import CONFIRM_SECONDS, CONFIRM_TIMES, RETENTION, State
from dynapoll.streams.pacing import Pacer
from dynapoll.streams.position import CLOCK_SLACK, SAFE_RETENTION, iso_time
from dynapoll.streams.requests import (
    EMPTY_PAGES_AFTER_OPENING,
    TRIMMED,
    ErrorReply,
    GetRecords,
    Opened,
    OpenShard,
    RecordRef,
    Records,
)

_EMPTY_READS_TO_DRAIN = 5
# A page of this many bytes or more suggests that more records are waiting. A page is full at 1 MB
# or 1,000 records, and even 1,000 small records take this many bytes.
_LARGE_BYTES = 200_000
# While a barrier waits for a shard, the shard is read without pausing, up to this many times.
# Without a limit, a busy shard would be read flat out. It gives no empty pages, so it passes only
# with a record stamped at the barrier's time, which can be a second away.
_MOST_HURRIED_READS = 20
# A quiet shard's saved time moves forward in steps of this many seconds, so that few saves need to
# include the shard. In between, the position's ``handled_through`` covers it.
_QUIET_STEP = 3600


class ShardReader:
    """Reads one shard. Its own fields are only evidence about recent replies, and aren't saved."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._position = context.position
        self._lineage = context.position.lineage
        self._name = name
        self._shard = self._lineage.shards[name]
        self._pacer = Pacer(context)
        self._acknowledge = self._lineage.acknowledger(name, context.on_written_at)
        # True if the saved sequence number was refused because its record has expired, so that the
        # shard must be opened at its oldest record. That alone isn't a gap: on a quiet table,
        # nothing may have been written after the expired record.
        self._is_after_trimmed = False
        # How many requests in a row have been refused, and the server's time of the first refusal.
        self._errors, self._first_error_at = 0, inf
        # The server's times at which the shard was last opened and last read.
        self._opened_at = self._read_at = 0.0
        self._has_caught_up = False
        self._empty_pages = 0  # In a row
        # For each recent empty read: how many barriers had been raised when it began, and its time.
        self._last_empty: deque[tuple[int, float]] = deque(maxlen=_EMPTY_READS_TO_DRAIN)
        self._last_record: RecordRef | None = None
        # The number of the last barrier that this shard hurried for, and how many reads that took.
        self._hurried = (0, 0)

    def read_to_end(self) -> Plan[None]:
        """Returns when the shard is done, or when its parent turns out to need reading first."""
        while self._lineage.is_readable(self._name):
            reply = yield from self._pacer.ask(self._opening())
            if isinstance(reply, ErrorReply):
                yield from self._take_error(reply, exists=False)
                continue
            while self._may_have_unread_ancestors():
                yield from self._context.next_listing(self._name)
            if (failure := (yield from self._read(reply))) is not None:
                # A shard's oldest record can expire between opening the shard and reading it. That
                # error, at least, shows that the shard exists.
                yield from self._take_error(failure, exists=failure.error.code == TRIMMED)

    def _may_have_unread_ancestors(self) -> bool:
        """Returns whether the shard must wait, because its parent is unknown and may be unread.

        An unlisted shard waits about a minute to be listed, and then for as long as any closed
        shard without children, which could be its parent, is unread.
        """
        shard, lineage = self._shard, self._lineage
        return shard.unlisted and (
            not shard.is_long_missing or not lineage.childless.isdisjoint(lineage.to_read)
        )

    def _opening(self) -> OpenShard:
        after, since = self._shard.after, self._position.since
        if self._is_after_trimmed:
            # Open at the oldest record. If that keeps expiring before it can be read, open at the
            # time that the shard has been read to.
            after, since = None, self._shard.through - CLOCK_SLACK if self._errors else None
        return OpenShard(self._position.stream, self._name, after, since)

    def _read(self, opened: Opened) -> Plan[ErrorReply | None]:
        """Reads until the shard is done, needs opening again, or must wait. Returns any refusal."""
        context, shard, iterator = self._context, self._shard, opened.iterator
        yield from self._note_opening(opened.date)
        is_first, ends_in_a_row = True, 0
        while True:
            barriers, was_growing = context.barriers_raised, shard.is_growing
            keys, since = context.table.keys, self._position.since
            generation = self._position.generation
            request = GetRecords(iterator, keys, shard.after, since, self._opening(), generation)
            page: Records | ErrorReply = yield from self._pacer.ask(request)
            if isinstance(page, ErrorReply):
                return page
            self._errors, self._first_error_at = 0, inf
            if page.reopened_at is not None:
                self._empty_pages = 0
                yield from self._note_opening(page.reopened_at)
            if page.first is not None and not (yield from self._may_deliver(page, page.first)):
                return None
            is_behind = yield from self._take(page, barriers)
            following = page.iterator
            # Free these megabytes now, or this generator would keep them while it waits.
            del page
            if following is None and shard.is_growing:
                # The reply says that the shard has ended, but no listing does. Open it again after
                # the next listing. Some servers never give an open shard's next iterator, so an
                # empty first page still counts as empty, or such a shard would never catch up.
                if not is_first:
                    self._empty_pages = 0
                self._pass_barriers()
                yield from context.next_listing(self._name)
                return None
            if following is None:
                # An end counts only if the shard was known to be closed before the read began.
                if (ends_in_a_row := ends_in_a_row + (not was_growing)) < 2:
                    continue
                yield from self._end(self._lineage.end)
                return None
            iterator, is_first, ends_in_a_row = following, False, 0
            self._pass_barriers()
            if not (is_behind or self._must_hurry()):
                # Pause for an interval. That grows while an open shard is quiet, but not for a
                # closed shard, whose children are waiting.
                yield CaughtUp(due=None if shard.is_growing else context.now)

    def _note_opening(self, date: float) -> Plan[None]:
        """Starts catching up afresh, and reports a gap if unread records may have expired."""
        # If a sequence number was accepted, its record still exists, and so do all that follow it.
        if self._opening().after is None and date - self._shard.read_through > RETENTION:
            yield from self._context.retention_gap(self._shard.read_through, date)
        self._opened_at = self._read_at = date
        self._has_caught_up = False

    def _may_deliver(self, page: Records, first: RecordRef) -> Plan[bool]:
        """Returns whether the page can be delivered with every item's writes in order."""
        # If even the shard's first record is due, a skipped parent could hold some that are too.
        is_due = self._shard.state is State.UNREAD and first[1] >= (self._position.since or 0)
        if is_due and self._lineage.unskip_parent(self._name):
            return False
        if self._shard.found_late and any(at > page.date - SAFE_RETENTION for _, at in page.refs):
            yield from self._context.gap(
                f"from {iso_time(page.refs[0][1])} were passed over, since DynamoDB listed their "
                f"shard {quoted(self._name)} only after later writes had been delivered",
                page.date,
            )
            yield from self._end(self._lineage.end)
            return False
        return True

    def _take(self, page: Records, barriers: int) -> Plan[bool]:
        """Delivers a page's events, and returns whether to read again without pausing.

        ``barriers`` is how many barriers had been raised when the read began.
        """
        read_before, self._read_at = self._read_at, page.date
        # A page that only repeats the last one makes no progress, so it counts as empty.
        if page.last is None or page.last == self._last_record:
            for _ in range(page.empty_before + 1):
                self._take_empty(barriers, page.date)
            return not self._has_caught_up
        self._lineage.begin(self._name)
        events, refs = page.events, () if self._shard.found_late else page.refs
        if refs and int(refs[0][0]) <= self._shard.finished_to:
            # An earlier run's workers finished some of these events, which mustn't be repeated.
            wanted = [self._shard.is_to_deliver(number) for number, _ in refs]
            events, refs = list(compress(events, wanted)), list(compress(refs, wanted))
        if refs:
            events = self._position.assign_generation(events, refs)
            self._lineage.track(self._name, refs)
        if int(page.last[0]) > int(self._shard.after or -1):
            self._lineage.advance(self._name, *page.last)
        if refs:
            size = page.record_size
            yield Page(events, self._acknowledge, refs, is_separate=True, event_size=size)
        self._empty_pages = 0
        self._last_record, self._is_after_trimmed = page.last, False
        self._has_caught_up |= page.last[1] > self._opened_at
        # If the last record already existed at the previous read, there may well be more waiting.
        was_waiting = page.last[1] < read_before - 1 - self._context.table.delay
        is_large = page.size >= _LARGE_BYTES
        return was_waiting or is_large or not (self._has_caught_up and self._shard.is_growing)

    def _take_empty(self, barriers: int, date: float) -> None:
        self._empty_pages += 1
        self._last_empty.append((barriers, date))
        self._has_caught_up |= self._empty_pages >= EMPTY_PAGES_AFTER_OPENING
        if self._is_drained():
            if self._shard.state is State.UNREAD:
                self._lineage.begin(self._name)
            through = self._last_empty[0][1] - CLOCK_SLACK - self._context.table.delay
            self._shard.quiet_through = through
            if self._shard.through == self._position.since:
                # Save a time after the start, to record that this shard was still open then. If it
                # vanishes later, it won't be mistaken for an old shard that simply expired.
                self._lineage.advance(self._name, self._shard.after, self._shard.through + 1)
            if through >= self._shard.through + _QUIET_STEP:
                self._lineage.advance(self._name, self._shard.after, through)

    def _is_drained(self) -> bool:
        is_quiet = self._has_caught_up and self._empty_pages >= _EMPTY_READS_TO_DRAIN
        return is_quiet and self._shard.is_growing

    def _pass_barriers(self) -> None:
        """Takes an open shard off each barrier that it has reached. A closed one must end first."""
        newest = self._last_record[1] if self._last_record and self._shard.is_growing else -inf
        drained_since = self._last_empty[0][0] if self._is_drained() else -1
        for barrier in self._context.barriers:
            if newest >= barrier.time or drained_since >= barrier.number:
                barrier.pending.discard(self._name)

    def _must_hurry(self) -> bool:
        """Returns whether to read again at once because a barrier is waiting. Counts that read."""
        if not any(self._name in barrier.pending for barrier in self._context.barriers):
            return False
        (barrier, reads), latest = self._hurried, self._context.barriers_raised
        self._hurried = latest, reads + 1 if barrier == latest else 1
        return self._hurried[1] <= _MOST_HURRIED_READS

    def _end(self, mark: Callable[[str], None]) -> Plan[None]:
        """Marks the shard as done once its events are finished, so no child's can overtake them."""
        while self._shard.unfinished:
            yield Wait(for_events=True)
        mark(self._name)

    def _take_error(self, failure: ErrorReply, *, exists: bool) -> Plan[None]:
        """Decides what follows when the shard can't be found, or its position has expired.

        ``exists`` says that the error itself proves that the shard is there.
        """
        context, shard, lineage = self._context, self._shard, self._lineage
        self._empty_pages = 0
        if failure.error.code == TRIMMED and not self._is_after_trimmed:
            self._is_after_trimmed = True
            return
        self._errors += 1
        self._first_error_at = min(self._first_error_at, failure.date)
        if failure.date - shard.read_through > RETENTION and not shard.unlisted:
            yield from context.retention_gap(shard.read_through, failure.date)
        is_repeated = self._errors >= CONFIRM_TIMES
        has_lasted = is_repeated and failure.date - self._first_error_at >= CONFIRM_SECONDS
        looks_gone = is_repeated and shard.misses >= CONFIRM_TIMES and not exists
        is_old_enough = failure.date - context.table.stream_made > RETENTION
        start = max(self._position.since or 0, failure.date - SAFE_RETENTION)
        # The loss is no surprise if a gap already covers it, or the shard could just have expired.
        is_expected = not exists and (
            shard.gap_reported
            or (is_old_enough and lineage.may_have_been_trimmed(self._name, start))
        )
        # A shard that was expected to expire is normally given up once three listings have left it
        # out. But if some closed shard has no listed children, this shard could be the missing
        # child. Then it is given up only after failing for CONFIRM_SECONDS.
        if is_expected and (has_lasted or (looks_gone and not lineage.childless)):
            yield from self._end(lineage.give_up)
        elif looks_gone and has_lasted:
            yield from context.gap(
                f"after {iso_time(shard.read_through)} may be missing, since their shard "
                f"{quoted(self._name)} has vanished before its end was read",
                failure.date,
            )
            yield from self._end(lineage.give_up)
        elif is_expected or not is_repeated:
            yield from context.next_listing(self._name)
        else:
            context.list_soon()
            yield Fail(restated(failure.error, permanent=False))
