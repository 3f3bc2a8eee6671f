"""The sink that gives a run's events to a poller's callbacks, one event at a time."""

from collections.abc import Iterable, Sequence
from threading import get_ident
from typing import Any

from dynapoll._util.calling import check_result
from dynapoll._util.monotonic import real_monotonic
from dynapoll.run.loop import Run
from dynapoll.run.sink import HANDLED, Batch, Call, Outcome, Sink
from dynapoll.run.source import StopReason
from dynapoll.run.takers import Taker
from dynapoll.sinks.audience import Audience, Subscriber
from dynapoll.sinks.batches import Batches
from dynapoll.sinks.failures import Failures
from dynapoll.sinks.policy import after_backfilled, is_an_interruption


class Callbacks(Sink):
    """Calls the receivers in the order they connected. One that raises doesn't stop the rest."""

    taker = None

    def __init__(self, run: Run[Any], audience: Audience) -> None:
        self._run, self._audience, self._failures = run, audience, Failures(run, audience)
        self._signal, self._calls = audience.on_event, audience.calls
        self.needs_originals = self._failures.policy.needs_originals
        run.report = self._failures.report
        # A ``version`` of on_event, and the keys of its receivers at that version.
        self._cached: tuple[object, list[Any]] = None, []
        self._batches: dict[Subscriber, Sink] = {}
        self._has_had_receivers = False

    def outlets(self) -> Sequence[Sink]:
        signal = self._signal
        self._has_had_receivers = self._has_had_receivers or signal.has_plain_receivers()
        self._batches = {
            subscriber: self._batches.get(subscriber)
            or Batches(self._run, signal, subscriber, self._failures)
            for subscriber in signal.for_batches.copy()
        }
        return [self] * self._has_had_receivers + list(self._batches.values())

    def has_listeners(self) -> bool:
        return self._signal.has_receivers_for(self._audience.sender)

    def take(self, batch: Batch) -> Outcome:
        event, signal, sender = batch.entries[0].event, self._signal, self._audience.sender
        if signal.is_muted:
            return self._failures.muted(batch)
        # This does what signal.receivers_for does, but with the keys cached, and without the
        # wrapper that gives a subscriber's callback the form of a receiver.
        (version, keys), present = self._cached, signal.version
        if signal.by_topic and (partition_of := self._run.source.partition_of):
            keys = signal.keys_for(sender, partition_of(event))
        elif version is not present:
            self._cached = _, keys = present, signal.keys_for(sender)
        if batch.gate is not None:
            keys = self._screen(batch, keys)
        outcome: Outcome | None = None
        raised: dict[Taker, BaseException] = {}
        returned: list[Taker] = []
        self._calls.running[me := get_ident()] = event, real_monotonic()
        for key in keys:
            try:
                if type(taker := signal.takers.get(key)) is Subscriber:
                    if taker.wanted is not None and not taker.wanted.matches(event):
                        outcome = outcome or Call.UNWANTED
                        continue
                    result = taker.callback(event)
                elif taker is not None and (receiver := signal.receiver(key)) is not None:
                    result = receiver(sender, event=event)
                else:
                    continue
                if result is not None:
                    check_result(result)
                outcome = HANDLED
                returned.append(taker)
            except BaseException as cause:  # Even sys.exit() mustn't end the thread.
                if is_an_interruption(cause):
                    self._calls.end(me)
                    raise
                assert taker is not None
                raised[taker] = cause
        self._calls.end(me)
        if raised or batch.gate is not None:
            batch.marks = self._marks(keys, returned, raised, event)
        if raised:
            batch.failers = list(raised)
            return self._failures.raised(batch, raised)
        return outcome or self._uncalled(batch, present)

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

    def _screen(self, batch: Batch, keys: list[Any]) -> list[Any]:
        """Returns the keys of those who may have the event, and notes who must wait."""
        [entry], admitted, held = batch.entries, [], []
        for key in keys:
            if (taker := self._signal.takers.get(key)) is None or taker.has(entry.taken):
                continue
            if batch.failers and taker not in batch.failers:  # A retry is only for those.
                continue
            if _wants(taker, entry.event) and not all(map(taker.has, batch.gate or ())):
                held.append(taker)
            else:
                admitted.append(key)
        batch.held = held
        return admitted

    def _marks(
        self, keys: list[Any], returned: list[Taker], failers: Iterable[Taker], event: Any
    ) -> list[Taker | str]:
        # A call counts even if its subscription was disposed of while it ran.
        marks = [mark for taker in returned for mark in taker.marks()]
        for taker in map(self._signal.takers.get, keys):
            if taker is not None and taker not in failers and not _wants(taker, event):
                marks.append(taker)
        return marks

    def _uncalled(self, batch: Batch, version: object) -> Outcome:
        if batch.failers and self.has_listeners():
            return self._failures.gone(batch)
        has_others = self._signal.by_topic or (batch.gate is not None and self.has_listeners())
        # A newcomer may have connected since the keys were read. It must get the event.
        has_newcomer = self._run.has_new_listeners or self._signal.version is not version
        return Call.UNWANTED if has_others and not has_newcomer else Call.NOT_MADE


def _wants(taker: Taker, event: Any) -> bool:
    return not isinstance(taker, Subscriber) or taker.wants(event)
