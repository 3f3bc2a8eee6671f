"""Lets a source write a lane as a generator, which we call a *plan*.

A plan reads like ordinary blocking code, yet does no I/O itself. It yields two kinds of value:

- A step that needs no request, such as ``Page`` or ``CaughtUp``.
- A request, which is any other object that its source can turn into a read. The ``yield`` evaluates
  to the reply. A request that fails is repeated, so a plan never sees a failure.

To end its lane, a plan yields ``Retire``. It must never return.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from dynapoll.dynamodb import failures
from dynapoll.errors import SourceError
from dynapoll.run.source import DECISIONS, Read

T = TypeVar("T")
Plan: TypeAlias = Generator[Any, Any, T]

# About how many small items fit in one reply. A lane's *limit* is the most items that it asks for
# in one request. Each throttle divides the limit by four, and each reply raises it by a quarter, so
# that most of the lane's tries succeed.
_FULL_PAGE = 2048


class PlanLane:
    """Runs one plan. ``failing`` is True from a failed try of a request until its reply comes."""

    def __init__(self, plan: Plan[None]) -> None:
        self.failing = False
        self._plan = plan
        self._unanswered: object = None
        self._reply: object = None
        self._limit = _FULL_PAGE

    @property
    def limit(self) -> int | None:
        """The most items to ask for after throttling, or ``None`` if a whole page is fine."""
        return self._limit if self._limit < _FULL_PAGE else None

    def next_step(self) -> Any:
        """Returns the unanswered request if there is one, and otherwise the plan's next value."""
        if self._unanswered is None:
            reply, self._reply = self._reply, None
            if isinstance(step := self._plan.send(reply), DECISIONS):
                return step
            self._unanswered = step
        return self._unanswered

    def answer(self, reply: object) -> None:
        self._unanswered, self._reply, self.failing = None, reply, False
        self._limit = min(self._limit + self._limit // 4 + 1, _FULL_PAGE)

    def failed(self, *, throttled: bool) -> None:
        self.failing = True
        if throttled:
            self._limit = max(self._limit // 4, 1)


class PlanReads:
    """Turns the requests of one run's plans into reads of DynamoDB.

    Credentials that are rejected at the start are simply wrong. Once they have worked, they are
    most likely being rotated, so the error is then reported as temporary.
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
        """``take`` is given the request's result, and returns the reply to send to the plan."""

        def accept(result: T) -> None:
            self._has_read = True
            lane.answer(take(result))

        def failed(error: SourceError) -> SourceError:
            lane.failed(throttled=error.code in failures.THROTTLED)
            return failures.in_a_run(error, has_read=self._has_read)

        return Read(request, accept, failed, is_poll, cancel)
