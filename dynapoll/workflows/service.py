"""``DynamoDbPollingService``, which gives one workflow's events to callbacks."""

from functools import partial
from typing import Any

from dynapoll._util.fork import ForkSafeLock
from dynapoll.checkpoints.targets import CheckpointTarget, store_for
from dynapoll.config import Config, load_config, scopes
from dynapoll.config.loader import resolve
from dynapoll.events import DynamoDbEvent, Key
from dynapoll.run.clock import Clock
from dynapoll.run.source import StopReason
from dynapoll.sinks.poller import Parts, Poller
from dynapoll.workflows.source import WorkflowSource
from dynapoll.workflows.start import Since


class DynamoDbPollingService(Poller[DynamoDbEvent]):
    """Polls one workflow at a time on a background thread, and gives its events to callbacks.

    Call ``subscribe`` and then ``start_polling``. When you are done, call ``dispose``, or use the
    service in a ``with`` block. To follow several workflows at once, make a service for each. Any
    thread may call any method.

    ``config`` replaces the settings in force, and ``settings`` override single ones. They are read
    once, when the service is made, and a wrong one raises ``ConfigError``. ``clock`` is for tests:
    see ``dynapoll.testing.ManualClock``.
    """

    def __init__(
        self, config: Config | None = None, *, clock: Clock | None = None, **settings: Any
    ) -> None:
        super().__init__(clock)
        takes = *scopes.ONE_WORKFLOW, scopes.WATCHING, scopes.HANDLERS
        scopes.refuse_others("DynamoDbPollingService()", settings, *takes)
        self._config = resolve(config, settings)

    def start_polling(
        self,
        workflow_id: Key,
        since: Since = None,
        checkpoint: CheckpointTarget | None = None,
        *,
        last: int | None = None,
    ) -> None:
        """Starts delivering a workflow's events, past and future, and returns at once.

        Polling goes on until a terminal event, such as ``workflow_complete``, or until you stop it.
        If this id is already being polled, the call does nothing, and if another is, this one
        replaces it. Starting the same id after a stop carries on without repeats.

        - ``workflow_id`` is the value of the partition key.
        - ``since`` starts after a sort key, a time, or an age such as ``"5m"``. ``last`` starts
          with that many of the latest events. Give at most one of the two.
        - ``checkpoint`` is a path or a store in which to save the position. If it already has a
          position, polling resumes from there, whatever ``since`` and ``last`` say.

        Raises ``InputError`` for a wrong argument, and ``CheckpointError`` for a checkpoint that
        can't be used. Failed reads aren't raised here, but are sent to ``on_error``.
        """
        self._start(partial(self._parts, workflow_id, since, checkpoint, last))

    def run(
        self,
        workflow_id: Key,
        since: Since = None,
        checkpoint: CheckpointTarget | None = None,
        *,
        last: int | None = None,
    ) -> StopReason:
        """Polls as ``start_polling`` does, but blocks until the run ends, and returns the reason.

        Raises the error that ended the run, if one did. On the main thread, SIGTERM and Ctrl-C stop
        the run cleanly, and Ctrl-C then raises ``KeyboardInterrupt``.
        """
        return self._run_here(partial(self._parts, workflow_id, since, checkpoint, last))

    def get_current_workflow_id(self) -> str | None:
        """Returns the id that was last started, as text, even if polling has since stopped.

        Returns ``None`` before the first start, and after ``dispose``.
        """
        run = self._run
        return None if run is None or self._disposed else run.source.identity["workflow"]

    def _parts(
        self, workflow_id: Key, since: Since, checkpoint: CheckpointTarget | None, last: int | None
    ) -> Parts[DynamoDbEvent]:
        config = self._current_config()
        source = WorkflowSource(config, workflow_id, since, last)
        return source, config, store_for(checkpoint, config)

    def _current_config(self) -> Config:
        return self._config


class _SharedService(DynamoDbPollingService):
    """The service that ``get_polling_service`` returns. It reads the settings at each start."""

    def _current_config(self) -> Config:
        # An import may have made this service before the program called configure().
        return load_config()


_shared: DynamoDbPollingService | None = None
# Guards replacing the shared service.
_lock = ForkSafeLock()


def get_polling_service() -> DynamoDbPollingService:
    """Returns the ``DynamoDbPollingService`` that the whole process shares.

    The service is made at the first call, and again if it has been disposed of. Unlike one that you
    make yourself, it reads the settings each time it starts polling.
    """
    global _shared
    with _lock:
        if _shared is None or _shared._disposed:
            _shared = _SharedService()
        return _shared


def reset_polling_service() -> None:
    """Stops and disposes of the shared service, so that ``get_polling_service`` makes a new one."""
    if (service := _shared) is not None:
        service.dispose()
