"""Gives the metrics one way to observe a poller, a loop or a command, and judges its health."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from dynapoll._util.fork import ForkSafeLock
from dynapoll._util.text import quoted
from dynapoll.errors import InputError
from dynapoll.run.loop import Run
from dynapoll.sinks.poller import Poller


class _HasRun(Protocol):
    """A loop, or a command's ``self.dynapoll``."""

    _run: Run[Any]


Watchable: TypeAlias = Poller[Any] | _HasRun

# Guards replacing the observers of any poller's calls.
_observers_lock = ForkSafeLock()


class Watch:
    """A view of one poller, loop or command, which any thread may use.

    ``run()`` returns the current run, or else the last one, or ``None`` if a poller has never been
    started. Making a watch of anything else raises ``InputError``.
    """

    def __init__(self, target: Watchable) -> None:
        self.run: Callable[[], Run[Any] | None]
        if isinstance(target, Poller):
            self.run, self._calls = lambda: target._run, target._audience.calls
        elif isinstance(run := getattr(target, "_run", None), Run):
            # A loop closes when its last reference is dropped, so keep the run and not the loop.
            self.run, self._calls = lambda: run, run.calls
        else:
            raise InputError(
                "Metrics are of a poller, a loop or a command's self.dynapoll, "
                f"not of {quoted(target)}."
            )

    def time_calls(self, observe: Callable[[float], None]) -> None:
        """Registers ``observe``, which is given the seconds that each call of a handler took."""
        with _observers_lock:
            self._calls.observers += (observe,)

    def stop_timing_calls(self, observe: Callable[[float], None]) -> None:
        with _observers_lock:
            self._calls.observers = tuple(o for o in self._calls.observers if o != observe)

    def reason_to_restart(self) -> str | None:
        """Returns why the process should be restarted, or ``None`` if it is healthy.

        The reasons are that the run has ended, or that a handler has been running for longer than
        ``stuck_after``. Being behind, standing by and failing to read aren't reasons, because a
        restart wouldn't help.
        """
        if (run := self.run()) is None:
            return None
        if run.ending is not None:
            return f"The run has ended: {run.ending.reason.value}."
        if (seconds := self._calls.longest() or 0) > run.config.stuck_after:
            return f"A handler has been running for {seconds:.0f} s."
        return None
