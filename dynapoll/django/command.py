"""Base classes for management commands that follow a workflow or a table."""

from collections.abc import Sequence
from typing import Any

import attrs
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import connections

from dynapoll._text import quoted
from dynapoll.checkpoints.local import CheckpointStore
from dynapoll.checkpoints.targets import CheckpointTarget
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent
from dynapoll.terminal import exits, flags, tail
from dynapoll.terminal.console import Console


class FollowingCommand(BaseCommand):
    """Takes some of ``tail``'s flags, and ends with its exit statuses."""

    _flags: Sequence[flags.Flag]

    def add_arguments(self, parser: CommandParser) -> None:
        """Call ``super().add_arguments(parser)`` if you add your own."""
        for flag in self._flags:
            action = "append" if flag.repeats else "store" if flag.metavar else "store_true"
            shape: dict[str, Any] = {"metavar": flag.metavar} if flag.metavar else {}
            parser.add_argument(
                *flag.spellings, dest=flag.name, action=action, help=flag.help, **shape
            )

    def handle(self, *args: Any, **options: Any) -> None:
        ours = {flag.name: options.get(flag.name) for flag in self._flags}
        console = Console(
            self.stdout,
            self.stderr,
            json=bool(ours.get("json")),
            colour=not options.get("no_color"),
        )
        try:
            request = self._request_for(options.get("workflow_id"), ours)
            status = self._follow(request, console, ours)
        except DynapollError as error:
            raise CommandError(str(error), returncode=exits.status_for(error)) from error
        if status == exits.WORKFLOW_FAILED:
            raise CommandError(f"The workflow {quoted(request.workflow_id)} failed.")
        if status != exits.OK:
            raise CommandError("Interrupted.", returncode=status)

    def _request_for(self, workflow_id: str | None, options: dict[str, Any]) -> tail.Request:
        return flags.request_from(workflow_id, options)

    def _follow(self, request: tail.Request, console: Console, options: dict[str, Any]) -> int:
        raise NotImplementedError


class _HandlingCommand(FollowingCommand):
    _checkpoint_flag: str | None = None

    def handle_event(self, event: DynamoDbEvent) -> None:
        """Called for each event, on the command's own thread.

        If it raises, the command ends, and with a checkpoint this event comes again next time.
        """
        raise NotImplementedError("This command must have a handle_event(self, event) method.")

    def _checkpoint_for(self, request: tail.Request) -> CheckpointTarget | None:
        raise NotImplementedError

    def _follow(self, request: tail.Request, console: Console, options: dict[str, Any]) -> int:
        def handle(event: DynamoDbEvent) -> None:
            _close_stale_connections()
            self.handle_event(event)

        self._checkpoint_flag = options["checkpoint"]
        checkpoint = self._checkpoint_for(request)
        if isinstance(checkpoint, CheckpointStore):
            checkpoint = _OnFreshConnections(checkpoint)
        _, status = tail.run(attrs.evolve(request, checkpoint=checkpoint), console, handle)
        # SIGTERM is how a supervisor is meant to stop a worker.
        return exits.OK if status == exits.TERMINATED else status


class PollingCommand(_HandlingCommand):
    """Follows one workflow. Subclass this and write ``handle_event``."""

    _flags = flags.FOR_A_WORKFLOW

    def add_arguments(self, parser: CommandParser) -> None:
        """Call ``super().add_arguments(parser)`` if you add your own."""
        parser.add_argument("workflow_id", help="The workflow to follow.")
        super().add_arguments(parser)

    def get_checkpoint(self, workflow_id: str) -> CheckpointTarget | None:
        """Where to keep the position: by default, the file named by ``--checkpoint``.

        To keep it in a model, return an object with ``load()`` and ``save(text)``. They are
        called on the command's own thread too.
        """
        return self._checkpoint_flag

    def _checkpoint_for(self, request: tail.Request) -> CheckpointTarget | None:
        return self.get_checkpoint(request.name)


class TableCommand(_HandlingCommand):
    """Follows the whole table. Subclass this and write ``handle_event``."""

    _flags = flags.FOR_A_TABLE

    def get_checkpoint(self) -> CheckpointTarget | None:
        """Where to keep the position, as for a ``PollingCommand``."""
        return self._checkpoint_flag

    def _request_for(self, workflow_id: str | None, options: dict[str, Any]) -> tail.Request:
        # A subclass may have an argument of that name for its own use.
        return flags.request_from(None, options)

    def _checkpoint_for(self, request: tail.Request) -> CheckpointTarget | None:
        return self.get_checkpoint()


@attrs.frozen(repr=False)
class _OnFreshConnections:
    store: CheckpointStore

    def __repr__(self) -> str:
        return repr(self.store)

    def load(self) -> str | None:
        return self.store.load()

    def save(self, text: str) -> None:
        # The last save may come hours after the last event.
        _close_stale_connections()
        self.store.save(text)


def _close_stale_connections() -> None:
    """As Django does between requests, but sparing a transaction, such as a TestCase's."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
