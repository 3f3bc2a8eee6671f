"""Paces a client's long polls, so that they stay within the API key's quota.

On a busy feed, asking again after each answer would soon use the quota up. So the client allows
itself a short burst of answers, and after that spaces its requests evenly, as a token bucket does.
"""

from math import inf

from dynapoll.changes.model import DEFAULT_RATE

# This share of the quota may be spent at once, so that a burst of changes isn't delayed.
_BURST_SHARE = 0.1
# The quota's minute, and a second for the trip to the server and back.
_WINDOW = 61.0
# The shortest wait, and the least time between requests that bring no changes. Without it, a server
# that answers at once but claims to have held the request would cause a busy loop.
_MIN_SECONDS = 0.05


class LongPoll:
    """Decides when one run sends its next long poll, and how long the server may hold it.

    Call ``ask`` for each request and ``answered`` for each reply. Times are seconds on the run's
    clock. The pace assumes that no other client uses the same key, and that the quota is the
    default until the server names another.
    """

    def __init__(self, wait: float, idle_timeout: float | None) -> None:
        self._wait = wait
        self._idle_timeout = idle_timeout or inf
        self._rate = DEFAULT_RATE
        # When the answers so far will have been paid for, at one for each _spacing. Every answer
        # that counts moves this later, and it may be at most one burst ahead of the present.
        self._quota_free_at = -inf
        self._asked_at = -inf
        self._quiet_since: float | None = None

    def ask(self, now: float) -> float:
        """Notes that a request is being sent, and returns the ``wait`` that it should have.

        The wait is shortened so that the answer comes by the time the run's ``idle_timeout`` is up.
        """
        self._asked_at = now
        if self._quiet_since is None:
            self._quiet_since = now
        left = self._quiet_since + self._idle_timeout - now
        return max(min(self._wait, left if left > 0 else self._idle_timeout), _MIN_SECONDS)

    def answered(self, now: float, *, counts: bool, has_news: bool, rate: int | None) -> None:
        """Notes a reply. It ``counts`` unless it is a 304, and ``rate`` is the quota it named."""
        self._rate = rate or self._rate
        if counts:
            self._quota_free_at = max(self._quota_free_at, now) + self._spacing
        if has_news:
            self._quiet_since, self._asked_at = None, -inf

    @property
    def next_at(self) -> float:
        """The earliest time for the next request that keeps every minute within the quota."""
        return max(
            self._quota_free_at - (self._burst - 1) * self._spacing, self._asked_at + _MIN_SECONDS
        )

    @property
    def _burst(self) -> int:
        return max(int(self._rate * _BURST_SHARE), 1)

    @property
    def _spacing(self) -> float:
        # One answer a minute is left for the last read, which finish() makes at once.
        return _WINDOW / max(self._rate - self._burst, 1)
