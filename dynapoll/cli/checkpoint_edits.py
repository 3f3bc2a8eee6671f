"""The commands that change a checkpoint: drop, rewind and delete.

Each refuses a checkpoint that a running consumer holds. ``drop`` and ``rewind`` work out the new
text, say what they will do, ask for confirmation, and write only if the checkpoint hasn't changed
meanwhile. ``delete`` does the same if parked events would go with the checkpoint. The docstrings of
the commands are their ``--help``.
"""

import sys
from typing import Any

import click

from dynapoll._util.text import quoted
from dynapoll.cli.arguments import takes
from dynapoll.cli.parked import parked_lines
from dynapoll.cli.places import Place, place_of
from dynapoll.cli.saved import Saved, required_at
from dynapoll.commands import flags
from dynapoll.errors import CheckpointError, InputError
from dynapoll.run.state import TAKEN
from dynapoll.streams import saved as table
from dynapoll.terminal.console import Console

_YES = flags.Flag("yes", "Go ahead without asking.")


@click.command()
@click.argument("target")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@takes(_YES, *flags.CONNECTION)
def drop(target: str, ids: tuple[str, ...], yes: bool, **options: Any) -> None:
    """Forget parked events, by the IDs that 'parked' prints."""
    saved = _read_unless_held(place := place_of(target, flags.settings_from(options)))
    parked, unwanted = saved.lot.stored, set(ids)
    if unknown := [number for number in ids if number not in parked]:
        raise InputError(
            f"No event is parked in {place.name} with the ID {quoted(unknown[0])}, so none is "
            "dropped. 'dynapoll checkpoint parked' prints the IDs."
        )
    count = _parked_events(len(unwanted))
    click.echo(f"This drops {count} from {place.name}, never to be delivered:", err=True)
    console = Console(sys.stderr, sys.stderr)
    for line in parked_lines(saved.lot, sorted(unwanted, key=int)):
        console.line(line)
    kept = {number: record for number, record in parked.items() if number not in unwanted}
    if (cancelled := table.cancel_on_backfilled(saved.state)) is not None:
        click.echo(
            "It also cancels the call of on_backfilled, which could now remove the row of a live "
            "item. To have that call, rewind the checkpoint to a new backfill.",
            err=True,
        )
    text = saved.text_with(cancelled or saved.state, kept, saved.taken)
    _confirm_and_write(place, saved, text, yes)
    click.echo(f"Dropped {count}, which leaves {len(kept):,}.", err=True)


@click.command()
@click.argument("target")
@click.option(
    "--to",
    metavar="WHEN",
    required=True,
    help="An ISO 8601 time, an age such as 2h, 'oldest', or 'backfill' for every stored item.",
)
@takes(_YES, *flags.CONNECTION)
def rewind(target: str, to: str, yes: bool, **options: Any) -> None:
    """Move a table's position back, so that writes are delivered again."""
    settings = flags.settings_from(options)
    saved = _read_unless_held(place := place_of(target, settings))
    if not saved.is_of_a_table:
        raise CheckpointError(
            f"The checkpoint {place.name} is of {saved.kind}, and only a whole table's can be "
            "rewound. To start over, use 'dynapoll checkpoint delete'."
        )
    if not saved.state:
        raise CheckpointError(
            f"The checkpoint {place.name} has no position yet, so it can't be rewound. "
            "To start over, use 'dynapoll checkpoint delete'."
        )
    # A rewind is for every subscription, so who has taken what is forgotten.
    parked = {
        number: {name: value for name, value in record.items() if name != TAKEN}
        for number, record in saved.lot.stored.items()
    }
    state, effect = table.rewound(saved.identity, saved.state, to, len(parked), settings)
    click.echo(f"This rewinds {place.name}.\n{effect}", err=True)
    _confirm_and_write(place, saved, saved.text_with(state, parked, taken={}), yes)
    click.echo(f"Rewound the checkpoint {place.name}. Start its consumer again.", err=True)


@click.command()
@click.argument("target")
@takes(_YES, *flags.CONNECTION)
def delete(target: str, yes: bool, **options: Any) -> None:
    """Delete a checkpoint, unless a running process holds it.

    If it has parked events, this asks first. If its holder has died, this waits for the lease to
    run out.
    """
    place = place_of(target, flags.settings_from(options))
    place.check_is_checkpoint()
    with place.held():
        if (parked := _parked_in(place)) == {}:
            place.delete()
    if parked != {}:
        click.echo(
            f"The checkpoint {place.name} can't be read, and may hold parked events."
            if parked is None
            else f"This deletes {place.name} with {_parked_events(len(parked))}, never to be "
            "delivered. 'dynapoll checkpoint parked' lists what is parked.",
            err=True,
        )
        _confirm(place, yes)
        with place.held():
            if _parked_in(place) != parked:
                raise _has_changed(place)
            place.delete()
    click.echo(f"Deleted the checkpoint {place.name}.", err=True)


def _parked_in(place: Place) -> dict[str, Any] | None:
    """Returns the parked events by their IDs, or ``None`` if the checkpoint can't be read."""
    try:
        return required_at(place).lot.stored if place.read() else {}
    except CheckpointError:
        return None


def _parked_events(count: int) -> str:
    return f"{count:,} parked event{'s' * (count > 1)}"


def _read_unless_held(place: Place) -> Saved:
    """Returns what is saved. Raises ``CheckpointError`` if nothing is, or if it is in use."""
    required_at(place)  # Check first, so that a mistyped path doesn't leave a lock file behind.
    with place.held():
        return required_at(place)


def _confirm_and_write(place: Place, saved: Saved, text: str, yes: bool) -> None:
    """Asks for confirmation unless ``yes``, and then replaces the checkpoint with ``text``.

    The checkpoint isn't held while a person thinks. So it is read again before the write, and left
    alone if it no longer matches ``saved``.
    """
    _confirm(place, yes)
    with place.held():
        if required_at(place) != saved:
            raise _has_changed(place)
        place.replace(text)


def _confirm(place: Place, yes: bool) -> None:
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError(
                "There is no terminal to ask on, so nothing is changed. Give --yes to go ahead."
            )
        if not click.confirm("Go ahead?", err=True):
            raise CheckpointError(f"The checkpoint {place.name} is left as it is.")


def _has_changed(place: Place) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {place.name} has changed since it was read, so it is left as it is. "
        "Stop whatever uses it, and try again."
    )
