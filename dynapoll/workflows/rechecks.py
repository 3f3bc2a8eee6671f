"""Schedules the re-checks of a workflow: which ranges of sort keys to read again, and when.

Most late events are only a little late. So each range of keys that a poll covers is read again
after each delay in the setting ``recheck_after``.
"""

from bisect import bisect_right, insort
from collections.abc import Sequence
from typing import Any

import attrs


@attrs.define(eq=False)
class KeyRange:
    """The sort keys above ``after``, or from the first if that is ``None``, through ``through``.

    Ranges compare by identity, so two reads of the same keys are distinct.
    """

    after: Any
    through: Any
    may_be_stale: bool = attrs.field(default=False, kw_only=True)
    # The read units that reading this range has cost so far.
    units: float = attrs.field(default=0, kw_only=True)


@attrs.define(eq=False)
class _ScheduledRange(KeyRange):
    """A range with the time that its schedule began, and how many of its re-checks have begun."""

    first_read: float
    checks_made: int = 0


class Rechecks:
    """The ranges that are waiting for a re-check, in key order and without overlaps."""

    def __init__(self, delays: Sequence[float]) -> None:
        self._delays = delays  # Ascending seconds from a range's first read.
        self._scheduled: list[_ScheduledRange] = []

    def add(self, after: Any, through: Any, now: float) -> None:
        if self._delays:
            new = _ScheduledRange(after, through, now)
            insort(self._scheduled, new, key=lambda entry: entry.through)

    def take_due(self, now: float) -> list[KeyRange]:
        """Returns the ranges that are due for a re-check, and counts those re-checks as made.

        Adjacent ranges are joined, because every query has a minimum price.
        """
        ranges: list[KeyRange] = []
        for entry in self._scheduled:
            if (due := self._due(entry)) is None or due > now:
                continue
            # If several of a range's re-checks are overdue, one read counts for them all.
            entry.checks_made = sum(entry.first_read + delay <= now for delay in self._delays)
            if ranges and ranges[-1].through == entry.after:
                ranges[-1].through = entry.through
            else:
                ranges.append(KeyRange(entry.after, entry.through, may_be_stale=True))
        return ranges

    def next_due(self) -> float | None:
        dues = map(self._due, self._scheduled)
        return min((due for due in dues if due is not None), default=None)

    def awaiting_recheck(self) -> KeyRange | None:
        """Returns one range that covers all the scheduled ones, or ``None`` if there are none."""
        scheduled = self._scheduled
        return KeyRange(scheduled[0].after, scheduled[-1].through) if scheduled else None

    def found(self, keys: Sequence[Any], next_seen: Any, now: float) -> None:
        """Restarts the schedule just above some late keys, where their writer may add more.

        ``keys`` are the late keys, in ascending order. In each scheduled range that has any, the
        part above the highest one starts its schedule again. If no range has the last of them, a
        new range is scheduled from there to ``next_seen``, the next key that has been seen, if any.
        """
        covered = False
        for entry in self._scheduled.copy():
            if not (below := bisect_right(keys, entry.through)):
                continue
            newest = keys[below - 1]
            if entry.after is None or newest > entry.after:
                covered = covered or below == len(keys)
                if newest < entry.through:
                    through, entry.through = entry.through, newest
                    self.add(newest, through, now)
        if not covered and next_seen is not None:
            self.add(keys[-1], next_seen, now)

    def forget_checked(self) -> None:
        """Drops the ranges that have no re-check to come.

        Call this only when no range from ``take_due`` is still being read, because ``found`` needs
        the scheduled range in which a late key turns up.
        """
        self._scheduled = [entry for entry in self._scheduled if self._due(entry) is not None]

    def forget_through(self, floor: Any) -> None:
        self._scheduled = [entry for entry in self._scheduled if entry.through > floor]

    def _due(self, entry: _ScheduledRange) -> float | None:
        if entry.checks_made == len(self._delays):
            return None
        return entry.first_read + self._delays[entry.checks_made]
