"""Tracks a stream's shards: which of them may be read, and how far each has been read.

A listing can be out of date or leave shards out. Even so, these always hold:

- A shard is read only once its parent is done or skipped, so an item's writes stay in order.
- A shard is never treated as gone because a single listing left it out.
- Once a shard has begun, its ancestors count as done, even if they are forgotten and then listed
  again. That doesn't apply if the shard's parent was unknown when it began. An unread ancestor that
  turns up afterwards is marked ``found_late``.
"""

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

import attrs

from dynapoll.streams.requests import ListedShard, RecordRef

# How many seconds a stream keeps a record.
RETENTION = 24 * 3600
# DynamoDB can wrongly say that a shard doesn't exist. It is believed only after saying so this many
# times in a row and, unless there is other evidence, for this many seconds.
CONFIRM_TIMES, CONFIRM_SECONDS = 3, 60


class State(enum.Enum):
    """Where a shard is in being read. Only ``Lineage`` changes that, and only in these ways:

    From      To        When
    (new)     UNREAD    A listing shows the shard, or names it as a parent.
    (new)     ENDED     A listing shows a forgotten shard, one of whose descendants has begun.
    UNREAD    SKIPPED   It is presumed to have closed before the run's start.
    SKIPPED   UNREAD    A child's first record casts doubt on that, or a checkpoint is loaded.
    SKIPPED   ENDED     A descendant begins, with only skipped shards between the two.
    UNREAD    BEGUN     It gives records, or is found to be empty.
    BEGUN     ENDED     It has been read to its end, or can no longer be found.
    UNREAD    GIVEN_UP  It can't be found.
    GIVEN_UP  UNREAD    Listings had left it out, and now one shows it.
    """

    UNREAD = enum.auto()
    SKIPPED = enum.auto()
    BEGUN = enum.auto()
    ENDED = enum.auto()
    GIVEN_UP = enum.auto()


_TO_READ = State.UNREAD, State.BEGUN
_UNTOUCHED = State.UNREAD, State.SKIPPED
_HAS_BEGUN = State.BEGUN, State.ENDED
_DONE = State.ENDED, State.GIVEN_UP


@attrs.define
class Shard:
    """What is known of one shard, and how far it has been read.

    ``after`` and ``through`` say how far records have been *read*, which can be ahead of the events
    that are finished. So a checkpoint saves ``restart_point`` in their place.
    """

    parent: str | None
    # Every record of this shard from before this time has been read.
    through: float
    # The sequence number of the last record that was read.
    after: str | None = None
    state: State = State.UNREAD
    has_children: bool = False
    # True if the shard is known only as another shard's parent, so that its own parent is unknown.
    unlisted: bool = False
    # The records that have been read and whose events aren't finished, in order. Each maps to the
    # ``after`` and ``through`` from which it would be read again.
    unfinished: dict[RecordRef, tuple[str | None, float]] = attrs.Factory(dict)
    # The highest sequence number whose event is finished.
    finished_to: int = 0
    # The sequence numbers below ``finished_to`` that an earlier run left unfinished. Each stays
    # here until its record has been read again.
    to_redeliver: dict[str, bool] = attrs.Factory(dict)

    # The fields from here on aren't saved, and the next run works them out again.
    closed: bool = False
    # Like ``through``, but empty reads move it too, so it changes too often to be saved.
    quiet_through: float = 0
    # How many listings in a row have left the shard out, and for how many seconds.
    misses: int = 0
    missed_for: float = 0
    # True if it was found after a descendant had begun, so its records would be out of order.
    found_late: bool = False
    # True if a gap has been reported that covers any records which have expired from this shard.
    gap_reported: bool = False

    @property
    def is_growing(self) -> bool:
        """Whether it can take new writes. One with children can't, even if listed as open."""
        return not (self.closed or self.has_children)

    @property
    def restart_point(self) -> tuple[str | None, float]:
        """The ``after`` and ``through`` from which another run would miss no unfinished event."""
        return next(iter(self.unfinished.values()), (self.after, self.through))

    @property
    def read_through(self) -> float:
        return max(self.through, self.quiet_through)

    @property
    def handled_through(self) -> float:
        """The time before which all of this shard's events are finished."""
        # Any thread may ask. A loop takes the first entry safely even while the dict is changing.
        for (_, time), (_, through) in self.unfinished.items():
            return max(time, through)
        return self.read_through

    def is_to_deliver(self, number: str) -> bool:
        """Returns False if an earlier run finished the event with this sequence number."""
        return int(number) > self.finished_to or number in self.to_redeliver

    def unfinished_below(self) -> dict[str, bool]:
        """Returns the sequence numbers below ``finished_to`` whose events aren't finished."""
        numbers = (number for number, _ in self.unfinished)
        passed = takewhile(lambda number: int(number) < self.finished_to, numbers)
        return dict.fromkeys(passed, True) | self.to_redeliver

    @property
    def is_long_missing(self) -> bool:
        return self.misses >= CONFIRM_TIMES and self.missed_for >= CONFIRM_SECONDS


class Lineage:
    """The known shards of one stream, by id, and the family tree that they form.

    Every change to a saved field adds the shard's id to ``unsaved``, so that a save needs to look
    at no other shard. A stream can have thousands of shards, so only a listing or a gap may visit
    them all. Reading one page of records must not.
    """

    def __init__(self, listed_at: float, shards: dict[str, Shard] | None = None) -> None:
        # The time of the last listing. A shard that first appears in a later listing is taken to
        # hold only writes from after this time.
        self.listed_at = listed_at
        self.shards = shards or {}
        # The shards that have changed, or been forgotten, since the last save.
        self.unsaved: set[str] = set()
        self._index()

    def is_readable(self, name: str) -> bool:
        if (shard := self.shards.get(name)) is None or shard.state not in _TO_READ:
            return False
        parent = self.shards.get(shard.parent or "")
        return parent is None or parent.state not in _TO_READ or shard.state is State.BEGUN

    def readable(self) -> list[str]:
        return list(filter(self.is_readable, self.shards))

    def is_incomplete(self) -> bool:
        """Returns whether some shard must be missing, as happens when a child is listed late."""
        return not self.to_read or bool(self.childless)

    def read_through(self) -> float:
        """Returns the time before which every record of the stream has been read."""
        last = [shard.read_through for shard in self.shards.values() if not shard.has_children]
        frontier = [self.shards[name].read_through for name in self.readable()]
        return min(frontier or last, default=self.listed_at)

    def handled_through(self) -> float:
        """Returns the time before which every event is finished. Any thread may call this."""
        times = (
            shard.handled_through
            for name, shard in self.shards.copy().items()
            if name in self.childless or self.is_readable(name)
        )
        return min(times, default=self.listed_at)

    # Changes that come from a listing.

    def take_listing(self, listed: Sequence[ListedShard], date: float) -> None:
        """Adds new shards and any unlisted parents, and counts a miss for each shard left out."""
        implied_done = self._implied_done(listed)
        known = self.shards.copy()
        for earlier in known.values():
            earlier.missed_for += date - self.listed_at if earlier.misses else 0
            earlier.misses += 1
        for entry in listed:
            if (shard := self.shards.get(entry.id)) is None:
                parent = known.get(entry.parent or "")
                shard = Shard(entry.parent, parent.read_through if parent else self.listed_at)
                if entry.id in implied_done:
                    shard.state, shard.has_children = State.ENDED, True
                self.shards[entry.id] = shard
            elif shard.unlisted and shard.state is State.GIVEN_UP:
                shard.state = State.UNREAD
            shard.parent, shard.closed = entry.parent, shard.closed or entry.closed
            shard.unlisted, shard.misses, shard.missed_for = False, 0, 0
        for entry in listed:
            if entry.parent is not None and entry.parent not in implied_done:
                unlisted = Shard(None, self.listed_at, unlisted=True, misses=1)
                self.shards.setdefault(entry.parent, unlisted).has_children = True
        self.listed_at = date
        self.unsaved.update(self.shards)
        self._forget()
        self._mark_found_late()
        self._index()

    def skip_old_ancestors(self, since: float) -> None:
        """Skips all but the open shards and their parents, for a run that started moments ago.

        That saves reading a day of records only to drop them. Listings don't say when a shard
        closed, but an older shard can hold a write from after ``since`` only if its children have
        both opened and closed since then. So a shard isn't skipped if a child's id shows that it
        opened at ``since`` or later. Not every id has a time, so ``unskip_parent`` is a second
        check.
        """
        for name, children in self.children.items():
            if name in self.shards and all(
                self.shards[child].has_children and _opened_at(child) < since for child in children
            ):
                self.shards[name].state = State.SKIPPED
        self._index()

    # Changes that come from reading a shard.

    def unskip_parent(self, name: str) -> bool:
        """Undoes any skip of this shard's parent. Returns True if the parent must now be read."""
        parent = self.shards.get(self.shards[name].parent or "")
        if parent is None or parent.state is not State.SKIPPED:
            return False
        parent.state = State.UNREAD
        self._index()
        return True

    def begin(self, name: str) -> None:
        shard = self.shards[name]
        shard.state = State.BEGUN
        self.unsaved.add(name)
        while (parent := self.shards.get(shard.parent or "")) and parent.state is State.SKIPPED:
            parent.state, parent.unlisted = State.ENDED, False
            self.unsaved.add(shard.parent or "")
            shard = parent

    def advance(self, name: str, after: str | None, through: float) -> None:
        shard = self.shards[name]
        shard.after, shard.through = after, max(through, shard.through)
        if shard.to_redeliver and after is not None:
            shard.to_redeliver = {
                number: True for number in shard.to_redeliver if int(number) > int(after)
            }
        self.unsaved.add(name)

    def track(self, name: str, refs: Sequence[RecordRef]) -> None:
        """Notes these records' events as unfinished.

        Call this before ``advance`` passes the records, or a restart could lose their events.
        """
        shard = self.shards[name]
        through, earlier = shard.through, refs
        if refs[0][1] < through:  # A shard's time never goes back.
            earlier = [(number, max(time, through)) for number, time in refs]
        # Each record's restart point is the record before it. The first one's is the shard's own.
        shard.unfinished.update(zip(refs, [(shard.after, through), *earlier], strict=False))

    def acknowledger(self, name: str, tell: Callable[[float], None]) -> Callable[[RecordRef], None]:
        """Returns the function that finishes a record's event, and gives its time to ``tell``."""
        shard = self.shards[name]
        finish = shard.unfinished.pop

        def acknowledge(ref: RecordRef) -> None:
            finish(ref, None)
            if (number := int(ref[0])) > shard.finished_to:
                shard.finished_to = number
            self.unsaved.add(name)
            tell(ref[1])

        return acknowledge

    def rewind(self) -> None:
        """Moves each shard back to its first unfinished event, for a new run to carry on from."""
        for shard in self.shards.values():
            shard.to_redeliver = shard.unfinished_below()
            shard.after, shard.through = shard.restart_point
            shard.unfinished.clear()

    def end(self, name: str) -> None:
        self.begin(name)
        self._mark_done(name, State.ENDED)

    def give_up(self, name: str) -> None:
        shard = self.shards[name]
        shard.unlisted, shard.has_children = shard.misses > 0, True
        self.childless.discard(name)
        self._mark_done(name, State.ENDED if shard.state is State.BEGUN else State.GIVEN_UP)

    def _mark_done(self, name: str, state: State) -> None:
        shard = self.shards[name]
        # Move the children's times first. Otherwise another thread could see their old times once
        # the parent is done, and report that the run is far behind.
        for child in self.children.get(name, ()):
            self.advance(child, self.shards[child].after, shard.read_through)
        shard.state, shard.finished_to, shard.to_redeliver = state, 0, {}
        self.to_read.discard(name)
        self.unsaved.add(name)
        if not shard.has_children:
            self.childless.add(name)

    def may_have_been_trimmed(self, name: str, start: float) -> bool:
        """Returns whether the shard could simply have expired, with no write after ``start``.

        That is the normal end of the oldest shard in a family. It is ruled out if the shard has no
        children, or if the shard or its parent has been read to a time after ``start``.
        """
        shard = self.shards[name]
        parent = self.shards.get(shard.parent or "")
        is_later = any(s and s.state in _HAS_BEGUN and s.through > start for s in (shard, parent))
        return shard.has_children and not is_later

    def note_gap(self, expired_before: float) -> None:
        """Marks the shards that are further behind than this time, so a gap is reported once."""
        for shard in self.shards.values():
            shard.gap_reported |= shard.read_through < expired_before
        self._index()

    def advance_all_to(self, time: float) -> None:
        """Treats everything before ``time`` as read, so that its absence won't count as a gap.

        Sequence numbers don't move, so any older records that still exist are delivered.
        """
        self.listed_at = max(self.listed_at, time)
        for name, shard in self.shards.items():
            if shard.through < time:
                self.advance(name, shard.after, time)

    def _index(self) -> None:
        self.children: dict[str, list[str]] = {}
        # The shards that are neither done nor skipped, including those that wait for a parent.
        self.to_read: set[str] = set()
        # The shards that have closed, and whose children no listing has shown yet.
        self.childless: set[str] = set()
        for name, shard in self.shards.items():
            if shard.parent is not None:
                self.children.setdefault(shard.parent, []).append(name)
            if shard.state in _TO_READ:
                self.to_read.add(name)
            if (shard.state in _DONE or shard.closed) and not (
                shard.has_children or shard.gap_reported or shard.is_long_missing
            ):
                self.childless.add(name)

    def _mark_found_late(self) -> None:
        seen: set[str] = set()
        for shard in self.shards.values():
            name = shard.parent if shard.state in _HAS_BEGUN else None
            while name in self.shards and name not in seen:
                seen.add(name)
                ancestor = self.shards[name]
                ancestor.found_late, name = ancestor.state not in _DONE, ancestor.parent

    def _implied_done(self, listed: Iterable[ListedShard]) -> set[str]:
        """Returns the ids of forgotten shards that must be done, because a descendant has begun."""
        parents = {entry.id: entry.parent for entry in listed}
        found: set[str] = set()
        for shard in self.shards.values():
            name = None if shard.state in _UNTOUCHED else shard.parent
            while name is not None and name not in found and name not in self.shards:
                found.add(name)
                name = parents.get(name)
        return found

    def _forget(self) -> None:
        """Drops the shards that are done and no longer matter, to keep the checkpoint small."""
        needed = {s.parent for s in self.shards.values() if s.state in _UNTOUCHED}
        for name, shard in list(self.shards.items()):
            # A shard is kept for as long as it may have records. Otherwise a listing could bring it
            # back as a new shard, and its records would be delivered twice.
            has_expired = shard.misses > 0 and self.listed_at - shard.through > RETENTION
            is_line_settled = shard.has_children or shard.is_long_missing
            if shard.state in _DONE and has_expired and is_line_settled and name not in needed:
                del self.shards[name]


def _opened_at(name: str) -> float:
    """Returns the time in a shard's id, or 0. AWS's ids have one, though no document says so."""
    match = re.match(r"shardId-(\d{20})-", name)
    return int(match[1]) / 1000 if match else 0
