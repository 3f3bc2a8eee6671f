"""What a mirror needs from a SQL database, and how items are written there as JSON.

A copy has a row for each item, with the generation at which it was written. A backfill rewrites the
row of every item that exists, so a row that it leaves with another generation is a deleted item's.
"""

import abc
import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from decimal import Context, Decimal
from typing import Any, NamedTuple, TypeAlias

import msgspec

from dynapoll._util.text import printable, quoted
from dynapoll.errors import CheckpointError, SourceError
from dynapoll.mirror.columns import Column
from dynapoll.mirror.names import view_name
from dynapoll.mirror.original import Item, Key

# Each copy has a constraint of this name, by which a mirror tells it from somebody else's table.
MARKER = "made_by_dynapoll_mirror"
# For each key, the item and its generation, or None if the item was deleted.
Changes: TypeAlias = Mapping[Key, tuple[Item, int | None] | None]

# This encodes as an event's to_json does: numbers keep every digit, sets become sorted lists, and
# binary values become Base64.
to_json = msgspec.json.Encoder(decimal_format="number", order="deterministic").encode
_ALL_DIGITS = Context(prec=200)
_PAGE_ROWS = 500
KEY_COLUMNS = "partition_key", "sort_key"


class _NoneRefused(Exception):
    pass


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


def _said(error: Exception) -> str:
    message = re.split(r"\n(?:DETAIL|CONTEXT):", str(error))[0]  # Those can quote a row.
    return printable(" ".join(message.split()), 300).rstrip(".")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database(abc.ABC):
    """One connection to a database, for one copy. Only one thread may use it at a time.

    Statements name their parameters ``$1``, ``$2`` and so on. Each commits at once, unless it is
    inside ``transaction``. Each copy has a lock, which a mirror holds for as long as it runs.
    """

    # The exceptions that the database's driver raises.
    _errors: tuple[type[Exception], ...]
    # The one for a row that an index or a constraint refuses.
    _refusal: type[Exception]

    def __init__(self, name: str, schema: str | None, table: str, key_types: Iterable[str]) -> None:
        """Doesn't connect. Messages call the database ``name``, so that must hold no password.

        ``key_types`` has S, N or B for the partition key, and for the sort key if there is one.
        """
        self.name, self._schema, self.table = printable(name), schema, table
        # Is told, on another thread, what is holding a commit up.
        self.on_blocked: Callable[[str], None] = lambda text: None
        self._key_types = list(key_types)
        self._closing = contextlib.ExitStack()

    @property
    def view(self) -> str:
        return view_name(self.table)

    @property
    def place(self) -> str:
        """What messages call the copy."""
        return f"{quoted('.'.join(filter(None, [self._schema, self.table])))} in {self.name}"

    @property
    def example_keys(self) -> list[object]:
        return [0 if kind == "N" else "" for kind in self._key_types]

    @property
    def _quoted(self) -> str:
        return self.qualified(self.table)

    def qualified(self, name: str) -> str:
        """Returns the SQL for a table or view of this name, in the copy's schema."""
        return ".".join(identifier(part) for part in (self._schema, name) if part)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns the driver's exceptions in this block into a ``SourceError``."""
        try:
            yield
        except (TimeoutError, BrokenPipeError):
            # These are kinds of OSError too, but they come from --timeout and from standard output.
            raise
        except self._errors as error:
            raise SourceError(f"Can't use {self.name}: {_said(error)}.", code="Database") from error

    def close(self) -> None:
        """Disconnects, and releases the copy's lock if it is held."""
        self._closing.close()

    @contextlib.contextmanager
    def explaining_refusals(self, changes: Changes) -> Iterator[None]:
        """If an index refuses one of these rows in the block's transaction, says which."""
        try:
            yield
        except self._refusal as error:
            row = "a row"
            # The rows were written together, so write them one by one, and keep none.
            with contextlib.suppress(self._refusal, _NoneRefused), self.transaction():
                for key in sorted(changes, key=lambda key: changes[key] is not None):
                    row = "the row of " + ", ".join(quoted(k) for k in key if k is not None)
                    self.write({key: changes[key]})
                row = "a row"
                raise _NoneRefused from None
            raise SourceError(
                f"An index or constraint of {self.place} refused {row}: {_said(error)}. An exact "
                "copy can break a unique index for a moment, since writes to different items come "
                "in no fixed order, and a deleted item's row can stay until a backfill ends. Drop "
                "it, or make it non-unique, and start again.",
                code="Refused",
            ) from error

    def pages(self) -> Iterator[list[Row]]:
        """Yields all the rows, a statement at a time, so that no time limit is met."""
        after = None
        while True:
            with self.explaining_errors():
                rows, after = self.page(after, _PAGE_ROWS)
            if not rows:
                return
            yield rows

    def check_view(self) -> None:
        if self.is_view_ours() is False:
            raise CheckpointError(
                f"There is already something called {quoted(self.view)} in {self.name}, which this "
                "mirror didn't make. It is left as it is. Rename it, or choose another name with "
                "--into."
            )

    def _key_column(self, column: Column, keys: Sequence[str]) -> str | None:
        """Returns the table's own column for a key, so that a query of the view uses its index."""
        for name, attribute, kind in zip(KEY_COLUMNS, keys, self._key_types, strict=False):
            if (attribute, {"S": "text", "N": "number"}.get(kind)) == column[1:]:
                return name
        return None

    def upgrade(self) -> None:  # noqa: B027
        """Brings a copy's table from version 1 up to date."""

    @abc.abstractmethod
    def scrub(self) -> str | None:
        """Erases what rewritten rows have left in the files, or else returns how the user can."""

    @abc.abstractmethod
    def sweep(self, generation: int) -> None:
        """Deletes the rows that a finished backfill didn't give its generation."""

    @abc.abstractmethod
    def is_view_ours(self) -> bool | None:
        """Returns whether this copy's mirror made the view, or ``None`` if its name is free."""

    @abc.abstractmethod
    def make_view(self, columns: Sequence[Column], keys: Sequence[str]) -> bool:
        """Creates the view or adds to it. Returns False if a query keeps it from that just now."""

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
    def has_column(self, table: str, column: str) -> bool: ...

    @abc.abstractmethod
    def create_table(self) -> None:
        """Creates the copy's empty table, with its indexes and ``MARKER``."""

    @abc.abstractmethod
    def write(self, changes: Changes, new: Set[Key] = frozenset()) -> None:
        """Inserts, replaces or deletes the row for each key. Call it inside a transaction.

        The keys in ``new`` probably have no rows yet. That affects only the speed.
        """

    @abc.abstractmethod
    def page(self, after: Any, limit: int) -> tuple[list[Row], Any]:
        """Returns some rows, and the ``after`` that gives the next. ``None`` gives the first."""

    @abc.abstractmethod
    def find(self, row_id: bytes) -> Row | None:
        """Returns the row that has this ``Row.id``, or ``None`` if there is none."""

    @abc.abstractmethod
    def row_for(self, key: Key, item: Item) -> Row:
        """Returns the row that ``write`` would store for this item, without storing it."""
