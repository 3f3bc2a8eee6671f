"""The polling thread: a shell that carries out the machine's steps, and decides nothing.

It makes no request itself, so a stop is only a flag and a ring, which any thread or signal handler
may give. The thread closes the run as soon as it is out of the user's code.
"""

import abc
import atexit
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic

import attrs

from dynapoll._fork import in_child
from dynapoll._monotonic import real_monotonic
from dynapoll._text import printable
from dynapoll.config.parts import Pace
from dynapoll.errors import DynapollError, SourceError
from dynapoll.polling.checkpoint import Checkpoint, Standing
from dynapoll.polling.clock import Clock
from dynapoll.polling.lanes import Send
from dynapoll.polling.machine import Do, Ending, Machine, Phase, Reply, Report, Sleep, Stats
from dynapoll.polling.readers import Readers, unexpected
from dynapoll.polling.source import E, Source, StopReason
from dynapoll.polling.sync import Doorbell, Latch

logger = logging.getLogger("dynapoll")

# How long the process's exit waits for a callback that is running, and for the last save and
# on_stop of a run that was asleep.
_EXIT_WAIT_IF_BUSY, _EXIT_WAIT = 1.0, 30.0

_BUSY = {Phase.NEW, Phase.LOADING, Phase.DELIVERING, Phase.SAVING, Phase.REPORTING}

open_runs: set["Run[Any]"] = set()


class Run(abc.ABC, Generic[E]):
    """A subclass says where events, errors and the ending go, and on which thread to save."""

    def __init__(
        self, name: str, source: Source[E], pace: Pace, clock: Clock, checkpoint: Checkpoint
    ) -> None:
        self.name = printable(name, 80)
        self.source = source
        self.closed = Latch()
        self._machine = Machine(source, pace, self._is_heard, checkpoint)
        self._checkpoint = checkpoint
        self._clock = clock
        self._readers = Readers(f"dynapoll-{self.name}-reader", self._answer)
        self._doorbell = Doorbell(self._readers.in_flight)
        self._thread = threading.Thread(
            target=self._main, name=f"dynapoll-{self.name}", daemon=True
        )
        # Taken, for good, by whoever will close the run: its thread, unless that never comes.
        self._duty = threading.Lock()

    # For any thread.

    @property
    def ending(self) -> Ending | None:
        return self._machine.ending

    @property
    def stats(self) -> Stats:
        standing_by = not self.ending and self._checkpoint.standing is Standing.STANDING_BY
        counts = attrs.asdict(self._machine.counts)
        return Stats(**counts, lag=self.source.lag, standing_by=standing_by)

    @property
    def is_busy(self) -> bool:
        """Whether a stop must wait for a callback or a store before the run can begin to close."""
        return self._machine.phase in _BUSY

    def start(self) -> None:
        try:
            open_runs.add(self)
            self._thread.start()
            self._clock.watch(self._thread)
        except BaseException:  # Ctrl-C, or no more threads to be had.
            self.stop(StopReason.STOPPED)
            self.close_if_threadless()
            raise

    def stop(self, reason: StopReason) -> None:
        """Let no further event start. Runs none of the user's code, and doesn't wait."""
        self._machine.stop(reason)
        self.wake()

    def finish(self) -> None:
        self._checkpoint.finish()
        self._machine.finish()
        self.wake()

    def wake(self) -> None:
        self._doorbell.ring()

    def tell(self, error: DynapollError) -> None:
        self._machine.tell(error, pause=False)
        self.wake()

    def store_failed(self, error: SourceError) -> None:
        self._machine.tell(error, pause=True)
        self.wake()

    def wait(self, timeout: float | None) -> bool:
        """Whether the run closed in time. A caller that it needs for that isn't kept waiting."""
        needed = self._doorbell.has_caller or threading.current_thread() is self._thread
        return self.closed.wait(0 if needed else timeout)

    def close_if_threadless(self) -> None:
        """For a stopped run whose thread may never come."""
        if self._duty.acquire(blocking=False):
            self._close()

    # For subclasses. All are called on the run's thread.

    @abc.abstractmethod
    def _is_heard(self) -> bool: ...

    @abc.abstractmethod
    def _use_store(self, job: Callable[[], None]) -> None:
        """Do the job on the thread that gets the events."""

    @abc.abstractmethod
    def _deliver(self, events: Iterator[E]) -> None:
        """Stop taking events at one that can't be delivered: it stays the next."""

    @abc.abstractmethod
    def _report(self, error: DynapollError) -> None: ...

    @abc.abstractmethod
    def _wrap_up(self) -> None:
        """The run has ended. Called once."""

    def _load(self) -> None:
        if self._checkpoint.load():
            self._machine.start_over()

    def _crash(self, cause: BaseException) -> None:
        error = cause if isinstance(cause, DynapollError) else unexpected(cause)
        self._machine.crash(error)
        self._report(error)

    # The thread.

    def _main(self) -> None:
        if not self._duty.acquire(blocking=False):
            return
        logger.debug("Polling %s", self.name)
        try:
            while self._take_step():
                pass
        except BaseException as cause:
            self._crash(cause)
        finally:
            if not self.closed.is_set:  # It is in a child that a callback forked.
                self._close()

    def _take_step(self) -> bool:
        machine = self._machine
        match machine.next_step(self._clock.now()):
            case Sleep(until):
                self._doorbell.sleep(self._clock, until)
            case Send() as send:
                self._readers.send(send, len(machine.lanes.sent))
            case Do.LOAD:
                self._use_store(self._load)
            case Do.DELIVER:
                self._deliver(machine.hand_out())
            case Do.SAVE:
                self._use_store(self._checkpoint.save)
            case Report(error):
                self._report(error)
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

    def _answer(self, send: Send, outcome: Reply | SourceError) -> None:
        if not self.ending:
            self._machine.answer(send, outcome)
            self.wake()

    def _close(self) -> None:
        try:
            self._readers.dismiss()
            logger.debug("Stopped polling %s: %s", self.name, self.ending)
            self._wrap_up()
        finally:
            open_runs.discard(self)
            self.closed.set()


def log_error(error: DynapollError) -> None:
    """What becomes of an error that nobody listens for."""
    if isinstance(error, SourceError) and error.retry_in is not None:
        logger.warning("%s Trying again in %.3g s.", error, error.retry_in)
    else:
        logger.error("%s", error, exc_info=None if isinstance(error, SourceError) else error)


def _abandon_runs() -> None:
    """A forked child has none of the threads, and must neither save nor announce for them."""
    while open_runs:
        run = open_runs.pop()
        run._doorbell = Doorbell(set())  # The old one's lock may be held for ever.
        run._duty.acquire(blocking=False)
        run.stop(StopReason.STOPPED)
        run.closed.set()


def _stop_at_exit() -> None:
    """Save checkpoints, and let callbacks return: one caught in a print would abort Python."""
    deadlines = {
        run: real_monotonic() + (_EXIT_WAIT_IF_BUSY if run.is_busy else _EXIT_WAIT)
        for run in open_runs.copy()
    }
    for run in deadlines:
        run.stop(StopReason.STOPPED)
    for run, deadline in deadlines.items():
        run.wait(deadline - real_monotonic())


in_child(_abandon_runs)
atexit.register(_stop_at_exit)
