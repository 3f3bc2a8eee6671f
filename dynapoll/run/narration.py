"""Logs a run's milestones, so that an operator can tell what it is doing."""

import logging
from collections.abc import Callable
from math import inf
from typing import Any

from dynapoll.errors import DynapollError, SourceError
from dynapoll.run.life import Ending, State
from dynapoll.run.source import Source, StopReason
from dynapoll.run.state import SAVED, RunState

logger = logging.getLogger("dynapoll")

_BACKFILL_LINE_EVERY = 30.0
# Long enough for a program that starts polling and then subscribes, on a busy machine.
_HOLD_WARNING_AFTER = 3.0
_WHY_IT_STOPPED = {
    StopReason.COMPLETED: "the workflow completed",
    StopReason.FAILED: "the workflow failed",
    StopReason.FINISHED: "it had caught up and was asked to finish",
    StopReason.STOPPED: "it was asked to",
    StopReason.REPLACED: "its poller was started again",
    StopReason.NO_SUBSCRIBERS: "it had no subscribers",
    StopReason.IDLE: "nothing new came within idle_timeout",
    StopReason.RECEIVER_ERROR: "a handler failed",
    StopReason.SOURCE_ERROR: "of an error",
    StopReason.DISPOSED: "its poller was disposed",
}


class Narrator:
    def __init__(
        self, name: str, source: Source[Any], state: RunState, note: Callable[[str], None]
    ) -> None:
        self._name, self._source, self._state, self._note = name, source, state, note
        # True from when the run stands by until it is running again.
        self.is_standing_by = False
        self._has_started = False
        self._backfill_line_due: float | None = None
        self._hold_warning_due: float | None = None

    def tell_of(self, state: State, now: float) -> None:
        if state is State.STANDING_BY and not self.is_standing_by:
            self.is_standing_by, self._backfill_line_due = True, None
            self._log("Standing by until the checkpoint is free…", is_note=True)
        elif state is State.RUNNING:
            if self.is_standing_by:
                self.is_standing_by = False
                self._log("Took over the checkpoint, and is delivering.", is_note=True)
            if not self._has_started:
                self._has_started = True
                self._log_start()
        if self._has_started and not self.is_standing_by:
            self._log_backfill(now)

    def tell_of_hold(self, is_held: bool, now: float) -> float:
        """Warns once if events wait too long for a listener. Returns when to call again."""
        if not is_held:
            self._hold_warning_due = None
        elif self._hold_warning_due is None:
            self._hold_warning_due = now + _HOLD_WARNING_AFTER
        elif now >= self._hold_warning_due:
            self._hold_warning_due = inf
            logger.warning(
                "Polling %s is on hold: on_event has no receiver. connect() keeps only a weak "
                "reference, so a lambda or local function vanishes at once. "
                "Use subscribe(), or connect(..., weak=False).",
                self._name,
            )
        return self._hold_warning_due or inf

    def end(self, ending: Ending, parked: int) -> None:
        if parked and ending.reason in {StopReason.FINISHED, StopReason.IDLE}:
            logger.warning(
                "Polling %s has ended with %s parked. Each start on its checkpoint tries again.",
                self._name,
                "1 event" if parked == 1 else f"{parked:,} events",
            )
        why = "" if ending.error is None else f" {ending.error}"
        self._log(f"Stopped, because {_WHY_IT_STOPPED[ending.reason]}.{why}")

    def _log_start(self) -> None:
        given = self._source.given_start
        if self._state.origin is None:
            self._log(f"Starting from {given or self._source.default_start}.")
        elif given is not None and self._state.origin == SAVED:
            cure = "use another checkpoint"
            if self._source.partition_of is not None:  # A whole table, which can be rewound.
                cure += " or 'dynapoll checkpoint rewind'"
            text = f"Resuming from the checkpoint, so {given} is not used."
            self._log(f"{text} To start elsewhere, {cure}.", is_note=True)
        else:
            self._log(f"Resuming from {self._state.origin}.")

    def _log_backfill(self, now: float) -> None:
        if (progress := self._source.backfill) is None:
            if self._backfill_line_due is not None:
                self._backfill_line_due = None
                self._log("The backfill is complete.")
        elif self._backfill_line_due is None or now >= self._backfill_line_due:
            self._backfill_line_due = now + _BACKFILL_LINE_EVERY
            self._log(f"Backfilling: {progress}.")

    def _log(self, text: str, *, is_note: bool = False) -> None:
        logger.info("Polling %s. %s", self._name, text)
        if is_note:
            self._note(text)


def log_error(error: DynapollError) -> None:
    """Logs an error that nobody listens for. A read that will be tried again is only a warning."""
    if isinstance(error, SourceError) and error.retry_in is not None:
        logger.warning("%s Trying again in %.3g s.", error, error.retry_in)
    else:
        logger.error("%s", error, exc_info=None if isinstance(error, SourceError) else error)
