"""Counts each API key's requests over the last minute, in memory or in Redis.

Redis lets several servers share the counts. While it is down, each process counts by itself, so the
feed stays up and still has a limit.
"""

import logging
import math
import time
from urllib.parse import urlsplit

import limits
from limits.storage import MemoryStorage, storage_from_string
from limits.strategies import MovingWindowRateLimiter

from dynapoll._util.monotonic import real_monotonic
from dynapoll.errors import ConfigError

logger = logging.getLogger("dynapoll")

WRITES = limits.RateLimitItemPerMinute(6000, namespace="dynapoll-writes")

_REDIS_TIMEOUT = 1.0
# After a failure, Redis is left alone for this many seconds. Otherwise every request would wait for
# the time-out and log an error.
_RETRY_REDIS_AFTER = 10.0


class Quota:
    """Counts a key's requests against ``reads`` or ``WRITES``. Threads may share it."""

    def __init__(self, uri: str, rate: int) -> None:
        self.reads = limits.RateLimitItemPerMinute(rate, namespace="dynapoll-reads")
        try:
            shared = "redis" in urlsplit(uri).scheme
            waits = {"socket_timeout": _REDIS_TIMEOUT, "socket_connect_timeout": _REDIS_TIMEOUT}
            storage = storage_from_string(uri, **(waits if shared else {}))
            self._limiter = MovingWindowRateLimiter(storage)
        except Exception as error:
            # The message has neither the URI nor the error's text, as they may hold a password.
            raise ConfigError(
                f"The limiter's URI can't be used ({type(error).__name__}). "
                "Give memory:// or redis://HOST:PORT."
            ) from None
        self._fallback = MovingWindowRateLimiter(MemoryStorage())
        self._down_until = 0.0

    def spend(self, limit: limits.RateLimitItem, caller: str) -> int | None:
        """Counts one request, or returns the seconds to wait if ``caller`` is at its ``limit``."""
        if real_monotonic() >= self._down_until:
            try:
                return _spend(self._limiter, limit, caller)
            except Exception as error:
                self._down_until = real_monotonic() + _RETRY_REDIS_AFTER
                logger.error(
                    "The quota's storage failed (%s), so this process counts alone for now.",
                    type(error).__name__,
                )
        return _spend(self._fallback, limit, caller)


def _spend(
    limiter: MovingWindowRateLimiter, limit: limits.RateLimitItem, caller: str
) -> int | None:
    if limiter.hit(limit, caller):
        return None
    free_at = limiter.get_window_stats(limit, caller).reset_time
    return min(max(math.ceil(free_at - time.time()), 1), limit.get_expiry())
