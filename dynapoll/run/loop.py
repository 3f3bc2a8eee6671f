"""Runs the polling thread, which carries out the steps that the scheduler chooses.

A *run* is one stretch of polling, from a start to its stop. It joins a *source* (the workflow,
table or feed being polled), a *destination* (the callbacks or loop that get the events), a *ledger*
(the events that have been read and aren't finished) and a checkpoint. This module has the threads
and the side effects. The decisions are all in ``scheduler.py``.

The run's thread never makes a request to the source, but leaves that to reader threads. So a stop
only has to set a flag and wake the thread, which is safe from any thread or signal handler. The
thread then closes the run as soon as it is out of the user's code. The one request that a stop does
wait for is a load or save of the checkpoint.

A run has *ended* once it has a reason to stop, and no event starts after that. It has *closed* once
its destination has wrapped up, which for a poller means the last save and ``on_stop``.
"""

import atexit
import logging
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from dynapoll._util.fork import in_child
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable
from dynapoll.checkpoints.run_state import RunState
from dynapoll.config.parts import Pace
from dynapoll.errors import DynapollError, SourceError
from dynapoll.run.checkpoint import RunCheckpoint, Standing
from dynapoll.run.clock import Clock
from dynapoll.run.destination import Destination
from dynapoll.run.lanes import Send
from dynapoll.run.ledger import Call, Entry, Failed, Ledger, Outcome
from dynapoll.run.narration import Narrator
from dynapoll.run.pool import Pool
from dynapoll.run.scheduler import Do, Ending, Phase, ReadResult, Report, Scheduler, Sleep
from dynapoll.run.sender import Sender, unexpected
from dynapoll.run.source import Backfilled, E, Source, StopReason
from dynapoll.run.stats import Stats
from dynapoll.run.sync import Latch, Waker

logger = logging.getLogger("dynapoll")

# The seconds that an exiting process waits for its runs to close.
_EXIT_WAIT = 5.0

# The phases in which the run's thread may be in the user's code, or waiting for a store.
_BUSY = {Phase.NEW, Phase.LOADING, Phase.DELIVERING, Phase.SAVING, Phase.REPORTING}

# The runs that have started and not yet closed, for the hooks that run at exit and after a fork.
open_runs: set["Run[Any]"] = set()


class Run(Generic[E]):
    """One stretch of polling, with its threads. ``assemble`` makes one, and it is used only once.

    The scheduler, the source and the ledger need no locks, because one thread at a time changes
    them. That is normally the run's thread. A ``for`` loop or a command does some of the work on
    the user's thread, and the run's thread sleeps meanwhile. Reader and worker threads only queue
    their results for the scheduler. ``closed`` is set when the run has closed.
    """

    def __init__(
        self,
        source: Source[E],
        ledger: Ledger,
        destination: Destination[E],
        state: RunState,
        checkpoint: RunCheckpoint,
        pace: Pace,
        clock: Clock,
    ) -> None:
        self.name = printable(source.name, 80)
        self.source, self.ledger, self.checkpoint, self.pace = source, ledger, checkpoint, pace
        self.state = state
        self.closed = Latch()
        self.made_at, self.is_abandoned = real_monotonic(), False
        self._destination = destination
        destination.run = self
        self._scheduler = Scheduler(source, ledger, pace, destination.has_listeners, checkpoint)
        # How many errors the destination has reported to the user. The destination adds to this.
        self.errors = 0
        self.calls = destination.calls
        self._clock = clock
        self._narrator = Narrator(source, state, destination.note)
        # Set to end the thread that watches for stuck handlers. None until that thread is started.
        self._stop_watching: threading.Event | None = None
        self._waker = Waker(in_flight := set[object]())
        self._readers = Sender(Pool(f"dynapoll-{self.name}-reader", in_flight), self._answer)
        self._workers = Pool(f"dynapoll-{self.name}-worker", in_flight, destination.thread_scope)
        self._thread = threading.Thread(
            target=self._main, name=f"dynapoll-{self.name}", daemon=True
        )
        # Whoever acquires this must close the run, and never releases it, so the run closes only
        # once. That is normally the run's thread, but see ``close_if_threadless``.
        self._closer_lock = threading.Lock()

    # Any thread may use the members from here to the next heading.

    @property
    def ending(self) -> Ending | None:
        """Why the run has ended, or ``None`` if it hasn't. It may not have closed yet."""
        return self._scheduler.ending

    @property
    def failure(self) -> DynapollError | None:
        """The first handler failure that called for a stop, even if the run had ended already."""
        return self._scheduler.failure

    @property
    def stats(self) -> Stats:
        """A snapshot of the run's counts and present state."""
        # While another process may hold the checkpoint, and until this run has loaded it again, the
        # source's position is out of date. The figures that depend on it are left out.
        is_outdated = self._narrator.is_standing_by or (
            not self.ending and self.checkpoint.standing is Standing.STANDING_BY
        )
        scheduler = self._scheduler
        return Stats(
            polls=scheduler.polls,
            events=scheduler.events,
            late_events=scheduler.late_events,
            errors=self.errors,
            last_success=scheduler.last_success,
            lag=self.source.lag,
            standing_by=is_outdated and not self.ending,
            parked=len(self.ledger.lot.stored),
            unfinished=0 if is_outdated else self.ledger.unfinished,
            behind=None if is_outdated else self.source.behind,
            handling_for=self.calls.longest(),
            backfilled=None if is_outdated else self.source.backfilled,
        )

    @property
    def is_busy(self) -> bool:
        """Whether a stop must wait for a callback or a store before the run can begin to close."""
        return self._scheduler.phase in _BUSY or self._scheduler.calls_out > 0

    def start(self) -> None:
        """Starts the run's thread. If that fails, closes the run and raises the exception."""
        try:
            open_runs.add(self)
            self._thread.start()
            self._clock.watch(self._thread)
        except BaseException:  # Ctrl-C, or the thread could not be started.
            self.stop(StopReason.STOPPED)
            self.close_if_threadless()
            raise

    def stop(self, reason: StopReason) -> None:
        """Ends the run, so that no further event starts. An earlier reason is kept.

        Doesn't wait, and runs none of the user's code, so it is safe in a signal handler.
        """
        self._scheduler.stop(reason)
        self.wake()

    def finish(self) -> None:
        """Asks the run to deliver everything that is stored by now, and then end. Doesn't wait."""
        self.checkpoint.finish()
        self._scheduler.finish()
        self.wake()

    def abandon(self) -> None:
        """Stops the run, and lets it close without waiting for its workers' calls to return."""
        self.is_abandoned = True
        self._scheduler.abandon()
        self.stop(StopReason.STOPPED)

    def retry_parked(self) -> None:
        """Asks for one more try of each parked event: those set aside after a handler failed."""
        self._scheduler.retry_parked()
        self.wake()

    def wake(self) -> None:
        """Wakes the run's thread, so that it asks the scheduler for a step again."""
        self._waker.wake()

    def tell(self, error: DynapollError) -> None:
        """Queues an error of the checkpoint for reporting. A ``CheckpointError`` ends the run."""
        self._scheduler.tell(error, pause=False)
        self.wake()

    def store_failed(self, error: SourceError) -> None:
        """Queues a temporary failure of the checkpoint's store, to report and back off from."""
        self._scheduler.tell(error, pause=True)
        self.wake()

    def wait(self, timeout: float | None) -> bool:
        """Waits up to ``timeout`` seconds for the run to close, and returns whether it has.

        Doesn't wait if that would deadlock: on the run's own thread, or in a signal handler that
        interrupted a call of ``wake``.
        """
        needed = self._waker.has_caller or threading.current_thread() is self._thread
        return self.closed.wait(0 if needed else timeout)

    def close_if_threadless(self) -> None:
        """Closes a stopped run on the calling thread, unless the run's thread has begun its work.

        This covers a thread that was never started, or whose start was interrupted. If that thread
        does begin later, it returns at once.
        """
        if self._closer_lock.acquire(blocking=False):
            self._close()

    # The destination uses these.

    def settle(self, entry: Entry, outcome: Outcome) -> Sequence[DynapollError]:
        """Records how the handling of one event went, and returns the errors to report."""
        return self._scheduler.settle(entry, outcome, self._clock.now())

    def sleep(self) -> None:
        """Blocks until ``wake`` is called. Only the run's thread may call this."""
        self._waker.sleep(self._clock, None)

    def crash(self, cause: BaseException) -> None:
        """Reports ``cause``, and ends the run with ``SOURCE_ERROR`` over any earlier reason."""
        error = cause if isinstance(cause, DynapollError) else unexpected(cause)
        self._scheduler.crash(error)
        self._destination.report(error)

    # The rest is the work of the run's thread, and the jobs that it gives to other threads.

    def _main(self) -> None:
        if not self._closer_lock.acquire(blocking=False):
            return
        with self._destination.thread_scope():
            try:
                while self.take_step():
                    pass
            except BaseException as cause:
                self.crash(cause)
                while self.ledger.workers > 1 and self.take_step():
                    # The workers' calls must still return, and their failures be reported.
                    pass
            finally:
                # If a callback forked and this is the child, the run is marked as closed already,
                # and must not be saved or announced a second time.
                if not self.closed.is_set:
                    self._close()

    def take_step(self) -> bool:
        """Carries out the scheduler's next step. Returns False when the run should be closed.

        The run's thread calls this in a loop. A test may call it instead of ``start``, to go
        through a run one step at a time.
        """
        scheduler, destination = self._scheduler, self._destination
        step = scheduler.next_step(now := self._clock.now())
        self._narrator.step(scheduler.phase, now)
        match step:
            case Sleep(until):
                self._waker.sleep(self._clock, until)
            case Send() as send:
                self._readers.send(send, len(scheduler.lanes.sent))
            case Do.LOAD:
                destination.prepare()
                destination.use_store(self._load)
            case Do.DELIVER:
                self._watch_calls()
                destination.deliver(scheduler.hand_out(self._clock.now))
            case Do.DISPATCH:
                self._watch_calls()
                for entry in scheduler.hand_out(self._clock.now):
                    self._dispatch(entry)
            case Backfilled():
                self._watch_calls()
                destination.on_handlers_thread(partial(self._call_on_backfilled, step))
            case Do.SAVE:
                destination.use_store(self.checkpoint.save)
            case Report(error):
                destination.report(error)
            case Do.WARN_OF_HOLD:
                logger.warning(
                    "Polling %s is on hold: on_event has no receiver. connect() keeps only a weak "
                    "reference, so a lambda or local function vanishes at once. "
                    "Use subscribe(), or connect(..., weak=False).",
                    self.name,
                )
            case Do.CLOSE:
                return False
        return True

    def _load(self) -> None:
        if self.checkpoint.load():
            self._scheduler.start_over()

    def _watch_calls(self) -> None:
        """Starts the thread that logs stuck handlers, unless it is running already.

        The body of a ``for`` loop (the destination whose ``on_failure`` is ``None``) isn't watched,
        since its user may rightly take any time to ask for the next event.
        """
        if self._stop_watching is None and self._destination.on_failure is not None:
            self._stop_watching = threading.Event()
            watch = partial(self.calls.watch, self.pace.stuck_after, self._stop_watching)
            threading.Thread(target=watch, name=f"dynapoll-{self.name}-watch", daemon=True).start()

    def _dispatch(self, entry: Entry) -> None:
        try:
            self._workers.submit(partial(self._call_on_worker, entry), self._scheduler.calls_out)
        except RuntimeError:  # No thread could be started, which ends the run.
            self._scheduler.call_returned(entry, Call.NOT_MADE)
            raise

    def _call_on_worker(self, entry: Entry) -> None:
        """Handles one event on a worker thread, and queues the outcome for the scheduler."""
        outcome: Outcome = Call.NOT_MADE
        me = threading.get_ident()
        try:
            # Since the event was handed out, the run may have been stopped, or may have lost a
            # shared checkpoint to another process.
            if self.checkpoint.admit() and not self.ending:
                self.calls.running[me] = entry.event, real_monotonic()
                outcome = self._destination.call(entry)
        except BaseException as cause:
            outcome = Failed([cause], is_fatal=True)
        self.calls.end(me)
        self._scheduler.call_returned(entry, outcome)
        self.wake()

    def _call_on_backfilled(self, call: Backfilled) -> None:
        if self.ending or not self.checkpoint.admit():
            return
        self.calls.running[me := threading.get_ident()] = call, real_monotonic()
        try:
            outcome = self._destination.call_on_backfilled(call)
        finally:
            self.calls.running.pop(me, None)
        for error in self._scheduler.settle_backfilled(call, outcome):
            self._destination.report(error)

    def _answer(self, send: Send, outcome: ReadResult | SourceError) -> None:
        """Queues a read's outcome for the scheduler. One that comes after the end is dropped."""
        if not self.ending:
            self._scheduler.answer(send, outcome)
            self.wake()

    def _close(self) -> None:
        try:
            self._readers.dismiss()
            self._workers.dismiss(wait=not self._scheduler.calls_out)
            self._warn_of_parked()
            if self._stop_watching is not None:
                self._stop_watching.set()
            if self.ending is not None:
                self._narrator.end(self.ending)
            self._destination.wrap_up()
        finally:
            open_runs.discard(self)
            self.closed.set()

    def _warn_of_parked(self) -> None:
        has_read_all = self.ending and self.ending.reason in {StopReason.FINISHED, StopReason.IDLE}
        if has_read_all and (count := len(self.ledger.lot.stored)):
            logger.warning(
                "Polling %s has ended with %s parked. Each start on its checkpoint tries again.",
                self.name,
                "1 event" if count == 1 else f"{count:,} events",
            )


def log_error(error: DynapollError) -> None:
    """Logs an error that nobody listens for. A read that will be tried again is only a warning."""
    if isinstance(error, SourceError) and error.retry_in is not None:
        logger.warning("%s Trying again in %.3g s.", error, error.retry_in)
    else:
        logger.error("%s", error, exc_info=None if isinstance(error, SourceError) else error)


def _abandon_runs() -> None:
    """Marks every open run as closed, in a child process that has just been forked.

    The runs belong to the parent. The child has none of their threads, and must neither save their
    checkpoints nor send ``on_stop`` for them.
    """
    while open_runs:
        run = open_runs.pop()
        # A thread of the parent may have held the old waker's lock, which would never be released.
        run._waker = Waker(set())
        run._closer_lock.acquire(blocking=False)
        run.abandon()
        run.closed.set()


def _stop_at_exit() -> None:
    """Stops every open run as the process exits, and waits a limited time for each to close.

    This saves their checkpoints. It also lets callbacks return, which matters because Python aborts
    if it shuts down while a daemon thread is in the middle of a ``print``.
    """
    runs, deadline = open_runs.copy(), real_monotonic() + _EXIT_WAIT
    for run in runs:
        run.stop(StopReason.STOPPED)
    for run in runs:
        run.wait(deadline - real_monotonic())


in_child(_abandon_runs)
atexit.register(_stop_at_exit)
