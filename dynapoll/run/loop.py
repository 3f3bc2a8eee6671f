"""The loop of a run, which its consumer's thread turns: ``open``, ``turn`` until False, ``close``.

Each turn does the one thing that the run's state calls for (see ``life.py``). While it is running,
a reply becomes a page in the ledger, the ledger's events go to the sink, each finished event is
acknowledged to the source, and then the sink commits the position.

The turning thread is the only one that changes the source and the ledger, so they need no lock. It
makes no request to the source, and sleeps only on the waker. Readers and workers queue their
results and wake it. So a stop only has to record its reason and wake the loop, which is safe from
any thread or signal handler. It waits for nothing but the user's code and the checkpoint's store.
"""

import atexit
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, Generic

from dynapoll._util.fork import in_child
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable
from dynapoll.checkpoints.checkpoint import Checkpoint, Standing
from dynapoll.checkpoints.keeper import Keeper
from dynapoll.checkpoints.store import Store
from dynapoll.config import Config
from dynapoll.config.parts import Pace
from dynapoll.errors import CheckpointError, DynapollError, SourceError, restated
from dynapoll.run.calls import Calls
from dynapoll.run.clock import Clock
from dynapoll.run.commits import PROGRESS_EVERY, Commits
from dynapoll.run.lanes import Send
from dynapoll.run.ledger import Ledger
from dynapoll.run.life import Ending, Life, State
from dynapoll.run.narration import Narrator, log_error
from dynapoll.run.pool import Pool
from dynapoll.run.readers import Readers, unexpected
from dynapoll.run.reading import Reading, Reply
from dynapoll.run.sink import HANDLED, Batch, Call, Failed, Outcome, Sink
from dynapoll.run.source import Backfilled, E, Source, StopReason
from dynapoll.run.state import RunState
from dynapoll.run.stats import Stats
from dynapoll.run.sync import Latch, Waker

# A sink that reads ahead lets the loop read on, and check its other sinks, this often in seconds.
_SLICE = 0.05
# The runs that have begun and not yet closed.
open_runs: set["Run[Any]"] = set()


class Run(Generic[E]):
    """One stretch of polling. Making one does no I/O. Give it a sink with ``attach``.

    ``report`` is given each error, and ``note`` each log line that a terminal should show too.
    """

    def __init__(
        self,
        source: Source[E],
        config: Config,
        store: Store | None = None,
        clock: Clock | None = None,
        calls: Calls | None = None,
    ) -> None:
        self.name = printable(source.name, 80)
        self.source, self.config, self.calls = source, config, calls or Calls()
        self.report: Callable[[DynapollError], None] = log_error
        self.note: Callable[[str], None] = lambda text: None
        self.life, self.waker, self.closed = Life(), Waker(), Latch()
        self.state = RunState(source)
        self.lot = self.state.lot
        self.checkpoint: Checkpoint | None = None
        if store is not None:
            keeper = Keeper(store, config.lease, self.waker.wake, self._lease_failed)
            self.checkpoint = Checkpoint(store, self.state, keeper)
        self.clock = clock or Clock()
        # The real time after which no event starts.
        self.deadline = inf
        self.is_open = self.has_made_last_save = False
        # Whether a stop must wait for the user's code or the store.
        self._is_occupied = True
        self._commits = Commits(Pace.of(config))
        self._narrator = Narrator(self.name, source, self.state, lambda text: self.note(text))
        self._readers = Readers(Pool(f"dynapoll-{self.name}-reader", self.waker), self._answer)
        self._outcomes: deque[tuple[Batch, Outcome]] = deque()
        self._errors_reported = 0
        self._progress_due, self._must_retry_parked = -inf, False
        # Whether someone has subscribed or left since the ledger last heard who listens.
        self.has_new_listeners = False

    def attach(self, sink: Sink) -> None:
        self.sink = sink
        self.ledger = Ledger(self.state, self.life, sink.width, self.clock.now)
        pace = Pace.of(self.config)
        self._reading = Reading(self.source, self.ledger, self.life, self._commits, pace)

    # The consumer's thread calls these.

    def open(self) -> None:
        """Loads the checkpoint, unless another process holds it. Raises ``CheckpointError``."""
        if self.checkpoint:
            try:
                self.checkpoint.keeper.start()
                with self._using_store():
                    self.checkpoint.load()
            except BaseException:
                self.checkpoint.keeper.close()
                raise
        self.is_open = True

    def stand_by(self) -> None:
        """Shows the run as standing by until it first turns, while its host waits for a lock."""
        self._narrator.tell_of(State.STANDING_BY, self.clock.now())

    def begin(self, thread: threading.Thread) -> None:
        """Notes which thread will turn the loop. It must close the run."""
        self.waker.thread = thread
        open_runs.add(self)
        self.clock.watch(self.waker)

    def turn(self, patience: float = inf) -> bool:
        """Does the next thing, or sleeps for up to ``patience`` real seconds.

        Returns False once the run has ended and its calls have returned.
        """
        life, ledger, commits = self.life, self.ledger, self._commits
        while self._outcomes:
            self.settle(*self._outcomes.popleft())
            commits.note_events()
        self._report_errors()
        # Read in this order, so that a receiver that connected before finish() was called is seen.
        is_finishing, is_heard = self._reading.finish_asked, self.sink.has_listeners()
        if not is_heard and (is_finishing or ledger.events):  # Or else wait for a first listener.
            life.stop(StopReason.NO_SUBSCRIBERS)
        now = self.clock.now()
        state = life.state(self._standing(), is_paused=now < commits.paused_until)
        self._narrator.tell_of(state, now)
        self._is_occupied, wake_at = False, inf
        match state:
            case State.ENDING if life.is_abandoned or not ledger.running:
                return False
            case State.RUNNING | State.ENDING if min(commits.due, self._progress_due) <= now:
                wake_at = self._commit(now)
            case State.RUNNING:
                wake_at = min(self._work(now, is_heard), commits.due, self._progress_due)
            case State.ENDING:
                wake_at = commits.due
            # An event that is read again mustn't start while its earlier call is running.
            case State.LOADING if not ledger.running:
                wake_at = self._load(now)
            case State.PAUSED:
                wake_at = commits.paused_until
        if state is not State.RUNNING:
            self._reading.idle_since = None
        if wake_at > now:
            self.clock.sleep(self.waker, wake_at, patience)
        return True

    def close(self, announce: Callable[[], None] = lambda: None) -> CheckpointError | None:
        """Stops the run, waits for its calls, and commits. Returns the error if that save fails."""
        if self.closed.is_set:  # This is a forked child, and the run belongs to its parent.
            return None
        self.life.stop(StopReason.STOPPED)
        self._readers.dismiss()
        self._reading.replies.clear()
        with contextlib.ExitStack() as last:
            last.callback(self.closed.set)
            last.callback(open_runs.discard, self)
            last.callback(setattr, self.waker, "thread", None)
            last.callback(announce)
            last.callback(self._report_errors)
            last.callback(self.calls.stop_watching)
            last.callback(self.ledger.clear)
            last.callback(self.sink.close)
            try:
                while self.ledger.running and self.sink.width > 1 and self.turn():
                    pass
                self._narrator.end(self.life.ended[None], len(self.lot.stored))
            finally:
                failure = self._commit_for_the_last_time()
        return failure

    def hand_out(self) -> Iterator[Batch]:
        """Yields the batches that may start, until something else needs the loop's attention."""
        start, ended, errors = self.ledger.start, self.life.ended, self.life.errors
        is_guarded = self.checkpoint is not None or self.deadline < inf
        until = self._progress_due if self.checkpoint else inf
        if reads_ahead := self.ledger.reads_ahead and self.sink.width == 1:
            until = min(until, self.clock.now() + _SLICE)
        while not (ended or errors or self.has_new_listeners):
            if (is_guarded and not self.may_start()) or (batch := start()) is None:
                return
            yield batch
            if reads_ahead and batch.queue.sink.reads_ahead:
                return
            if until < inf and self.clock.now() >= until:
                return

    def settle(self, batch: Batch, outcome: Outcome) -> None:
        if outcome is HANDLED:
            self.ledger.handled(batch)
        else:
            self.ledger.settle(batch, outcome)
        self._reading.lanes.wake_waiting()

    def store_failed(self, error: SourceError) -> None:
        """Reports a temporary failure of the checkpoint's store, and pauses the run."""
        wait = self._commits.failed(self.clock.now())
        self.life.errors.append(restated(error, attempt=self._commits.failures, retry_in=wait))

    # The work of a turn. Each method returns the time until which the loop may then sleep.

    def _work(self, now: float, is_heard: bool) -> float:
        ledger, reading = self.ledger, self._reading
        self.has_new_listeners = False
        ledger.serve(self.sink.outlets())
        if self._must_retry_parked:
            self._must_retry_parked = False
            self.lot.ask_for_tries()
        has_work = ledger.unfinished or reading.has_success_waiting or self._parked_due() <= now
        warn_at = self._narrator.tell_of_hold(is_held := bool(has_work and not is_heard), now)
        if is_held:
            reading.idle_since = None
            return warn_at
        if (backfill := self._ended_backfill()) and not ledger.unfinished:
            self._tell_of(backfill)
            return now
        # Reads go out first, so that they are on their way while the sink is busy.
        has_read = self._read(now, is_heard)
        if ledger.let_time_pass(now, may_try_parked=is_heard and reading.has_given_a_page):
            self._commits.note_events()
            has_read = True
        if backfill or reading.is_held_up:
            ledger.hurry()
        if is_heard and ledger.due <= now:
            self._deliver()
        elif not has_read:
            return min(reading.due if self._may_read(now) else inf, ledger.due, self._parked_due())
        return now

    def _read(self, now: float, is_heard: bool) -> bool:
        lanes, has_read = self._reading.lanes, False
        try:
            while self._may_read(now) and self._reading.step(now, is_heard=is_heard):
                has_read = True
                while not self.life.ended and (send := lanes.next_send()):
                    self._readers.send(send, len(lanes.sent))
        except Exception as cause:
            self.crash(cause)
            return True
        except BaseException:  # Ctrl-C may have left the position half changed.
            if self.checkpoint:
                self.checkpoint.unload()
            raise
        return has_read

    def _may_read(self, now: float) -> bool:
        if self.life.ended or self.life.errors or min(self._commits.due, self._parked_due()) <= now:
            return False
        # The end of a backfill is told once no event is unfinished, which a busy table could put
        # off for ever. But an event that waits for a retry mustn't hold up the others.
        return not self._ended_backfill() or self.ledger.awaits_a_retry

    def _deliver(self) -> None:
        self._is_occupied = True
        self._commits.note_events()
        self._reading.lanes.wake_waiting()
        self._watch_calls()
        handled = self.ledger.handled
        for batch in self.hand_out():
            if (outcome := batch.queue.sink.take(batch)) is HANDLED:
                handled(batch)
            elif outcome is not None:
                self.settle(batch, outcome)
                self._report_errors()
                if outcome is Call.NOT_MADE:  # The next turn finds out why.
                    break

    def _parked_due(self) -> float:
        return self.lot.due if self._reading.has_given_a_page else inf

    def _ended_backfill(self) -> Backfilled | None:
        may_tell = self._reading.has_given_a_page and not self.lot.stored
        return self.source.owed_call if may_tell else None

    def _tell_of(self, backfill: Backfilled) -> None:
        self._is_occupied, self._reading.idle_since = True, None
        self._commits.hurry()
        self._watch_calls()
        with self.calls.during(backfill, is_timed=False):
            outcome = self.sink.backfilled(backfill.generation)
        if outcome is HANDLED:
            backfill.done()
        elif isinstance(outcome, Failed):
            self.life.errors += outcome.errors
            self.life.fail(outcome.errors[0])

    def _commit(self, now: float) -> float:
        checkpoint = self.checkpoint
        if now >= self._progress_due:
            self._progress_due = now + PROGRESS_EVERY if self.source.mark_progress() else inf
            if not (
                checkpoint and (checkpoint.store.saves_progress or self.state.has_only_a_start)
            ):
                return now
        self._is_occupied = checkpoint is not None
        with self._using_store():
            if checkpoint:
                self.sink.commit(checkpoint.save)
            # Counted from the end, or a slow store would leave no time for events.
            self._commits.done(self.clock.now() + self.sink.commit_every)
        return now

    def _commit_for_the_last_time(self) -> CheckpointError | None:
        try:
            self.state.close(self.ledger.partly_taken())
            if self.checkpoint and self.is_open:
                self.source.mark_progress()
                self.checkpoint.close(self.sink.commit)
        except CheckpointError as error:
            self.life.crash(error)
            return error
        finally:
            self.has_made_last_save = True
        return None

    def _load(self, now: float) -> float:
        assert self.checkpoint is not None
        self._is_occupied = True
        with self._using_store():
            if self.checkpoint.load():
                self.ledger.start_over()
                self._reading.start_over()
        return now

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            self.store_failed(error)
        except CheckpointError as error:
            if not self.is_open:
                raise
            self.life.crash(error)
        except KeyboardInterrupt:
            if self.life.is_abandoned and self.checkpoint:  # The last save would hang as well.
                self.checkpoint.unload()
            raise

    def _watch_calls(self) -> None:
        if self.sink.is_watched:
            self.calls.watch(self.name, self.config.stuck_after)

    def _report_errors(self) -> None:
        while self.life.errors:
            self._is_occupied = True
            self._errors_reported += 1
            self.report(self.life.errors.popleft())

    # Any thread may use the rest. None waits or runs the user's code, so a signal handler may too.

    @property
    def ending(self) -> Ending | None:
        return self.life.ended.get(None)

    @property
    def is_busy(self) -> bool:
        """Whether a stop must wait for the user's code or the store."""
        return self._is_occupied or self.ledger.running > 0

    @property
    def stats(self) -> Stats:
        # Until a standby has loaded the checkpoint, its position is out of date.
        is_outdated = self._narrator.is_standing_by or (
            not self.ending and self._standing() is Standing.STANDING_BY
        )
        backfill = None if is_outdated else self.source.backfill
        return Stats(
            polls=self._reading.polls,
            events=self.ledger.events,
            late_events=self.ledger.late_events,
            errors=self._errors_reported,
            last_success=self._reading.last_success,
            lag=self.source.lag,
            standing_by=is_outdated and not self.ending,
            parked=len(self.lot.stored),
            unfinished=0 if is_outdated else self.ledger.unfinished,
            behind=None if is_outdated else self.source.behind,
            handling_for=self.calls.longest(),
            backfilled=None if backfill is None else backfill.items,
            backfill=backfill,
            scan_units=self.source.scan_units,
        )

    def may_start(self) -> bool:
        """Returns whether a call may begin: the run hasn't ended, and still has its checkpoint."""
        is_current = self._standing() is Standing.CURRENT
        return is_current and not self.life.ended and real_monotonic() < self.deadline

    def stop(self, reason: StopReason = StopReason.STOPPED) -> None:
        self.life.stop(reason)
        self.waker.wake()

    def finish(self) -> None:
        """Asks the run to deliver everything that is stored by now, and then end."""
        if self.checkpoint:
            self.checkpoint.keeper.is_impatient = True
        self._reading.finish()
        self.waker.wake()

    def abandon(self) -> None:
        self.life.is_abandoned = True
        self.stop()

    def crash(self, cause: BaseException) -> None:
        self.life.crash(cause if isinstance(cause, DynapollError) else unexpected(cause))
        self.waker.wake()

    def retry_parked(self) -> None:
        self._must_retry_parked = True
        self.waker.wake()

    def note_new_listeners(self) -> None:
        self.has_new_listeners = True
        self.waker.wake()

    def settle_later(self, batch: Batch, outcome: Outcome) -> None:
        self._outcomes.append((batch, outcome))
        self.waker.wake()

    def _standing(self) -> Standing:
        checkpoint = self.checkpoint
        return checkpoint.standing if checkpoint and self.is_open else Standing.CURRENT

    def _answer(self, send: Send, reply: Reply) -> None:
        if not self.life.ended:
            self._reading.replies.append((send, reply))
            self.waker.wake()

    def _lease_failed(self, error: DynapollError) -> None:
        if isinstance(error, CheckpointError):
            self.life.crash(error)
        else:
            self.life.errors.append(error)
        self.waker.wake()


@atexit.register
def stop_open_runs() -> None:
    for run in open_runs.copy():
        run.stop()


def _leave_runs_to_parent() -> None:
    """Marks every run as closed in a forked child, which must neither save nor announce them."""
    while open_runs:
        run = open_runs.pop()
        run.waker.after_fork()
        run.abandon()
        run.closed.set()


in_child(_leave_runs_to_parent)
