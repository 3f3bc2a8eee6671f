"""Keeps the timetable of a run's lanes: when each is next due, and whose read is sent next.

A lane is *due* when the source should be asked for its next step. A due time of ``-inf`` means at
once, and ``inf`` means not until something else happens. This module does no I/O.
"""

import enum
import heapq
import itertools
from collections import deque
from collections.abc import Iterable
from math import inf
from operator import attrgetter

import attrs

from dynapoll._util.backoff import doubled, jittered
from dynapoll.config.parts import Pace
from dynapoll.run.source import CaughtUp, Read

# The most reads that may be in flight or have a reply waiting to be processed. This limits both the
# number of reader threads and the memory that replies take.
MOST_READS = 16
# Long enough to outlast a blip, short enough that nobody notices one.
_FIRST_BACKOFF = 1.0


def backoff(pace: Pace, failures: int) -> float:
    """Returns the seconds to wait after this many failures in a row: about 1, 2, 4 and so on."""
    return jittered(doubled(_FIRST_BACKOFF, failures - 1, pace.max_backoff), pace.jitter)


class _Awaits(enum.Enum):
    """What a lane is waiting for, which decides what can make it due early."""

    # The reply to its read. Nothing else makes the lane due.
    REPLY = enum.auto()
    # Its next poll. ``rouse`` and ``hurry`` cut this short.
    INTERVAL = enum.auto()
    # Progress by another lane or a worker. ``wake_waiting``, ``rouse`` and ``hurry`` end this.
    OTHER_LANES = enum.auto()
    # The end of a wait after a failure. Only ``hurry(through_backoff=True)`` cuts this short.
    BACKOFF = enum.auto()
    # The end of a wait that the server demanded. Nothing cuts this short but stopping the run.
    RETRY_AFTER = enum.auto()


@attrs.define(eq=False)
class Lane:
    """The timing of one lane. Only ``Lanes`` may change ``due`` and ``awaits``, its indexes."""

    name: str
    # Of two lanes that are due together, the one that was started first is asked first.
    number: int
    due: float = inf
    awaits: _Awaits = _Awaits.INTERVAL
    # How many reads in a row have failed.
    failures: int = 0
    # How many polls in a row have brought no events. Each doubles the interval, up to a limit.
    quiet_polls: int = 0
    # Whether any events have come since the lane's last poll ended. It starts as True, so that the
    # first poll doesn't count as quiet.
    had_events: bool = True
    # Whether the current poll has been counted in ``Stats.polls``. One poll may take several reads.
    counted: bool = False
    # Whether the lane may skip one backoff. The first ``finish()`` of a run grants this, so that
    # finishing doesn't sit out a long wait for a server that may have recovered.
    owed_a_try: bool = False


@attrs.frozen(eq=False)
class Send:
    """A read, and the lane that asked for it."""

    lane: Lane
    read: Read


class Lanes:
    """All the lanes of one run. There may be thousands, so a method for one never visits all.

    ``sent`` holds each read that has gone out, until whoever takes its reply removes it.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._lanes: dict[str, Lane] = {}
        self._numbers = itertools.count()
        # A heap of (due, number, lane). When a lane's due time changes, its old entry is left in
        # the heap, and ``soonest`` discards it later.
        self._schedule: list[tuple[float, int, Lane]] = []
        # The few lanes that wait for other lanes. They are woken too often to be kept in the heap.
        self._waiting: set[Lane] = set()
        # Reads that await their turn. They go in order, so a lane with a backlog can't starve
        # others.
        self._unsent: deque[Send] = deque()
        self.sent: set[Send] = set()
        self.most_reads = MOST_READS

    def __contains__(self, lane: Lane) -> bool:
        return self._lanes.get(lane.name) is lane

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def rouse(self, names: Iterable[str]) -> None:
        """Carries out a ``Rouse``."""
        for name in names:
            if (lane := self._lanes.get(name)) is None:
                lane = self._lanes[name] = Lane(name, next(self._numbers))
            if lane.awaits in {_Awaits.INTERVAL, _Awaits.OTHER_LANES}:
                self._set(lane, lane.awaits, -inf)

    def retire(self, lane: Lane) -> None:
        self._set(lane, _Awaits.REPLY, inf)
        del self._lanes[lane.name]

    def retire_all(self) -> None:
        """Removes every lane. Reads that were sent still count until their replies are taken."""
        for collection in (self._lanes, self._schedule, self._waiting, self._unsent):
            collection.clear()

    def soonest(self) -> Lane | None:
        """Returns the lane that is due first, though that may be in the future, or never."""
        schedule = self._schedule
        while schedule and schedule[0][0] != schedule[0][2].due:
            heapq.heappop(schedule)
        candidates = [schedule[0][2], *self._waiting] if schedule else self._waiting
        return min(candidates, key=attrgetter("due", "number"), default=None)

    def any_failing(self) -> bool:
        return any(lane.failures for lane in self._lanes.values())

    def next_send(self) -> Send | None:
        """Moves the oldest queued read to ``sent`` and returns it, if there is room."""
        if not self._unsent:
            return None
        room = min(max(self.most_reads, 2), MOST_READS) - sum(s.read.is_counted for s in self.sent)
        if room <= 0 and self._unsent[0].read.is_counted:
            return None
        self.sent.add(send := self._unsent.popleft())
        return send

    # Methods that set what one lane waits for next.

    def read(self, lane: Lane, read: Read) -> None:
        self._set(lane, _Awaits.REPLY, inf)
        lane.owed_a_try = False
        (self._unsent.append if read.is_counted else self._unsent.appendleft)(Send(lane, read))

    def wait(self, lane: Lane, until: float | None) -> None:
        self._set(lane, _Awaits.OTHER_LANES, inf if until is None else until)

    def rest_until(self, lane: Lane, time: float) -> None:
        self._set(lane, _Awaits.INTERVAL, time)

    def rest(self, lane: Lane, now: float, step: CaughtUp, latest: float) -> None:
        """Schedules the next poll of a lane that has caught up, for no later than ``latest``."""
        pace = self._pace
        lane.quiet_polls = 0 if lane.had_events else lane.quiet_polls + 1
        lane.had_events = lane.counted = False
        wait = doubled(pace.interval, lane.quiet_polls, pace.max_interval or pace.interval)
        if step.due is not None:
            wait = max(pace.interval, min(wait, step.due - now))
        due = now + jittered(wait, pace.jitter) if step.again is None else step.again
        self.rest_until(lane, min(due, latest))

    def back_off(self, lane: Lane, now: float, retry_after: float | None) -> float:
        """Schedules the next try of a lane whose read failed, and returns the backoff in seconds.

        ``retry_after`` is the wait that the server asked for, if any, and the backoff is at least
        that long. Without one, a lane that is ``owed_a_try`` is due at once.
        """
        wait = max(backoff(self._pace, lane.failures), retry_after or 0)
        due = now if lane.owed_a_try and not retry_after else now + wait
        self._set(lane, _Awaits.RETRY_AFTER if retry_after else _Awaits.BACKOFF, due)
        return wait

    # Methods that affect many lanes.

    def note_new_events(self) -> None:
        """Records that events have come, so that each lane's next wait is the shortest interval."""
        for lane in self._lanes.values():
            lane.had_events = True

    def wake_waiting(self) -> None:
        for lane in self._waiting:
            lane.due = -inf

    def hurry(self, *, through_backoff: bool) -> None:
        """Rouses every lane, because the run is about to finish.

        With ``through_backoff``, each lane also skips one backoff, unless the server demanded it.
        """
        self.rouse(self._lanes)
        if through_backoff:
            for lane in self._lanes.values():
                lane.owed_a_try = True
                if lane.awaits is _Awaits.BACKOFF:
                    self._set(lane, lane.awaits, -inf)

    def _set(self, lane: Lane, awaits: _Awaits, due: float) -> None:
        lane.awaits, lane.due = awaits, due
        if awaits is _Awaits.OTHER_LANES:
            self._waiting.add(lane)
            return
        self._waiting.discard(lane)
        if due != inf:
            heapq.heappush(self._schedule, (due, lane.number, lane))
