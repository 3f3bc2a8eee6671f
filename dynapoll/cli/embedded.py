"""Defines ``demo`` and ``local``, which run embedded DynamoDB and so need no AWS account."""

import contextlib
import shlex
import sys
from typing import Any

import click

from dynapoll.cli.arguments import takes
from dynapoll.cli.foreground import serve_until_signalled
from dynapoll.cli.sample import Samples
from dynapoll.cli.workflows import view
from dynapoll.commands import flags
from dynapoll.commands.following import FollowRequest
from dynapoll.commands.tail import show
from dynapoll.config import Config, load_config
from dynapoll.dynamodb.embedded import EmbeddedDynamoDB
from dynapoll.errors import InputError, SourceError
from dynapoll.terminal.console import Console
from dynapoll.workflows.writer import create_table

_TABLE_FLAGS = [flag for flag in flags.TABLE if flag not in flags.CONNECTION]


@click.command()
@click.option("--all", "whole_table", is_flag=True, help="Run three, and follow the whole table.")
@click.option("--ui", is_flag=True, help="Run one after another, and watch them in a browser.")
@takes(flags.JSON)
def demo(whole_table: bool, ui: bool, json: bool) -> int:
    """Watch a sample workflow live. Needs no AWS account and no network."""
    if ui and (whole_table or json):
        raise InputError("--ui shows every workflow in a browser. Leave out --all and --json.")
    console = Console(sys.stdout, sys.stderr, json=json)
    with EmbeddedDynamoDB() as server, contextlib.ExitStack() as running:
        # The user's settings are ignored, so that the demo can't write to a real table.
        config = Config(**server.settings)
        create_table(config)
        samples = running.enter_context(contextlib.closing(Samples(config)))
        if ui:
            samples.start_series()
            return view(config)
        if whole_table:
            console.note(
                "Three workflows write to embedded DynamoDB, and dynapoll follows the table."
            )
            for number in range(3):
                samples.start_ticket(number, delay=number * 0.7)
            request = FollowRequest(
                workflow_id=None,
                config=config,
                since="oldest",
                timeout=60,
                until=samples.have_ended,
            )
        else:
            console.note("Four agents write to embedded DynamoDB, and dynapoll follows them.")
            request = FollowRequest(workflow_id=samples.start_ticket(), config=config, timeout=60)
        return show(request, console)


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one."
)
@takes(*_TABLE_FLAGS)
def local(port: int, **options: Any) -> int:
    """Serve embedded DynamoDB on loopback, with the table made. Its data is in memory only."""
    given = flags.settings_from(options)
    with EmbeddedDynamoDB(port) as server:
        config = load_config(**given, **server.settings)
        create_table(config)
        variables = {
            **{f"DYNAPOLL_{name.upper()}": value for name, value in given.items()},
            "DYNAPOLL_TABLE_NAME": config.table_name,
            **server.variables,
        }

        def serve() -> None:
            click.echo("# DynamoDB is up until Ctrl-C. Paste this into another shell:", err=True)
            for name, value in variables.items():
                click.echo(f"export {name}={shlex.quote(value)}")
            server.wait()
            raise SourceError("Embedded DynamoDB has stopped. Start it again.")

        return serve_until_signalled(serve)
