"""The sink that keeps a SQL copy of a table up to date.

The first run begins with a backfill, and another repairs the copy after any gap in the stream. Each
row has the generation under which it was written. When a backfill ends, the rows of any other
generation belong to deleted items, and are removed.
"""

import attrs

from dynapoll.checkpoints.checkpoint import Save
from dynapoll.checkpoints.store import Store
from dynapoll.config import Config
from dynapoll.errors import DynapollError, SourceError
from dynapoll.events import is_removal
from dynapoll.mirror.bookkeeping import Bookkeeping, State
from dynapoll.mirror.database import Database
from dynapoll.mirror.original import Item, Key, Original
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

    max_size = 10_000

    def __init__(
        self, config: Config, original: Original, database: Database, bookkeeping: Bookkeeping
    ) -> None:
        self._original, self._database, self._bookkeeping = original, database, bookkeeping
        config = attrs.evolve(config, **_SETTINGS)  # type: ignore[arg-type]
        self._position = _Position(bookkeeping.place)
        source = TableSource(config, backfill=True, has_on_backfilled=True)
        self.run = Run(source, config, self._position)
        self.run.attach(self)
        # The copy's state as it was last committed, and how many backfills this run has committed.
        self._state = State()
        self.backfills = 0
        # What the next commit must write: each key's latest change, and an ended backfill.
        self._changes: dict[Key, tuple[Item, int | None] | None] = {}
        self._finished: int | None = None
        self._generation: int | None = None

    def claim(self, *, resync: bool) -> None:
        """Becomes the copy's writer, which needs its lock. ``resync`` discards the position."""
        self._state = self._bookkeeping.claim(start_over=resync)
        self._position.text = self._state.checkpoint

    def take(self, batch: Batch) -> Outcome:
        for entry in batch.entries:
            event = entry.event
            key = event.partition_key, event.sort_key
            # A table that is deleted and created again keeps its ARN, but may have other keys. That
            # always begins a new generation, so only each generation's first event needs checking.
            if event.generation != self._generation:
                if not self._original.is_keyed_like(key, event.data):
                    message = (
                        "The DynamoDB table has been made again with other keys, which the copy "
                        f"{self._bookkeeping.place} can't hold. Choose another name with --into, "
                        "or drop that SQL table to start over."
                    )
                    self._give_up(SourceError(message, code="OtherKeys"))
                    return Call.NOT_MADE
                self._generation = event.generation
            self._changes[key] = None if is_removal(event) else (event.data, event.generation)
        return Call.HANDLED

    def backfilled(self, generation: int) -> Outcome:
        self._finished = generation
        return Call.HANDLED

    def commit(self, save: Save) -> None:
        if save() and (self._changes or self._position.text != self._state.checkpoint):
            self._write()

    def beat(self) -> None:
        """Records how far the copy has got, for ``--verify`` to read. Call it regularly.

        On a quiet table, this write is also how a lost, restored or emptied copy is noticed.
        """
        if not (self._changes or self._finished):
            self._write()

    def _write(self) -> None:
        if self.run.life.is_abandoned:  # The next run reads again what is unsaved.
            return
        try:
            with self._database.explaining_errors():
                state = self._current_state()
                self._bookkeeping.commit(state, self._changes, self._finished)
        except DynapollError as error:
            self._give_up(error)
            return
        self.backfills += self._finished is not None
        self._state, self._changes, self._finished = state, {}, None

    def _give_up(self, error: DynapollError) -> None:
        self.run.crash(error)
        self.run.abandon()

    def _current_state(self) -> State:
        now, stats, text = self._database.now(), self.run.stats, self._position.text
        if stats.last_success is None or stats.behind is None:
            return attrs.evolve(self._state, checkpoint=text)
        is_backfilling = self._state.is_backfilling or stats.backfilled is not None
        return State(text, is_backfilling and self._finished is None, now - stats.behind)
