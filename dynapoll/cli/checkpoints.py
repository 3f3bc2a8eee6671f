"""The command group ``dynapoll checkpoint``, and its two commands that only read.

``show`` and ``parked`` take no lease and no lock, so they never get in a consumer's way. The
commands that change a checkpoint are in ``checkpoint_edits.py``. The docstrings of the commands are
their ``--help``.
"""

import sys
from typing import Any

import click

from dynapoll._util.text import printable, quoted
from dynapoll._util.times import format_time, now_micros
from dynapoll.checkpoints.lease import Claim
from dynapoll.cli import checkpoint_edits
from dynapoll.cli.arguments import takes
from dynapoll.cli.parked import parked_json, parked_lines
from dynapoll.cli.places import place_of
from dynapoll.cli.saved import Saved, saved_at
from dynapoll.commands import exits, flags
from dynapoll.config import values
from dynapoll.errors import InputError
from dynapoll.events import to_json
from dynapoll.terminal.console import Console
from dynapoll.terminal.times import duration

# The exit status of ``show`` when --max-behind is exceeded.
_TOO_FAR_BEHIND = 1


@click.group(commands=[checkpoint_edits.drop, checkpoint_edits.rewind, checkpoint_edits.delete])
def checkpoint() -> None:
    """Look at a checkpoint, or change it.

    TARGET is a file, dynamodb://TABLE/NAME, or db:NAME in the project of DJANGO_SETTINGS_MODULE.
    """


@checkpoint.command()
@click.argument("target")
@click.option("--json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--max-behind",
    metavar="AGE",
    help="End with status 1 if a table's consumer is further behind than this, such as 2m.",
)
@takes(*flags.CONNECTION)
def show(target: str, json: bool, max_behind: str | None, **options: Any) -> int:
    """Print what a checkpoint belongs to, how far it got, and who holds it."""
    try:
        limit = None if max_behind is None else values.seconds(max_behind)
    except ValueError as error:
        raise InputError(f"--max-behind must be {error}, not {quoted(max_behind)}.") from None
    place = place_of(target, flags.settings_from(options))
    saved, claim = saved_at(place), place.look()
    through = saved.handled_through if saved else None
    if limit is not None and saved and not saved.is_of_a_table:
        raise InputError(
            f"--max-behind is for a whole table, and the checkpoint {place.name} is of "
            f"{saved.kind}, which doesn't record how far behind it is."
        )
    behind = None if through is None else max(now_micros() / 1e6 - through, 0)
    if json:
        click.echo(to_json(_json_object(saved, claim, behind)))
    else:
        for name, value in _facts(saved, claim, behind):
            click.echo(f"{printable(name, 100) + ':':18}{printable(str(value), 300)}")
    if limit is None or (behind is not None and behind <= limit):
        return exits.OK
    problem = "has nothing saved yet" if behind is None else f"is {duration(behind)} behind"
    click.echo(
        f"dynapoll: The checkpoint {place.name} {problem}, and the limit is {duration(limit)}.",
        err=True,
    )
    return _TOO_FAR_BEHIND


@checkpoint.command()
@click.argument("target")
@takes(flags.JSON, *flags.CONNECTION)
def parked(target: str, **options: Any) -> None:
    """Print the parked events and their errors, oldest first."""
    saved = saved_at(place := place_of(target, flags.settings_from(options)))
    console = Console(sys.stdout, sys.stderr, json=options["json"])
    if saved is None or not saved.lot.stored:
        if console.for_people:
            console.note(f"Nothing is parked in {place.name}.")
    elif console.for_people:
        for line in parked_lines(saved.lot, list(saved.lot.stored)):
            console.line(line)
    else:
        for number in saved.lot.stored:
            console.text(parked_json(saved.lot, number))


def _facts(saved: Saved | None, claim: Claim, behind: float | None) -> list[tuple[str, object]]:
    """Returns the lines that ``show`` prints for a person, each as a label and a value."""
    lease = f", on a lease of {claim.term:g} s" if claim.term else ""
    holder = ("held by", claim.holder + lease if claim.holder else "nobody")
    if saved is None:
        return [("state", "nothing saved yet"), holder]
    identity = [(name, value) for name, value in saved.identity.items() if value is not None]
    facts = [("of", saved.kind), *identity, *saved.facts]
    if behind is not None:
        facts.append(("behind", duration(behind)))
    if count := len(saved.lot.stored):
        facts.append(("parked events", f"{count:,}"))
    if saved.taken:
        facts.append(("partly taken by", ", ".join(sorted(saved.taken))))
    return [*facts, holder]


def _json_object(saved: Saved | None, claim: Claim, behind: float | None) -> dict[str, object]:
    """Returns the object that ``show --json`` prints."""
    through = saved.handled_through if saved else None
    return {
        "of": saved.kind if saved else None,
        "identity": saved.identity if saved else None,
        "held_by": claim.holder,
        "behind": None if behind is None else round(behind, 1),
        "handled_through": None if through is None else format_time(int(through * 1e6), "seconds"),
        "parked": len(saved.lot.stored) if saved else 0,
    }
