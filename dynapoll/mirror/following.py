"""The sink that keeps a SQL copy of a table up to date.

The first run begins with a backfill, and another repairs the copy after any gap in the stream. Each
row has the generation under which it was written. When a backfill ends, the rows of any other
generation belong to deleted items, and are removed.
"""

from collections.abc import Callable
from functools import partial

import attrs
import msgspec

from dynapoll._util.text import quoted
from dynapoll.checkpoints.checkpoint import Save
from dynapoll.checkpoints.store import Store
from dynapoll.config import Config
from dynapoll.errors import DynapollError, SourceError
from dynapoll.events import REMOVALS
from dynapoll.mirror.bookkeeping import Bookkeeping, State
from dynapoll.mirror.database import Database
from dynapoll.mirror.exclusions import strip
from dynapoll.mirror.names import RESERVED, view_name
from dynapoll.mirror.original import Item, Key, Original
from dynapoll.mirror.view import View
from dynapoll.run.calls import Calls
from dynapoll.run.loop import Run
from dynapoll.run.sink import Batch, Call, Outcome, Sink
from dynapoll.streams.source import TableSource

# An exact copy needs these, whatever the user's settings say.
_SETTINGS = {
    "actions": None,
    "on_gap": "backfill",
    "idle_timeout": None,
    "stop_on_permanent_error": True,
}


@attrs.frozen
class Copy:
    """Which table is copied to where, and what ``--exclude`` was given."""

    config: Config
    original: Original
    database: Database
    excluded: frozenset[str]
    has_default_name: bool

    @property
    def _new_name(self) -> str:
        """The name of the SQL table, unless there is already a copy under the plain one."""
        name = self.database.table
        return f"{name}_items" if self.has_default_name and name in RESERVED else name

    @property
    def names(self) -> set[str]:
        """Every name that its table and view may take. It needs no connection."""
        tables = {self.database.table, self._new_name}
        return {self.database.qualified(n).lower() for n in (*tables, *map(view_name, tables))}

    def connect(self, *, read_only: bool) -> None:
        (database := self.database).connect(read_only=read_only)
        if self._new_name != database.table and not database.has_marker(database.table):
            database.table = self._new_name

    def bookkeeping(self) -> Bookkeeping:
        return Bookkeeping(self.database, self.original.identity)


class _Position(Store):
    """Holds the checkpoint's text between the copy's row and the run."""

    saves_progress = False  # ``Mirror.beat`` records that.

    def __init__(self, name: str) -> None:
        self.name = f"in {name}"
        self.text: str | None = None

    def read(self) -> str | None:
        return self.text

    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        self.text = text
        return True

    def can_append(self) -> bool:
        return False


class Mirror(Sink):
    """Collects each page's changes, and commits them in one transaction with the position.

    So whenever the process dies, the position is neither ahead of the rows nor behind them.
    """

    max_size, reads_ahead = 5_000, True

    def __init__(self, copy: Copy, note: Callable[[str], None], calls: Calls) -> None:
        self._copy, self._database, self._note = copy, copy.database, note
        config = attrs.evolve(copy.config, **_SETTINGS)  # type: ignore[arg-type]
        self._position, self._bookkeeping = _Position(copy.database.place), copy.bookkeeping()
        self._view = View(copy.database, list(copy.original.key_types), note)
        source = TableSource(config, backfill=True, has_on_backfilled=True, needs_ids=False)
        self.run = Run(source, config, self._position, calls=calls)
        self.run.attach(self)
        # The copy's state as it was last committed.
        self._state = State()
        # What the next commit must write: each key's latest change, and an ended backfill.
        self._changes: dict[Key, tuple[Item, int | None] | None] = {}
        self._finished: int | None = None
        self._generation: int | None = None
        # While a backfill fills a copy that was empty, the keys that it has given since the last
        # commit. They should have no rows yet.
        self._new: set[Key] | None = None
        # If this run makes a whole backfill, the excluded paths that have matched nothing yet.
        self._unmatched: set[str] = set()

    def claim(self, *, resync: bool) -> None:
        """Becomes the copy's writer, which needs its lock. ``resync`` discards the position."""
        state, is_empty = self._bookkeeping.claim(self._copy.excluded, start_over=resync)
        self._state, self._position.text = state, state.checkpoint
        self._view.begin(state.layout.columns, is_empty=is_empty)
        self._new = set() if is_empty else None
        if state.checkpoint is None:
            self._unmatched = set(state.layout.excluded)

    def take(self, batch: Batch) -> Outcome:
        changes, new, excluded = self._changes, self._new, self._state.layout.excluded
        for entry in batch.entries:
            event = entry.event
            key = event.workflow_id, event.timestamp
            # A table that is deleted and created again keeps its ARN, but may have other keys. That
            # always begins a new generation, so only each generation's first event needs checking.
            if event.generation != self._generation:
                if not self._copy.original.is_keyed_like(key, event.data):
                    message = (
                        "The DynamoDB table has been made again with other keys, which the copy "
                        f"{self._database.place} can't hold. Choose another name with --into, "
                        "or drop that SQL table to start over."
                    )
                    self._give_up(SourceError(message, code="OtherKeys"))
                    return Call.NOT_MADE
                self._generation = event.generation
            if excluded:
                self._unmatched.difference_update(strip(event.data, excluded))
            if new is not None and event.action == "backfill":
                new.add(key)
            changes[key] = None if event.action in REMOVALS else (event.data, event.generation)
        return Call.HANDLED

    def backfilled(self, generation: int) -> Outcome:
        self._finished, self._new = generation, None
        return Call.HANDLED

    def commit(self, save: Save) -> None:
        if save() and (self._changes or self._position.text != self._state.checkpoint):
            self._write()

    def beat(self, *, is_last: bool = False) -> None:
        """Records how far the copy has got, for ``--verify`` to read. Call it regularly.

        On a quiet table, this write is also how a lost, restored or emptied copy is noticed.
        """
        if not self._changes and self._finished is None:
            self._write(is_last=is_last)

    def _write(self, *, is_last: bool = False) -> None:
        if self.run.life.is_abandoned:  # The next run reads again what is unsaved.
            return
        changes, finished, self._changes, self._finished = self._changes, self._finished, {}, None
        new = self._new or set()
        self._new = None if self._new is None else set()
        self._view.see(change[0] for change in changes.values() if change)
        try:
            with self._database.explaining_errors():
                next_state = partial(self._next_state, has_backfilled=finished is not None)
                self._state = self._bookkeeping.commit(changes, finished, next_state, new)
                self._view.publish(is_last_chance=is_last)
                if self._state.layout.must_scrub and not self._state.is_backfilling:
                    self._scrub()
        except DynapollError as error:
            self._give_up(error)
            return
        if finished is not None:
            self._note(f"The backfill has finished, so {self._database.place} has every item.")
            for path in sorted(self._unmatched):
                self._note(
                    f"No item of {quoted(self._copy.original.name)} has {quoted(path)} to exclude. "
                    "Check its spelling and case."
                )
            self._unmatched.clear()

    def _scrub(self) -> None:
        if advice := self._database.scrub():
            self._note(advice)
        layout = msgspec.structs.replace(self._state.layout, must_scrub=False)
        scrubbed = partial(attrs.evolve, self._state, layout=layout)
        self._state = self._bookkeeping.commit({}, None, scrubbed)

    def _give_up(self, error: DynapollError) -> None:
        self.run.crash(error)
        self.run.abandon()

    def _next_state(self, *, has_backfilled: bool) -> State:
        now, stats, last = self._database.now(), self.run.stats, self._state
        is_backfilling, through = last.is_backfilling, last.complete_through
        if stats.last_success is not None and stats.behind is not None:
            is_backfilling = (is_backfilling or stats.backfilled is not None) and not has_backfilled
            through = now - stats.behind
        self._view.grow(is_backfilling=is_backfilling)
        layout = msgspec.structs.replace(last.layout, columns=self._view.columns)
        return State(self._position.text, is_backfilling, through, layout)
