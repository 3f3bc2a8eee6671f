"""Defines the few operations of a run that a Django command's own code may use."""

from typing import Any

from dynapoll.run.loop import Run
from dynapoll.run.stats import Stats


class RunHandle:
    """The ``self.dynapoll`` of a running Django command. Any thread may use it."""

    def __init__(self, run: Run[Any]) -> None:
        self._run = run

    @property
    def stats(self) -> Stats:
        """A snapshot of the command's counts and present state."""
        return self._run.stats

    def stop(self) -> None:
        """Asks the command to end, and returns at once, so a handler may call this.

        The events that are being handled run to their end, and count as done if they succeed. No
        other event starts. The saved position doesn't pass events that were read but not started,
        so the next run on the same checkpoint delivers them.
        """
        self._run.stop()

    def retry_parked(self) -> None:
        """Asks for one more try of each parked event, oldest first, and returns at once."""
        self._run.retry_parked()
