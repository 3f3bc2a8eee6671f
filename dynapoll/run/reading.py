"""Asks a source for its steps, and acts on each. It does no I/O, and is told the time.

Reads are left in ``lanes`` for the loop to send, and pages are put in the ledger. A reply is taken
only while someone is listening, so the position never passes events that nobody could have had.
"""

from collections import deque
from datetime import datetime
from math import inf
from typing import Any, TypeAlias

import attrs

from dynapoll.config.parts import Pace
from dynapoll.errors import SourceError, restated
from dynapoll.run import source as steps
from dynapoll.run.commits import Commits
from dynapoll.run.lanes import Lane, Lanes, Send
from dynapoll.run.ledger import MOST_BYTES, Ledger
from dynapoll.run.life import Life
from dynapoll.run.source import Source, StopReason


@attrs.frozen
class Success:
    """What a read returned, and the time of day at which it did."""

    value: Any
    at: datetime


Reply: TypeAlias = Success | SourceError


class Reading:
    """The reading side of one run. Any thread may add to ``replies``, or call ``finish``."""

    def __init__(
        self, source: Source[Any], ledger: Ledger, life: Life, commits: Commits, pace: Pace
    ) -> None:
        self._source, self._ledger, self._life = source, ledger, life
        self._commits, self._pace = commits, pace
        self.lanes = Lanes(pace)
        self.replies: deque[tuple[Send, Reply]] = deque()
        self.polls = 0
        self.last_success: datetime | None = None
        # Each finish() puts a new object here, which is copied to ``_finish_told`` when the source
        # is told. So while the two differ, there is a call that the source hasn't heard of.
        self.finish_asked: object = None
        # The time from which ``idle_timeout`` counts. None restarts the count at the next step.
        self.idle_since: float | None = None
        self.start_over()

    def start_over(self) -> None:
        """Discards every lane, because the source has just been restored."""
        self.lanes.retire_all()
        # By its first page, the source has checked that the checkpoint is its own.
        self.has_given_a_page = False
        self._finish_told: object = None
        # The lane to ask before any other, and whether it waits for every event to be finished.
        self._turn: Lane | None = None
        self._is_draining = False
        # The ending that the source has asked for, which waits for the unfinished events.
        self._end: steps.End | None = None
        self._is_idle = False

    def finish(self) -> None:
        """Asks for one more complete read of the source, after which the run ends."""
        self.finish_asked = object()

    @property
    def has_success_waiting(self) -> bool:
        return bool(self.replies) and isinstance(self.replies[0][1], Success)

    @property
    def is_held_up(self) -> bool:
        """Whether reading, or a finish, is waiting for the events in hand."""
        return self.finish_asked is not None or self._must_wait()

    @property
    def due(self) -> float:
        """The time of the next step, if no reply or outcome comes first."""
        lane = None if self._must_wait() else self.lanes.soonest()
        return inf if lane is None else lane.due

    def step(self, now: float, *, is_heard: bool) -> bool:
        """Takes the next step, and returns whether there was one to take."""
        lanes, asked = self.lanes, self.finish_asked
        if self._ledger.has_new_events:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = now
        if asked is not self._finish_told and not (self._end and self._end.error):
            self._end = None  # The call came after the source's decision, and is owed a read.
        if self._must_wait():
            return False
        self._is_draining = False
        if self._end is not None:
            self._life.stop(self._end.reason, self._end.error)
            return True
        if not lanes:
            lanes.rouse(self._source.lanes)
        if asked is not self._finish_told:
            self._source.finish(StopReason.FINISHED, now)
            lanes.hurry(through_backoff=self._finish_told is None)
            self._finish_told = asked
        lane, self._turn = self._turn, None
        if lane is not None or ((lane := lanes.soonest()) and lane.due <= now):
            self._follow(lane, self._source.next_step(lane.name, now), now)
        elif self.replies and (is_heard or not self.has_success_waiting):
            self._take_reply(*self.replies.popleft(), now)
        else:
            return False
        return True

    def _must_wait(self) -> bool:
        must_drain = self._is_draining or self._end is not None
        return self._ledger.is_full or (must_drain and self._ledger.unfinished > 0)

    def _take_reply(self, send: Send, reply: Reply, now: float) -> None:
        lane, read = send.lane, send.read
        self.lanes.sent.remove(send)
        if lane not in self.lanes:
            return
        self.lanes.wake_waiting()
        if isinstance(reply, SourceError):
            self._back_off(lane, read.failed(reply), now)
            return
        read.accept(reply.value)
        step = self._source.next_step(lane.name, now)
        if not isinstance(step, steps.Fail):
            lane.failures = 0
            if not read.is_local:
                self.last_success = reply.at
            if read.is_poll and not lane.counted:
                lane.counted = True
                self.polls += 1
        self._follow(lane, step, now)

    def _follow(self, lane: Lane, step: steps.SourceStep[Any], now: float) -> None:
        match step:
            case steps.Read():
                self.lanes.read(lane, step)
            case steps.CaughtUp():
                self._rest(lane, step, now)
            case steps.Wait(until, for_events):
                if for_events:
                    self._ledger.hurry()
                self.lanes.wait(lane, until)
            case steps.Rest(until):
                self.lanes.rest_until(lane, until)
            case steps.Rouse(names):
                self.lanes.rouse(names)
                self._turn = lane
            case steps.Drain():
                self._turn, self._is_draining = lane, True
            case steps.Retire():
                self.lanes.retire(lane)
            case steps.Page():
                self._add(lane, step)
            case steps.Fail(error):
                self._back_off(lane, error, now)
            case steps.Notice(error):
                self._turn = lane
                self._life.errors.append(error)
            case steps.End(reason, cause):
                # If records have been trimmed from a stream, the events in hand may be the only
                # copies left.
                self._end = step
                if not self._ledger.unfinished:
                    self._life.stop(reason, cause)
                if cause is not None:
                    self._life.errors.append(cause)

    def _add(self, lane: Lane, page: steps.Page[Any]) -> None:
        if not page.events:
            self._commits.hurry()
        elif page.is_separate:
            lane.had_events = True
        else:
            self.lanes.note_new_events()
        unfinished = self._ledger.unfinished + len(page.events)
        self._ledger.add(page)
        if self._ledger.unfinished < unfinished:  # Nobody wanted some of them.
            self._commits.note_events()
        if page.events:
            self.idle_since = None
            # Replies take memory too, so there are fewer reads at once if their pages are large.
            self.lanes.most_reads = MOST_BYTES // max(len(page.events) * page.event_size, 1)
        self._turn, self.has_given_a_page = lane, True
        self.lanes.wake_waiting()

    def _rest(self, lane: Lane, step: steps.CaughtUp, now: float) -> None:
        since = now if self.idle_since is None else self.idle_since
        idle_at = since + (self._pace.idle_timeout or inf)
        self.lanes.rest(lane, now, step, latest=idle_at if idle_at > now else inf)
        # Idleness is judged only after a poll that worked, and while no lane is failing, so that an
        # outage isn't mistaken for it.
        if idle_at <= now and not (self._is_idle or self.lanes.any_failing()):
            self._is_idle = True
            self._source.finish(StopReason.IDLE, now)
            self.lanes.hurry(through_backoff=False)

    def _back_off(self, lane: Lane, error: SourceError, now: float) -> None:
        lane.failures += 1
        if error.permanent and self._pace.stop_on_permanent_error:
            error = restated(error, attempt=lane.failures, retry_in=None)
            self._life.stop(StopReason.SOURCE_ERROR, error)
        else:
            wait = self.lanes.back_off(lane, now, error.retry_after)
            error = restated(error, attempt=lane.failures, retry_in=wait)
        self._life.errors.append(error)
