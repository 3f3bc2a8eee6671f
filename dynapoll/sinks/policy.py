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
from dynapoll.run.sink import Action, Entry, Failed

_SEQUELS = {Action.SKIP: "It is skipped.", Action.PARK: "It is parked.", Action.STOP: ""}


class Policy:
    """A run's settings for failing handlers. Raises ``ConfigError`` if they can't apply."""

    def __init__(self, run: Run[Any]) -> None:
        self._config = config = run.config
        self._retries = inf if config.retries == "forever" else float(config.retries)
        self.on_failure = Action(config.on_failure or "stop")
        # A handler may modify its event, but a retry or a parked event must be as it was read.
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

    def keep_original(self, entry: Entry) -> None:
        if self.needs_originals and entry.original is None:
            entry.original = pickle.dumps(entry.event)

    def after(self, entry: Entry, causes: Sequence[BaseException], is_last: bool = False) -> Failed:
        """Returns the outcome of a try that raised. ``is_last`` says that no retry is possible."""
        attempt = entry.failures + 1
        errors = [ReceiverError(entry.event, cause, attempt) for cause in causes]
        may_retry = not is_last and all(isinstance(cause, Exception) for cause in causes)
        then: Action | float = self.on_failure
        if entry.is_parked:
            then = Action.PARK
        elif may_retry and attempt <= self._retries:
            then = backoff(Pace.of(self._config), attempt)
        for error in errors:
            error.hint = removal_hint(self._config, entry.event)
            if isinstance(then, Action):
                error.sequel = "It stays parked." if entry.is_parked else _SEQUELS[then]
            else:
                error.retry_in = then
        if entry.original is not None:
            entry.event = pickle.loads(entry.original)
        return Failed(errors, then)


def after_backfilled(cause: BaseException) -> Failed:
    return Failed([BackfilledError(None, cause)], Action.STOP)


def is_an_interruption(cause: BaseException) -> bool:
    """Returns whether this may have come from a signal handler, and so isn't the event's fault."""
    is_on_main = threading.current_thread() is threading.main_thread()
    return is_on_main and not isinstance(cause, Exception)
