"""Defines ``init``, ``emit`` and ``tail``, which make the events table, write to it and follow it.

The body of ``tail`` is in ``commands/tail.py``, because a Django command shares it.
"""

import sys
from decimal import Decimal
from typing import Any

import click

from dynapoll.cli.arguments import parse_fields, takes
from dynapoll.commands import flags
from dynapoll.commands.tail import show
from dynapoll.config import load_config
from dynapoll.dynamodb.table import aws_command, describe
from dynapoll.dynamodb.target import Table, events_table
from dynapoll.terminal.console import Console
from dynapoll.workflows import writer

# What each record holds, in each kind of stream.
_STREAM_KINDS = {
    "NEW_AND_OLD_IMAGES": "the item before and after each write",
    "NEW_IMAGE": "the item after each write, but not before it",
    "OLD_IMAGE": "the item before each write, but not after it",
    "KEYS_ONLY": "only the keys of each item that is written",
}


@click.command()
@click.option(
    "--stream",
    is_flag=True,
    help="If the table exists, turn on its stream. Says what the stream holds.",
)
@takes(*flags.TABLE)
def init(stream: bool, **options: Any) -> None:
    """Create the events table, with a stream. Harmless to repeat."""
    config = load_config(**flags.settings_from(options))
    if writer.create_table(config, stream=stream):
        click.echo(f"Created the table {config.table_name}.")
    else:
        click.echo(f"The table {config.table_name} already exists.")
    if stream:
        _describe_stream(events_table(config))


def _describe_stream(table: Table) -> None:
    """Prints what the table's stream holds, with a warning if it lacks the written items."""
    kind = ((describe(table) or {}).get("StreamSpecification") or {}).get("StreamViewType")
    holds = f", and holds {_STREAM_KINDS[kind]} ({kind})" if kind in _STREAM_KINDS else ""
    click.echo(f"Its stream is on{holds}.")
    if kind in {"KEYS_ONLY", "OLD_IMAGE"}:
        off = aws_command(table, "update-table", "--stream-specification", "StreamEnabled=false")
        Console(sys.stdout, sys.stderr).note(
            "Warning: without new images, the event for an insert or a modification has only the "
            "item's keys, so it can't keep a copy of the table up to date. A stream's kind can't "
            "be changed. To replace the stream, which cuts off anything else that reads it, turn "
            f"it off with this command and then run 'dynapoll init --stream' again:\n  {off}",
            "yellow",
        )


@click.command()
@click.argument("workflow")
@click.argument("event_type", metavar="TYPE")
@click.argument("fields", metavar="[NAME=VALUE]...", nargs=-1)
@takes(*flags.TABLE)
def emit(workflow: str, event_type: str, fields: tuple[str, ...], **options: Any) -> None:
    """Write one event, and print it.

    A VALUE is read as JSON if it can be, and otherwise as text: n=42 is a number, and n='"42"' and
    n=007 are text. n=1.10 could be either, and is refused. ttl=1h lets the event expire in an hour.
    Its key is in the format of the workflow's last key.
    """
    attributes = parse_fields(fields, Decimal)
    ttl, config = attributes.pop("ttl", None), load_config(**flags.settings_from(options))
    event = writer.write(config, workflow, event_type, attributes, ttl)
    click.echo(event.to_json())


@click.command()
@click.argument("workflow", required=False)
@takes(*flags.FOR_TAIL)
def tail(workflow: str | None, **options: Any) -> int:
    """Follow a workflow until it ends or, with --all, the whole table.

    With both, it shows each write to the items that have WORKFLOW as their partition key.

    Exit status: 0 complete, 1 the workflow failed, 2 usage or settings, 3 can't read, 124 timed
    out, 130 interrupted.
    """
    console = Console(sys.stdout, sys.stderr, json=options["json"])
    return show(
        flags.tail_request_from(workflow, options), console, options["type"], options["envelope"]
    )
