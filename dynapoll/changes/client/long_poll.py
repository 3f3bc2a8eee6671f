"""When a client that uses long polls asks next, and how long it asks to be held. Pure."""

from math import inf

from dynapoll.changes.model import DEFAULT_RATE

# A part of the quota may be spent at once, so that changes which come in a bunch aren't delayed.
_BURST_SHARE = 0.1
# The quota's minute, and a second for the trip to the server and back.
_WINDOW = 61.0
# A server that answers an empty request at once, yet says that it held it, must not make us spin.
_LEAST_GAP = 0.05


class LongPoll:
    def __init__(self, wait: float, idle_timeout: float | None) -> None:
        self._wait = wait
        self._idle_timeout = idle_timeout or inf
        self._rate = DEFAULT_RATE
        # Each answer that counts puts this further off, and it may be only a burst ahead of now.
        self._paid_at = -inf
        self._asked_at = -inf
        self._quiet_since: float | None = None

    def ask(self, now: float) -> float:
        """The ``wait`` for a request. It ends when the run would be idle."""
        self._asked_at = now
        if self._quiet_since is None:
            self._quiet_since = now
        left = self._quiet_since + self._idle_timeout - now
        return max(min(self._wait, left if left > 0 else self._idle_timeout), _LEAST_GAP)

    def answered(self, now: float, *, counts: bool, has_news: bool, rate: int | None) -> None:
        self._rate = rate or self._rate
        if counts:
            self._paid_at = max(self._paid_at, now) + self._gap
        if has_news:
            self._quiet_since, self._asked_at = None, -inf

    @property
    def next_at(self) -> float:
        """No minute then has more answers that count than the quota allows."""
        return max(self._paid_at - (self._burst - 1) * self._gap, self._asked_at + _LEAST_GAP)

    @property
    def _burst(self) -> int:
        return max(int(self._rate * _BURST_SHARE), 1)

    @property
    def _gap(self) -> float:
        # One answer a minute is left for the last read, which finish() makes at once.
        return _WINDOW / max(self._rate - self._burst, 1)
