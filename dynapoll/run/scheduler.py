"""Decides what a run does next. It starts no threads, does no I/O, and is told the time.

A *run* is one stretch of polling. Its thread (``run.py``) calls ``next_step``, carries that step
out, and calls again. The scheduler works from these parts:

- The *source* says what to read, and turns replies into *pages* of events. It has one or more
  *lanes*, each an independent sequence of reads.
- The *ledger* holds the events that have been read and aren't finished. It also knows the number of
  *workers*, which is how many events may be handled at once, and the *parked* events, which were
  set aside in the checkpoint after their handlers failed.
- The *checkpoint* saves the position in a *store*, such as a file or a table. If another process
  may hold the checkpoint, this run *stands by*.

The scheduler is not a state machine, but a list of rules in order of priority (``_advance``). The
first rule that applies gives the step, and ``phase`` only records which rule that was:

1. Report an error that is waiting.
2. Close, if there is a reason to end and no worker is in a call.
3. Stand by if the checkpoint isn't ours, pause if its store has failed, load it if we have just
   gained it, and save it if a save is due.
4. Hand out the events that may start, or hold them if nobody is listening.
5. Wait, if the ledger is full.
6. Ask the source for a step, send a read, process a reply, or sleep.

These things are always true:

- The first reason to end wins. Only ``crash`` replaces it, which is for a ``CheckpointError`` or an
  unexpected exception on the run's thread.
- Once there is a reason to end, no event starts and no read is sent.
- With one worker, a page is delivered whole, and saved, before the source is asked anything else.
- Nothing is read or delivered unless the checkpoint is ours and loaded, and its last save worked.
- A reply is processed only while someone is listening, so the position never moves past events that
  nobody could have received.
"""

import enum
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from math import inf
from typing import Any, Generic, TypeAlias

import attrs

from dynapoll.config.parts import Pace
from dynapoll.errors import BackfilledError, CheckpointError, DynapollError, SourceError, restated
from dynapoll.run.checkpoint import RunCheckpoint, Standing
from dynapoll.run.lanes import Lane, Lanes, Send, backoff
from dynapoll.run.ledger import Call, Entry, Failed, Ledger, Outcome, Verdict
from dynapoll.run.source import (
    Backfilled,
    CaughtUp,
    Drain,
    E,
    End,
    Fail,
    Notice,
    Page,
    Read,
    Rest,
    Retire,
    Rouse,
    Source,
    SourceStep,
    StopReason,
    Wait,
)

# The seconds that events may wait for a first listener before a warning is logged. It is long
# enough for a program that starts polling and then subscribes, on a busy machine.
_HOLD_WARNING_AFTER = 3.0
# With several workers, the seconds between saves. A crash may repeat about a second's events.
_SAVE_EVERY = 0.5
# The seconds between saves of a source's progress, which let an operator see it from outside even
# when no events come. The manual promises 15, and each such save costs a write unit.
_PROGRESS_EVERY = 14.0
# If a store fails after working for this many seconds, its backoff starts from the shortest wait.
_FAILURES_FORGOTTEN_AFTER = 300


class Phase(enum.Enum):
    """What the run was last told to do."""

    # No step has been taken yet.
    NEW = enum.auto()
    # Waiting, because another process may hold the checkpoint.
    STANDING_BY = enum.auto()
    # Backing off, because the checkpoint's store failed.
    PAUSED = enum.auto()
    # Resuming from an earlier run or a checkpoint.
    LOADING = enum.auto()
    # Sending reads, or sleeping until a reply comes or a lane is due.
    READING = enum.auto()
    # There is something to deliver, and nobody to deliver it to yet.
    HOLDING = enum.auto()
    # Giving events to handlers or workers, or calling on_backfilled.
    DELIVERING = enum.auto()
    # Waiting for a worker or a retry, with no room or no need to read.
    WAITING = enum.auto()
    # Saving the checkpoint.
    SAVING = enum.auto()
    # Telling the user of an error.
    REPORTING = enum.auto()
    # The last step has been given.
    CLOSED = enum.auto()


class Do(enum.Enum):
    """The steps that carry no data."""

    # Load the checkpoint, and call ``start_over`` if that moved the source.
    LOAD = enum.auto()
    # Handle the events from ``hand_out``, one at a time. Used when there is one worker.
    DELIVER = enum.auto()
    # Give each event from ``hand_out`` to a worker thread. Used when there are several.
    DISPATCH = enum.auto()
    # Save the checkpoint.
    SAVE = enum.auto()
    # Log that events are waiting and nobody is listening.
    WARN_OF_HOLD = enum.auto()
    # Close the run. There are no more steps.
    CLOSE = enum.auto()


@attrs.frozen
class Sleep:
    """A step that sleeps until the time ``until``, or without limit if that is ``None``.

    Whoever calls one of the scheduler's inputs must also wake the run from this sleep.
    """

    until: float | None


@attrs.frozen
class Report:
    """A step that tells the user of an error."""

    error: DynapollError


Step: TypeAlias = Do | Send | Sleep | Report | Backfilled


@attrs.frozen
class ReadResult:
    """What a successful read returned, and the time of day at which it did."""

    value: Any
    at: datetime


@attrs.frozen
class Ending:
    """Why a run ended, with the error that ended it if there was one."""

    reason: StopReason
    error: DynapollError | None = None


class Scheduler(Generic[E]):
    """Chooses each step of one run, from its source, its ledger, its checkpoint and its inputs.

    The *inputs* are the methods from ``stop`` to ``tell``. They only record something for the next
    step to act on, and any thread may call them. Every other method must be called by one thread at
    a time. The module's docstring lists what is always true.
    """

    def __init__(
        self,
        source: Source[E],
        ledger: Ledger,
        pace: Pace,
        has_listeners: Callable[[], bool],
        checkpoint: RunCheckpoint,
    ) -> None:
        """``has_listeners`` returns whether anyone is listening for events at that moment."""
        self.phase = Phase.NEW
        # These become the members of ``Stats`` with the same names. Any thread may read them.
        self.polls = self.events = self.late_events = 0
        self.last_success: datetime | None = None
        self.lanes = Lanes(pace)
        self._source = source
        self._ledger = ledger
        self._pace = pace
        self._has_listeners = has_listeners
        self._checkpoint = checkpoint
        # The checkpoint's errors that are still to be reported, each with whether to pause for it.
        self._store_errors: deque[tuple[DynapollError, bool]] = deque()
        self._store_failures = 0
        self._paused_until = -inf
        # ``_unsaved`` says that a save is needed. ``_has_delivered`` says that an event has been
        # handed out since the checkpoint's store last failed.
        self._unsaved = self._has_delivered = False
        # The earliest time for the next save, and the time at which to record progress next.
        self._save_at = self._progress_at = -inf
        self._saves_progress = checkpoint.saves_progress and source.mark_progress is not None
        # How many events have been given to workers, and not yet settled.
        self.calls_out = 0
        # The outcomes that workers have sent back, which are settled at the next step.
        self._returned: deque[tuple[Entry, Outcome]] = deque()
        # The handlers' errors that are still to be reported.
        self._reports: deque[DynapollError] = deque()
        self._is_abandoned = False
        # Parked events are retried after each load, but only once the source has given a page. By
        # then it has checked that the checkpoint is its own.
        self._retry_asked, self._has_given_a_page = True, False
        # The first handler failure that called for a stop, even if the run had ended already.
        self.failure: DynapollError | None = None
        # The ending that the source asked for, held back until the unfinished events are done.
        self._ends_when_finished: Ending | None = None
        # Holds at most one item. It is a dict because ``setdefault`` is atomic, so the first reason
        # wins without a lock.
        self._ending: dict[None, Ending] = {}
        # Each call of finish() puts a new object in ``_finish_asked``. That object is copied to
        # ``_finish_told`` when the source is told to finish. So while the two differ, there is a
        # call that the source hasn't heard of.
        self._finish_asked: object = None
        self._finish_told: object = None
        # The replies and errors that reader threads have sent back, and that await processing.
        self._outcomes: deque[tuple[Send, ReadResult | SourceError]] = deque()
        # The lane to ask before any other, such as the one that gave the last page.
        self._turn: Lane | None = None
        # Whether that lane is waiting for every event to be finished.
        self._is_draining = False
        # The time from which ``idle_timeout`` counts. None restarts the count when reading resumes.
        self._idle_since: float | None = None
        # Whether the source has been told to finish because of ``idle_timeout``.
        self._is_idle = False
        # When to warn that nobody is listening, or None if no warning is pending.
        self._warn_at: float | None = None

    # The inputs. Each is one atomic write, so any thread may call them, and so may a signal
    # handler.

    def stop(self, reason: StopReason, error: DynapollError | None = None) -> None:
        """Gives the run a reason to end, unless it has one already."""
        self._ending.setdefault(None, Ending(reason, error))

    def crash(self, error: DynapollError) -> None:
        """Ends the run on a failure that trying again can't cure, replacing any earlier reason."""
        self._ending[None] = Ending(StopReason.SOURCE_ERROR, error)

    def finish(self) -> None:
        """Asks for one more complete read of the source, after which the run ends."""
        self._finish_asked = object()

    def abandon(self) -> None:
        """Lets the run close, once it has a reason to end, without waiting for workers' calls."""
        self._is_abandoned = True

    def retry_parked(self) -> None:
        """Asks for one more try of each parked event."""
        self._retry_asked = True

    def call_returned(self, entry: Entry, outcome: Outcome) -> None:
        """Queues the outcome of an event that was given to a worker."""
        self._returned.append((entry, outcome))

    def answer(self, send: Send, outcome: ReadResult | SourceError) -> None:
        """Queues the reply to a read, or the error that it failed with."""
        self._outcomes.append((send, outcome))

    def tell(self, error: DynapollError, *, pause: bool) -> None:
        """Queues an error of the checkpoint. With ``pause``, the run backs off and tries again."""
        self._store_errors.append((error, pause))

    # For whoever carries out LOAD.

    def start_over(self) -> None:
        """Discards every lane and unfinished event, because the source has just been restored."""
        self.lanes.retire_all()
        self._ledger.clear()
        self._retry_asked, self._has_given_a_page = True, False
        self._turn = self._finish_told = self._ends_when_finished = None
        self._unsaved = self._is_idle = self._is_draining = False

    # The outputs, and the methods for whoever delivers events.

    @property
    def ending(self) -> Ending | None:
        """Why the run has ended, or ``None`` if it hasn't. Any thread may read this."""
        return self._ending.get(None)

    def hand_out(self, now: Callable[[], float]) -> Iterator[Entry]:
        """Yields the events that may start, until the run ends or the checkpoint refuses one.

        With one worker, call ``settle`` for each before taking the next. With more, give each to a
        worker, which must answer with ``call_returned``. ``now`` returns the run's time.
        """
        ledger, ending = self._ledger, self._ending
        admit = self._checkpoint.admit if self._checkpoint.is_kept else None
        workers = ledger.workers
        # If the events are slow to handle, stop part of the way through a page to save progress.
        is_timed = self._saves_progress and workers == 1
        while ledger.ready and self.calls_out < workers:
            # The ending is checked again after admit(), which can take long enough for a stop to
            # come.
            if ending or (admit and not admit()) or ending:
                return
            if isinstance(entry := ledger.start(), Verdict):
                self._unsaved = True
                self._reports += self._apply(entry)
                continue
            if not entry.failures:
                self.events += 1
                self.late_events += getattr(entry.event, "late", False)
            if workers > 1:
                self.calls_out += 1
            yield entry
            if is_timed and now() >= self._progress_at:
                return

    def settle(self, entry: Entry, outcome: Outcome, now: float) -> Sequence[DynapollError]:
        """Records the outcome of an event that was handed out, and returns the errors to report."""
        if outcome in (Call.NOT_MADE, Call.MUTED) and not entry.failures:
            self.events -= 1
            self.late_events -= getattr(entry.event, "late", False)
        return self._apply(self._ledger.settle(entry, outcome, now))

    def settle_backfilled(self, call: Backfilled, outcome: Outcome) -> Sequence[DynapollError]:
        """Records the outcome of a call of ``on_backfilled``, and returns the errors to report.

        A failure always ends the run. This call is never retried, skipped or parked.
        """
        if outcome is Call.HANDLED:
            call.done()
        if not isinstance(outcome, Failed):
            return ()
        errors = [BackfilledError(None, cause) for cause in outcome.causes]
        return self._apply(Verdict(errors, errors[0]))

    def _apply(self, verdict: Verdict) -> Sequence[DynapollError]:
        """Ends the run if the ledger's verdict calls for that, and returns the errors to report."""
        if verdict.ends_with is not None:
            self.failure = self.failure or verdict.ends_with
            self.stop(StopReason.RECEIVER_ERROR, verdict.ends_with)
        return verdict.errors

    def next_step(self, now: float) -> Step:
        """Returns the step that the run must carry out next. The first is always ``Do.LOAD``."""
        if self.phase is Phase.NEW:
            # Load even if the run is stopped already, since the next run may carry on from this
            # one.
            self.phase = Phase.LOADING
            return Do.LOAD
        if self.phase is Phase.SAVING and self._ledger.workers > 1:
            # Counted from the end of the save, or a slow store would leave no time for events.
            self._save_at = now + _SAVE_EVERY
        # Only a save that follows an event resets the store's backoff. An empty save proves too
        # little, because the store may fail only when it has an event to record.
        if self.phase is Phase.SAVING and self._has_delivered and not self._store_errors:
            self._store_failures = 0
        self._take_returned_calls(now)
        # Read in this order, so that a receiver that connected before finish() was called is seen.
        finishing, is_listening = self._finish_asked is not None, self._has_listeners()
        # A run waits for its first listener. It ends for lack of one only if it has already
        # delivered something, or has been asked to finish.
        if not is_listening and (finishing or self.events):
            self.stop(StopReason.NO_SUBSCRIBERS)
        while (step := self._advance(now, is_listening)) is None:
            pass
        return step

    def _take_returned_calls(self, now: float) -> None:
        for _ in range(len(self._returned)):
            self.calls_out -= 1
            self._reports += self.settle(*self._returned.popleft(), now)
            self._unsaved, self._idle_since = True, None
            self.lanes.wake_waiting()

    # The rules.

    def _advance(self, now: float, is_listening: bool) -> Step | None:
        """Applies the first rule that fits. Returns its step, or ``None`` to be called again."""
        if self._reports:
            self.phase = Phase.REPORTING
            return Report(self._reports.popleft())
        if self._ending and (self._is_abandoned or not self.calls_out):
            self.phase = Phase.CLOSED
            self._outcomes.clear()
            self._mark_progress(now)
            return Do.CLOSE
        return (
            self._check_checkpoint(now)
            or self._deliver(now, is_listening)
            or self._read(now, is_listening)
        )

    def _check_checkpoint(self, now: float) -> Step | None:
        """Returns the step that the checkpoint needs, or ``None`` if the next rule applies."""
        if self._store_errors:
            return self._report_on_store(*self._store_errors.popleft(), now)
        if (standing := self._checkpoint.standing) is Standing.STANDING_BY:
            return self._leave_reading(Phase.STANDING_BY, Sleep(None))
        if now < self._paused_until:
            return self._leave_reading(Phase.PAUSED, Sleep(self._paused_until))
        if standing is Standing.TO_LOAD and self.calls_out:
            # Let the workers' calls return before loading. Otherwise an event that is read again
            # could be handled while its own earlier call is still running.
            return self._leave_reading(Phase.WAITING, Sleep(None))
        if standing is Standing.TO_LOAD:
            return self._leave_reading(Phase.LOADING, Do.LOAD)
        if now >= self._progress_at:
            self._mark_progress(now)
            self._unsaved |= self._saves_progress
        if self._unsaved and now >= self._save_at:
            self.phase, self._unsaved = Phase.SAVING, False
            return Do.SAVE
        return None

    def _mark_progress(self, now: float) -> None:
        self._progress_at = now + _PROGRESS_EVERY
        if self._source.mark_progress is not None:
            self._source.mark_progress()

    def _deliver(self, now: float, is_listening: bool) -> Step | None:
        """Returns a step that delivers events or waits, or ``None`` if reading may go on."""
        ledger = self._ledger
        ledger.let_time_pass(now)
        if self._ending:
            return self._leave_reading(Phase.WAITING, self._sleep())
        if self._retry_asked and self._has_given_a_page:
            self._retry_asked = False
            ledger.retry_parked()
        if not is_listening and (
            ledger.ready or (self._outcomes and isinstance(self._outcomes[0][1], ReadResult))
        ):
            return self._hold(now)
        if ledger.ready and self.calls_out < ledger.workers:
            self._has_delivered = True
            self._unsaved |= ledger.workers == 1
            step = Do.DELIVER if ledger.workers == 1 else Do.DISPATCH
            return self._leave_reading(Phase.DELIVERING, step)
        has_failed = self._ends_when_finished and self._ends_when_finished.error
        if self._finish_asked is not self._finish_told and not has_failed:
            # finish() was called after the source decided to end, and must get a read of its own.
            self._ends_when_finished = None
        must_drain = self._is_draining or self._ends_when_finished
        if ledger.is_full or (must_drain and ledger.unfinished):
            return self._leave_reading(Phase.WAITING, self._sleep())
        self._is_draining = False
        if self._has_given_a_page and not ledger.lot.stored and (call := self._source.owed_call):
            return self._work_towards(call)
        return None

    def _work_towards(self, call: Backfilled) -> Step | None:
        """Returns the pending call of ``on_backfilled``, or a wait for the events before it.

        Reading pauses until no event is unfinished, or a busy table could put the call off for
        ever. But if an event is waiting for a retry, this returns ``None`` and reading goes on.
        """
        if not self._ledger.unfinished:
            self._unsaved, self._save_at = True, -inf
            return self._leave_reading(Phase.DELIVERING, call)
        if self._ledger.next_retry == inf:
            return self._leave_reading(Phase.WAITING, self._sleep())
        return None

    def _sleep(self, until: float = inf) -> Sleep:
        """Returns a sleep that lasts to ``until``, or to a retry or a save that is due earlier."""
        until = min(until, self._ledger.next_retry, self._save_at if self._unsaved else inf)
        if self._saves_progress:
            until = min(until, self._progress_at)
        return Sleep(None if until == inf else until)

    def _leave_reading(self, phase: Phase, step: Step) -> Step:
        """Enters a phase that doesn't count towards ``idle_timeout``, and returns ``step``."""
        self.phase, self._idle_since = phase, None
        return step

    def _report_on_store(self, error: DynapollError, pause: bool, now: float) -> Report:
        """Returns the report of a checkpoint's error, ending or pausing the run if need be."""
        if isinstance(error, CheckpointError):
            self.crash(error)
        elif pause and isinstance(error, SourceError):
            if now > self._paused_until + _FAILURES_FORGOTTEN_AFTER:
                self._store_failures = 0
            self._store_failures += 1
            wait = backoff(self._pace, self._store_failures)
            self._paused_until, self._unsaved, self._has_delivered = now + wait, True, False
            self._save_at = -inf
            error = restated(error, attempt=self._store_failures, retry_in=wait)
        self.phase = Phase.REPORTING
        return Report(error)

    def _read(self, now: float, is_listening: bool) -> Step | None:
        """Does the next piece of reading. Returns ``None`` if that left no step to carry out."""
        if self._ends_when_finished is not None:
            self.stop(self._ends_when_finished.reason, self._ends_when_finished.error)
            return None
        self.phase = Phase.READING
        if self._idle_since is None or self._ledger.unfinished:
            self._idle_since = now
        lanes = self.lanes
        if not lanes:
            lanes.rouse(self._source.lanes)
        if (asked := self._finish_asked) is not self._finish_told:
            self._source.finish(StopReason.FINISHED, now)
            lanes.hurry(through_backoff=self._finish_told is None)
            self._finish_told = asked
        turn, self._turn = self._turn, None
        if turn is not None and turn in lanes:
            return self._ask(turn, now)
        if (lane := lanes.soonest()) is not None and lane.due <= now:
            return self._ask(lane, now)
        if (send := lanes.next_send()) is not None:
            return send
        if not self._outcomes:
            return self._sleep(inf if lane is None else lane.due)
        if not is_listening and isinstance(self._outcomes[0][1], ReadResult):
            # The reply came after ``_deliver`` looked. On the next pass, that rule holds it.
            return None
        return self._take_outcome(*self._outcomes.popleft(), now)

    def _take_outcome(
        self, send: Send, outcome: ReadResult | SourceError, now: float
    ) -> Step | None:
        """Gives a read's reply or error to the source, unless its lane has been discarded."""
        lane, read = send.lane, send.read
        self.lanes.sent.remove(send)
        if lane not in self.lanes:
            return None
        self.lanes.wake_waiting()
        if isinstance(outcome, SourceError):
            return self._back_off(lane, read.failed(outcome), now)
        read.accept(outcome.value)
        step = self._source.next_step(lane.name, now)
        if not isinstance(step, Fail):
            lane.failures = 0
            if not read.is_local:
                self.last_success = outcome.at
            if read.is_poll and not lane.counted:
                lane.counted = True
                self.polls += 1
        return self._follow(lane, step, now)

    def _ask(self, lane: Lane, now: float) -> Step | None:
        return self._follow(lane, self._source.next_step(lane.name, now), now)

    def _follow(self, lane: Lane, step: SourceStep[E], now: float) -> Step | None:
        """Acts on a step from the source. Returns a step for the run only to report an error."""
        match step:
            case Read():
                self.lanes.read(lane, step)
            case CaughtUp():
                self._rest(lane, step, now)
            case Wait(until):
                self.lanes.wait(lane, until)
            case Rest(time):
                self.lanes.rest_until(lane, time)
            case Rouse(names):
                self.lanes.rouse(names)
                self._turn = lane
            case Drain():
                self._turn, self._is_draining = lane, True
            case Retire():
                self.lanes.retire(lane)
            case Page(events):
                if events and step.is_separate:
                    lane.had_events = True
                elif events:
                    self.lanes.note_new_events()
                self._ledger.add(step)
                self._has_given_a_page = True
                self._turn = lane
                self.lanes.wake_waiting()
                if not events:
                    self._unsaved, self._save_at = True, -inf
            case Fail(error):
                return self._back_off(lane, error, now)
            case Notice(error):
                self.phase, self._turn = Phase.REPORTING, lane
                return Report(error)
            case End(reason, cause):
                # Finish the events that were read first. If the run is ending because records have
                # been trimmed from a stream, these events may be the only copies left.
                if self._ledger.unfinished:
                    self._ends_when_finished = Ending(reason, cause)
                else:
                    self.stop(reason, cause)
                if cause is not None:
                    self.phase = Phase.REPORTING
                    return Report(cause)
        return None

    def _rest(self, lane: Lane, step: CaughtUp, now: float) -> None:
        """Schedules a caught-up lane's next poll, and starts to finish if the run is idle."""
        assert self._idle_since is not None
        idle_at = self._idle_since + (self._pace.idle_timeout or inf)
        self.lanes.rest(lane, now, step, latest=idle_at if idle_at > now else inf)
        # Idleness is judged only after a poll that worked, and while no lane is failing, so that an
        # outage isn't mistaken for it.
        if idle_at <= now and not (self._is_idle or self.lanes.any_failing()):
            self._is_idle = True
            self._source.finish(StopReason.IDLE, now)
            self.lanes.hurry(through_backoff=False)

    def _back_off(self, lane: Lane, error: SourceError, now: float) -> Report:
        """Returns the report of a failed read, after scheduling a retry or ending the run."""
        lane.failures += 1
        if error.permanent and self._pace.stop_on_permanent_error:
            error = restated(error, attempt=lane.failures, retry_in=None)
            self.stop(StopReason.SOURCE_ERROR, error)
        else:
            wait = self.lanes.back_off(lane, now, error.retry_after)
            error = restated(error, attempt=lane.failures, retry_in=wait)
        self.phase = Phase.REPORTING
        return Report(error)

    def _hold(self, now: float) -> Step:
        """Returns a sleep while events wait for a listener or, once for each wait, a warning."""
        if self.phase is not Phase.HOLDING:
            self._warn_at = now + _HOLD_WARNING_AFTER
        if self._warn_at is not None and now >= self._warn_at:
            self._warn_at = None
            return Do.WARN_OF_HOLD
        return self._leave_reading(Phase.HOLDING, self._sleep(self._warn_at or inf))
