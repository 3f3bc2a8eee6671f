"""Defines ``ls``, which lists a table's workflows.

In a pipe, each workflow is printed as JSON as soon as it is found. On a terminal they are all read
first, so that they can be aligned, and sorted by their last keys.
"""

import sys
from collections.abc import Iterator
from typing import Any

import attrs
import click

from dynapoll._util.times import now_micros
from dynapoll.cli.arguments import takes
from dynapoll.commands import flags
from dynapoll.config import load_config
from dynapoll.events import to_json
from dynapoll.terminal.console import Console
from dynapoll.terminal.summary import counted
from dynapoll.terminal.workflows import draw
from dynapoll.workflows.listing import STATES, UNKNOWN, WorkflowInfo, list_workflows


@click.command()
@click.option("--state", type=click.Choice(STATES), help="List only workflows in this state.")
@takes(flags.JSON, *flags.TABLE, *flags.TYPES)
def ls(state: str | None, **options: Any) -> None:
    """List the table's workflows: the state, first and last key, and last event of each."""
    config = load_config(**flags.settings_from(options))
    console = Console(sys.stdout, sys.stderr, json=options["json"])
    unknown = 0

    def chosen() -> Iterator[WorkflowInfo]:
        nonlocal unknown
        for workflow in list_workflows(config=config):
            unknown += workflow.state == UNKNOWN
            if state in {None, workflow.state}:
                yield workflow

    if not console.for_people:
        for workflow in chosen():
            members = attrs.asdict(workflow, recurse=False)
            members["ending"] = workflow.ending and workflow.ending.data
            console.text(to_json(members | {"last_event": workflow.last_event.data}))
    elif in_order := sorted(chosen(), key=lambda workflow: workflow.last):
        for line in draw(in_order, config, console.width, now_micros() / 1e6):
            console.line(line)
    elif not unknown:
        console.note(f"No {state + ' ' if state else ''}workflows in {config.table_name}.")
    advice = "To read all of a workflow, use 'dynapoll tail ID --no-follow'."
    if unknown and state not in {None, UNKNOWN}:
        console.note(f"Left out {counted(unknown, 'workflow')} whose state is unknown.\n{advice}")
    elif unknown and console.for_people:
        console.note(f"Unknown means no ending among the last 100 events.\n{advice}")
