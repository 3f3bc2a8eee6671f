"""The command ``manage.py dynapoll_tail``: ``dynapoll tail`` with the project's settings."""

from typing import Any

from django.core.management.base import CommandParser

from dynapoll.commands import exits, flags, tail
from dynapoll.commands.following import FollowRequest
from dynapoll.django.command import FollowingCommand
from dynapoll.terminal.console import Console, silence_stdout


class Command(FollowingCommand):
    """Prints the events of one workflow or, with ``--all``, of the whole table."""

    help = "Follow a workflow's events until it ends or, with --all, the whole table's."

    _flags = flags.FOR_TAIL

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "workflow_id", nargs="?", help="The workflow to follow or, with --all, a partition key."
        )
        super().add_arguments(parser)

    def _request_for(self, workflow_id: str | None, options: dict[str, Any]) -> FollowRequest:
        return flags.tail_request_from(workflow_id, options)

    def _follow(self, request: FollowRequest, console: Console, options: dict[str, Any]) -> int:
        types = options["type"] or ()
        types = [types] if isinstance(types, str) else types
        try:
            return tail.show(request, console, types, options["envelope"])
        except BrokenPipeError:
            silence_stdout()
            return exits.OK
