"""Decides what follows when a handler raises: another try, or else to skip, stop or park."""

import pickle
import threading
from collections.abc import Sequence
from math import inf
from typing import Any

from dynapoll.config.parts import Pace
from dynapoll.errors import BackfilledError, ConfigError, ReceiverError
from dynapoll.events.filtering import removal_hint
from dynapoll.run.lanes import backoff
from dynapoll.run.loop import Run
from dynapoll.run.sink import Action, Batch, Failed

_SEQUELS = {
    Action.SKIP: "It is skipped.",
    Action.PARK: "It is parked.",
    Action.STOP: "",
    Action.HALVE: "It is halved, to find the events that fail alone.",
}


class Policy:
    """A run's settings for failing handlers. Raises ``ConfigError`` if they can't apply."""

    def __init__(self, run: Run[Any]) -> None:
        self._config = config = run.config
        self._retries = inf if config.retries == "forever" else float(config.retries)
        self.on_failure = Action(config.on_failure or "stop")
        self.needs_originals = self._retries > 0 or self.on_failure is Action.PARK
        if self.on_failure is Action.PARK and run.source.partition_of is None:
            raise ConfigError(
                "on_failure='park' is only for a whole table, since the events of one workflow or "
                "feed must all come in order. Use 'stop' or 'skip', with retries if you like."
            )
        if self.on_failure is Action.PARK and run.checkpoint is None:
            raise ConfigError(
                "on_failure='park' needs a checkpoint (--checkpoint), to keep the parked events in."
            )

    def after(self, batch: Batch, causes: Sequence[BaseException], is_last: bool = False) -> Failed:
        """Returns the outcome of a try that raised. ``is_last`` says that no retry is possible."""
        events, is_parked = [entry.event for entry in batch.entries], batch.entries[0].parked
        attempt = batch.failures + (not batch.is_half)
        may_retry = not (is_last or is_parked or batch.is_half) and attempt <= self._retries
        then: Action | float = Action.PARK if is_parked else self.on_failure
        if may_retry and all(isinstance(cause, Exception) for cause in causes):
            then = backoff(Pace.of(self._config), attempt)
        elif len(events) > 1 and then is not Action.STOP:
            then = Action.HALVE
        for entry in batch.entries:
            if entry.original is not None:
                entry.event = pickle.loads(entry.original)
        if then is Action.HALVE and batch.is_half:  # One bad event shouldn't make ten reports.
            return Failed([], then)
        errors = [ReceiverError(events[0], cause, attempt, events) for cause in causes]
        for error in errors:
            error.hint = removal_hint(self._config, events)
            if isinstance(then, Action):
                stays = is_parked and then is Action.PARK
                error.sequel = "It stays parked." if stays else _SEQUELS[then]
            else:
                error.retry_in = then
        return Failed(errors, then)


def after_backfilled(cause: BaseException) -> Failed:
    return Failed([BackfilledError(None, cause)], Action.STOP)


def is_an_interruption(cause: BaseException) -> bool:
    """Returns whether this may have come from a signal handler, and so isn't the event's fault."""
    is_on_main = threading.current_thread() is threading.main_thread()
    return is_on_main and not isinstance(cause, Exception)
