"""Gathers everything that a checkpoint saves of a run into one JSON object, the *state*.

The state has two parts. The *source* (a workflow, a table or a feed) supplies its position. The
*parking lot* supplies the *parked* events: those that were set aside for a later try because their
handler failed. They go under the key ``"parked"``, which is left out if there are none.

Both parts are saved in one write. So the save that moves the position past a failed event is also
the save that parks it, and no crash can lose the event between the two. Nothing here does any I/O.
"""

from collections.abc import Callable
from typing import Any, Self

from dynapoll.checkpoints.delta import Delta, diff
from dynapoll.run.parking import ParkingLot
from dynapoll.run.source import Source

PARKED = "parked"


class RunState:
    """A source and its parking lot, which a checkpoint saves and restores as one.

    It keeps no copy of either, but asks them each time, so only the thread that is using the source
    may call it. ``identity`` says what the source polls, and a checkpoint fits only a source with
    the same identity.
    """

    # The value of ``origin`` after a restore, which gives the log line "Resuming from the
    # checkpoint".
    SAVED = "the checkpoint"

    def __init__(self, source: Source[Any], lot: ParkingLot) -> None:
        self.identity = source.identity
        self._source = source
        self._lot = lot
        # Words that complete the log line "Resuming from …", or None if the run began afresh.
        self.origin: str | None = None

    def snapshot(self) -> dict[str, Any] | None:
        """Returns the whole state, or ``None`` if the source has no position to keep yet."""
        state = self._source.snapshot()
        return state and state | self._parked()

    @property
    def changes(self) -> Callable[[dict[str, Any]], Delta | None] | None:
        """A function that finds changes without comparing snapshots, or ``None`` if there is none.

        The function is given the state that was last saved. It returns the delta (see ``delta.py``)
        from there to the present state, or ``None`` if nothing has changed. The source reports each
        change only once, so the caller must not drop a delta.
        """
        return None if self._source.changes is None else self._changes

    def restore(self, state: dict[str, Any]) -> None:
        """Puts the source and the parked events back as a saved state has them.

        Raises if the state is damaged.
        """
        self._source.restore(state)
        self._lot.restore(state.get(PARKED, {}))
        self.origin = self.SAVED

    def start_over(self) -> None:
        """Returns the source to where it was when it was made, and forgets the parked events."""
        self._source.start_over()
        self._lot.restore({})
        self.origin = None

    def carry_on(self, previous: Self) -> None:
        """Resumes from the in-memory state of an earlier run, which has ended.

        If that run never had a position, nothing is taken from its parking lot.
        """
        self._source.carry_on(previous._source)
        if self._source.snapshot() is not None:
            self.origin = "where the last run stopped"
            self._lot.restore(previous._lot.stored)

    def _parked(self) -> dict[str, Any]:
        """Returns the state's member for the parked events, or ``{}`` if there are none."""
        # The records are copied, because applying a delta changes the saved state in place.
        parked = {number: record.copy() for number, record in self._lot.stored.items()}
        return {PARKED: parked} if parked else {}

    def _changes(self, saved: dict[str, Any]) -> Delta | None:
        """Returns the source's own delta, merged with any change to the parked events.

        A delta with ``"is"`` replaces the whole state, and one with ``"keys"`` changes some
        members.
        """
        assert self._source.changes is not None
        change = self._source.changes(saved)
        if change is not None and "is" in change:  # The source replaces its whole state.
            return {"is": change["is"] | self._parked()}
        if saved.get(PARKED, {}) == self._lot.stored:
            return change
        ours = diff({PARKED: saved[PARKED]} if PARKED in saved else {}, self._parked())
        return ours | {"keys": ours["keys"] | (change["keys"] if change else {})}
