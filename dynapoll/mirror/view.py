"""Keeps the view beside a copy, which has a typed column for each attribute."""

from collections.abc import Callable, Iterable
from math import inf

import msgspec

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.mirror.columns import MOST_COLUMNS, Census, Column
from dynapoll.mirror.database import Database
from dynapoll.mirror.original import Item

# The seconds between tries to change the view, while someone's query is using it.
_RETRY_EVERY = 5


class View:
    """Its columns are committed with the rows that need them, and the view itself follows.

    ``columns`` is ``None`` until the first backfill has ended.
    """

    def __init__(self, database: Database, keys: list[str], note: Callable[[str], None]) -> None:
        self._database, self._keys, self._note = database, keys, note
        self._census = Census()
        self._is_counting = self._has_said_full = self._has_said_busy = False
        self.columns: list[Column] | None = None
        self._due = inf

    def begin(self, columns: list[Column] | None, *, is_empty: bool) -> None:
        self.columns, self._is_counting = columns, columns is not None or is_empty
        # Replacing a view waits for its readers, so one that has every column is left alone.
        if columns and not self._database.has_column(self._database.view, columns[-1].name):
            self._due = -inf

    def see(self, items: Iterable[Item]) -> None:
        if self._is_counting:
            self._census.count(items)

    def grow(self, *, is_backfilling: bool) -> None:
        """Adds columns for what has been seen. Call it once the rows are written."""
        if (old := self.columns) is None and is_backfilling:
            return
        if not self._is_counting:  # This run hasn't seen every row go by.
            for rows in self._database.pages():
                self._census.count(_items(row.item for row in rows))
            self._is_counting = True
        if old is None:  # An empty table still has its keys.
            self._census.count([dict(zip(self._keys, self._database.example_keys, strict=True))])
        new, left_out = self._census.new_columns(old or [], self._keys)
        if left_out and not self._has_said_full:
            self._has_said_full = True
            self._note(
                f"The view {quoted(self._database.view)} stops at {MOST_COLUMNS} columns, so it "
                f"lacks {quoted(left_out[0])} and any others. They are in the table's item."
            )
        if new:
            self.columns, self._due = [*(old or []), *new], -inf
            first_kinds = {column.attribute: column.kind for column in reversed(self.columns)}
            for name, attribute, kind in new:
                if kind != first_kinds[attribute]:
                    self._note(
                        f"Some values of {quoted(attribute)} are {kind}, and not "
                        f"{first_kinds[attribute]}. The view {quoted(self._database.view)} has "
                        f"those in the column {name}."
                    )

    def publish(self, *, is_last_chance: bool = False) -> None:
        """Brings the view up to date with its columns, unless a query holds it."""
        is_due = self._due < inf if is_last_chance else self._due <= real_monotonic()
        if self.columns is None or not is_due:
            return
        if self._database.make_view(self.columns, self._keys):
            self._due, self._has_said_busy = inf, False
            return
        self._due = real_monotonic() + _RETRY_EVERY
        if not self._has_said_busy:
            self._has_said_busy = True
            self._note(
                f"A query is using the view {quoted(self._database.view)}, so its new columns wait "
                "until the mirror finds it free."
            )


def _items(texts: Iterable[str]) -> Iterable[Item]:
    for text in texts:
        try:
            yield msgspec.json.decode(text, type=dict)
        except (ValueError, TypeError):  # SQLite lets anything be put there by hand.
            continue
