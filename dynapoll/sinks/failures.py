"""Turns what a poller's callbacks raise into outcomes, and tells the subscribers of errors."""

from collections.abc import Callable, Mapping
from typing import Any

from dynapoll._util.fork import ForkSafeLock
from dynapoll.errors import DynapollError, ReceiverError, StateError
from dynapoll.run.loop import Run
from dynapoll.run.narration import log_error
from dynapoll.run.sink import Action, Batch, Call, Failed, Outcome
from dynapoll.run.takers import Taker
from dynapoll.sinks.audience import Audience, Subscriber, guarded
from dynapoll.sinks.policy import Policy


class Failures:
    """Shared by all the sinks of one run of a poller, whose workers may call it together."""

    def __init__(self, run: Run[Any], audience: Audience) -> None:
        self._run, self._audience, self.policy = run, audience, Policy(run)
        # For each error that has ended a subscription, what to call once it has been reported.
        self._farewells: dict[DynapollError, Callable[[], None]] = {}
        # Keeps workers that fail together from each counting on the other's subscription.
        self._ending_alone = ForkSafeLock()

    def raised(self, batch: Batch, causes: Mapping[Taker, BaseException]) -> Outcome:
        """Applies the policy or, where that is safe, ends only the subscriptions that raised."""
        failed, run = self.policy.after(batch, list(causes.values())), self._run
        if failed.then is not Action.STOP or run.checkpoint or run.config.on_failure:
            return failed
        culprits = [c for c in causes if isinstance(c, Subscriber) and c.may_end_alone]
        with self._ending_alone:
            has_others = set(self._audience.on_event.takers.copy().values()) - causes.keys()
            if len(culprits) < len(causes) or not has_others:
                return failed
            for error, culprit in zip(failed.errors, culprits, strict=True):
                error.sequel = "Its subscription is ended."
                self._farewells[error] = culprit.end_alone()
        return Failed(failed.errors, Action.SKIP)

    def gone(self, batch: Batch) -> Outcome:
        cause = StateError("it was disconnected before it could be tried again")
        return self.policy.after(batch, [cause], is_last=True)

    def muted(self, batch: Batch) -> Outcome:
        if not self._audience.on_backfilled.receivers:
            return Call.MUTED
        cause = StateError("on_event can't be muted with on_backfilled")
        return Failed([ReceiverError(batch.entries[0].event, cause)], Action.STOP)

    def report(self, error: DynapollError) -> None:
        """Sends an error to ``on_error`` or, if nobody listens there, to the log."""
        with self._audience.calls.during(error, is_timed=False):
            if not self._audience.tell(self._audience.on_error, error=error):
                log_error(error)
            if farewell := self._farewells.pop(error, None):
                guarded("on_stop", farewell)
