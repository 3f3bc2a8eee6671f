"""Defines ``Store``, the interface to the place where a change log is kept."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from dynapoll._util.times import format_time
from dynapoll.changes.history.entry import BoardTask, LogEntry

# Takes the log's head and the task's last entry, and returns the entry to add. It is called again
# if another writer gets in first.
MakeEntry: TypeAlias = Callable[[int, LogEntry | None], LogEntry]


class GoneError(Exception):
    """The log can't give every change after a ``since``. The server answers this with 410."""


class Store(Protocol):
    """A change log's storage, which threads may share and other processes may also have open.

    Its methods raise ``SourceError`` if the file or table can't be used.
    """

    @property
    def made(self) -> str | None:
        """Words that name the file or table if this object had to create it, or else ``None``."""

    def head(self) -> int:
        """Returns the time of the last entry, or 0 if the log is empty."""

    def append(self, task_id: str, make: MakeEntry) -> LogEntry:
        """Stores the entry that ``make`` returns, and returns that entry.

        No other writer's entry comes between the state that ``make`` was given and this one. If
        ``make`` raises, nothing is stored.
        """

    def between(self, after: int, head: int, *, exact: bool) -> Generator[LogEntry, None, None]:
        """Yields the entries later than ``after`` and up to ``head``, oldest first.

        They are read as they are needed, so close the generator if you stop early. It raises
        ``GoneError`` if one has been trimmed or, with ``exact``, if ``after`` isn't a time that
        this log could have given out. A trim can overtake the read, so that may come partway.
        """

    def board(self) -> AbstractContextManager[tuple[int, Iterator[BoardTask]]]:
        """Returns a context manager for a head, and the tasks that were on the board then.

        The tasks come in the order of their last changes. They are read as they are needed, and so
        only inside the ``with`` block.
        """

    def trim(self, cutoff: int) -> int:
        """Drops the changes up to the time ``cutoff``, and returns how many there were.

        Each task's last entry stays as the task's state, though it is no longer served as a change.
        So the head doesn't move. A deleted task's entry loses its data and fields.
        """

    def close(self) -> None:
        """Closes the files that the store has open."""


def check_reach(since: int, trim_point: int, *, is_unknown: bool) -> None:
    """Raises ``GoneError`` unless the log can give every change after ``since``.

    ``is_unknown`` means that the caller says ``since`` came from this log, but no change has that
    time. The log must then have been replaced or restored, unless ``since`` is the trim point, or
    the 0 that an empty log gives out.
    """
    if since < trim_point:
        raise GoneError(f"The changes up to {format_time(trim_point)} have been trimmed")
    if is_unknown and since not in (0, trim_point):
        raise GoneError("That since isn't from this log, which was replaced or restored")
