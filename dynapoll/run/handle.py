"""Defines the object through which a Django command's own code inspects and controls its polling.

It exposes only the few operations of a run (one stretch of polling) that are safe for users. The
*checkpoint* is where the command saves its position, so that its next run can resume there.
"""

from typing import Any

from dynapoll.run.loop import Run
from dynapoll.run.source import StopReason
from dynapoll.run.stats import Stats


class RunHandle:
    """The ``self.dynapoll`` of a running Django command. Any thread may use it."""

    def __init__(self, run: Run[Any]) -> None:
        self._run, self._calls = run, run.calls

    @property
    def stats(self) -> Stats:
        """A snapshot of the command's counts and present state.

        The snapshot never changes, so read ``stats`` again for new figures.
        """
        return self._run.stats

    def stop(self) -> None:
        """Asks the command to end, and returns at once, so a handler may call this.

        The events that are being handled run to their end, and count as done if they succeed. No
        other event starts. The saved position doesn't pass events that were read but not started,
        so the next run on the same checkpoint delivers them.
        """
        self._run.stop(StopReason.STOPPED)

    def retry_parked(self) -> None:
        """Asks for one more try of each parked event, oldest first.

        A parked event is one that was set aside in the checkpoint after its handler failed. This
        method only records the request and returns, and the run makes the tries afterwards. An
        event that fails again stays parked, and so do the later events of the same item.
        """
        self._run.retry_parked()
