"""The sink that gives one subscriber its events in lists."""

from typing import Any

from dynapoll._util.calling import call
from dynapoll._util.text import quoted
from dynapoll.config import values
from dynapoll.errors import ConfigError
from dynapoll.run.loop import Run
from dynapoll.run.sink import HANDLED, Batch, Call, Outcome, Sink
from dynapoll.sinks.audience import Subscriber
from dynapoll.sinks.failures import Failures
from dynapoll.sinks.policy import is_an_interruption
from dynapoll.sinks.signals import PollerSignal


def batch_limits(max_size: object, max_wait: object) -> tuple[int, float]:
    """Returns the user's limits on a batch, or raises ``ConfigError``."""
    if not isinstance(max_size, int) or isinstance(max_size, bool) or max_size < 1:
        raise ConfigError(f"max_size must be a whole number, 1 or more, not {quoted(max_size)}.")
    try:
        return max_size, values.seconds(max_wait)
    except ValueError as error:
        raise ConfigError(f"max_wait must be {error}, not {quoted(max_wait)}.") from None


class Batches(Sink):
    reads_ahead = True

    def __init__(
        self, run: Run[Any], signal: PollerSignal, subscriber: Subscriber, failures: Failures
    ) -> None:
        assert subscriber.limits is not None
        self.max_size, self.max_wait = subscriber.limits
        self.taker, self.needs_originals = subscriber, failures.policy.needs_originals
        self.wants = subscriber.wants if subscriber.is_choosy else None
        self._run, self._signal = run, signal
        self._subscriber, self._failures = subscriber, failures

    def take(self, batch: Batch) -> Outcome:
        subscriber = self._subscriber
        if self._signal.is_muted:
            return self._failures.muted(batch)
        if subscriber not in self._signal.for_batches:
            if not self._run.sink.has_listeners() or self._run.has_new_listeners:
                return Call.NOT_MADE
            return self._failures.gone(batch) if batch.failures else Call.UNWANTED
        events = [entry.event for entry in batch.entries]
        try:
            with self._run.calls.during(events[0], is_timed=True):
                if subscriber.wanted is not None:
                    all(map(subscriber.wanted.matches, events))  # It raises if it can't tell.
                call(subscriber.callback, events)
        except BaseException as cause:
            if is_an_interruption(cause):
                raise
            return self._failures.raised(batch, {subscriber: cause})
        return HANDLED
