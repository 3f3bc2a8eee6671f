"""Turns a plan's request to DynamoDB into a ``Read`` that the engine can carry out.

A *plan* is a generator that yields requests and is sent their replies, without doing I/O itself
(see ``run/plans.py``). The sources for a workflow and for a whole table are both written as
plans. This module gives them one way to pass a reply back, and to react to throttling and to
rejected credentials. It lives outside ``run/`` because the engine knows nothing of DynamoDB.
"""

from collections.abc import Callable
from typing import TypeVar

from dynapoll.dynamodb import failures
from dynapoll.errors import SourceError
from dynapoll.run.plans import PlanLane
from dynapoll.run.source import Read

T = TypeVar("T")


class PlanReads:
    """Makes the reads of one run (one stretch of polling), and remembers if any has worked.

    That matters when credentials are rejected. At the start of a run they are simply wrong, and the
    error is permanent. Once they have worked, they are most likely being rotated, so the error is
    reported as temporary.
    """

    def __init__(self) -> None:
        self._has_read = False

    def read(
        self,
        lane: PlanLane,
        request: Callable[[], T],
        take: Callable[[T], object],
        *,
        is_poll: bool,
        cancel: Callable[[], None] = lambda: None,
    ) -> Read:
        """Returns a ``Read`` that makes ``request`` for the plan that ``lane`` is running.

        ``request`` is called on a reader thread. ``take`` is then given its result on the run's
        thread, and returns the reply to send to the plan. If the request fails, the plan isn't
        resumed, and throttling lowers the lane's page limit. ``is_poll`` says whether the read
        counts in ``Stats.polls``, and ``cancel`` is called if the run ends before the reply comes.
        """

        def accept(result: T) -> None:
            self._has_read = True
            lane.answer(take(result))

        def failed(error: SourceError) -> SourceError:
            lane.failed(throttled=error.code in failures.THROTTLED)
            return failures.in_a_run(error, has_read=self._has_read)

        return Read(request, accept, failed, is_poll, cancel)
