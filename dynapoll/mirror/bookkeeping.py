"""Reads and writes the SQL table ``dynapoll_mirrors``, which has a row for each copy in a database.

The row says which table is copied, which mirror may write, and how far the copy has got. It also
holds the mirror's checkpoint, so that the position and the items can commit together.
"""

import secrets

import attrs

from dynapoll._util.text import printable, quoted
from dynapoll.errors import CheckpointError, SourceError
from dynapoll.mirror.database import Changes, Database
from dynapoll.mirror.witnesses import Witnesses

# The version of this table's row, and of the layout of the copy that the row describes. In
# version 1, ``copy_of`` didn't name a local server.
_VERSION = 2
_CREATE = """CREATE TABLE IF NOT EXISTS dynapoll_mirrors (
    name TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    copy_of TEXT NOT NULL,
    writer TEXT NOT NULL,
    checkpoint TEXT,
    is_backfilling BOOLEAN NOT NULL,
    complete_through DOUBLE PRECISION
)"""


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


class Bookkeeping:
    """Reads and writes one copy's row. Only the last mirror to ``claim`` the row can write it.

    ``copy_of`` identifies the DynamoDB table. Each instance has a random id, which ``claim`` stores
    in the row and ``commit`` checks. ``place`` names the copy in messages.
    """

    def __init__(self, database: Database, copy_of: str) -> None:
        self._database, self._copy_of = database, copy_of
        self._writer = secrets.token_hex(8)
        # The checkpoint that this mirror last stored.
        self._checkpoint: str | None = None
        self._witnesses = Witnesses()
        self.place = f"{quoted(database.table)} in {database.name}"

    def read(self) -> State | None:
        """Returns the copy's state, or ``None`` if its SQL table doesn't exist yet.

        Raises ``CheckpointError`` if that table wasn't made by a mirror, was made by a newer
        dynapoll, or is a copy of another DynamoDB table.
        """
        database = self._database
        if (is_ours := database.has_marker(database.table)) is None:
            return None
        rows = is_ours and database.has_marker("dynapoll_mirrors") is not None
        found = rows and database.execute(
            "SELECT version FROM dynapoll_mirrors WHERE name = $1", database.table
        )
        if not found:
            raise CheckpointError(
                f"There is already a table {self.place}, which this mirror didn't make. It is left "
                "as it is. Choose another name with --into."
            )
        if (version := found[0][0]) not in {1, _VERSION}:
            raise CheckpointError(f"The copy {self.place} needs a newer dynapoll.")
        [(copy_of, checkpoint, is_backfilling, complete_through)] = database.execute(
            "SELECT copy_of, checkpoint, is_backfilling, complete_through FROM dynapoll_mirrors "
            "WHERE name = $1",
            database.table,
        )
        lacks_only_the_server = version == 1 and self._copy_of.startswith(f"{copy_of}, at ")
        if copy_of != self._copy_of and not lacks_only_the_server:
            raise CheckpointError(
                f"{self.place} is a copy of {printable(copy_of)}, and not of "
                f"{printable(self._copy_of)}. It is left as it is. Choose another name with "
                "--into, or drop that SQL table to start over."
            )
        return State(checkpoint, bool(is_backfilling), complete_through)

    def claim(self, *, start_over: bool) -> State:
        """Makes this mirror the copy's writer, creates the copy if need be, and returns its state.

        The caller must hold the database's lock. ``start_over`` discards the checkpoint, so that a
        new backfill runs, but leaves the copy's rows in place. A copy with no rows always starts
        over: either it has been emptied, or there is little to scan.
        """
        database = self._database
        with database.transaction():
            database.lock_schema()
            if (state := self.read()) is None:
                database.execute(_CREATE)
                database.create_table()
            if state is None or start_over or not list(database.rows(limit=1)):
                state = State()
            self._replace(state)
            self._checkpoint, self._witnesses = state.checkpoint, Witnesses.choose(database)
        return state

    def commit(self, state: State, changes: Changes, finished: int | None = None) -> None:
        """Stores the state and the changes in one transaction.

        ``finished`` is the generation of a backfill that has just ended, and the rows of any other
        generation are removed. Raises ``SourceError`` if the copy isn't as this mirror left it.
        """
        database = self._database
        with database.transaction():
            self._update(state)
            if is_emptied := (witnesses := self._witnesses).are_gone(database):
                self._replace(state := State())
            else:
                database.write(changes)
                witnesses = witnesses.after(changes, database)
                if finished is not None:
                    database.sweep(finished)
                    witnesses = Witnesses.choose(database)
        self._checkpoint, self._witnesses = state.checkpoint, witnesses
        if is_emptied:
            raise EmptiedError(f"The copy {self.place} has been emptied.", code="Emptied")

    def _replace(self, state: State) -> None:
        self._database.execute("DELETE FROM dynapoll_mirrors WHERE name = $1", self._database.table)
        self._database.execute(
            "INSERT INTO dynapoll_mirrors (name, version, copy_of, writer, checkpoint, "
            "is_backfilling, complete_through) VALUES ($1, $2, $3, $4, $5, $6, $7)",
            *(self._database.table, _VERSION, self._copy_of, self._writer),
            *(state.checkpoint, state.is_backfilling, state.complete_through),
        )

    def _update(self, state: State) -> None:
        # A backup brings back an older checkpoint, and a deleted lock file lets in another writer.
        is_as_we_left_it = self._database.execute(
            "UPDATE dynapoll_mirrors "
            "SET checkpoint = coalesce($4, checkpoint), is_backfilling = $5, complete_through = $6 "
            "WHERE name = $1 AND writer = $2 AND coalesce(checkpoint, '') = $3 RETURNING 1",
            *(self._database.table, self._writer, self._checkpoint or ""),
            None if state.checkpoint == self._checkpoint else state.checkpoint,
            *(state.is_backfilling, state.complete_through),
        )
        if not is_as_we_left_it:
            raise SourceError(
                f"The position of {self.place} isn't the one that this mirror stored. Another "
                "mirror has taken over, or a backup was restored. Start the mirror again, and it "
                "carries on from the position that is there.",
                code="TakenOver",
            )
