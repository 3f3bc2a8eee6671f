"""Reads and writes the SQL table ``dynapoll_mirrors``, which has a row for each copy in a database.

The row says which table is copied, which mirror may write, and how far the copy has got. It also
holds the mirror's checkpoint, so that the position and the items can commit together.
"""

import secrets
from collections.abc import Callable, Set

import attrs
import msgspec

from dynapoll._util.text import printable, quoted
from dynapoll.errors import CheckpointError, InputError, SourceError
from dynapoll.mirror.columns import Column
from dynapoll.mirror.database import Changes, Database
from dynapoll.mirror.original import Key
from dynapoll.mirror.witnesses import Witnesses

# The version of this table's row, and of the layout of the copy that the row describes. Version 1
# had no ``layout``, and its ``copy_of`` didn't name a local server.
_VERSION = 2
_TABLE = "dynapoll_mirrors"
_COLUMNS = """(
    name TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    copy_of TEXT NOT NULL,
    writer TEXT NOT NULL,
    checkpoint TEXT,
    is_backfilling BOOLEAN NOT NULL,
    complete_through DOUBLE PRECISION,
    layout TEXT
)"""


class Layout(msgspec.Struct, frozen=True):
    """What a copy leaves out and what its view shows. It is stored as JSON."""

    excluded: frozenset[str] = frozenset()
    # None until the view is first made.
    columns: list[Column] | None = None
    # Whether the files may still hold values from before they were excluded.
    must_scrub: bool = False


class EmptiedError(SourceError):
    """Someone has emptied the copy. Its position has been discarded, so the next run backfills."""


@attrs.frozen
class State:
    """How far a copy has got. ``State()`` describes one whose first backfill is still to run."""

    # The poller's saved position, as text.
    checkpoint: str | None = None
    # True from the start of a backfill until the rows of deleted items have been removed.
    is_backfilling: bool = True
    # Every write before this time, on the database's clock, is in the copy.
    complete_through: float | None = None
    layout: Layout = Layout()  # noqa: RUF009 - It is frozen.


class Bookkeeping:
    """Reads and writes one copy's row. Only the last mirror to ``claim`` the row can write it.

    ``copy_of`` identifies the DynamoDB table. Each instance has a random id, which ``claim`` stores
    in the row and ``commit`` checks.
    """

    def __init__(self, database: Database, copy_of: str) -> None:
        self._database, self._copy_of = database, copy_of
        self._writer = secrets.token_hex(8)
        # What this mirror last stored.
        self._state = State()
        self._witnesses = Witnesses()
        self._table = database.qualified(_TABLE)
        self._version = _VERSION

    def read(self) -> State | None:
        """Returns the copy's state, or ``None`` if its SQL table doesn't exist yet.

        Raises ``CheckpointError`` if that table wasn't made by a mirror, was made by a newer
        dynapoll, or is a copy of another DynamoDB table.
        """
        database = self._database
        if (is_ours := database.has_marker(database.table)) is None:
            return None
        rows = is_ours and database.has_marker(_TABLE) is not None
        where = f"FROM {self._table} WHERE name = $1"
        found = rows and database.execute(f"SELECT version {where}", database.table)
        if not found:
            raise CheckpointError(
                f"There is already a table {database.place}, which this mirror didn't make. "
                "It is left as it is. Choose another name with --into."
            )
        if (version := found[0][0]) not in {1, _VERSION}:
            raise CheckpointError(f"The copy {database.place} needs a newer dynapoll.")
        self._version, column = version, "layout" if version > 1 else "NULL"
        [(copy_of, checkpoint, is_backfilling, complete_through, layout)] = database.execute(
            f"SELECT copy_of, checkpoint, is_backfilling, complete_through, {column} {where}",
            database.table,
        )
        lacks_only_the_server = version == 1 and self._copy_of.startswith(f"{copy_of}, at ")
        if copy_of != self._copy_of and not lacks_only_the_server:
            raise CheckpointError(
                f"{database.place} is a copy of {printable(copy_of)}, and not of "
                f"{printable(self._copy_of)}. It is left as it is. Choose another name with "
                "--into, or drop that SQL table to start over."
            )
        try:
            layout = msgspec.json.decode(layout or "{}", type=Layout)
        except ValueError as error:
            raise CheckpointError(f"The record of {database.place} is damaged: {error}.") from None
        return State(checkpoint, bool(is_backfilling), complete_through, layout)

    def check_excluded(self, state: State, excluded: frozenset[str]) -> None:
        """Raises ``InputError`` if ``--exclude`` was given, and isn't what the copy leaves out."""
        if excluded and excluded != (stored := state.layout.excluded):
            raise InputError(
                f"The copy {self._database.place} excludes "
                f"{', '.join(map(quoted, sorted(stored))) or 'nothing'}. Leave --exclude out to "
                "keep that, or give the whole new list with --resync."
            )

    def claim(self, excluded: frozenset[str], *, start_over: bool) -> tuple[State, bool]:
        """Makes this mirror the copy's writer, and returns its state and whether it has no rows.

        The caller must hold the database's lock. ``start_over`` discards the checkpoint, so that a
        new backfill runs, but leaves the copy's rows in place. A copy with no rows always starts
        over: either it has been emptied, or there is little to scan.
        """
        database = self._database
        with database.transaction():
            database.lock_schema()
            state = self.read()
            database.check_view()
            if database.has_marker(_TABLE) is None:
                database.execute(f"CREATE TABLE {self._table} {_COLUMNS}")
            elif not database.has_column(_TABLE, "layout"):
                database.execute(f"ALTER TABLE {self._table} ADD COLUMN layout TEXT")
            if state is None:
                if database.is_view_ours():  # It belonged to a table that was dropped or renamed.
                    database.execute(f"DROP VIEW {database.qualified(database.view)}")
                database.create_table()
                state = State(layout=Layout(excluded))
            elif self._version < _VERSION:
                database.upgrade()
            layout = state.layout
            if not start_over:
                self.check_excluded(state, excluded)
            elif excluded and excluded != layout.excluded:
                layout = Layout(excluded, layout.columns, must_scrub=True)
            if (is_empty := not database.page(None, 1)[0]) or start_over:
                state = State(layout=layout)
            self._replace(state)
            self._state, self._witnesses = state, Witnesses.choose(database)
        return state, is_empty

    def commit(
        self,
        changes: Changes,
        finished: int | None,
        make_state: Callable[[], State],
        new: Set[Key] = frozenset(),
    ) -> State:
        """Stores the changes and the state that follows them in one transaction.

        ``finished`` is the generation of a backfill that has just ended, and the rows of any other
        generation are removed. Raises ``SourceError`` if the copy isn't as this mirror left it.
        """
        database, witnesses = self._database, self._witnesses
        with database.explaining_refusals(changes), database.transaction():
            if is_emptied := witnesses.are_gone(database):
                state = State(layout=self._state.layout)
            else:
                database.write(changes, new)
                witnesses = witnesses.after(changes, database)
                if finished is not None:
                    database.sweep(finished)
                    witnesses = Witnesses.choose(database)
                state = make_state()
            self._update(state)
        self._state, self._witnesses = state, witnesses
        if is_emptied:
            raise EmptiedError(f"The copy {database.place} has been emptied.", code="Emptied")
        return state

    def _replace(self, state: State) -> None:
        self._database.execute(f"DELETE FROM {self._table} WHERE name = $1", self._database.table)
        self._database.execute(
            f"INSERT INTO {self._table} (name, version, copy_of, writer, checkpoint, "
            "is_backfilling, complete_through, layout) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
            *(self._database.table, _VERSION, self._copy_of, self._writer, state.checkpoint),
            *(state.is_backfilling, state.complete_through, _text(state.layout)),
        )

    def _update(self, state: State) -> None:
        # A backup brings back an older checkpoint, and a deleted lock file lets in another writer.
        database, last = self._database, self._state
        is_as_we_left_it = database.execute(
            f"UPDATE {self._table} SET checkpoint = nullif(coalesce($4, checkpoint), ''), "
            "is_backfilling = $5, complete_through = $6, layout = coalesce($7, layout) "
            "WHERE name = $1 AND writer = $2 AND coalesce(checkpoint, '') = $3 RETURNING 1",
            *(database.table, self._writer, last.checkpoint or ""),
            # Long values that haven't changed aren't written again.
            None if state.checkpoint == last.checkpoint else state.checkpoint or "",
            *(state.is_backfilling, state.complete_through),
            None if state.layout == last.layout else _text(state.layout),
        )
        if not is_as_we_left_it:
            raise SourceError(
                f"The position of {database.place} isn't the one that this mirror stored. Another "
                "mirror has taken over, or a backup was restored. Start the mirror again, and it "
                "carries on from the position that is there.",
                code="TakenOver",
            )


def _text(layout: Layout) -> str:
    return msgspec.json.encode(layout, order="deterministic").decode()
