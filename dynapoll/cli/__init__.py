"""Defines the ``dynapoll`` command, and gathers its subcommands from the modules beside this one.

A subcommand returns its exit status, or ``None`` for 0. It may also raise a ``DynapollError``,
which is printed as one line with no traceback. click shows a subcommand's docstring as its help.
"""

import io
import logging
import sys
from typing import Any

import click

from dynapoll.cli import changes, checkpoints, embedded, mirror, workflows
from dynapoll.commands import exits
from dynapoll.errors import DynapollError
from dynapoll.terminal.console import silence_stdout


class _MainGroup(click.Group):
    """Turns how a command ended into its exit status, and an error into one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            status = super().invoke(ctx)
        except DynapollError as error:
            click.echo(f"dynapoll: {error}", err=True)
            status = exits.status_for(error)
        except KeyboardInterrupt:
            status = exits.INTERRUPTED
        except BrokenPipeError:
            silence_stdout()
            status = exits.OK
        ctx.exit(status or exits.OK)


@click.group(
    "dynapoll",
    cls=_MainGroup,
    commands=[
        embedded.demo,
        embedded.local,
        workflows.init,
        workflows.emit,
        workflows.tail,
        mirror.mirror,
        workflows.ls,
        workflows.ui,
        checkpoints.checkpoint,
        changes.changes,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="dynapoll")
def main() -> None:
    """tail -f for DynamoDB. Try 'dynapoll demo'."""
    logging.basicConfig(format="dynapoll: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
