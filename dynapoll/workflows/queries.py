"""The cursor's queries, and seeing each one through to its reply. Pure."""

from collections.abc import Generator, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from dynapoll.polling.source import CaughtUp, End, Fail, Page, Wait
from dynapoll.workflows.events import DynamoDbEvent, Key

# A full page of small events has about this many. A throttled lane asks for a quarter as many each
# time, and for a quarter more after each reply, so most of its tries work.
_FULL_PAGE = 2048


@attrs.frozen
class Query:
    """One page of the keys above ``after`` and up to ``through``. ``None`` leaves an end open."""

    after: Key | None = None
    through: Key | None = None
    keys_only: bool = False
    late: bool = False
    # Only the last key of the range.
    highest: bool = False
    # At most this many items, where a whole page has been throttled.
    limit: int | None = None


@attrs.frozen
class Reply:
    """``more`` is the key to go on after, or ``None`` at the end of the range."""

    keys: Sequence[Any]
    events: Sequence[DynamoDbEvent] = ()
    more: Any = None


HIGHEST = Query(keys_only=True, highest=True)

T = TypeVar("T")
Step: TypeAlias = Query | Page[DynamoDbEvent] | CaughtUp | Wait | Fail | End
# It yields steps, and a Query is answered with a Reply.
Plan: TypeAlias = Generator[Step, Any, T]


class QueryLane:
    """Steps through a plan. A query is repeated until it is answered, so plans see no failure."""

    def __init__(self, plan: Plan[None]) -> None:
        self.failing = False
        self._plan = plan
        self._unanswered: Query | None = None
        self._reply: Reply | None = None
        self._limit = _FULL_PAGE

    def next_step(self) -> Step:
        if self._unanswered is None:
            reply, self._reply = self._reply, None
            if not isinstance(step := self._plan.send(reply), Query):
                return step
            self._unanswered = step
        if self._limit < _FULL_PAGE:
            return attrs.evolve(self._unanswered, limit=self._limit)
        return self._unanswered

    def answer(self, reply: Reply) -> None:
        self._unanswered, self._reply, self.failing = None, reply, False
        self._limit = min(self._limit + self._limit // 4 + 1, _FULL_PAGE)

    def failed(self, *, throttled: bool) -> None:
        self.failing = True
        if throttled:
            self._limit = max(self._limit // 4, 1)
