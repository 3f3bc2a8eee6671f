"""Runs the *hooks* that a command's handler gave to ``transaction.on_commit``.

A command handles several events in one transaction, called a *batch*. If a hook raises, Django
cancels all the hooks after it. That suits one request, but a batch's hooks belong to many events,
and those events are committed and won't come again. So the hooks are taken away from the
connection, and each is run here whatever the others do.
"""

from collections import deque
from collections.abc import Callable

from django.db.backends.base.base import BaseDatabaseWrapper

from dynapoll._util.calling import call
from dynapoll.errors import DynapollError, HookError
from dynapoll.run.calls import Calls


class Hooks:
    """The hooks that are waiting for the open batch to commit, in order, each with its event.

    It is true if there are any. Only the command's thread uses it.
    """

    def __init__(
        self, report: Callable[[DynapollError], None], calls: Calls, *, stops: bool
    ) -> None:
        """Starts with no hooks.

        ``report`` is given each hook's failure. ``calls`` times the hooks, for the metrics and the
        health check. With ``stops``, a hook that raises ends the command, unless it was registered
        with ``robust=True``.
        """
        self._calls = calls
        self._report = report
        self._stops = stops
        self._waiting: deque[tuple[object, Callable[[], object], bool]] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take_over(self, connection: BaseDatabaseWrapper, first: int, event: object) -> None:
        """Moves the hooks that ``event`` added, from index ``first`` on, out of the connection."""
        # If the batch is inside another transaction, such as a test's, its end commits nothing. The
        # hooks then stay with Django.
        if len(connection.atomic_blocks) == 1:
            added: list[tuple[object, Callable[[], object], bool]]
            added = connection.run_on_commit[first:]  # type: ignore[assignment]
            self._waiting += [(event, hook, is_robust) for _, hook, is_robust in added]
            del connection.run_on_commit[first:]

    def clear(self) -> None:
        """Drops the waiting hooks, because their batch was rolled back."""
        self._waiting.clear()

    def run(self) -> None:
        """Runs every waiting hook once, and reports each failure.

        Afterwards, raises a ``HookError`` for the first failure that must end the command, if any.
        """
        fatal = None
        waiting, self._waiting = self._waiting, deque()
        for event, hook, is_robust in waiting:
            try:
                with self._calls.during(event, is_timed=True):
                    call(hook)
            except Exception as cause:
                error = HookError(event, cause)
                if self._stops and not is_robust and fatal is None:
                    fatal = error
                else:
                    error.sequel = "The event's own writes are committed."
                self._report(error)
        if fatal is not None:
            raise fatal
