"""Schedules extra reads that find late events sooner, where ordinary re-checks would be slow.

Re-checks suit writers whose clocks differ a little. In three cases, late events go on landing in a
range long after its re-checks are over:

- One key is far ahead, so every later event lands below it. Now and then, an idle poll is replaced
  by a *peek*, which starts from the key before the last. That is usually free, because a query
  costs the same for 4 KB as for nothing.
- A writer's clock runs ahead, so other writers' events land below its keys. Until the server's
  clock has passed those keys, a *spot check* reads the keys around the present time.
- The keys are random, so a new one can land anywhere. A spot check then reads all the keys, as
  often as their cost allows.

No promise depends on these reads, since a sweep of all the keys would find the same events later.
Setting ``recheck_after`` to ``()`` turns them off.
"""

from math import inf
from typing import Any

from dynapoll.config import Config
from dynapoll.events.keys import KeyFormat, looks_random, recognise
from dynapoll.workflows.position import WorkflowPosition
from dynapoll.workflows.rechecks import KeyRange

# The least seconds between two peeks, or two spot checks. With the default polling interval added,
# a late event is still found within 3 s.
_INTERVAL = 2.0
# The read units a second that spot checks may spend. That is enough to read 100 KB every 2 s.
_UNITS_A_SECOND = 6.5
# A spot check reads this many seconds either side of the server's time. That covers how far from
# the server's clock an event may be stamped, plus the error in our estimate of that clock.
_WINDOW = 3.5
# A key counts as ahead of the server's clock if it is ahead by more than this many seconds.
_AHEAD_MARGIN = 0.25


class SpotChecks:
    """Learns what a workflow's keys are like, and says when a peek or a spot check is due."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._peek_at = self._spot_check_at = -inf
        # What to add to the run's clock to get the server's time, in epoch seconds.
        self._server_offset = -inf
        self._format: KeyFormat | None = None
        # True once the keys have been found not to grow with time. It is never reset.
        self._is_unordered = False
        # The time in the highest key that was ahead of the server's clock when it was read.
        self._ahead_until = -inf
        # The server's time at the previous spot check, from which the next one carries on.
        self._checked_through: float | None = None

    def polled(self, highest: Any, date: float | None, now: float) -> None:
        """Takes in a poll's highest key and the server's time, and postpones the next peek."""
        self._format = recognise(
            highest, self._config.sort_key_prefix, self._config.sort_key_format
        )
        self._is_unordered = self._is_unordered or looks_random(highest)
        self._peek_at = now + _INTERVAL
        if date is not None:
            # The server's date is rounded down to the second, so the highest offset is the most
            # exact. An offset that is 2 s lower means that the server's clock was set back.
            offset = date - now
            self._server_offset = (
                max(self._server_offset, offset) if offset > self._server_offset - 2 else offset
            )
            time = self._format.time_of(highest)
            if time is not None and time / 1e6 > now + self._server_offset + _AHEAD_MARGIN:
                self._ahead_until = time / 1e6

    def found_late(self, key: Any, now: float) -> None:
        """A late key that is text or bytes with no time in it shows that the keys are random."""
        # Finding a late event schedules a re-check above it, so the next peek can wait for that.
        self._peek_at = max(self._peek_at, now + 1.25 * _INTERVAL)
        if isinstance(key, str | bytes) and not (self._format and self._format.tells_time):
            self._is_unordered = True

    def due_peek(self, position: WorkflowPosition, now: float) -> KeyRange | None:
        if now < self._peek_at or not (position.seen and self._config.recheck_after):
            return None
        return KeyRange(
            position.seen[-2] if len(position.seen) > 1 else position.floor, position.highest
        )

    def peek_finished(self, units: float, now: float) -> None:
        """If a large last event made this peek dear, the wait for the next is longer."""
        self._peek_at = now + _INTERVAL * max(units, 1)

    def take_due_spot_check(self, position: WorkflowPosition, now: float) -> KeyRange | None:
        """Returns a spot check if one is due, and then no other until ``spot_check_finished``."""
        if now < self._spot_check_at or not (position.seen and self._config.recheck_after):
            return None
        if self._is_unordered:
            self._spot_check_at = inf
            return KeyRange(position.floor, position.highest, may_be_stale=True)
        present = now + self._server_offset
        previous, self._checked_through = self._checked_through, None
        if self._format is None or self._ahead_until == -inf or not self._format.tells_time:
            return None
        if (previous := present if previous is None else previous) >= self._ahead_until + _WINDOW:
            return None
        self._spot_check_at, self._checked_through = inf, present
        after = self._format.bound(round((previous - _WINDOW) * 1e6))
        through = self._format.bound(round((present + _WINDOW) * 1e6))
        return KeyRange(after, min(through, position.highest), may_be_stale=True)

    def spot_check_finished(self, units: float, now: float) -> None:
        self._spot_check_at = now + max(_INTERVAL, units / _UNITS_A_SECOND)
