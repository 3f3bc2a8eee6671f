"""Reads a checkpoint of any kind, for the commands that show and change it."""

from typing import Any

import attrs
import msgspec

from dynapoll._util.text import quoted
from dynapoll.changes.client import source as feed
from dynapoll.checkpoints import journal, kinds
from dynapoll.checkpoints.checkpoint import refusal
from dynapoll.cli.places import Place
from dynapoll.errors import CheckpointError
from dynapoll.run.parking import ParkingLot
from dynapoll.run.state import PARKED, TAKEN, means_no_position, split
from dynapoll.streams import saved as table
from dynapoll.workflows import snapshot as workflow

_DESCRIBE = {
    kinds.WORKFLOW: workflow.describe,
    kinds.TABLE: table.describe,
    kinds.FEED: feed.describe,
}


@attrs.frozen
class Saved:
    """The contents of a checkpoint. Two are equal if all that they store is."""

    # Such as "one workflow".
    kind: str
    identity: dict[str, Any]
    # The source's own state. It is empty if a run stopped before it had any position.
    state: dict[str, Any]
    # For each subscription's name, the unfinished events that it has already taken.
    taken: dict[str, list[str]]
    lot: ParkingLot = attrs.field(eq=lambda lot: lot.stored)
    # The state in words, as labels and values for ``show`` to print.
    facts: list[tuple[str, object]]
    # For a table, the Unix time up to which every write has been handled or parked.
    handled_through: float | None

    @property
    def is_of_a_table(self) -> bool:
        return kinds.marker_of(self.identity) == kinds.TABLE

    def text_with(
        self, state: dict[str, Any], parked: dict[str, Any], taken: dict[str, list[str]]
    ) -> str:
        """Returns the text of a checkpoint of the same source, with these contents."""
        ours = {name: part for name, part in ((PARKED, parked), (TAKEN, taken)) if part}
        return journal.whole(self.identity, state | ours).text


def saved_at(place: Place) -> Saved | None:
    """Returns the checkpoint's contents, or ``None`` if it is held but has nothing saved yet.

    Raises ``CheckpointError`` if there is no such checkpoint, or if it is damaged.
    """
    if (stored := place.read()) is None:
        if place.look().holder is None:
            raise place.missing()
        return None
    try:
        contents = journal.parse(stored)
    except ValueError as error:
        raise refusal(place.name, str(error)) from error
    if (kind := kinds.marker_of(contents.of)) is None:
        raise refusal(place.name, "is of something unknown")
    try:
        (state, ours), lot = split(contents.state), ParkingLot()
        lot.restore(ours.get(PARKED, {}))
        taken = msgspec.convert(ours.get(TAKEN, {}), dict[str, list[str]])
        facts: list[tuple[str, object]] = [("position", "none saved yet")]
        through = None
        if state or not means_no_position(ours):
            facts = list(_DESCRIBE[kind](state))
            through = table.handled_through(state) if kind == kinds.TABLE else None
        return Saved(kinds.NAMES[kind], contents.of, state, taken, lot, facts, through)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise refusal(place.name, f"is damaged: {quoted(error)}") from error


def required_at(place: Place) -> Saved:
    """Returns what ``saved_at`` does, but raises ``CheckpointError`` instead of giving ``None``."""
    if (saved := saved_at(place)) is None:
        raise CheckpointError(f"The checkpoint {place.name} is held, and has nothing saved yet.")
    return saved
