"""Gives the metrics one way to observe a poller, a loop or a command, and judges its health."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias

from dynapoll._util.fork import ForkSafeLock
from dynapoll._util.text import quoted
from dynapoll.errors import InputError
from dynapoll.run.calls import Calls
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

    ``run()`` returns the current run, or else the last one, or ``None`` if there has been none.
    """

    def __init__(self, run: Callable[[], Run[Any] | None], calls: Calls) -> None:
        self.run, self._calls = run, calls

    @classmethod
    def of(cls, target: Watchable) -> Self:
        if isinstance(target, Poller):
            return cls(lambda: target._run, target._audience.calls)
        if isinstance(run := getattr(target, "_run", None), Run):
            # A loop closes when its last reference is dropped, so keep the run and not the loop.
            return cls(lambda: run, run.calls)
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
