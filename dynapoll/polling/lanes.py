"""When each lane of a run is next asked for a step, and whose read goes out next. Pure."""

import enum
from collections import deque
from collections.abc import Collection
from math import inf
from operator import attrgetter

import attrs

from dynapoll._backoff import doubled, jittered
from dynapoll.config.parts import Pace
from dynapoll.polling.source import CaughtUp, Read

# Reads that are in flight, or whose replies await their turn. It bounds threads and memory alike.
MOST_READS = 16
# Long enough to outlast a blip, short enough that nobody notices one.
_FIRST_BACKOFF = 1.0


def backoff(pace: Pace, failures: int) -> float:
    """The wait after this many failures in a row: 1, 2, 4… seconds, up to ``max_backoff``."""
    return jittered(doubled(_FIRST_BACKOFF, failures - 1, pace.max_backoff), pace.jitter)


class _Awaits(enum.Enum):
    REPLY = enum.auto()
    INTERVAL = enum.auto()
    OTHER_LANES = enum.auto()
    BACKOFF = enum.auto()
    RETRY_AFTER = enum.auto()  # A server's demand, which nothing but a stop cuts short.


@attrs.define(eq=False)
class Lane:
    name: str
    due: float = -inf
    awaits: _Awaits = _Awaits.INTERVAL
    # In a row.
    failures: int = 0
    quiet_polls: int = 0
    # Whether any events were delivered since its last poll. The first doesn't count as quiet.
    news: bool = True
    # Whether its poll has been counted, since one may take several reads.
    counted: bool = False
    # The first finish() earns each lane one try at once, whatever its backoff.
    owed_a_try: bool = False


@attrs.frozen(eq=False)
class Send:
    """A step of the run: give this read to a reader thread."""

    lane: Lane
    read: Read


class Lanes:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._names: Collection[str] = ()
        self._lanes: dict[str, Lane] = {}
        # First come, first served, so that lanes with a backlog don't starve the others.
        self._unsent: deque[Send] = deque()
        self.sent: set[Send] = set()

    def __contains__(self, lane: Lane) -> bool:
        return self._lanes.get(lane.name) is lane

    def keep(self, names: Collection[str]) -> None:
        """Have these lanes, and no others."""
        if names is not self._names:
            self._names = names
            self._lanes = {name: self._lanes.get(name) or Lane(name) for name in names}
            self._unsent = deque(send for send in self._unsent if send.lane in self)

    def soonest(self) -> Lane:
        return min(self._lanes.values(), key=attrgetter("due"))

    def any_failing(self) -> bool:
        return any(lane.failures for lane in self._lanes.values())

    def next_send(self) -> Send | None:
        if not self._unsent or len(self.sent) >= MOST_READS:
            return None
        self.sent.add(send := self._unsent.popleft())
        return send

    # What one lane does next.

    def read(self, lane: Lane, read: Read) -> None:
        lane.awaits, lane.due, lane.owed_a_try = _Awaits.REPLY, inf, False
        self._unsent.append(Send(lane, read))

    def wait(self, lane: Lane, until: float | None) -> None:
        lane.awaits, lane.due = _Awaits.OTHER_LANES, inf if until is None else until

    def rest(self, lane: Lane, now: float, step: CaughtUp, latest: float) -> None:
        """Wait an interval. It doubles while quiet, but not past other work that falls due."""
        pace = self._pace
        lane.quiet_polls = 0 if lane.news else lane.quiet_polls + 1
        lane.news = lane.counted = False
        wait = doubled(pace.interval, lane.quiet_polls, pace.max_interval or pace.interval)
        if step.due is not None:
            wait = max(pace.interval, min(wait, step.due - now))
        due = now + jittered(wait, pace.jitter) if step.again is None else step.again
        lane.awaits, lane.due = _Awaits.INTERVAL, min(due, latest)

    def back_off(self, lane: Lane, now: float, retry_after: float | None) -> float:
        """Returns the wait."""
        wait = max(backoff(self._pace, lane.failures), retry_after or 0)
        lane.awaits = _Awaits.RETRY_AFTER if retry_after else _Awaits.BACKOFF
        lane.due = now if lane.owed_a_try and not retry_after else now + wait
        return wait

    # What concerns them all.

    def tell_of_news(self) -> None:
        for lane in self._lanes.values():
            lane.news = True

    def wake_waiting(self) -> None:
        self._wake(_Awaits.OTHER_LANES)

    def hurry(self, *, through_backoff: bool) -> None:
        self._wake(_Awaits.OTHER_LANES)
        self._wake(_Awaits.INTERVAL)
        if through_backoff:
            self._wake(_Awaits.BACKOFF)
            for lane in self._lanes.values():
                lane.owed_a_try = True

    def _wake(self, awaits: _Awaits) -> None:
        for lane in self._lanes.values():
            if lane.awaits is awaits:
                lane.due = -inf
