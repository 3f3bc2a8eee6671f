"""Keeps the requests of one lane within the stream's rate limits.

Each lane has its own ``Pacer``, so a throttled shard doesn't slow the others. Light throttling is
normal, so the pacer slows down quietly, and reports an error only if that doesn't help.
"""

from collections import deque
from math import inf
from typing import Any

from dynapoll.run.plans import Plan
from dynapoll.run.source import Fail, Rest
from dynapoll.streams.context import Context
from dynapoll.streams.requests import THROTTLED, ErrorReply, Request

# Users of DynamoDB report being throttled above five reads a second of one shard. So after a
# throttle, a lane leaves 0.25 s between requests for the next 60 s.
_SLOW_SPACING, _SLOW_FOR = 0.25, 60.0
# This many throttles in a row are retried without a report, after 0.25, 0.5 and 1 s. Any more are
# reported as errors, and the run's own backoff applies.
_QUIET_THROTTLES = 3


class Pacer:
    """Measures its waits from when replies arrive, because a request may be queued for a while."""

    def __init__(self, context: Context, most_a_second: int | None = None) -> None:
        self._context = context
        # The times of the last ``most_a_second`` replies.
        self._recent = deque([-inf] * (most_a_second or 0), maxlen=most_a_second or 0)
        self._not_before = self._slow_until = -inf

    def ask(self, request: Request) -> Plan[Any]:
        """Makes the request when the pace allows, and repeats it while it is throttled."""
        context, throttles = self._context, 0
        while True:
            due = max(self._not_before, self._recent[0] + 1 if self._recent else -inf)
            while context.now < due:  # A rest can end early.
                yield Rest(due)
            reply = yield request
            self._recent.append(now := context.now)
            if not (isinstance(reply, ErrorReply) and reply.error.code in THROTTLED):
                self._not_before = now + _SLOW_SPACING if now < self._slow_until else -inf
                return reply
            self._slow_until = now + _SLOW_FOR
            if throttles < _QUIET_THROTTLES:
                self._not_before = now + _SLOW_SPACING * 2**throttles
            else:
                yield Fail(reply.error)
            throttles += 1
