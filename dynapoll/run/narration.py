"""Logs the milestones of a run, so that an operator can tell what a poller is doing.

A *run* is one stretch of polling. Its milestones are where it starts, when it *stands by* (because
another process may hold the shared checkpoint), when it takes the checkpoint over, how its
*backfill* (the delivery of a table's existing items) is going, and why it stopped. Every line goes
to the ``dynapoll`` logger at level INFO.
"""

import logging
from collections.abc import Callable
from typing import Any

from dynapoll._util.text import printable
from dynapoll.checkpoints.run_state import RunState
from dynapoll.run.scheduler import Ending, Phase
from dynapoll.run.source import Source, StopReason

logger = logging.getLogger("dynapoll")

# The seconds between lines about a backfill.
_PROGRESS_EVERY = 30.0
# A *phase* is what the scheduler last told the run to do. The run is in one of the phases below
# only while the checkpoint is its own. (HOLDING means that events wait until somebody listens.)
_AT_WORK = (Phase.READING, Phase.HOLDING, Phase.DELIVERING, Phase.WAITING)
# Every StopReason must be here. Otherwise ``end`` raises KeyError while the run is closing, and a
# poller then skips its last save and its on_stop.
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
    """Watches the steps of one run, and logs each milestone when it is reached.

    The run calls this on its own thread. Other threads only read ``is_standing_by``.
    """

    def __init__(self, source: Source[Any], state: RunState, note: Callable[[str], None]) -> None:
        """``note`` is called with the few lines that should also be shown at a terminal.

        Those are the lines about standing by, taking over, and a starting point that was ignored.
        """
        self._name = printable(source.name, 80)
        self._source = source
        self._state = state
        self._note = note
        self._has_started = False
        # True from when the run stands by until its first step in one of the ``_AT_WORK`` phases.
        # The checkpoint has usually been loaded by then, but not always: a run that regains it
        # while workers are still in calls is WAITING for those first, and loads afterwards.
        self.is_standing_by = False
        # When to log the backfill's progress next, or None if no backfill is running.
        self._progress_due: float | None = None

    def step(self, phase: Phase, now: float) -> None:
        """Logs any milestone that the run has reached. Called before each step is carried out."""
        if phase is Phase.STANDING_BY and not self.is_standing_by:
            self.is_standing_by, self._progress_due = True, None
            self._log("Standing by until the checkpoint is free…", is_note=True)
        elif phase in _AT_WORK:
            if self.is_standing_by:
                self.is_standing_by = False
                self._log("Took over the checkpoint, and is delivering.", is_note=True)
            if not self._has_started:
                self._has_started = True
                self._log_start()
        if self._has_started and not self.is_standing_by:
            self._log_backfill(now)

    def end(self, ending: Ending) -> None:
        """Logs why the run stopped, with the error if there was one."""
        why = "" if ending.error is None else f" {ending.error}"
        self._log(f"Stopped, because {_WHY_IT_STOPPED[ending.reason]}.{why}")

    def _log_start(self) -> None:
        given = self._source.given_start  # Where the caller asked to start, as with ``since``.
        # ``origin`` says what the run resumed from, and is None after a fresh start.
        if self._state.origin is None:
            self._log(f"Starting from {given or self._source.default_start}.")
        elif given is not None and self._state.origin == RunState.SAVED:
            cure = "use another checkpoint"
            if self._source.partition_of is not None:  # A whole table, which can be rewound.
                cure += " or 'dynapoll checkpoint rewind'"
            text = f"Resuming from the checkpoint, so {given} is not used."
            self._log(f"{text} To start elsewhere, {cure}.", is_note=True)
        else:
            self._log(f"Resuming from {self._state.origin}.")

    def _log_backfill(self, now: float) -> None:
        if (count := self._source.backfilled) is None:
            if self._progress_due is not None:
                self._progress_due = None
                self._log("The backfill is complete.")
        elif self._progress_due is None or now >= self._progress_due:
            self._progress_due = now + _PROGRESS_EVERY
            self._log(f"Backfilling: this run has delivered {count:,} items so far.")

    def _log(self, text: str, *, is_note: bool = False) -> None:
        logger.info("Polling %s. %s", self._name, text)
        if is_note:
            self._note(text)
