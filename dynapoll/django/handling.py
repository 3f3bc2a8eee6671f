"""The sink that gives a run's events to a command's handler, outside any transaction."""

from collections.abc import Callable
from typing import Any

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.django.connections import (
    close_stale_connections,
    give_back,
    reset_as_between_requests,
)
from dynapoll.run.loop import Run
from dynapoll.run.sink import Batch, Call, Outcome, Sink
from dynapoll.sinks.policy import Policy, after_backfilled


class Handling(Sink):
    """Only an ``Exception`` counts as a handler's failure. Anything else ends the command."""

    def __init__(
        self,
        run: Run[Any],
        handle: Callable[[Any], object],
        on_backfilled: Callable[[int], object],
        limits: tuple[int, float] | None,
    ) -> None:
        """With ``limits``, which are ``max_size`` and ``max_wait``, ``handle`` is given lists."""
        self._run, self._policy = run, Policy(run)
        self._handle, self._on_backfilled = handle, on_backfilled
        self.needs_originals, self.reads_ahead = self._policy.needs_originals, limits is not None
        self.max_size, self.max_wait = limits or (1, 0)
        self._method = handler_name(limits)

    def take(self, batch: Batch) -> Outcome:
        events = [entry.event for entry in batch.entries]
        try:
            with self._run.calls.during(events[0], is_timed=True):
                return self._call(self._handle, events if self.reads_ahead else events[0])
        except Exception as cause:
            return self._policy.after(batch, [cause])

    def backfilled(self, generation: int) -> Outcome:
        try:
            return self._call(self._on_backfilled, generation)
        except Exception as cause:
            return after_backfilled(cause)

    def commit(self, save: Save) -> None:
        # The last save can come hours after the last event, when the server has long hung up.
        close_stale_connections()
        try:
            save()
        finally:
            self._give_back()

    def _call(self, handler: Callable[[Any], object], subject: object) -> Call:
        reset_as_between_requests()
        try:
            handler(subject)
        finally:
            self._give_back()
        return Call.HANDLED

    def _give_back(self) -> None:
        if not self._run.closed.is_set:  # In a forked child, the connections are the parent's.
            give_back()


def handler_name(limits: tuple[int, float] | None) -> str:
    return "handle_event" if limits is None else "handle_batch"
