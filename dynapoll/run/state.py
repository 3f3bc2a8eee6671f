"""Joins a source's position and its parked events into the one state that a checkpoint saves.

So the save that moves the position past a failed event is also the save that parks it, and no crash
can lose the event between the two.
"""

from typing import Any, Self

from dynapoll.checkpoints.delta import Delta, copy_state, diff
from dynapoll.run.parking import ParkingLot
from dynapoll.run.source import Source

PARKED = "parked"
SAVED = "the checkpoint"


class RunState:
    """A run's ``checkpoints.journal.State``."""

    def __init__(self, source: Source[Any], lot: ParkingLot) -> None:
        self.identity = source.identity
        self._source, self._lot = source, lot
        # Words that complete "Resuming from …", or None if the run began afresh.
        self.origin: str | None = None
        # What an earlier run left in memory, and whether a checkpoint has been loaded since.
        self._inherited: dict[str, Any] | None = None
        self._has_loaded = False

    def snapshot(self) -> dict[str, Any] | None:
        state = self._source.snapshot()
        return state and state | self._parked()

    def changes(self, saved: dict[str, Any]) -> Delta | None:
        position = saved.copy()
        parked = position.pop(PARKED, {})
        change = self._source.changes(position)
        if change is not None and "is" in change:  # The source replaces its whole state.
            return {"is": change["is"] | self._parked()}
        if parked == self._lot.stored:
            return change
        ours, theirs = diff({PARKED: parked} if parked else {}, self._parked()), change or {}
        gone = ours.get("gone", []) + theirs.get("gone", [])
        return {"keys": ours["keys"] | theirs.get("keys", {}), "gone": gone}

    def restore(self, saved: dict[str, Any] | None) -> None:
        is_first, self._has_loaded = not self._has_loaded, True
        if saved is not None:
            self.origin = SAVED
        elif is_first:
            return
        elif self._inherited is not None:  # Nothing that this run delivered was ever saved.
            saved = copy_state(self._inherited)
        if saved is None:
            self._source.start_over()
        else:
            self._source.restore(saved)
        self._lot.restore((saved or {}).get(PARKED, {}))

    def carry_on(self, previous: Self) -> None:
        """Resumes from the state of an earlier run, which has ended."""
        self._source.carry_on(previous._source)
        if self._source.snapshot() is not None:
            self.origin = "where the last run stopped"
            self._lot.restore(previous._lot.stored)
            self._inherited = copy_state(self.snapshot() or {})

    def _parked(self) -> dict[str, Any]:
        # The records are copied, because applying a delta changes the saved state in place.
        parked = {number: record.copy() for number, record in self._lot.stored.items()}
        return {PARKED: parked} if parked else {}
