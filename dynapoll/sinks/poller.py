"""Defines ``Poller``, the base class of every poller that delivers events to callbacks.

It has the public life cycle: subscribe, stop, wait, finish and dispose. A subclass adds
``start_polling``, which builds a *source* (the workflow, table or feed to poll) and passes it to
``_launch`` inside ``with self._starting()``.

A *run* is one stretch of polling, from a start to its stop, on a thread of its own. A poller has at
most one active run, and its subscribers carry over from one run to the next. A run has *ended* once
it has a reason to stop, and has *closed* once its callbacks have returned, it has tried its last
save of the checkpoint, and ``on_stop`` has been sent. A *receiver* is blinker's word for a
callback.
"""

import atexit
import contextlib
import signal
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, Self

import attrs
import blinker

from dynapoll._util.calling import call, check_callback
from dynapoll._util.fork import ForkSafeLock, in_child
from dynapoll._util.interrupts import until_signalled
from dynapoll._util.monotonic import real_monotonic
from dynapoll.checkpoints.targets import CheckpointTarget
from dynapoll.config import Config
from dynapoll.errors import DynapollError, StateError
from dynapoll.events.filtering import TypeFilter, type_filter
from dynapoll.run.assembly import assemble
from dynapoll.run.clock import Clock
from dynapoll.run.loop import Run, logger
from dynapoll.run.source import E, Source, StopReason
from dynapoll.run.stats import Stats
from dynapoll.run.sync import Latch, Section
from dynapoll.sinks.callbacks import Audience, Callbacks
from dynapoll.sinks.signals import PollerSignal, only_of_types

# The seconds to wait for a run to close, in the calls that take no timeout, such as ``dispose``.
_DEFAULT_STOP_WAIT = 5.0
# A sleeping thread needs a moment to wake and close its run, so it gets this many seconds even if
# the caller's timeout is 0.
_SHORTEST_STOP_WAIT = 0.1


@attrs.define(eq=False)
class _Start:
    """A call of ``start_polling`` that is under way.

    A stop can come from another thread or a signal handler before the new run exists. It leaves its
    reason here, and the new run is stopped as soon as it has been made.
    """

    # The reason of the first stop that came during the call, if any did.
    stopped: StopReason | None = None
    # The run that the call started, and the active run that it stopped to make way.
    run: Run[Any] | None = None
    replaced: Run[Any] | None = None
    # Set when the call has done its work, or has failed.
    over: Latch = attrs.Factory(Latch)


class Subscription:
    """The callbacks of one call of ``subscribe``.

    They stay connected until you call ``dispose`` or, if you use this as a context manager, until
    the ``with`` block ends. Dropping this object doesn't disconnect them.
    """

    def __init__(self, detachers: list[Callable[[], None]]) -> None:
        self._detachers = detachers

    def dispose(self) -> None:
        """Disconnects the callbacks, without waiting for one that is running.

        If no other event subscriber is left, polling stops. Calling this again is harmless.
        """
        detachers, self._detachers = self._detachers, []
        for detach in detachers:
            detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.dispose()


class Poller(Generic[E]):
    """The methods that all pollers share. Any thread may call any of them.

    A poller is a context manager that disposes of itself. ``subscribe`` is the simplest way to get
    its events. It also has three blinker signals, and is their sender:

    - ``on_event`` calls ``receiver(sender, event=...)`` for each event, on the polling thread or on
      one of a table's workers.
    - ``on_error`` calls ``receiver(sender, error=...)`` for each failure, on the polling thread.
    - ``on_stop`` calls ``receiver(sender, reason=...)`` on the polling thread, once for each *run*.
      A run lasts from one ``start_polling`` until the polling stops.
    """

    def __init__(self, clock: Clock | None) -> None:
        self._clock = clock
        self._audience = Audience(
            self,
            PollerSignal("Each new event.", self._wake, self._stop_if_no_subscribers),
            PollerSignal("Each failure."),
            PollerSignal("The end of each run."),
            PollerSignal("The end of each backfill."),
            Section(),
            self._drop_receivers_if_disposed,
        )
        self._calls = self._audience.calls
        self.on_event: blinker.Signal = self._audience.on_event
        self.on_error: blinker.Signal = self._audience.on_error
        self.on_stop: blinker.Signal = self._audience.on_stop
        # Guards replacing the run. Stopping doesn't take this lock, so that a signal handler can
        # stop a poller that it has interrupted. The holder calls receivers in one case only: if the
        # run's thread can't be started, the holder closes the run, and so sends on_stop. The lock
        # is re-entrant, so such a receiver may still call ``start_polling``.
        self._start_lock = ForkSafeLock()
        # The object that calls the receivers for the current run, or else for the last one.
        self._callbacks: Callbacks[E] | None = None
        self._starts: set[_Start] = set()
        self._disposed = False
        _pollers.add(self)

    @property
    def _run(self) -> Run[E] | None:
        return None if (callbacks := self._callbacks) is None else callbacks.run

    def subscribe(
        self,
        callback: Callable[[E], object],
        on_error: Callable[[DynapollError], object] | None = None,
        *,
        on_stop: Callable[[StopReason], object] | None = None,
        event_types: str | Iterable[str] | None = None,
    ) -> Subscription:
        """Calls ``callback(event)`` for each event, and returns the ``Subscription``.

        ``event_types`` limits the calls to events of one type, or of several. ``on_error(error)``
        is called for each failure, and ``on_stop(reason)`` at the end of each run.

        If ``callback`` raises, the run stops, unless the settings say otherwise. But a run with no
        checkpoint goes on for its other subscriptions, if this one has an ``on_error`` or
        ``on_stop`` to hear that it has ended.

        The poller keeps the callbacks alive, so a lambda is fine. Polling stops when the last
        subscriber leaves. Raises ``TypeError`` if a callback is an ``async def`` or isn't callable,
        and ``StateError`` if the poller has been disposed.
        """
        return self._subscribe(callback, on_error, on_stop, type_filter(event_types))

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
        if self._audience.no_waiting.has_caller:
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
        return _outcome(run, 0 if self._audience.no_waiting.has_caller else timeout)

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
        if self._audience.no_waiting.has_caller or ((run := self._run) and run.is_abandoned):
            self._disposed = True
            self._stop(StopReason.DISPOSED, 0)
            self._drop_receivers_if_disposed()
            return
        self.dispose()
        if (run := self._run) is not None and not run.closed.is_set:
            logger.warning("Polling %s is stopping, and waits for %s.", run.name, self._calls.who())
            run.wait(None)

    def _run_to_the_end(self, start: Callable[[], None]) -> StopReason:
        """Does the work of ``run``, for which ``start`` calls ``start_polling``."""
        if self._audience.no_waiting.has_caller:
            raise StateError("run() in a callback would wait for itself. Use start_polling().")

        def work() -> None:
            start()
            if signalled:  # Perhaps before the start began.
                self.stop_polling(0)
            self.wait()

        def stop() -> None:
            signalled.append(True)
            self.stop_polling(0)

        signalled: list[bool] = []
        caught = until_signalled(work, stop, lambda: None if not self._run else self._run.abandon())
        run = self._run
        if error := self.error or (run and run.failure):
            raise error
        if caught == signal.SIGINT:
            raise KeyboardInterrupt
        return run.ending.reason if run and run.ending else StopReason.STOPPED

    def _subscribe(
        self,
        callback: Callable[[E], object],
        on_error: Callable[[DynapollError], object] | None,
        on_stop: Callable[[StopReason], object] | None,
        wanted: TypeFilter | None,
        topics: Iterable[Hashable] = (None,),
        *,
        may_end_alone: bool = True,
    ) -> Subscription:
        """Does the work of ``subscribe``. ``topics`` are partition keys, and ``None`` means all."""
        self._refuse_if_disposed()
        for given in (callback, *(other for other in (on_error, on_stop) if other is not None)):
            check_callback(given)
        audience, receive, detachers = self._audience, only_of_types(callback, wanted), []
        if on_error is not None:
            detachers.append(audience.on_error.attach(lambda sender, error: on_error(error)))
        if on_stop is not None:
            detachers.append(audience.on_stop.attach(lambda sender, reason: on_stop(reason)))
        # The event receiver goes last. A run may be holding events until someone listens, and
        # delivers them the moment this receiver connects. An error or a stop may follow at once, so
        # the receivers for those must be connected already.
        subscription = Subscription(detachers)

        def receiver(sender: object, event: E) -> object:
            return receive(event)

        def end_alone() -> None:
            if subscription._detachers:
                subscription.dispose()
                if on_stop is not None:
                    call(on_stop, StopReason.RECEIVER_ERROR)

        def forget() -> None:
            audience.enders.pop(receiver, None)

        if may_end_alone and (on_error or on_stop):
            audience.enders[receiver] = end_alone
            detachers.append(forget)
        detachers.append(audience.on_event.attach(receiver, topics))
        return subscription

    @contextlib.contextmanager
    def _starting(self) -> Iterator[_Start]:
        """Wraps the whole of ``start_polling``, so that a stop at any point in it takes effect."""
        start = _Start()
        # A signal handler that interrupts this thread mustn't wait for the start to be over,
        # because the start can't go on until the handler returns. ``no_waiting`` records the
        # threads that mustn't wait, and its ``has_caller`` says whether this thread is one.
        with self._audience.no_waiting.enter():
            try:
                self._starts.add(start)
                yield start
            finally:
                self._starts.discard(start)
                start.over.set()
        if start.replaced is not None:
            self._let_close(start.replaced)

    def _launch(
        self, start: _Start, source: Source[E], config: Config, checkpoint: CheckpointTarget | None
    ) -> None:
        """Starts a run on ``source``, replacing any active run on a different source.

        Does nothing if the same source is being polled already.
        """
        alone = checkpoint is None and not config.on_failure
        callbacks = Callbacks[E](self._audience, contains_failures=alone)
        run = assemble(source, config, callbacks, checkpoint, self._clock)
        with self._start_lock:
            self._refuse_if_disposed()
            previous = self._run
            if previous and not previous.ending and previous.source.identity == source.identity:
                return
            callbacks.take_over_from(self._callbacks)
            if previous is not None and not previous.ending:
                start.replaced = previous
                previous.stop(StopReason.REPLACED)
            self._callbacks, start.run = callbacks, run
            # Checked after the run has been published above. So a concurrent stop either has marked
            # ``start`` by now, or will find the new run and stop it.
            if start.stopped is not None:
                run.stop(start.stopped)
            run.start()

    def _stop(self, reason: StopReason, timeout: float | None) -> bool:
        """Stops the current run and any start under way. Returns whether all closed in time."""
        began, starts = real_monotonic(), self._starts.copy()
        for start in starts:
            start.stopped = start.stopped or reason
        if (run := self._run) is not None:
            run.stop(reason)
        if self._audience.no_waiting.has_caller:
            timeout = 0
        elif timeout is not None and run is not None and not run.is_busy:
            timeout = max(timeout, _SHORTEST_STOP_WAIT)

        def left() -> float | None:
            return None if timeout is None else began + timeout - real_monotonic()

        if not all(start.over.wait(left()) for start in starts):
            return False
        runs = [run, *(start.run for start in starts)]
        return all(run is None or run.wait(left()) for run in runs)

    def _let_close(self, run: Run[Any]) -> None:
        """Lets a run that was replaced, or lost its subscribers, close, if that will be quick.

        The user was starting or unsubscribing, and didn't ask to wait for a stop. So this returns
        at once if the run is busy in a callback or with its store, and otherwise waits for it.
        """
        if not (run.is_busy or self._audience.no_waiting.has_caller):
            run.wait(_DEFAULT_STOP_WAIT)

    def _wake(self) -> None:
        if (run := self._run) is not None:
            run.wake()

    def _stop_if_no_subscribers(self) -> None:
        if not self.on_event.has_receivers_for(self):
            self._stop_for_want_of_subscribers()

    def _stop_for_want_of_subscribers(self) -> None:
        if (run := self._run) and not run.ending:
            run.stop(StopReason.NO_SUBSCRIBERS)
            self._let_close(run)

    def _drop_receivers_if_disposed(self) -> None:
        """Disconnects every receiver of a disposed poller, unless ``on_stop`` is still to come.

        ``announced`` says that it has been sent. Both ``dispose`` and the closing run call this,
        since they can come in either order.
        """
        if self._disposed and ((last := self._callbacks) is None or last.announced):
            audience = self._audience
            for receivers in (audience.on_event, audience.on_error, audience.on_stop):
                receivers.clear()
            audience.enders.clear()
            audience.on_backfilled.clear()

    def _refuse_if_disposed(self) -> None:
        if self._disposed:
            raise StateError("This poller has been disposed. Make a new one.")


def _outcome(run: Run[Any] | None, timeout: float | None) -> StopReason | None:
    """Waits for ``run`` to close, and returns its reason, or ``None`` if it isn't closed."""
    return run.ending.reason if run and run.wait(timeout) and run.ending else None


def _warn_of_early_exit() -> None:
    runs = [run for poller in list(_pollers) if (run := poller._run) and not run.ending]
    if any(real_monotonic() - run.made_at < 1 for run in runs):
        logger.warning(
            "Python is exiting just after start_polling(), which returns at once, so polling "
            "stops here. Call run() in its place, or wait() after it."
        )


atexit.register(_warn_of_early_exit)  # This precedes the stopping of runs, which registered first.
_pollers: weakref.WeakSet[Poller[Any]] = weakref.WeakSet()


def _forget_runs() -> None:
    """Resets each poller in a forked child, which has none of the threads, to never started."""
    for poller in list(_pollers):
        poller._callbacks = None
        poller._starts.clear()
        poller._calls.running.clear()
        poller._audience.no_waiting.threads.clear()


in_child(_forget_runs)
