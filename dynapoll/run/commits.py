"""Decides when a run commits its position, and how long it pauses when its store fails."""

from math import inf

from dynapoll.config.parts import Pace
from dynapoll.run.lanes import backoff

# The seconds between saves of a source's progress, which let an operator see it from outside even
# when no events come. The manual promises 15, and each such save costs a write unit.
PROGRESS_EVERY = 14.0
# If a store fails after working for this many seconds, its backoff starts from the shortest wait.
_FAILURES_FORGOTTEN_AFTER = 300


class Commits:
    def __init__(self, pace: Pace) -> None:
        self.paused_until = -inf
        self.failures = 0
        self._pace = pace
        self._is_needed = self._has_events = False
        self._not_before = -inf

    @property
    def due(self) -> float:
        """The time of the next commit, or ``inf`` if nothing has changed."""
        return max(self._not_before, self.paused_until) if self._is_needed else inf

    def note_events(self) -> None:
        self._is_needed = self._has_events = True

    def hurry(self) -> None:
        self._is_needed, self._not_before = True, -inf

    def done(self, not_before: float) -> None:
        # An empty save proves too little, since a store may fail only when it has events to record.
        if self._has_events:
            self.failures = 0
        self._is_needed, self._not_before = False, not_before

    def failed(self, now: float) -> float:
        """Begins a pause, after which a commit is due. Returns its length in seconds."""
        if now > self.paused_until + _FAILURES_FORGOTTEN_AFTER:
            self.failures = 0
        self.failures += 1
        wait = backoff(self._pace, self.failures)
        self.paused_until, self._has_events = now + wait, False
        self.hurry()
        return wait
