"""Defines ``Stats``, the snapshot that a poller or a loop returns from its ``stats`` property."""

from datetime import datetime, timedelta

import attrs


@attrs.frozen
class BackfillProgress:
    """How far a backfill has got. ``str()`` gives that in words.

    - ``items``: how many items this run has delivered.
    - ``share``: about how much of the table is done, from 0 to 1. It is ``None`` if DynamoDB's
      count of the items, which is hours old, is clearly wrong.
    - ``seconds_left``: an estimate, or ``None``.
    - ``held_back_by``: ``"scan_rate"`` or ``"throttling"`` if that sets the pace, or else ``None``.
    """

    items: int
    share: float | None = None
    seconds_left: float | None = None
    held_back_by: str | None = None

    def __str__(self) -> str:
        parts = []
        if self.share is not None:
            parts.append(f"about {int(self.share * 100)}% done")
        if (left := self.seconds_left) is not None:
            parts.append(f"{timedelta(seconds=round(left))} left")
        if self.held_back_by is not None:
            parts.append(f"held back by {self.held_back_by}")
        parts.append(f"{self.items:,} item{'s' * (self.items != 1)} in this run")
        return ", ".join(parts)


@attrs.frozen
class Stats:
    """A snapshot of one run of a poller or loop. Any member that doesn't apply is ``None``.

    The counters start from 0 at each run. They are ``polls``, ``events``, ``late_events``,
    ``errors`` and ``backfilled``. The other members describe the present, so after a restart
    ``parked`` and ``behind`` carry on from what the checkpoint holds.

    - ``polls``: how many polls have worked. One poll may take several requests.
    - ``events``: how many events have come up for delivery, whatever then became of them. It
      includes those that are being handled, that failed, or that a filter such as ``event_types``
      left out. A retry under the ``retries`` setting isn't counted again. An event that was
      *parked* (set aside after failing) is counted again each time it is tried later.
    - ``late_events``: how many of those arrived out of order, and were marked ``late``.
    - ``errors``: how many errors have been reported.
    - ``last_success``: when a read last worked, in UTC.
    - ``lag``: for a table, the seconds from the last event's write to its delivery. This stands
      still during a stall, so alert on ``behind`` instead.
    - ``standing_by``: whether the run is waiting because another process may hold the checkpoint.
    - ``parked``: how many events are set aside in the checkpoint after a handler failed.
    - ``unfinished``: how many events have been read and aren't done yet.
    - ``behind``: for a table, how many seconds the run is behind. A value of 60 means that every
      write made more than a minute ago has been handled or parked. It is ``None`` while standing
      by.
    - ``handling_for``: the seconds that the oldest running callback has taken so far.
    - ``backfilled``: how many of a table's existing items this run has delivered in a backfill. It
      is ``None`` unless a backfill is under way.
    - ``backfill``: a ``BackfillProgress``, while a backfill is under way.
    - ``scan_units``: how many read units this run's backfills have used.
    """

    polls: int = 0
    events: int = 0
    late_events: int = 0
    errors: int = 0
    last_success: datetime | None = None
    lag: float | None = None
    standing_by: bool = False
    parked: int = 0
    unfinished: int = 0
    behind: float | None = None
    handling_for: float | None = None
    backfilled: int | None = None
    backfill: BackfillProgress | None = None
    scan_units: float = 0
