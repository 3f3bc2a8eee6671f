"""What a mirror needs from a SQL database, and how items are written there as JSON.

A copy has a row for each item, with the generation at which it was written. A backfill rewrites the
row of every item that exists, so a row that it leaves with another generation is a deleted item's.
"""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Context, Decimal
from typing import Any, NamedTuple, TypeAlias

import msgspec

from dynapoll._util.text import printable
from dynapoll.errors import SourceError
from dynapoll.mirror.original import Item, Key

# Each copy has a constraint of this name, by which a mirror tells it from somebody else's table.
MARKER = "made_by_dynapoll_mirror"
# For each key, the item and its generation, or None if the item was deleted.
Changes: TypeAlias = Mapping[Key, tuple[Item, int | None] | None]

# This encodes as an event's to_json does: numbers keep every digit, sets become sorted lists, and
# binary values become Base64.
to_json = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode
_ALL_DIGITS = Context(prec=200)


class Row(NamedTuple):
    """A row of the copy. Two rows have the same ``id`` exactly if they are for the same key."""

    id: bytes
    key: Key
    item: str


def normalised(value: Any) -> Any:
    """Gives a number one form, so that equal keys are stored alike: 1.50 becomes 1.5."""
    if not isinstance(value, Decimal) or not value.is_finite():
        return value
    return int(value) if value == value.to_integral_value() else value.normalize(_ALL_DIGITS)


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database(abc.ABC):
    """One connection to a database, for one copy. Only one thread may use it at a time.

    Statements name their parameters ``$1``, ``$2`` and so on. Each commits at once, unless it is
    inside ``transaction``. Each copy has a lock, which a mirror holds for as long as it runs.
    """

    # The exceptions that the database's driver raises.
    _errors: tuple[type[Exception], ...]

    def __init__(self, name: str, table: str, key_types: Iterable[str]) -> None:
        """Doesn't connect. Messages call the database ``name``, so that must hold no password.

        ``key_types`` has S, N or B for the partition key, and for the sort key if there is one.
        """
        self.name, self.table = printable(name), table
        self._quoted = identifier(table)
        self._key_types = list(key_types)
        self._closing = contextlib.ExitStack()

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns the driver's exceptions in this block into a ``SourceError``."""
        try:
            yield
        except (TimeoutError, BrokenPipeError):
            # These are kinds of OSError too, but they come from --timeout and from standard output.
            raise
        except self._errors as error:
            said = printable(" ".join(str(error).split()), 300).rstrip(".")
            raise SourceError(f"Can't use {self.name}: {said}.", code="Database") from error

    def close(self) -> None:
        """Disconnects, and releases the copy's lock if it is held."""
        self._closing.close()

    def sweep(self, generation: int) -> None:
        """Deletes the rows that a finished backfill didn't give its generation."""
        self.execute(f"DELETE FROM {self._quoted} WHERE generation <> $1", generation)

    @abc.abstractmethod
    def connect(self, *, read_only: bool) -> None:
        """Opens the connection. With ``read_only``, nothing can be created or changed."""

    @abc.abstractmethod
    def execute(self, statement: str, *params: object) -> Sequence[Any]:
        """Runs a statement, and returns the rows that it gives, if any."""

    @abc.abstractmethod
    def transaction(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context manager that commits its block, or rolls it back on an exception."""

    @abc.abstractmethod
    def now(self) -> float:
        """Returns the time on the database's clock, which a mirror and a verifier can both read."""

    @abc.abstractmethod
    def try_lock(self) -> bool:
        """Takes the copy's lock if it is free. It is held until ``close``, or the process dies."""

    @abc.abstractmethod
    def is_locked(self) -> bool:
        """Returns whether a mirror holds the copy's lock. This needs no right to write."""

    @abc.abstractmethod
    def lock_schema(self) -> None:
        """Keeps other mirrors from creating tables until the current transaction ends."""

    @abc.abstractmethod
    def has_marker(self, table: str) -> bool | None:
        """Returns whether the named table has ``MARKER``, or ``None`` if there is no such table."""

    @abc.abstractmethod
    def create_table(self) -> None:
        """Creates the copy's empty table, with its indexes and ``MARKER``."""

    @abc.abstractmethod
    def write(self, changes: Changes) -> None:
        """Inserts, replaces or deletes the row for each key. Call it inside a transaction."""

    @abc.abstractmethod
    def rows(self, limit: int | None = None) -> Iterator[Row]:
        """Yields the copy's rows, or at most ``limit``, without holding them all in memory."""

    @abc.abstractmethod
    def find(self, row_id: bytes) -> Row | None:
        """Returns the row that has this ``Row.id``, or ``None`` if there is none."""

    @abc.abstractmethod
    def row_for(self, key: Key, item: Item) -> Row:
        """Returns the row that ``write`` would store for this item, without storing it."""
