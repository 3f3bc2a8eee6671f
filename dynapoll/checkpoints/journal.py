"""Defines the text of a checkpoint, and works out what each save must write. It does no I/O.

The text starts with a *snapshot*, one JSON object that has ``format``, ``version``, ``of`` (the
identity) and ``state``. Each further line is a delta to that state. A save normally appends one,
and writes a new snapshot once the deltas have grown too long. A crash can cut the last delta short,
and that line is then ignored. A bad line anywhere else means that the text is damaged.

Every version has this layout, and a later one only adds members to the state that an earlier
release would erase or misread.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, Protocol

import attrs

from dynapoll._util.files import check_versioned
from dynapoll._util.text import quoted
from dynapoll.checkpoints import delta

FORMAT = "dynapoll-checkpoint"
_VERSION = 4
# The only member of the state of a run that has no position yet: when it began, in Unix time.
BEGAN = "began"
# The least room for deltas, in characters. Without it, a small snapshot would be rewritten at
# nearly every save.
_LEAST_ROOM = 4096

Identity = Mapping[str, str | None]


class State(Protocol):
    """What a checkpoint saves and restores."""

    identity: Identity

    def snapshot(self) -> dict[str, Any] | None:
        """Returns the state as JSON values, or ``None`` if there is nothing to keep yet."""

    def changes(self, saved: dict[str, Any]) -> delta.Delta | None:
        """Returns the delta from the state that was last saved, or ``None`` if there is none.

        The next call may assume that this delta has been applied.
        """

    def restore(self, saved: dict[str, Any] | None) -> None:
        """Goes back to a saved state, or to its start for ``None``. Raises if that is damaged."""


@attrs.frozen
class Contents:
    """What a checkpoint's text says, once all its deltas have been applied."""

    of: dict[str, Any]
    state: Any
    # How many more characters may be appended before a new snapshot is due.
    room: int

    @property
    def is_only_a_start(self) -> bool:
        return isinstance(self.state, dict) and self.state.keys() == {BEGAN}


@attrs.frozen
class Write:
    """One write for a store to carry out, and the state and room that it leaves."""

    text: str
    is_whole: bool
    state: dict[str, Any]
    room: int


def parse(text: str) -> Contents:
    """Raises a ``ValueError`` whose message completes the sentence "The checkpoint NAME …"."""
    try:
        document, size = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is damaged: it isn't JSON in UTF-8 ({error})") from error
    check_versioned(document, FORMAT, _VERSION)
    if not isinstance(document.get("of"), dict):
        raise ValueError("is damaged: it doesn't say what it belongs to")
    state = document.get("state")
    *lines, unfinished = text[size:].split("\n")
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(unfinished)
        lines.append(unfinished)  # The last delta is complete, and lacks only its line break.
    try:
        for line in filter(str.strip, lines):
            state = delta.apply(state, json.loads(line))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"is damaged: {quoted(error)}") from error
    may_grow = document["version"] == _VERSION and text.endswith("\n")
    return Contents(document["of"], state, _room_after(size) + size - len(text) if may_grow else 0)


def whole(identity: Identity, state: dict[str, Any]) -> Write:
    """Returns the write that replaces a checkpoint's text with a snapshot of ``state``."""
    text = _line({"format": FORMAT, "version": _VERSION, "of": dict(identity), "state": state})
    return Write(text, True, delta.copy_state(state), _room_after(len(text)))


class Journal:
    """Remembers what one store holds, in order to say what to write to it next."""

    def __init__(self, stored: Contents | None) -> None:
        # None if the store is empty, or its contents are uncertain.
        self._state = None if stored is None else delta.copy_state(stored.state)
        self._room = stored.room if stored else 0

    def next_write(self, state: State, *, can_append: bool) -> Write | None:
        """Returns the write that brings the store up to date, or ``None`` if none is needed.

        Call ``wrote`` once it is stored. Otherwise the next write is a whole snapshot, which is
        right however much of this one was done.
        """
        saved, self._state = self._state, None
        if saved is not None:
            if (change := state.changes(saved)) is None:
                self._state = saved
                return None
            if can_append and len(line := _line(change)) <= self._room:
                return Write(line, False, delta.apply(saved, change), self._room - len(line))
        return None if (snapshot := state.snapshot()) is None else whole(state.identity, snapshot)

    def wrote(self, write: Write) -> None:
        self._state, self._room = write.state, write.room


def _room_after(snapshot: int) -> int:
    # With more room there would be more to read at each start, and with less a growing state would
    # be rewritten more often.
    return max(2 * snapshot, _LEAST_ROOM)


def _line(value: object) -> str:
    return json.dumps(value, separators=(",", ":")) + "\n"
