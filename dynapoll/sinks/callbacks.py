"""Delivers a run's events, errors and ending to the callbacks that are connected to a poller.

A *run* is one stretch of polling, from a start to its stop, and a *receiver* is blinker's word for
a callback. A poller keeps its receivers in one ``Audience``, and makes a new ``Callbacks`` for each
run. Receivers are called on the run's thread, except that with several workers the event receivers
are called on those.

A receiver that raises doesn't keep the event from the other receivers. This module only collects
the exceptions. Whether the event is then retried, skipped or parked is decided in ``ledger.py``.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic

import attrs

from dynapoll._util.calling import check_result
from dynapoll._util.tracebacks import safe_to_print
from dynapoll.errors import CheckpointError, DynapollError, ReceiverError, StateError
from dynapoll.run.calls import Calls
from dynapoll.run.destination import Destination
from dynapoll.run.ledger import Call, Entry, Failed, Outcome
from dynapoll.run.loop import Run, log_error, logger
from dynapoll.run.source import Backfilled, E, StopReason
from dynapoll.run.sync import Section
from dynapoll.sinks.policy import Action
from dynapoll.sinks.signals import NOT_WANTED, PollerSignal

# An alias, because looking up an enum's member for each event takes measurable CPU in a backlog.
_HANDLED = Call.HANDLED


@attrs.frozen
class Audience:
    """A poller's signals, and the other things that all of its runs share."""

    # The poller, which each receiver gets as its first argument.
    sender: object
    on_event: PollerSignal
    on_error: PollerSignal
    on_stop: PollerSignal
    on_backfilled: PollerSignal
    # The threads that must not wait for a run to close, since the run may be waiting for them.
    # These are the runs' own threads, their workers, and any thread inside ``start_polling``.
    no_waiting: Section
    # Called after each run has sent on_stop.
    after_stop: Callable[[], None]
    calls: Calls = attrs.Factory(Calls)
    # For each event receiver whose subscriber would hear of it, a function that ends only its
    # subscription, with ``RECEIVER_ERROR``.
    enders: dict[object, Callable[[], None]] = attrs.Factory(dict)


class Callbacks(Destination[E], Generic[E]):
    """Calls a poller's receivers on behalf of one of its runs.

    Two runs of the same poller never call receivers at the same time, because each waits in
    ``prepare`` until the earlier ones have closed.
    """

    on_failure = Action.STOP

    def __init__(self, audience: Audience, *, contains_failures: bool) -> None:
        """With ``contains_failures``, a failure may end only its own subscription."""
        self._contains_failures = contains_failures
        # Ends each subscription whose last try has failed, once the failure has been reported.
        self._to_end: list[Callable[[], None]] = []
        # Whether on_stop has been sent.
        self.announced = False
        self.calls = audience.calls
        self._audience = audience
        # The runs that must close before this one calls anybody, oldest first.
        self._earlier: list[Callbacks[E]] = []
        # Whether this run has opened its checkpoint, and whether it has closed it.
        self._resumed = self._saved = False
        # A ``version`` of on_event, and the keys of its receivers at that version.
        self._cached: tuple[object, list[Any]] = None, []

    def take_over_from(self, previous: "Callbacks[E] | None") -> None:
        """Resumes the last run's position if the source is the same, and opens the checkpoint.

        ``start_polling`` calls this, so that a bad checkpoint raises ``CheckpointError`` there. But
        if an earlier run may still be writing its checkpoint, the work is left for ``prepare`` to
        do on the new run's thread, and a bad checkpoint then ends that run instead.
        """
        self._earlier = [*previous._earlier, previous] if previous else []
        if not any(earlier._is_opening_or_closing() for earlier in self._earlier):
            self._resume()

    def _is_opening_or_closing(self) -> bool:
        """Returns whether the next run must wait before it opens its checkpoint.

        This is True at two times: before this run has opened its checkpoint, and between this run's
        end and its closing of the checkpoint.
        """
        return not self._saved and (self.run.ending is not None or not self._resumed)

    def _resume(self) -> None:
        run: Run[E] = self.run
        previous = next((e.run for e in reversed(self._earlier) if e._resumed), None)
        if previous is not None and previous.source.identity == run.source.identity:
            run.state.carry_on(previous.state)
        run.checkpoint.open(run)
        self._resumed = True

    def thread_scope(self) -> contextlib.AbstractContextManager[None]:
        """Marks the thread as one that must not wait for a run, since it calls receivers."""
        return self._audience.no_waiting.enter()

    def has_listeners(self) -> bool:
        """Returns whether ``on_event`` has any receiver for this poller."""
        return self._audience.on_event.has_receivers_for(self._audience.sender)

    def prepare(self) -> None:
        """Waits for the poller's earlier runs to close, then resumes if it hasn't yet."""
        for earlier in self._earlier:
            earlier.run.closed.wait()
        if not self._resumed:
            self._resume()
        self._earlier = []

    def deliver(self, entries: Iterator[Entry]) -> None:
        """Calls the receivers for each event in turn, on the run's thread."""
        self.call_each(entries, self.report)

    def call(self, entry: Entry) -> Outcome:
        """Gives one event to its receivers, in the order they connected, and returns the outcome.

        If any receiver raises, the outcome is ``Failed``. If nobody is connected at all, it is
        ``NOT_MADE``, so the event stays undelivered.

        On a retry, only the receivers that raised at the last try are called. If all of those have
        disconnected while others still listen, the event fails with no more retries.
        """
        signal, sender, event = self._audience.on_event, self._audience.sender, entry.event
        if signal.is_muted:
            if not self._audience.on_backfilled.receivers:
                return Call.MUTED
            return Failed([StateError("on_event can't be muted with on_backfilled")], is_fatal=True)
        # This does what signal.receivers_for does, but with the keys cached. Calling that for each
        # event would add a tenth to the time that a backlog takes.
        version, keys = self._cached
        if entry.receivers is not None:
            keys = list(entry.receivers)
        elif signal.by_topic and (partition_of := self.run.source.partition_of):
            keys = signal.keys_for(sender, partition_of(event))
        elif version is not (present := signal.version):
            self._cached = _, keys = present, signal.keys_for(sender)
        outcome, failed, receivers = None, None, signal.receivers
        for key in keys:
            if (reference := receivers.get(key)) and (receiver := reference()) is not None:
                try:
                    if (result := receiver(sender, event=event)) is not NOT_WANTED:
                        if result is not None:
                            check_result(result)
                        outcome = _HANDLED
                    elif outcome is None:
                        outcome = Call.UNWANTED
                except BaseException as cause:  # Even sys.exit() mustn't end the thread.
                    failed = failed or Failed([], [])
                    failed.causes.append(cause)
                    failed.receivers.append(key)
        if failed is not None:
            return attrs.evolve(failed, contain=self._containment(failed.receivers))
        if outcome is not None:
            return outcome
        if entry.receivers is not None and self.has_listeners():
            gone = StateError("it was disconnected before it could be tried again")
            return Failed([gone], is_last=True)
        return Call.UNWANTED if signal.by_topic else Call.NOT_MADE

    def _containment(self, keys: list[object]) -> Callable[[], None] | None:
        """Returns a function that ends these receivers' subscriptions, if the run may go on."""
        signal, enders = self._audience.on_event, self._audience.enders
        ends = [enders.get(signal.receivers.get(key, lambda: None)()) for key in keys]
        if self._contains_failures and all(ends) and len(signal.receivers) > len(keys):
            return lambda: self._to_end.extend(filter(None, ends))
        return None

    def call_on_backfilled(self, call: Backfilled) -> Outcome:
        """Calls each receiver of ``on_backfilled``, up to the first that raises.

        If no receiver is connected any more, the run is stopped, and a later run makes the call.
        """
        outcome, sender = Call.NOT_MADE, self._audience.sender
        try:
            for receiver in self._audience.on_backfilled.receivers_for(sender):
                check_result(receiver(sender, generation=call.generation))
                outcome = Call.HANDLED
        except BaseException as cause:
            return Failed([cause])
        if outcome is Call.NOT_MADE:
            self.run.stop(StopReason.NO_SUBSCRIBERS)
        return outcome

    def report(self, error: DynapollError) -> None:
        """Counts an error, and sends it to ``on_error`` or, if nobody listens there, to the log."""
        self.run.errors += 1
        with self.calls.during(error, is_timed=False):
            if not self._tell(self._audience.on_error, error=error):
                log_error(error)
            if isinstance(error, ReceiverError) and self._to_end:
                try:
                    self._to_end.pop(0)()
                except BaseException as cause:
                    logger.error("A poller's on_stop raised", exc_info=safe_to_print(cause))

    def wrap_up(self) -> None:
        """Saves and closes the checkpoint, and then sends ``on_stop``, even if the save failed."""
        try:
            self.run.checkpoint.close()
        except CheckpointError as error:
            self.run.crash(error)
        finally:
            self._saved = True
            self._announce()

    def _announce(self) -> None:
        assert self.run.ending is not None
        try:
            self._tell(self._audience.on_stop, reason=self.run.ending.reason)
        finally:
            self.announced = True
            self._audience.after_stop()

    def _tell(self, signal: PollerSignal, **payload: Any) -> bool:
        """Calls each receiver of ``on_error`` or ``on_stop``, and returns whether there was any.

        An exception in one of these receivers is only logged.
        """
        heard = False
        for receiver in () if signal.is_muted else signal.receivers_for(self._audience.sender):
            heard = True
            try:
                check_result(receiver(self._audience.sender, **payload))
            except BaseException as cause:
                logger.error(
                    "A receiver of a poller's %s raised", *payload, exc_info=safe_to_print(cause)
                )
        return heard
