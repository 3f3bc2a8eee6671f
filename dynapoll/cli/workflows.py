"""Defines the commands on the events table: ``init``, ``emit``, ``tail``, ``ls`` and ``ui``."""

import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import attrs
import click

from dynapoll._util.text import printable
from dynapoll._util.times import now_micros
from dynapoll.cli.arguments import parse_fields, takes
from dynapoll.cli.foreground import serve_until_signalled
from dynapoll.commands import flags
from dynapoll.commands.tail import show
from dynapoll.config import Config, load_config
from dynapoll.dynamodb.table import aws_command, describe, init_command
from dynapoll.dynamodb.target import Table, events_table
from dynapoll.events import check_workflow_id, to_json
from dynapoll.presentation.outline import no_types
from dynapoll.terminal.console import Console
from dynapoll.terminal.summary import counted
from dynapoll.terminal.workflows import draw
from dynapoll.web.viewer import Viewer
from dynapoll.workflows import writer
from dynapoll.workflows.listing import STATES, UNKNOWN, WorkflowInfo, list_workflows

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
    kind = ((describe(table) or {}).get("StreamSpecification") or {}).get("StreamViewType")
    holds = f", and holds {_STREAM_KINDS[kind]} ({kind})" if kind in _STREAM_KINDS else ""
    click.echo(f"Its stream is on{holds}.")
    if kind in {"KEYS_ONLY", "OLD_IMAGE"}:
        off = aws_command(table, "update-table", "--stream-specification", "StreamEnabled=false")
        Console(sys.stdout, sys.stderr).note(
            "Warning: without new images, the event for an insert or a modification has only the "
            "item's keys, so it can't keep a copy of the table up to date. A stream's kind can't "
            "be changed. To replace the stream, which cuts off anything else that reads it, turn "
            f"it off with this command and then run '{init_command(table)}' again:\n  {off}",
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


@click.command()
@click.option("--state", type=click.Choice(STATES), help="List only workflows in this state.")
@takes(flags.JSON, *flags.TABLE, *flags.TYPES, *flags.SCAN_RATE)
def ls(state: str | None, **options: Any) -> None:
    """List the table's workflows: the state, first and last key, and last event of each."""
    config = load_config(**flags.settings_from(options))
    console = Console(sys.stdout, sys.stderr, json=options["json"])
    unknown = 0
    are_typed: set[bool] = set()

    def chosen() -> Iterator[WorkflowInfo]:
        nonlocal unknown
        for workflow in list_workflows(config=config):
            unknown += workflow.state == UNKNOWN
            are_typed.add((workflow.ending or workflow.last_event).event_type is not None)
            if state in {None, workflow.state}:
                yield workflow

    if not console.for_people:  # A pipe gets each one as it is found. A terminal needs them all.
        for workflow in chosen():
            members = attrs.asdict(workflow, recurse=False)
            members["ending"] = workflow.ending and workflow.ending.data
            console.text(to_json(members | {"last_event": workflow.last_event.data}))
    elif in_order := sorted(chosen(), key=lambda workflow: workflow.last):
        for line in draw(in_order, config, console.width, now_micros() / 1e6):
            console.line(line)
    elif not unknown:
        console.note(f"No {state + ' ' if state else ''}workflows in {config.table_name}.")
    if are_typed == {False}:
        console.note(no_types(config), "yellow")
    advice = "To read all of a workflow, use 'dynapoll tail ID --no-follow'."
    if unknown and state not in {None, UNKNOWN}:
        console.note(f"Left out {counted(unknown, 'workflow')} whose state is unknown.\n{advice}")
    elif unknown and console.for_people:
        console.note(f"Unknown means no ending among the last 100 events.\n{advice}")


@click.command()
@click.argument("workflow", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Unless given, a free one.")
@click.option(
    "--stream", is_flag=True, help="Keep the list live, as one of the stream's two readers."
)
@takes(*flags.TABLE, *flags.TYPES, *flags.PACE, *flags.SCAN_RATE)
def ui(workflow: str | None, port: int, stream: bool, **options: Any) -> int:
    """Watch the table's workflows in a browser. It only reads, and serves only this machine."""
    if workflow is not None:
        check_workflow_id(workflow)
    return view(load_config(**flags.settings_from(options)), port, workflow, stream=stream)


def view(
    config: Config, port: int = 0, workflow: str | None = None, *, stream: bool = False
) -> int:
    """Serves the viewer until a signal comes. Only its address goes to standard output."""

    def serve() -> None:
        table = printable(config.table_name)
        click.echo(f"Open this address to watch {table}. Ctrl-C stops.", err=True)
        click.echo(viewer.url(workflow))
        viewer.serve_forever()

    with Viewer(config, port, stream=stream) as viewer:
        return serve_until_signalled(serve)
