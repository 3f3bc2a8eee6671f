"""Joins a source's position, its parked events and its partly taken ones into one saved state.

So the save that moves the position past a failed event is also the save that parks it, and no crash
can lose the event between the two.
"""

import json
from collections.abc import Iterable
from math import inf
from typing import Any, Self

import msgspec

from dynapoll._util.times import UnixTime
from dynapoll.checkpoints.delta import Delta, copy_state, diff
from dynapoll.checkpoints.journal import BEGAN
from dynapoll.run.parking import ParkingLot
from dynapoll.run.source import Source
from dynapoll.run.takers import Taken, names_in

PARKED, TAKEN = "parked", "taken"
SAVED = "the checkpoint"
# Partly taken events that haven't been read again after this many seconds never will be. It is as
# long as a stream keeps them, because a handler that fails or is slow can hold up reading.
_RECALL_FOR = 86_400


class RunState:
    """A run's ``checkpoints.journal.State``."""

    def __init__(self, source: Source[Any]) -> None:
        self.identity, self.source, self.lot = source.identity, source, ParkingLot()
        # Who had taken the events that an earlier run left unfinished, until those are read again.
        self.partly_taken: dict[str, Taken] = {}
        self._recall_until = inf
        # The same as event ids by name. Only a run's last save has these. Otherwise a crash could
        # leave some of them, and a taker would be given an old write again but not a newer one.
        self._taken: dict[str, list[str]] = {}
        # Words that complete "Resuming from …", or None if the run began afresh.
        self.origin: str | None = None
        # The state that the poller's last run left, and the part of it that this run took over.
        self._left: dict[str, Any] | None = None
        self._inherited: dict[str, Any] = {}
        self._has_loaded = False
        # If so, ``began`` is saved even once it is None, to replace any time that was saved before.
        self._starts_from_now = source.began is not None

    def recall(self, event: object, now: float) -> Taken | None:
        self._recall_until = min(self._recall_until, now + _RECALL_FOR)
        if now > self._recall_until:
            self.partly_taken.clear()
        return self.partly_taken.pop(self.source.id_of(event), None)

    def close(self, unfinished: Iterable[tuple[object, Taken]]) -> None:
        """Notes who has taken the events that the run leaves unfinished."""
        for event, taken in unfinished:
            self.partly_taken.setdefault(self.source.id_of(event), taken)
        for event_id, taken in self.partly_taken.items():
            for name in names_in(taken):
                self._taken.setdefault(name, []).append(event_id)

    def snapshot(self) -> dict[str, Any] | None:
        start = {BEGAN: self.source.began} if self._starts_from_now else {}
        # Events can be partly taken before the source has any position.
        return (self.source.snapshot() or start) | self._ours() or None

    @property
    def has_only_a_start(self) -> bool:
        return self._starts_from_now and self.source.snapshot() is None

    def changes(self, saved: dict[str, Any]) -> Delta | None:
        position, before = split(saved)
        if not position:
            state = self.snapshot()
            return None if state is None or state == saved else {"is": copy_state(state)}
        change = self.source.changes(position)
        if change is not None and "is" in change:  # The source replaces its whole state.
            return {"is": change["is"] | self._ours()}
        if before.get(PARKED, {}) == self.lot.stored and before.get(TAKEN, {}) == self._taken:
            return change
        ours, theirs = diff(before, self._ours()), change or {}
        gone = ours.get("gone", []) + theirs.get("gone", [])
        return {"keys": ours["keys"] | theirs.get("keys", {}), "gone": gone}

    def restore(self, saved: dict[str, Any] | None) -> None:
        is_first, self._has_loaded = not self._has_loaded, True
        if saved is not None and saved.keys() == {BEGAN} and self._inherited:
            saved = None  # The position that this run took over is further on.
        if saved is None and is_first:
            return
        # If nothing is saved now, then nothing that this run delivered was ever saved.
        position, ours = split(copy_state(self._inherited) if saved is None else saved)
        if (began := ours.get(BEGAN)) is not None and self.source.began is not None:
            self.source.go_back_to(msgspec.convert(began, UnixTime))
            self.origin = "when an earlier run began"
        if position or not (saved is None or means_no_position(ours)):
            self.source.restore(position)
            self.origin = self.origin if saved is None else SAVED
        elif not is_first:
            self.source.start_over()
        # If the last run's last save stands, what it knew of takers without names holds too.
        if is_first and (ours or self.partly_taken) and saved == json.loads(json.dumps(self._left)):
            return
        self.lot.restore(ours.get(PARKED, {}))
        self.partly_taken, self._recall_until = {}, inf
        for name, ids in msgspec.convert(ours.get(TAKEN, {}), dict[str, list[str]]).items():
            for event_id in ids:
                self.partly_taken.setdefault(event_id, set()).add(name)

    def carry_on(self, previous: Self) -> None:
        """Resumes from the state of an earlier run, which has made its last save."""
        left = previous.snapshot()
        self._left, self.partly_taken = left and copy_state(left), previous.partly_taken.copy()
        self.source.carry_on(previous.source)
        if self.source.snapshot() is not None:
            self.origin, self._inherited = "where the last run stopped", self._left or {}
            self.lot.restore(previous.lot.stored, previous.lot)

    def _ours(self) -> dict[str, Any]:
        # The records are copied, because applying a delta changes the saved state in place.
        parked = {number: record.copy() for number, record in self.lot.stored.items()}
        return {name: part for name, part in ((PARKED, parked), (TAKEN, self._taken)) if part}


def split(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the source's own part of a saved state, and the rest."""
    position = state.copy()
    rest = {name: position.pop(name) for name in (PARKED, TAKEN, BEGAN) if name in position}
    return position, rest


def means_no_position(rest: dict[str, Any]) -> bool:
    """Whether the rest of a state explains why it has no position, which is otherwise damage."""
    return TAKEN in rest or BEGAN in rest
