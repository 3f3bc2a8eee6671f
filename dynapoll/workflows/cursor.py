"""Decides which queries to make for one workflow, so that each event is delivered exactly once.

Writers don't always store events in the order of their sort keys. An event is *late* if it is
stored after one with a higher key has been read, and asking only for higher keys would lose it. So
the cursor also reads earlier keys again, and fetches any item whose key it hasn't seen. It does no
I/O and has no threads or clock: it yields queries, and is given their replies and the time.
``docs/delivery.md`` describes the same algorithm for users.

The work is split between two lanes, each written as a plan (``run/plans.py``).

- The *poll* lane reads the items above the highest key seen so far.
- The *look-back* lane reads only keys, at or below that one. Each range that it reads is a *check*.
  A *re-check* covers what a poll read a little earlier (``rechecks.py``). A *sweep* covers all the
  remembered keys. A *spot check* covers a place where re-checks would be slow to find a late event
  (``spot_checks.py``).

The *floor* is the key at or below which the cursor no longer looks. It starts at ``since``, and
rises as old keys are forgotten. A terminal event is *held*, which means read but not yet delivered,
until a *closing sweep* has found every event that was stored before it. Whichever lane learns that
the run is ending makes that sweep, and the other lane stops.

These things are always true:

- ``seen`` is sorted and lies above the floor. It has every key there that has been given in a page,
  is held, or was found to be older than ``since``.
- The position to save leaves out the keys of unfinished events, and the floor never passes one. So
  a stop at any step loses nothing.
- No check reads at or below the floor. When keys are forgotten, the floor rises past them only
  right after their range has been read once more. If the keys have been seen not to grow with
  time (``disorder.py``), the run ends instead.
- A read is eventually consistent only if its purpose is to find a late event sooner. Every read
  that a promise rests on is strongly consistent.
- Terminal events are held until a whole sweep has been delivered that began after the deciding one
  was read. They are delivered last and in key order, so the very last event is the one that
  decides (``outcome.py``).
"""

import copy
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse, takewhile
from operator import lt
from typing import Any

import attrs

from dynapoll.config import Config
from dynapoll.errors import SourceError
from dynapoll.events import DynamoDbEvent
from dynapoll.run.plans import Plan, PlanLane
from dynapoll.run.source import CaughtUp, Drain, End, Fail, Page, StopReason, Wait
from dynapoll.workflows.disorder import count_strays, refusal
from dynapoll.workflows.outcome import COMPLETED, decides, outcome_of
from dynapoll.workflows.position import WorkflowPosition
from dynapoll.workflows.queries import LAST_KEY, Query, QueryReply
from dynapoll.workflows.rechecks import KeyRange, Rechecks
from dynapoll.workflows.spot_checks import SpotChecks
from dynapoll.workflows.start import PendingStart, StartFloor

POLL, LOOK_BACK = "poll", "look-back"

# Late events that are at most this many items apart are fetched in one query. One read unit covers
# about ten items, so reading those in between is no dearer than a second query.
_MAX_FETCH_GAP = 8
# The most seconds that the poll waits for the look-back, whose request may be hanging.
_MAX_WAIT_FOR_LOOK_BACK = 2.0
# After this many closing sweeps, a newer ending asks for no more. Otherwise a writer that keeps
# writing endings would keep the run from ever ending.
_MAX_CLOSING_SWEEPS = 10
# Polls that fail for this many seconds are an outage, after which writers' retries land late.
_OUTAGE = 5.0


class Cursor:
    """The state of one run over one workflow, and the two plans that advance it.

    The caller asks ``next_step`` what a lane should do, and gives each query's reply or failure to
    ``lanes[lane]``. Only one thread uses a cursor at a time, and the plans take turns only at a
    ``yield``, so there is no lock. The cursor changes ``position`` in place.
    """

    def __init__(
        self,
        config: Config,
        position: WorkflowPosition | None = None,
        pending_start: PendingStart | None = None,
    ) -> None:
        # The caller's ``since`` or ``last``, until the workflow's keys have turned it into a floor.
        self.pending_start = pending_start
        self.lanes = {POLL: PlanLane(self._poll()), LOOK_BACK: PlanLane(self._look_back())}
        self._config = config
        self._position = position or WorkflowPosition()
        # The keys in ``seen`` whose events aren't finished, in the order in which they will be.
        self._unfinished: deque[Any] = deque()
        self._rechecks = Rechecks(config.recheck_after)
        # The previous run's unfinished re-checks, kept here until ``_resume`` schedules them.
        self._inherited_rechecks = self._position.awaiting_recheck
        # Only a poll that worked sets this, so that no look-back starts during an outage.
        self._look_back_is_due = False
        # True once the look-back has read the first page of this run's first sweep.
        self._has_looked_back = False
        self._spot_checks = SpotChecks(config)
        # The ranges that the look-back is reading. It reads one page of each in turn, so that a
        # long sweep doesn't delay a re-check.
        self._checks: list[KeyRange] = []
        # The latest check of each of three kinds, to recognise it among ``_checks``.
        self._sweep: KeyRange | None = None
        self._peek_range: KeyRange | None = None
        self._spot_check: KeyRange | None = None
        # When the next periodic sweep is due. It is None during a sweep, or if sweeps are off.
        self._sweep_at: float | None = None
        self._finish_reason: StopReason | None = None
        # When the closing sweep may begin. It is None until the run is known to be ending.
        self._close_at: float | None = None
        self._closing_lane: str | None = None
        # True if something has happened that the closing sweep under way began too early to cover.
        self._sweep_again = False
        self._closing_sweeps = 0
        self._start_floor: StartFloor | None = None
        # When the poll was last working, or only throttled, which a sweep would make worse.
        self._reachable_at = self._now = 0.0

    @property
    def has_position(self) -> bool:
        return self._position.highest is not None

    @property
    def position(self) -> WorkflowPosition:
        """Returns what has been delivered so far. It is safe to save between any two events."""
        position = self._position
        if unfinished := list(self._unfinished):
            seen = position.seen[: -len(unfinished)]
            if position.seen[len(seen) :] != unfinished:  # In a backlog they are the last keys.
                seen = list(filterfalse(set(unfinished).__contains__, position.seen))
            position = attrs.evolve(position, seen=seen)
        key_range = self._rechecks.awaiting_recheck() or self._inherited_rechecks
        # A page's re-check is scheduled before its events are delivered. So in the middle of a
        # page, the range has to be cut back to what has been delivered.
        position.awaiting_recheck = (
            None
            if key_range is None or position.highest is None
            else KeyRange(key_range.after, min(key_range.through, position.highest))
        )
        return position

    def next_step(self, lane: str, now: float) -> Any:
        """Returns a lane's next step: a ``Query`` to send, or a step such as ``Page``.

        The same query is returned until it has been answered, with a lower limit if the lane has
        been throttled. Once one lane is ending the run, the other is only told to wait.
        """
        if self._closing_lane not in {None, lane}:
            return Wait()
        self._now = now
        if not self.lanes[POLL].failing or self.lanes[POLL].limit:
            self._reachable_at = now
        elif now - self._reachable_at >= _OUTAGE and self._sweep_at is not None:
            self._sweep_at = now
        step = self.lanes[lane].next_step()
        if self._close_at is not None:
            self._closing_lane = lane
        if isinstance(step, Query) and (limit := self.lanes[lane].limit):
            return attrs.evolve(step, limit=min(limit, step.limit or limit))
        return step

    def _delivered_held(self, event: DynamoDbEvent) -> None:
        position, key = self._position, event.timestamp
        del position.held[key]
        if not position.held and decides(key, position.decided_by):
            # The settings may have changed since an earlier run held this event.
            position.outcome = StopReason(outcome_of(event, self._config) or COMPLETED)
            position.decided_by = key

    def finish(self, reason: StopReason, now: float) -> None:
        """Asks for a closing sweep that begins after this call, and then an end with ``reason``.

        If a terminal event is delivered, its outcome is the reason instead.
        """
        self._finish_reason = self._finish_reason or reason
        self._sweep_again = True
        if self._close_at is None:
            self._close_at, self._closing_lane = now + self._config.linger, POLL

    # The plans of the two lanes, and the ending that they share.

    def _poll(self) -> Plan[None]:
        self._resume()
        while self.pending_start is not None and self._close_at is None:
            # Only a stored key shows what ``since`` means in this table. While the workflow is
            # empty, asking for its last key takes the place of the poll.
            yield from self._read_last_key()
            if self.pending_start is not None and self._close_at is None:
                yield CaughtUp()
        more, resumed = None, bool(self._position.seen)
        if resumed:
            self._spot_checks.polled(self._position.highest, None, self._now)
        while self._close_at is None:
            if (yield from self._peek_finds_nothing_new()):
                reply = QueryReply(())
            else:
                reply = yield Query(self._continue_after(more))
            more = reply.more
            if reply.keys:
                self._spot_checks.polled(reply.keys[-1], reply.date, self._now)
            self._schedule_look_back()
            if reply.keys and resumed and not self._has_looked_back:
                # Late events that were stored between two runs are delivered before new ones.
                yield from self._wait_for_look_back(lambda: not self._has_looked_back)
                if self._close_at is not None:
                    break
            yield from self._deliver_new(reply)
            del reply  # Free the page, which can take megabytes, before waiting or reading on.
            if more is not None:
                # Let the floor catch up, or a long backlog would fill the memory with keys.
                yield from self._wait_for_look_back(self._remembers_too_much)
            elif self._close_at is None:
                yield CaughtUp(self._next_look_back())
        yield from self._close()

    def _look_back(self) -> Plan[None]:
        while self._close_at is None:
            if self._look_back_is_due and not self.lanes[POLL].failing:
                self._look_back_is_due = False
                self._checks += self._rechecks.take_due(self._now)
                if self._sweep_at is not None and self._sweep_at <= self._now:
                    self._start_sweep()
            elif not (self._has_looked_back and (self._checks or self._remembers_too_much())):
                yield Wait()
                continue
            for check in self._checks.copy():
                if (yield from self._check_page(check)):
                    self._check_finished(check)
                yield from self._forget_old_keys()
            self._has_looked_back = True
            yield from self._forget_old_keys()
            if not self._checks:
                self._rechecks.forget_checked()
        yield from self._close()

    def _close(self) -> Plan[None]:
        """Waits for ``linger``, makes the closing sweep, delivers the held events, and ends.

        The sweep is repeated if it finds a new deciding event, or ``finish`` is called during it.
        """
        position = self._position
        self._sweep_again = True
        while self._sweep_again:
            while self._close_at is not None and self._now < self._close_at:
                yield Wait(self._close_at)
            self._sweep_again = False
            self._closing_sweeps += 1
            # The sweep's last key is fixed first. Otherwise a writer that is faster than the
            # receivers would keep the run from ever ending.
            if (top := (yield from self._read_last_key())) is not None:
                yield from self._sweep_through(top)
        if position.held:
            # Receivers get copies. If one changes an event and then fails, the event is still held,
            # and the checkpoint must save it as it was read.
            copies = [copy.deepcopy(position.held[key]) for key in sorted(position.held)]
            yield Page(copies, self._delivered_held)
            if position.held:
                yield Drain()
        reason = position.outcome or self._finish_reason
        assert reason is not None
        yield End(reason)

    # The steps that those plans are made of.

    def _resume(self) -> None:
        """Takes up what an earlier run left unfinished, and queues this run's first sweep."""
        position = self._position
        if position.outcome is not None:
            self._close_at = self._now
        elif position.held:
            self._close_at = self._now + self._config.linger
        awaiting_recheck, self._inherited_rechecks = self._inherited_rechecks, None
        if awaiting_recheck is not None:
            self._rechecks.add(awaiting_recheck.after, awaiting_recheck.through, self._now)
        self._start_sweep()

    def _peek_finds_nothing_new(self) -> Plan[bool]:
        """Makes a peek if one is due, and returns True if that makes this poll unnecessary.

        A peek asks for keys only, and starts one key earlier than a poll would. If it shows a late
        key, its range is queued for the look-back, which fetches the item.
        """
        key_range = self._spot_checks.due_peek(self._position, self._now)
        if key_range is None or not self._has_looked_back:
            return False
        reply: QueryReply = yield Query(key_range.after, keys_only=True)
        if reply.keys:
            self._spot_checks.polled(key_range.through, reply.date, self._now)
        self._spot_checks.peek_finished(reply.units, self._now)
        is_missing = not all(
            self._position.knows(key) for key in reply.keys if key <= key_range.through
        )
        # Only one peek's range is queued at a time, or they would pile up while look-backs fail.
        if is_missing and self._peek_range not in self._checks:
            self._peek_range = key_range
            self._checks.append(key_range)
        return reply.more is None and all(key <= key_range.through for key in reply.keys)

    def _schedule_look_back(self) -> None:
        if spot_check := self._spot_checks.take_due_spot_check(self._position, self._now):
            self._checks.append(spot_check)
            self._spot_check = spot_check
        due = self._next_look_back()
        self._look_back_is_due = not self._has_looked_back or (due is not None and due <= self._now)

    def _check_finished(self, check: KeyRange) -> None:
        self._checks.remove(check)
        if check is self._sweep and self._config.sweep_every is not None:
            self._sweep_at = self._now + self._config.sweep_every
        elif check is self._spot_check:
            self._spot_checks.spot_check_finished(check.units, self._now)

    def _next_look_back(self) -> float | None:
        dues = (self._rechecks.next_due(), self._sweep_at)
        return min((due for due in dues if due is not None), default=None)

    def _start_sweep(self) -> None:
        """A run's first sweep is strongly consistent, since resuming depends on it."""
        self._sweep_at = None
        # The sweep stops at the highest key seen, because the poll reads everything above that.
        self._sweep = KeyRange(
            self._position.floor, self._position.highest, may_be_stale=self._has_looked_back
        )
        self._checks.append(self._sweep)

    def _wait_for_look_back(self, needed: Callable[[], bool]) -> Plan[None]:
        """Pauses the poll while ``needed()``, unless the look-back is failing or slow."""
        until = self._now + _MAX_WAIT_FOR_LOOK_BACK
        while needed() and self._now < until:
            if self.lanes[LOOK_BACK].failing or self._close_at is not None:
                return
            yield Wait(until)

    def _read_last_key(self) -> Plan[Any]:
        """Returns the workflow's highest stored key, or ``None`` if the workflow is empty.

        A pending start is turned into the floor here, since that needs a key as an example. If
        ``since`` doesn't suit the keys, the read counts as failed and is tried again.
        """
        while True:
            if (start := self.pending_start) is not None and start.last is not None:
                return (yield from self._start_at_last(start.last))
            reply: QueryReply = yield LAST_KEY
            top = reply.keys[0] if reply.keys else reply.more
            if top is None or start is None:
                return top
            try:
                self._start_floor = start.floor(top)
            except SourceError as error:
                start.refused = True
                yield Fail(error)
            else:
                self._position.raise_floor(self._start_floor.key)
                self.pending_start = None
                return top

    def _start_at_last(self, count: int) -> Plan[Any]:
        """Sets the floor just below the last ``count`` events, and returns the highest key."""
        top = more = None
        left = count + 1
        while left > 0:
            query = attrs.evolve(LAST_KEY, through=more, limit=min(left, 2**31 - 1))
            reply: QueryReply = yield query
            if reply.keys:
                top = reply.keys[0] if top is None else top
                if (left := left - len(reply.keys)) <= 0:
                    self._position.raise_floor(reply.keys[-1])
            if (more := reply.more) is None:
                break
        self.pending_start = None
        return top

    def _sweep_through(self, top: Any) -> Plan[None]:
        """Makes one closing sweep: of keys up to the highest seen, then of items up to ``top``."""
        sweep = KeyRange(self._position.floor, self._position.highest)
        while not (yield from self._check_page(sweep)):
            yield from self._forget_old_keys()
        yield from self._forget_old_keys()
        more = None
        while (after := self._continue_after(more)) is None or after < top:
            reply: QueryReply = yield Query(after, top)
            more = top if reply.more is None else reply.more
            yield from self._deliver_new(reply)
            del reply  # Free the page, which can take megabytes, before reading another.
            yield from self._forget_old_keys()

    def _continue_after(self, more: Any) -> Any:
        """Returns the higher of the highest key seen and ``more``, where the last page ended."""
        highest = self._position.highest
        return highest if more is None else more if highest is None else max(highest, more)

    def _deliver_new(self, reply: QueryReply) -> Plan[None]:
        before = self._position.highest
        if reply.keys and (before is None or reply.keys[-1] > before):
            self._rechecks.add(before, reply.keys[-1], self._now)
        yield from self._deliver(reply)

    def _check_page(self, key_range: KeyRange) -> Plan[bool]:
        """Reads one page of a range's keys, and delivers the events that haven't been seen.

        It moves the start of ``key_range`` past that page, and returns True if nothing is left.
        """
        floor = self._position.floor
        if floor is not None and (key_range.after is None or key_range.after < floor):
            key_range.after = floor
        if key_range.through is None or (
            key_range.after is not None and key_range.after >= key_range.through
        ):
            return True
        reply: QueryReply = yield Query(
            key_range.after, key_range.through, keys_only=True, may_be_stale=key_range.may_be_stale
        )
        key_range.units += reply.units
        if missing := self._missing_indexes(reply.keys):
            found = [reply.keys[index] for index in missing]
            self._position.strays += count_strays(found, self._position.seen, self._config)
            for first, last in _nearby_groups(missing):
                after = reply.keys[first - 1] if first else key_range.after
                yield from self._fetch_late(after, reply.keys[last])
            above = bisect_right(self._position.seen, found[-1])
            next_seen = self._position.seen[above] if above < len(self._position.seen) else None
            self._spot_checks.found_late(found[0], self._now)
            self._rechecks.found(found, next_seen, self._now)
        key_range.after = key_range.through if reply.more is None else reply.more
        return bool(key_range.after >= key_range.through)

    def _missing_indexes(self, keys: Sequence[Any]) -> list[int]:
        start = bisect_left(self._position.seen, keys[0]) if keys else 0
        if keys == self._position.seen[start : start + len(keys)]:
            return []
        return [index for index, key in enumerate(keys) if not self._position.knows(key)]

    def _fetch_late(self, after: Any, through: Any) -> Plan[None]:
        while True:
            reply: QueryReply = yield Query(after, through, late=True)
            yield from self._deliver(reply)
            if (after := reply.more) is None or after >= through:
                return

    def _deliver(self, reply: QueryReply) -> Plan[None]:
        """Delivers a reply's unseen events in key order, except terminal ones, which it holds."""
        position, keys, events = self._position, reply.keys, reply.events
        if not keys:
            return
        if self._start_floor is not None:
            # Keys just above the floor can be older than a ``since`` time. Count those as seen.
            for key in takewhile(self._start_floor.is_borderline, keys):
                if self._start_floor.excludes(key) and not position.knows(key):
                    insort(position.seen, key)
        # Only a page that overlaps the seen keys, or is out of order, needs each key checked.
        overlaps = position.highest is not None and keys[0] <= position.highest
        follows_on = not overlaps and all(map(lt, keys, keys[1:]))
        if not follows_on:
            unique = {e.timestamp: e for e in events if not position.knows(e.timestamp)}
            events = [unique[key] for key in sorted(unique)]
        terminal = [event for event in events if event.is_terminal]
        if follows_on and not terminal:  # Nearly every page of a backlog takes this quicker way.
            position.seen += keys
        else:
            events = [event for event in events if not event.is_terminal]
            for key in (keys := [event.timestamp for event in events]):
                insort(position.seen, key)
        if events:
            self._unfinished += keys
            yield Page(events, self._unfinished.remove, keys, event_size=reply.event_size)
        if terminal and self._unfinished:
            yield Drain()
        # Terminal events are held only after the others are delivered. Holding one can raise the
        # highest key seen, and after a stop the poll reads only above that key.
        for event in terminal:
            deciding_key = max(position.held, default=position.decided_by)
            may_sweep_again = self._closing_sweeps < _MAX_CLOSING_SWEEPS
            if may_sweep_again and decides(event.timestamp, deciding_key):
                self._close_at, self._sweep_again = self._now + self._config.linger, True
            position.held[event.timestamp] = event
            insort(position.seen, event.timestamp)
        if terminal:
            yield Page(())  # An empty page makes the run save the held events.

    def _remembers_too_much(self) -> bool:
        # Raising the floor costs a query. With 1% of slack, keys are forgotten in batches, and a
        # long workflow doesn't pay for that query at every poll.
        return len(self._position.seen) > self._config.remembered * 101 // 100

    def _forget_old_keys(self) -> Plan[None]:
        """Raises the floor until the number of seen keys is back within the setting ``remembered``.

        Each page of keys is checked once more first, since a late event below the floor is lost.
        """
        position = self._position
        is_full = len(position.seen) >= self._config.remembered
        if is_full and position.floor is not None and position.outcome is None:
            # The floor rose before the keys showed what they are like, so events are being lost.
            yield from self._end_if_unordered()
        while self._remembers_too_much():
            batch = KeyRange(position.floor, position.seen[-self._config.remembered - 1])
            yield from self._check_page(batch)
            yield from self._end_if_unordered()
            if self._unfinished and min(self._unfinished) <= batch.after:
                yield Drain()
            position.raise_floor(batch.after)
            self._rechecks.forget_through(position.floor)

    def _end_if_unordered(self) -> Plan[None]:
        while error := refusal(self._position, self._config):
            yield End(StopReason.SOURCE_ERROR, error)


def _nearby_groups(indexes: list[int]) -> Iterator[tuple[int, int]]:
    """Yields the first and last of each group of ascending indexes that lie close together."""
    first = last = indexes[0]
    for index in indexes[1:]:
        if index - last > _MAX_FETCH_GAP:
            yield first, last
            first = index
        last = index
    yield first, last
