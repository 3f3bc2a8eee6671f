"""What to read next, and what has been seen. Pure: no I/O, no threads, no clock.

Invariants:

- ``seen`` is sorted, lies above ``floor``, and holds each key there that was delivered or is held.
- A key enters ``seen`` only once delivered or held, so a stop at any step loses nothing.
- Nothing at or under the floor is read, and the floor passes a key only right after a read of it.
- Terminal events are held until a whole sweep, begun after the deciding one was read, has been
  delivered. They come last, highest key first, so the very last is the one that decides.

The plan is a generator: it yields a step, and a ``Query`` is answered with a ``Reply``.
"""

import copy
from bisect import bisect_left, bisect_right, insort
from collections.abc import Generator, Iterator, Sequence
from operator import lt
from typing import Any, TypeAlias, TypeVar

import attrs

from dynapoll.config import Config
from dynapoll.polling.source import End, Page, Pause, Rest, StopReason
from dynapoll.workflows.events import DynamoDbEvent, Key
from dynapoll.workflows.rechecks import Rechecks, Span

# Late keys this close together are fetched in one query. A read unit covers about ten items.
_BRIDGE = 8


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


@attrs.define
class Position:
    """All that must outlive a run. Keys are of one kind: numbers, text or bytes."""

    floor: Any = None
    seen: list[Any] = attrs.Factory(list)
    held: dict[Any, DynamoDbEvent] = attrs.Factory(dict)
    outcome: StopReason | None = None
    # The keys that still had a re-check to come.
    unsettled: Span | None = None

    @property
    def high(self) -> Any:
        return self.seen[-1] if self.seen else self.floor

    def knows(self, key: Any) -> bool:
        if self.floor is not None and key <= self.floor:
            return True
        index = bisect_left(self.seen, key)
        return index < len(self.seen) and self.seen[index] == key

    def raise_floor(self, key: Any) -> None:
        if self.floor is None or key > self.floor:
            self.floor = key
            del self.seen[: bisect_right(self.seen, key)]


HIGHEST = Query(keys_only=True, highest=True)

T = TypeVar("T")
Step: TypeAlias = Query | Page[DynamoDbEvent] | Rest | Pause | End
Plan: TypeAlias = Generator[Step, Any, T]


class Cursor:
    def __init__(self, config: Config, position: Position | None = None) -> None:
        self._config = config
        self._at = position or Position()
        self._rechecks = Rechecks(config.recheck_after)
        self._resumed_unsettled = self._at.unsettled
        # Re-checks and sweeps under way. Each gets a page in turn, so none holds up new events.
        self._checks: list[Span] = []
        self._sweep: Span | None = None
        self._sweep_at: float | None = None
        self._finish_reason: StopReason | None = None
        self._close_at: float | None = None
        self._sweep_again = False
        self._now = 0.0
        self._plan = self._whole_run()
        self._unanswered: Query | None = None
        self._reply: Reply | None = None

    @property
    def position(self) -> Position:
        at, span = self._at, self._rechecks.unsettled() or self._resumed_unsettled
        # In the middle of a page, its stretch reaches past what has been delivered.
        at.unsettled = (
            None
            if span is None or at.high is None
            else Span(span.after, min(span.through, at.high))
        )
        return at

    def next_step(self, now: float) -> Step:
        """A query is given again until it is answered, so a failure needs no handling here."""
        if self._unanswered is not None:
            return self._unanswered
        self._now = now
        reply, self._reply = self._reply, None
        step = self._plan.send(reply)
        if isinstance(step, Query):
            self._unanswered = step
        return step

    def answer(self, reply: Reply) -> None:
        self._unanswered, self._reply = None, reply

    def delivered(self, event: DynamoDbEvent) -> None:
        at, key = self._at, event.timestamp
        if at.held and key in at.held:
            del at.held[key]
            if not at.held and at.outcome is None:
                failed = event.event_type in self._config.error_types
                at.outcome = StopReason.FAILED if failed else StopReason.COMPLETED
        elif at.seen and key < at.seen[-1]:
            insort(at.seen, key)
        else:
            at.seen.append(key)

    def finish(self, reason: StopReason, now: float) -> None:
        self._finish_reason = self._finish_reason or reason
        self._sweep_again = True
        if self._close_at is None:
            self._close_at = now + self._config.linger

    def _whole_run(self) -> Plan[None]:
        at = self._at
        if at.outcome is not None:
            self._close_at = self._now
        elif at.held:
            self._close_at = self._now + self._config.linger
        unsettled, self._resumed_unsettled = self._resumed_unsettled, None
        if unsettled is not None:
            self._rechecks.add(unsettled.after, unsettled.through, self._now)
        self._start_sweep()
        yield from self._poll()
        yield from self._close()
        if at.held:
            # Copies, since a receiver may change one and then fail, leaving it to be saved.
            yield Page([copy.deepcopy(at.held[key]) for key in sorted(at.held, reverse=True)])
        reason = at.outcome or self._finish_reason
        assert reason is not None
        yield End(reason)

    def _poll(self) -> Plan[None]:
        more = None
        while self._close_at is None:
            yield from self._advance_checks()
            if self._close_at is not None:
                return
            more = yield from self._read_ahead(more, None)
            if more is None and not self._checks and self._close_at is None:
                dues = (self._rechecks.next_due(), self._sweep_at)
                yield Rest(min((due for due in dues if due is not None), default=None))

    def _start_sweep(self) -> None:
        # What lies above ``high`` is read whole by the poll that follows.
        self._sweep_at = None
        self._sweep = Span(self._at.floor, self._at.high)
        self._checks.append(self._sweep)

    def _advance_checks(self) -> Plan[None]:
        self._checks += self._rechecks.take_due(self._now)
        if self._sweep_at is not None and self._sweep_at <= self._now:
            self._start_sweep()
        for check in self._checks.copy():
            if (yield from self._check_page(check)):
                self._checks.remove(check)
                if check is self._sweep and self._config.sweep_every is not None:
                    self._sweep_at = self._now + self._config.sweep_every
            yield from self._trim()
        if not self._checks:
            self._rechecks.forget_checked()

    def _close(self) -> Plan[None]:
        self._sweep_again = True
        while self._sweep_again:
            while self._close_at is not None and self._now < self._close_at:
                yield Pause(self._close_at)
            self._sweep_again = False
            # A fixed end, or a writer that outpaces the receivers would keep the run from ending.
            reply: Reply = yield HIGHEST
            if (top := reply.keys[-1] if reply.keys else reply.more) is None:
                continue
            sweep = Span(self._at.floor, self._at.high)
            while not (yield from self._check_page(sweep)):
                yield from self._trim()
            yield from self._trim()
            if self._at.high is None or self._at.high < top:
                more = yield from self._read_ahead(None, top)
                while more is not None and more < top:
                    more = yield from self._read_ahead(more, top)

    def _read_ahead(self, more: Any, through: Any) -> Plan[Any]:
        """Read one page of what is above all that was seen. Returns where to go on, if anywhere."""
        before = self._at.high
        after = before if more is None else more if before is None else max(before, more)
        reply: Reply = yield Query(after, through)
        read_at, more = self._now, reply.more
        if reply.keys and (before is None or reply.keys[-1] > before):
            self._rechecks.add(before, reply.keys[-1], read_at)
        yield from self._take(reply)
        del reply  # A page is megabytes, and trimming reads another.
        yield from self._trim()
        return more

    def _check_page(self, span: Span) -> Plan[bool]:
        """Deliver what is missing from one page of a span, and shrink it. True once it is done."""
        floor = self._at.floor
        if floor is not None and (span.after is None or span.after < floor):
            span.after = floor
        if span.through is None or (span.after is not None and span.after >= span.through):
            return True
        reply: Reply = yield Query(span.after, span.through, keys_only=True)
        if missing := self._missing(reply.keys):
            for first, last in _runs(missing):
                after = reply.keys[first - 1] if first else span.after
                yield from self._fetch(after, reply.keys[last])
            found = [reply.keys[index] for index in missing]
            above = bisect_right(self._at.seen, found[-1])
            next_seen = self._at.seen[above] if above < len(self._at.seen) else None
            self._rechecks.found(found, next_seen, self._now)
        span.after = span.through if reply.more is None else reply.more
        return bool(span.after >= span.through)

    def _missing(self, keys: Sequence[Any]) -> list[int]:
        start = bisect_left(self._at.seen, keys[0]) if keys else 0
        if keys == self._at.seen[start : start + len(keys)]:
            return []
        return [index for index, key in enumerate(keys) if not self._at.knows(key)]

    def _fetch(self, after: Any, through: Any) -> Plan[None]:
        while True:
            reply: Reply = yield Query(after, through, late=True)
            yield from self._take(reply)
            if (after := reply.more) is None or after >= through:
                return

    def _take(self, reply: Reply) -> Plan[None]:
        """Deliver the events that are new, and hold the terminal ones."""
        at, keys, events = self._at, reply.keys, reply.events
        if not keys:
            return
        if (at.high is not None and keys[0] <= at.high) or not all(map(lt, keys, keys[1:])):
            unique = {e.timestamp: e for e in events if not at.knows(e.timestamp)}
            events = [unique[key] for key in sorted(unique)]
        terminal = [event for event in events if event.is_terminal]
        if len(terminal) < len(events):
            yield Page([e for e in events if not e.is_terminal] if terminal else events)
        # Only now: holding raises ``high``, and a stop must find the page's rest above it.
        for event in terminal:
            if at.outcome is None and (not at.held or event.timestamp < min(at.held)):
                self._close_at, self._sweep_again = self._now + self._config.linger, True
            at.held[event.timestamp] = event
            insort(at.seen, event.timestamp)
        if terminal:
            yield Page(())

    def _trim(self) -> Plan[None]:
        """Raise the floor until ``seen`` is back within ``remembered``."""
        at, remembered = self._at, self._config.remembered
        # The slack keeps a long workflow from paying for one more query at every poll.
        while len(at.seen) > remembered + remembered // 100:
            passing = Span(at.floor, at.seen[-remembered - 1])
            yield from self._check_page(passing)
            at.raise_floor(passing.after)
            self._rechecks.forget_through(at.floor)


def _runs(indexes: list[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each group of ascending indexes that lie close together."""
    first = last = indexes[0]
    for index in indexes[1:]:
        if index - last > _BRIDGE:
            yield first, last
            first = index
        last = index
    yield first, last
