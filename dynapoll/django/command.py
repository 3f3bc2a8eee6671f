"""Base classes for management commands that follow a workflow or a whole table.

They take the flags of ``dynapoll tail``, choose a checkpoint and a sink, stop cleanly on a signal,
and turn the run's end into an exit status.
"""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import attrs
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from dynapoll._util.calling import call
from dynapoll._util.interrupts import until_signalled
from dynapoll._util.text import printable, quoted
from dynapoll._util.tracebacks import safe_to_print
from dynapoll.checkpoints.targets import CheckpointTarget
from dynapoll.commands import exits, flags
from dynapoll.commands.following import FollowRequest, ending_of, serving_metrics
from dynapoll.commands.handle import RunHandle
from dynapoll.django.connections import give_back
from dynapoll.django.handling import Handling, handler_name
from dynapoll.django.store import DatabaseCheckpoint
from dynapoll.django.transactions import Transactions
from dynapoll.errors import (
    BackfilledError,
    ConfigError,
    DynapollError,
    HookError,
    ParkingError,
    ReceiverError,
)
from dynapoll.events import DynamoDbEvent
from dynapoll.run.loop import Run
from dynapoll.run.narration import log_error, logger
from dynapoll.run.parking import NoRoom
from dynapoll.sinks.batches import batch_limits
from dynapoll.sinks.workers import with_workers
from dynapoll.terminal.console import Console

# The seconds between two lines of a backfill's progress on a terminal.
_PROGRESS_EVERY = 10
# What is added to the message of a failure that ends the command.
_AFTER_A_HANDLER = (
    "The command stops at this {what}. To have it go on, see the settings 'retries' and "
    "'on_failure'."
)
_AFTER_A_HOOK = (
    "The command stops. The {what}'s own writes are committed, so the hook won't run again."
)


class FollowingCommand(BaseCommand):
    """A command that takes some of the flags of ``dynapoll tail``, and ends with its statuses.

    A subclass lists its flags, and writes ``_follow``.
    """

    _flags: Sequence[flags.Flag]

    def add_arguments(self, parser: CommandParser) -> None:
        """Adds dynapoll's flags. If you override this, call ``super().add_arguments(parser)``."""
        for flag in self._flags:
            action = "append" if flag.repeats else "store" if flag.metavar else "store_true"
            shape: dict[str, Any] = {"metavar": flag.metavar} if flag.metavar else {}
            about = flag.help + (" Or db:NAME." if flag.name == "checkpoint" else "")
            parser.add_argument(*flag.spellings, dest=flag.name, action=action, help=about, **shape)

    def handle(self, *args: Any, **options: Any) -> None:
        """Follows until the end. Raises ``CommandError`` for any exit status other than 0."""
        ours = {flag.name: options.get(flag.name) for flag in self._flags}
        console = Console(
            self.stdout,
            self.stderr,
            json=bool(ours.get("json")),
            colour=not options.get("no_color"),
        )
        try:
            request = self._request_for(options.get("workflow_id"), ours)
            request = attrs.evolve(request, checkpoint=_resolved(request.checkpoint))
            status = self._follow(request, console, ours)
        except DynapollError as error:
            if logger.hasHandlers():
                logger.error("%s", error)
            raise CommandError(str(error), returncode=exits.status_for(error)) from error
        if status == exits.WORKFLOW_FAILED:
            raise CommandError(f"The workflow {quoted(request.workflow_id)} failed.")
        if status != exits.OK:
            raise CommandError("Interrupted.", returncode=status)

    def _request_for(self, workflow_id: str | None, options: dict[str, Any]) -> FollowRequest:
        return flags.request_from(workflow_id, options)

    def _follow(self, request: FollowRequest, console: Console, options: dict[str, Any]) -> int:
        """Does the command's work, and returns its exit status."""
        raise NotImplementedError


class _HandlingCommand(FollowingCommand):
    """What ``PollingCommand`` and ``TableCommand`` share: a run that calls their handler."""

    # The checkpoint to use unless ``--checkpoint`` names another.
    default_checkpoint: CheckpointTarget | None = None
    # For ``handle_batch``: the most events in a list, and the seconds to wait for that many.
    max_size: int = 500
    max_wait: float | str | timedelta = 0
    # While the command is running: its ``stats``, ``stop()`` and ``retry_parked()``.
    dynapoll: RunHandle
    # What ``--checkpoint`` names, or else ``default_checkpoint``.
    _checkpoint_flag: CheckpointTarget | None = None

    def handle_event(self, event: DynamoDbEvent) -> None:
        """Handles one event. A subclass must write this method, or ``handle_batch``.

        It is called on the command's own thread, unless there are several ``workers``. If it
        raises, the command ends, and with a checkpoint this event comes again in the next run. The
        settings ``retries`` and ``on_failure`` change that.
        """
        raise NotImplementedError("This command must have a handle_event(self, event) method.")

    def handle_batch(self, events: list[DynamoDbEvent]) -> None:
        """Handles a list of up to ``max_size`` events. Write it in place of ``handle_event``.

        With a ``DatabaseCheckpoint``, its writes commit together with the position. To park or skip
        after a failure, the list is halved until the events that fail alone are found.
        """
        raise NotImplementedError

    def _batch_limits(self) -> tuple[int, float] | None:
        def is_written(name: str) -> bool:
            return (
                getattr(getattr(self, name), "__func__", None) is not vars(_HandlingCommand)[name]
            )

        if not is_written("handle_batch"):
            return None
        if is_written("handle_event"):
            raise ConfigError("This command has both handle_event and handle_batch. Keep one.")
        return batch_limits(self.max_size, self.max_wait)

    def _checkpoint_for(self, request: FollowRequest) -> CheckpointTarget | None:
        raise NotImplementedError

    def _tell_of_backfill(self, generation: int) -> None:
        assert isinstance(self, TableCommand)
        call(self.on_backfilled, generation)

    def _follow(self, request: FollowRequest, console: Console, options: dict[str, Any]) -> int:
        flag = options["checkpoint"]
        self._checkpoint_flag = self.default_checkpoint if flag is None else flag
        checkpoint = _resolved(self._checkpoint_for(request))
        if flag is not None and checkpoint != _resolved(flag):
            raise ConfigError(
                f"--checkpoint {quoted(flag)} can't be used, because get_checkpoint() returned "
                f"{quoted(checkpoint)}. For a default that the flag can override, set the class "
                "attribute default_checkpoint instead."
            )
        is_atomic = isinstance(checkpoint, DatabaseCheckpoint) and checkpoint.atomic
        method = handler_name(limits := self._batch_limits())
        if is_atomic:
            _refuse_workers(request, method)
        run = attrs.evolve(request, checkpoint=checkpoint).make_run()
        sink = (Transactions if is_atomic else Handling)(
            run, partial(call, getattr(self, method)), self._tell_of_backfill, limits
        )
        run.attach(with_workers(run, sink, partial(_closing_connections, run)))
        give_back()  # Django's checks, or the subclass, may have borrowed a connection.
        self.dynapoll = RunHandle(run)
        foreground = request.foreground(partial(_report, console, method), console.note)
        # A handler may print at any moment, which would garble a bar that is redrawn.
        foreground.on_backfill, foreground.backfill_every = console.backfill_line, _PROGRESS_EVERY
        turns = foreground.turns(run)
        is_printed = getattr(self, "_called_from_command_line", False)
        work = partial(_handle_all, turns, console, method, is_printed=is_printed)
        with serving_metrics(run, request.metrics), contextlib.closing(turns):
            status = ending_of(run, until_signalled(work, run.stop, run.abandon))[1]
        # SIGTERM is the normal way for a supervisor to stop a service, so it isn't a failure.
        return exits.OK if status == exits.TERMINATED else status


class PollingCommand(_HandlingCommand):
    """A management command that follows one workflow to its end, calling ``handle_event``.

    Subclass it and write ``handle_event(self, event)``, or ``handle_batch(self, events)``. The
    command takes the workflow's id, and most flags of ``dynapoll tail``. To resume after a restart,
    give it ``--checkpoint``, or override ``get_checkpoint``. While it runs, ``self.dynapoll`` has
    ``stats`` and ``stop()``.
    """

    _flags = flags.FOR_A_WORKFLOW

    def add_arguments(self, parser: CommandParser) -> None:
        """Adds the workflow's id and dynapoll's flags. If you override this, call ``super()``'s."""
        parser.add_argument("workflow_id", help="The workflow to follow.")
        super().add_arguments(parser)

    def get_checkpoint(self, workflow_id: str) -> CheckpointTarget | None:
        """Returns where to save the position in this workflow, or ``None`` to save nothing.

        By default that is what ``--checkpoint`` names, or else ``default_checkpoint``. Override
        this to give each workflow a checkpoint of its own.

        With a ``DatabaseCheckpoint``, what ``handle_event`` writes to that database happens exactly
        once. An object with ``load()`` and ``save(text)`` is called on the command's own thread.
        """
        return self._checkpoint_flag

    def _checkpoint_for(self, request: FollowRequest) -> CheckpointTarget | None:
        return self.get_checkpoint(request.name)


class TableCommand(_HandlingCommand):
    """A management command that calls ``handle_event`` for every write to the table.

    Subclass it and write ``handle_event(self, event)``, or ``handle_batch(self, events)``. The
    command takes most flags of ``dynapoll tail --all``. It needs a checkpoint
    (``default_checkpoint`` or ``--checkpoint``), or a start (``--since`` or ``--backfill``). While
    it runs, ``self.dynapoll`` has ``stats``, ``stop()`` and ``retry_parked()``.
    """

    _flags = flags.FOR_A_TABLE

    def get_checkpoint(self) -> CheckpointTarget | None:
        """Returns where to save the position in the table, or ``None`` to save nothing.

        By default that is what ``--checkpoint`` names, or else ``default_checkpoint``. With a
        ``DatabaseCheckpoint``, what ``handle_event`` writes to that database happens exactly once.
        """
        return self._checkpoint_flag

    def on_backfilled(self, generation: int) -> None:
        """Is called when a backfill has given every stored item to ``handle_event``.

        Each event carries the number of the latest backfill, its ``generation``. If you keep a copy
        of the table, override this to delete the rows with a lower generation, since their items no
        longer exist.

        With a ``DatabaseCheckpoint``, what it writes commits with the checkpoint. If it raises, the
        command ends, and the next run calls it again.
        """

    def _request_for(self, workflow_id: str | None, options: dict[str, Any]) -> FollowRequest:
        # A subclass may have an argument called workflow_id for its own use.
        request = flags.request_from(None, options)
        is_overridden = type(self).on_backfilled is not TableCommand.on_backfilled
        return attrs.evolve(request, has_on_backfilled=is_overridden)

    def _checkpoint_for(self, request: FollowRequest) -> CheckpointTarget | None:
        checkpoint = self.get_checkpoint()
        if checkpoint is None and request.since is None and not request.backfill:
            name = type(self).__module__.rpartition(".")[2]
            raise ConfigError(
                "This command has no checkpoint, so it would miss every write that is made while "
                f'it is not running. Add this line to its class: default_checkpoint = "db:{name}". '
                "That needs 'dynapoll.django.checkpoints' in INSTALLED_APPS. To start from now and "
                "keep no position, give --since now."
            )
        return checkpoint


@contextlib.contextmanager
def _closing_connections(run: Run[Any]) -> Iterator[None]:
    """Closes a worker's connections as it ends. In a forked child, they are the parent's."""
    yield
    if not run.closed.is_set:
        connections.close_all()


def _handle_all(turns: Iterator[None], console: Console, method: str, *, is_printed: bool) -> None:
    """Runs the loop to its end.

    If a handler's failure ends it, raises the handler's own exception with a note that names the
    event, so that the traceback shows the user's code. ``is_printed`` says that no caller will
    catch it.
    """
    try:
        for _ in turns:
            pass
        return
    except ParkingError as error:  # The handler's own exception has been reported already.
        raise CommandError(str(error)) from error
    except ReceiverError as error:
        failure = error.cause
        sequel = _AFTER_A_HOOK if isinstance(error, HookError) else _AFTER_A_HANDLER
        message = _message_for(error, method)
        if not isinstance(error, BackfilledError):
            message += " " + sequel.format(what="event" if len(error.events) == 1 else "batch")
    if isinstance(failure, DynapollError):
        # Only a CommandError can carry this error's exit status. Django prints no traceback for
        # one, so it is printed here.
        _show_traceback(console, failure)
        raise CommandError(message, returncode=exits.status_for(failure)) from failure
    failure.add_note(message)
    raise safe_to_print(failure) if is_printed else failure


def _report(console: Console, method: str, error: DynapollError) -> None:
    """Prints and logs an error that the run reports while it is going on."""
    message = _message_for(
        error, method
    )  # This also rewords the error, so it precedes the logging.
    # If the logger has no handler, logging would only repeat the message on standard error.
    if logger.hasHandlers():
        log_error(error)
    if not isinstance(error, ReceiverError):
        console.backing_off(error)
        return
    # The command goes on, so this is the only chance to show where the handler failed.
    is_first_retry = error.retry_in is not None and error.attempt == 1
    if (error.sequel or is_first_retry) and not isinstance(error.cause, NoRoom):
        _show_traceback(console, error.cause)
    console.note(message, "yellow")


def _message_for(error: DynapollError, method: str) -> str:
    if type(error) is ReceiverError:  # Name the method that the command's author wrote.
        error._culprit = method
    return str(error)


def _show_traceback(console: Console, error: BaseException) -> None:
    for line in "".join(traceback.format_exception(error)).splitlines():
        console.note(printable(line))


def _refuse_workers(request: FollowRequest, method: str) -> None:
    """Raises ``ConfigError`` if a table is to be followed with several workers."""
    if request.workflow_id is None and request.config.workers > 1:
        raise ConfigError(
            "Workers can't share the one transaction in which a DatabaseCheckpoint commits events "
            f"and their save. If {method} can stand being given an event twice, set "
            "default_checkpoint = DatabaseCheckpoint(name, atomic=False), and leave out "
            "--checkpoint db:NAME, which would replace it. Or use one worker."
        )


def _resolved(target: CheckpointTarget | None) -> CheckpointTarget | None:
    """Turns ``"db:NAME"`` into a ``DatabaseCheckpoint``, and leaves any other target as it is."""
    if isinstance(target, str) and target.startswith("db:"):
        return DatabaseCheckpoint(target.removeprefix("db:"))
    return target
