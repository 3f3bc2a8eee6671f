"""The sink that gives a run's events to a poller's callbacks."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from dynapoll._util.calling import check_result
from dynapoll._util.fork import ForkSafeLock
from dynapoll._util.monotonic import real_monotonic
from dynapoll.errors import DynapollError, ReceiverError, StateError
from dynapoll.run.loop import Run
from dynapoll.run.narration import log_error
from dynapoll.run.sink import HANDLED, Action, Call, Entry, Failed, Outcome, Sink
from dynapoll.run.source import StopReason
from dynapoll.sinks.audience import NOT_WANTED, Audience, Subscriber, guarded
from dynapoll.sinks.policy import Policy, after_backfilled, is_an_interruption


class Callbacks(Sink):
    """Calls the receivers in the order they connected. One that raises doesn't stop the rest."""

    def __init__(self, run: Run[Any], audience: Audience) -> None:
        self._run, self._audience, self._policy = run, audience, Policy(run)
        self._signal, self._calls = audience.on_event, audience.calls
        # A ``version`` of on_event, and the keys of its receivers at that version.
        self._cached: tuple[object, list[Any]] = None, []
        # For each error that has ended a subscription, what to call once it has been reported.
        self._farewells: dict[DynapollError, Callable[[], None]] = {}
        # Keeps workers that fail together from each counting on the other's subscription.
        self._ending_alone = ForkSafeLock()

    def has_listeners(self) -> bool:
        return self._signal.has_receivers_for(self._audience.sender)

    def take(self, entries: list[Entry]) -> Outcome:
        entry, signal, sender = entries[0], self._signal, self._audience.sender
        event = entry.event
        if signal.is_muted:
            return self._muted(entry)
        # This does what signal.receivers_for does, but with the keys cached, and without the
        # wrapper that gives a subscriber's callback the form of a receiver.
        version, keys = self._cached
        if entry.receivers is not None:
            keys = list(entry.receivers)
        elif signal.by_topic and (partition_of := self._run.source.partition_of):
            keys = signal.keys_for(sender, partition_of(event))
        elif version is not (present := signal.version):
            self._cached = _, keys = present, signal.keys_for(sender)
        if self._policy.needs_originals:
            self._policy.keep_original(entry)
        outcome, raised = None, {}
        self._calls.running[me := get_ident()] = event, real_monotonic()
        for key in keys:
            try:
                if (receiver := signal.attached.get(key)) is not None:
                    result = receiver.callback(event)
                elif (receiver := signal.receiver(key)) is not None:
                    result = receiver(sender, event=event)
                else:
                    continue
                if result is None or check_result(result) is not NOT_WANTED:
                    outcome = HANDLED
                elif outcome is None:
                    outcome = Call.UNWANTED
            except BaseException as cause:  # Even sys.exit() mustn't end the thread.
                if is_an_interruption(cause):
                    self._calls.end(me)
                    raise
                raised[key] = receiver, cause
        self._calls.end(me)
        if raised:
            return self._fail(entry, raised)
        return outcome or self._unheard(entry)

    def backfilled(self, generation: int) -> Outcome:
        outcome, sender = Call.NOT_MADE, self._audience.sender
        try:
            for receiver in self._audience.on_backfilled.receivers_for(sender):
                check_result(receiver(sender, generation=generation))
                outcome = HANDLED
        except BaseException as cause:
            if is_an_interruption(cause):
                raise
            return after_backfilled(cause)
        if outcome is Call.NOT_MADE:  # A later run makes the call.
            self._run.stop(StopReason.NO_SUBSCRIBERS)
        return outcome

    def report(self, error: DynapollError) -> None:
        """Sends an error to ``on_error`` or, if nobody listens there, to the log."""
        with self._calls.during(error, is_timed=False):
            if not self._audience.tell(self._audience.on_error, error=error):
                log_error(error)
            if farewell := self._farewells.pop(error, None):
                guarded("on_stop", farewell)

    def _muted(self, entry: Entry) -> Outcome:
        if not self._audience.on_backfilled.receivers:
            return Call.MUTED
        cause = StateError("on_event can't be muted with on_backfilled")
        return Failed([ReceiverError(entry.event, cause)], Action.STOP)

    def _unheard(self, entry: Entry) -> Outcome:
        if entry.receivers is not None and self.has_listeners():
            gone = StateError("it was disconnected before it could be tried again")
            return self._policy.after(entry, [gone], is_last=True)
        return Call.UNWANTED if self._signal.by_topic else Call.NOT_MADE

    def _fail(self, entry: Entry, raised: dict[Any, tuple[Any, BaseException]]) -> Outcome:
        """Applies the policy or, where that is safe, ends only the subscriptions that raised."""
        entry.receivers, (culprits, causes) = list(raised), zip(*raised.values(), strict=True)
        failed, run = self._policy.after(entry, causes), self._run
        if failed.then is not Action.STOP or run.checkpoint or run.config.on_failure:
            return failed
        with self._ending_alone:
            would_hear = all(isinstance(c, Subscriber) and c.may_end_alone for c in culprits)
            if not (would_hear and self._signal.receivers.keys() - entry.receivers):
                return failed
            for error, culprit in zip(failed.errors, culprits, strict=True):
                error.sequel = "Its subscription is ended."
                self._farewells[error] = culprit.end_alone()
        return Failed(failed.errors, Action.SKIP)
