"""Defines ``Poller``, the base class of every poller that delivers events to callbacks.

A subclass adds ``start_polling``, which calls ``_start`` with a function that makes the source. A
poller has at most one active run. Two of its runs never call receivers at the same time, because
each waits until the earlier ones have closed.
"""

import atexit
import contextlib
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Self, TypeAlias

import attrs
import blinker

from dynapoll._util.fork import ForkSafeLock, in_child
from dynapoll._util.interrupts import until_signalled
from dynapoll._util.monotonic import real_monotonic
from dynapoll.checkpoints.store import Store
from dynapoll.config import Config
from dynapoll.errors import DynapollError, StateError
from dynapoll.events.filtering import type_filter
from dynapoll.run.clock import Clock
from dynapoll.run.loop import Run, stop_open_runs
from dynapoll.run.narration import logger
from dynapoll.run.source import E, Source, StopReason
from dynapoll.run.stats import Stats
from dynapoll.run.sync import Latch, Section
from dynapoll.sinks.audience import Audience, Subscriber, Subscription
from dynapoll.sinks.batches import batch_limits
from dynapoll.sinks.callbacks import Callbacks
from dynapoll.sinks.workers import with_workers

# The seconds to wait for a run to close, in the calls that take no timeout, and when Python exits.
_DEFAULT_STOP_WAIT = 5.0
# A sleeping thread needs a moment to wake and close its run, even if the caller's timeout is 0.
_SHORTEST_STOP_WAIT = 0.1

# What a run is made of.
Parts: TypeAlias = tuple[Source[E], Config, Store | None]


@attrs.define(eq=False)
class _Start:
    """One call of ``start_polling`` or ``run``."""

    # A stop can come from another thread or a signal handler before the new run exists. It leaves
    # its reason here, and the run is stopped as soon as it has been made.
    stopped: StopReason | None = None
    run: Run[Any] | None = None
    # The runs that must close before this one calls anybody.
    earlier: list[Run[Any]] = attrs.Factory(list)
    began_at: float = attrs.Factory(real_monotonic)
    # Set when the run has been made, or the call has failed.
    over: Latch = attrs.Factory(Latch)
    # Whoever acquires this must close the run. Ctrl-C can leave it unknown if a thread has started.
    claim: threading.Lock = attrs.Factory(threading.Lock)


class Poller(Generic[E]):
    """The methods that all pollers share. Any thread may call any of them.

    A poller is a context manager that disposes of itself. ``subscribe`` is the simplest way to get
    its events. It also has three blinker signals, and is their sender:

    - ``on_event`` calls ``receiver(sender, event=...)`` for each event, on the polling thread or on
      one of a table's workers. Under ``run``, the polling thread is the caller's.
    - ``on_error`` calls ``receiver(sender, error=...)`` for each failure, on the polling thread.
    - ``on_stop`` calls ``receiver(sender, reason=...)`` on the polling thread, once for each *run*.
      A run lasts from one ``start_polling`` until the polling stops.
    """

    def __init__(self, clock: Clock | None) -> None:
        self._clock = clock
        self._audience = Audience(self, self._wake, self._stop_if_no_subscribers)
        self.on_event: blinker.Signal = self._audience.on_event
        self.on_error: blinker.Signal = self._audience.on_error
        self.on_stop: blinker.Signal = self._audience.on_stop
        # The threads that must not wait for a run to close, since the run may be waiting for them:
        # the runs' own, their workers, and any that is starting one.
        self._no_waiting = Section()
        # Guards replacing the run. Stopping doesn't take it, so that a signal handler can stop a
        # poller that it has interrupted.
        self._start_lock = ForkSafeLock()
        self._disposed = False
        self._forget_runs()
        _pollers.add(self)

    def _forget_runs(self) -> None:
        # The current run or else the last, with the time of its start, and the last to be opened.
        self._run: Run[E] | None = None
        self._began_at = 0.0
        self._last_opened: Run[E] | None = None
        # The runs that have yet to send on_stop, and the starts that are under way.
        self._unannounced: list[Run[E]] = []
        self._starts: set[_Start] = set()
        self._no_waiting.threads.clear()
        self._audience.calls.forget()

    def subscribe(
        self,
        callback: Callable[[E], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
        name: str | None = None,
    ) -> Subscription:
        """Calls ``callback(event)`` for each event, and returns the ``Subscription``.

        ``event_types`` limits the calls to events of one type, or of several. ``on_error(error)``
        is called for each failure, and ``on_stop(reason)`` at the end of each run.

        If ``callback`` raises, the run stops, unless the settings say otherwise. But a run with no
        checkpoint goes on for its other subscriptions, if this one has an ``on_error`` or
        ``on_stop`` to hear that it has ended.

        If some subscriptions have taken an event when it is parked or the run stops, they don't get
        it again. A checkpoint knows each by ``name``, or else by its callback's qualified name.

        The poller keeps the callbacks alive, so a lambda is fine. Polling stops when the last
        subscriber leaves. Raises ``TypeError`` if a callback is an ``async def`` or isn't callable,
        and ``StateError`` if the poller has been disposed.
        """
        return self._subscribe(
            Subscriber(callback, on_error, on_stop, type_filter(event_types), name)
        )

    def subscribe_batch(
        self,
        callback: Callable[[list[E]], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        max_size: int = 500,
        max_wait: float | str | timedelta = 0,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
        name: str | None = None,
    ) -> Subscription:
        """Calls ``callback(events)`` with lists of events. The rest is as for ``subscribe``.

        A list goes when it has ``max_size`` events, or when its oldest has waited ``max_wait``
        seconds. The position passes its events only after the call has returned.

        ``retries`` applies to the whole list. To park or skip, the list is then halved until the
        events that fail alone are found, so the callback must be all or nothing, or safe to repeat.
        Raises ``ConfigError`` for a wrong ``max_size`` or ``max_wait``.
        """
        limits, wanted = batch_limits(max_size, max_wait), type_filter(event_types)
        return self._subscribe(Subscriber(callback, on_error, on_stop, wanted, name, limits))

    def _subscribe(self, subscriber: Subscriber) -> Subscription:
        self._refuse_if_disposed()
        return self._audience.subscribe(subscriber)

    def stop_polling(self, timeout: float | None = 5.0) -> bool:
        """Stops polling, and waits up to ``timeout`` seconds for the run to close.

        Returns True once the run has closed, so that no callback is running or will start, or if
        the poller was never started. Returns False if the time runs out first, though the stop
        still takes effect. ``None`` waits without limit.

        A run saves its checkpoint as it closes, but this returns True even if that save failed. The
        ``error`` property then holds the ``CheckpointError``, and the run's reason is
        ``SOURCE_ERROR``.

        This is safe in a signal handler. In a callback it returns False at once, because the run
        can't close until the callback has returned.
        """
        return self._stop(StopReason.STOPPED, timeout)

    def wait(self, timeout: float | None = None) -> StopReason | None:
        """Waits for the current run to close, and returns the reason that it ended.

        If the last run has already closed, its reason is returned at once. Returns ``None`` if
        ``timeout`` seconds pass first, or if the poller was never started. Raises ``StateError`` in
        a callback, which would be waiting for itself.
        """
        if self._no_waiting.has_caller:
            raise StateError("wait() in a callback would wait for itself. Use on_stop instead.")
        return _outcome(self._run, timeout)

    def finish(self, timeout: float | None = None) -> StopReason | None:
        """Delivers every event that has been stored by now, and then stops polling.

        Waits up to ``timeout`` seconds, and returns the ``StopReason``, or ``None`` if the time ran
        out or the poller was never started. Each call asks for one more complete read, so after a
        timeout call ``wait`` instead of calling this again.

        In a callback this returns at once, and the last read happens afterwards.
        """
        if (run := self._run) is not None:
            run.finish()
        return _outcome(run, 0 if self._no_waiting.has_caller else timeout)

    def is_polling(self) -> bool:
        """Returns True from a start until the run has a reason to stop.

        A callback may still be running when this turns False. Use ``wait`` to wait for that.
        """
        return (run := self._run) is not None and run.ending is None

    @property
    def stats(self) -> Stats:
        """A snapshot of the counts and state of the current run, or else of the last one."""
        return Stats() if (run := self._run) is None else run.stats

    @property
    def error(self) -> DynapollError | None:
        """The error that ended the latest run, or ``None`` if no error has ended it."""
        ending = None if (run := self._run) is None else run.ending
        return None if ending is None else ending.error

    def dispose(self) -> None:
        """Stops polling for good, and waits up to five seconds for the run to close.

        Every receiver is disconnected once ``on_stop`` has been sent. After this, subscribing or
        starting raises ``StateError``.
        """
        self._disposed = True
        self._stop(StopReason.DISPOSED, _DEFAULT_STOP_WAIT)
        self._drop_receivers_if_disposed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Disposes of the poller, and waits until its running calls have returned and are saved."""
        self.dispose()
        if (run := self._run) and not (run.closed.is_set or self._no_waiting.has_caller):
            logger.warning("Polling %s is stopping, and waits for %s.", run.name, run.calls.who())
            run.closed.wait()

    def _start(self, make_parts: Callable[[], Parts[E]]) -> None:
        """Does the work of ``start_polling``."""
        start = _Start()
        self._launch(start, make_parts, on_thread=True)
        for replaced in start.earlier:
            if replaced.ending and replaced.ending.reason is StopReason.REPLACED:
                self._let_close(replaced)

    def _run_here(self, make_parts: Callable[[], Parts[E]]) -> StopReason:
        """Does the work of ``run``."""
        if self._no_waiting.has_caller:
            raise StateError("run() in a callback would wait for itself. Use start_polling().")
        start = _Start()

        def work() -> None:
            try:
                self._launch(start, make_parts, on_thread=False)
            finally:
                # The program's own signal handlers and time limits raise on this thread too.
                self._turn(start, DynapollError)
            if start.run is None:  # The same source was being polled already.
                self.wait()

        def stop() -> None:
            start.stopped = StopReason.STOPPED
            if run := start.run or self._run:
                run.stop()

        caught = until_signalled(work, stop, lambda: start.run.abandon() if start.run else None)
        run = start.run or self._run
        if run and (error := (run.ending and run.ending.error) or run.life.failure):
            raise error
        if caught == signal.SIGINT:
            raise KeyboardInterrupt
        return run.ending.reason if run and run.ending else StopReason.STOPPED

    def _launch(self, start: _Start, make_parts: Callable[[], Parts[E]], on_thread: bool) -> None:
        """Makes a run and replaces the active one with it, unless that has the same source."""
        with self._no_waiting.enter():
            try:
                self._starts.add(start)
                run = Run(*make_parts(), self._clock, self._audience.calls)
                callbacks = Callbacks(run, self._audience)
                run.attach(with_workers(run, callbacks, self._no_waiting.enter))
                with self._start_lock:
                    self._replace_run(start, run, on_thread)
            finally:
                self._starts.discard(start)
                start.over.set()

    def _replace_run(self, start: _Start, run: Run[E], on_thread: bool) -> None:
        self._refuse_if_disposed()
        previous = self._run
        if previous and not previous.ending and previous.source.identity == run.source.identity:
            return
        start.earlier = self._unannounced.copy()
        # A bad checkpoint should raise here. But an earlier run may have yet to write the same one.
        if all(e.has_made_last_save or (e.is_open and not e.ending) for e in start.earlier):
            self._open(run)
        if previous is not None:
            previous.stop(StopReason.REPLACED)
        self._unannounced.append(run)
        self._run, self._began_at, start.run = run, start.began_at, run
        # A concurrent stop either has marked ``start`` by now, or will find the new run.
        if start.stopped is not None:
            run.stop(start.stopped)
        thread = threading.current_thread()
        if on_thread:
            turn, name = partial(self._turn, start, BaseException), f"dynapoll-{run.name}"
            thread = threading.Thread(target=turn, name=name, daemon=True)
        try:
            run.begin(thread)
            if on_thread:
                thread.start()
        except BaseException:  # Ctrl-C, or the thread could not be started.
            run.stop()
            if start.claim.acquire(blocking=False):
                run.close(partial(self._announce, run))
            raise

    def _open(self, run: Run[E]) -> None:
        if (last := self._last_opened) and last.source.identity == run.source.identity:
            run.state.carry_on(last.state)
        run.open()
        self._last_opened = run

    def _turn(self, start: _Start, caught: type[BaseException]) -> None:
        """Turns a run's loop to its end. An exception of the type ``caught`` becomes its error."""
        if (run := start.run) is None or not start.claim.acquire(blocking=False):
            return
        with self._no_waiting.enter():
            try:
                for earlier in start.earlier:
                    earlier.closed.wait()
                start.earlier = []
                if not run.is_open:
                    self._open(run)
                while run.turn():
                    pass
            except caught as cause:
                run.crash(cause)
            finally:
                run.close(partial(self._announce, run))

    def _announce(self, run: Run[E]) -> None:
        self._audience.tell(self._audience.on_stop, reason=run.life.ended[None].reason)
        with contextlib.suppress(ValueError):  # In a child that on_stop forked.
            self._unannounced.remove(run)
        self._drop_receivers_if_disposed()

    def _stop(self, reason: StopReason, timeout: float | None) -> bool:
        """Stops the current run and any start under way. Returns whether all closed in time."""
        began, starts = real_monotonic(), self._starts.copy()
        for start in starts:
            start.stopped = start.stopped or reason
        if (run := self._run) is not None:
            run.stop(reason)
        if self._no_waiting.has_caller:
            timeout = 0
        elif timeout is not None and run is not None and not run.is_busy:
            timeout = max(timeout, _SHORTEST_STOP_WAIT)

        def left() -> float | None:
            return None if timeout is None else began + timeout - real_monotonic()

        if not all(start.over.wait(left()) for start in starts):
            return False
        runs = [run, *(start.run for start in starts)]
        return all(run is None or _has_closed(run, left()) for run in runs)

    def _let_close(self, run: Run[Any]) -> None:
        """Waits for a run to close only if that will be quick, as the user didn't ask to."""
        if not (run.is_busy or self._no_waiting.has_caller):
            _has_closed(run, _DEFAULT_STOP_WAIT)

    def _wake(self) -> None:
        if (run := self._run) is not None:
            run.note_new_listeners()

    def _stop_if_no_subscribers(self) -> None:
        if not self.on_event.has_receivers_for(self):
            self._stop_for_want_of_subscribers()
        else:  # The one that left may have been holding events up.
            self._wake()

    def _stop_for_want_of_subscribers(self) -> None:
        if (run := self._run) and not run.ending:
            run.stop(StopReason.NO_SUBSCRIBERS)
            self._let_close(run)

    def _drop_receivers_if_disposed(self) -> None:
        # Both ``dispose`` and the closing run call this, since they can come in either order.
        if self._disposed and not self._unannounced:
            self._audience.clear()

    def _refuse_if_disposed(self) -> None:
        if self._disposed:
            raise StateError("This poller has been disposed. Make a new one.")


def _has_closed(run: Run[Any], timeout: float | None) -> bool:
    # A signal handler that has interrupted a call of ``wake`` would be waiting for that call.
    return run.closed.wait(0 if run.waker.users.has_caller else timeout)


def _outcome(run: Run[Any] | None, timeout: float | None) -> StopReason | None:
    return run.ending.reason if run and _has_closed(run, timeout) and run.ending else None


_pollers: weakref.WeakSet[Poller[Any]] = weakref.WeakSet()


@atexit.register
def _stop_at_exit() -> None:
    """Stops every run as Python exits, and waits a limited time for the pollers' to close.

    That saves their checkpoints. It also lets callbacks return, which matters because Python aborts
    if it shuts down while a daemon thread is in the middle of a ``print``.
    """
    now, active = real_monotonic(), [poller for poller in _pollers if poller.is_polling()]
    if any(now - poller._began_at < 1 for poller in active):
        logger.warning(
            "Python is exiting just after start_polling(), which returns at once, so polling "
            "stops here. Call run() in its place, or wait() after it."
        )
    stop_open_runs()
    for run in [run for poller in _pollers for run in poller._unannounced]:
        run.closed.wait(now + _DEFAULT_STOP_WAIT - real_monotonic())


def _forget_runs() -> None:
    for poller in list(_pollers):
        poller._forget_runs()


in_child(_forget_runs)
