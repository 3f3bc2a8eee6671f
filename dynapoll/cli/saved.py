"""Reads a checkpoint (a run's saved position) for the commands that show and change it.

The commands have no run to restore, and don't know beforehand whether the checkpoint is of a
workflow, a table or a feed. So this module parses the text, finds that out, and has that kind of
source describe the state.
"""

from typing import Any

import attrs

from dynapoll._util.text import quoted
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.kinds import kind_of
from dynapoll.checkpoints.run_state import PARKED
from dynapoll.checkpoints.saver import refusal
from dynapoll.cli.places import Place, none_at
from dynapoll.errors import CheckpointError
from dynapoll.run.parking import ParkingLot
from dynapoll.run.source import Kind


@attrs.frozen
class Saved:
    """The contents of a checkpoint. Two are equal if their states and parked events are."""

    kind: Kind
    # Which workflow, table or feed it belongs to.
    identity: dict[str, Any]
    # The source's own state, without the parked events.
    state: dict[str, Any]
    # The parked events: those that were set aside because their handler failed.
    lot: ParkingLot = attrs.field(eq=lambda lot: lot.stored)
    # The state in words, as labels and values for ``show`` to print.
    facts: list[tuple[str, object]]
    # For a table, the Unix time up to which every write has been handled or parked.
    handled_through: float | None

    def text_with(self, state: dict[str, Any], parked: dict[str, Any]) -> str:
        """Returns the text of a checkpoint of the same source, with this state and these events.

        The text has the lowest format version that can hold them.
        """
        return journal.whole(self.identity, state | ({PARKED: parked} if parked else {})).text


def saved_at(place: Place) -> Saved | None:
    """Returns the checkpoint's contents, or ``None`` if it is held but has nothing saved yet.

    Raises ``CheckpointError`` if there is no such checkpoint, or if it is damaged.
    """
    if (stored := place.read()) is None:
        if place.look().holder is None:
            raise none_at(place.name)
        return None
    try:
        contents = journal.parse(stored)
    except ValueError as error:
        raise refusal(place.name, str(error)) from error
    if (kind := kind_of(contents.of)) is None:
        raise refusal(place.name, "is of something unknown")
    try:
        state, lot = contents.state, ParkingLot()
        lot.restore(state.pop(PARKED, {}))
        through = kind.handled_through(state) if kind.handled_through else None
        return Saved(kind, contents.of, state, lot, list(kind.describe(state)), through)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise refusal(place.name, f"is damaged: {quoted(error)}") from error


def required_at(place: Place) -> Saved:
    """Returns what ``saved_at`` does, but raises ``CheckpointError`` instead of giving ``None``."""
    if (saved := saved_at(place)) is None:
        raise CheckpointError(f"The checkpoint {place.name} is held, and has nothing saved yet.")
    return saved
