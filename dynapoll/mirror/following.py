"""Keeps a SQL copy of a DynamoDB table up to date.

The first run begins with a *backfill*, a scan that delivers every stored item, and every run
follows the table's stream. If writes are lost from the stream, a new backfill repairs the copy.
Each backfill has a number, its *generation*, which is stored in every row written from then on.
When a backfill ends, the rows with another generation belong to deleted items, and are removed.

This module follows the table through dynapoll's public names only, as a user's own code would.
"""

import threading

import attrs

from dynapoll import Config, DynamoDbEvent, DynapollError, SourceError, TablePoller
from dynapoll.mirror.bookkeeping import Bookkeeping, State
from dynapoll.mirror.database import Database
from dynapoll.mirror.original import Item, Key, Original

# An exact copy needs these, whatever the user's settings say.
_SETTINGS = {
    "actions": "all",
    "on_gap": "backfill",
    "on_failure": "stop",
    "retries": 0,
    "workers": 1,
    "idle_timeout": None,
    "stop_on_permanent_error": True,
}


class Mirror:
    """Writes a table's events to its copy. It is both the poller's subscriber and its checkpoint
    store.

    Events are only collected in memory at first. The poller saves its checkpoint after each page,
    and that save commits the collected rows and the checkpoint in one transaction. So whenever the
    process dies, the checkpoint is neither ahead of the rows nor behind them.
    """

    def __init__(
        self, config: Config, original: Original, database: Database, bookkeeping: Bookkeeping
    ) -> None:
        self.poller = TablePoller(config, **_SETTINGS)  # type: ignore[arg-type]
        self._original, self._database, self._bookkeeping = original, database, bookkeeping
        # Guards the connection and the state, which the polling thread and the caller's both use.
        self._lock = threading.Lock()
        # The copy's state, as it was last committed.
        self.state = State()
        # How many backfills this run has finished and committed.
        self.backfills = 0
        # The latest change to each key since the last save.
        self._changes: dict[Key, tuple[Item, int | None] | None] = {}
        # The generation of a backfill that has finished, until the next save removes the older
        # rows.
        self._finished: int | None = None
        # The generation of the last event.
        self._generation: int | None = None
        self._failure: DynapollError | None = None
        self._is_stopped = False
        self.poller.subscribe(self._collect, on_backfilled=self._finish_backfill)

    def start(self, *, resync: bool) -> None:
        """Claims the copy, and starts polling. The caller must hold the database's lock.

        ``resync`` discards the saved position, so that a new backfill runs.
        """
        self.state = self._bookkeeping.claim(start_over=resync)
        self.poller.start_polling(checkpoint=self, backfill=True)

    def stop(self) -> None:
        """Stops without waiting, and begins no more saves. The next run rereads what is unsaved."""
        self._is_stopped = True
        self.poller.stop_polling(timeout=0)

    def __repr__(self) -> str:
        """Returns the copy's name, which the poller's errors use for its checkpoint's store."""
        return self._bookkeeping.place

    @property
    def error(self) -> DynapollError | None:
        """The error that ended the run, or ``None`` if there was none."""
        return self._failure or self.poller.error

    def beat(self) -> None:
        """Records how far the copy has got, for ``--verify`` to read. Call it regularly.

        On a quiet table, this write is also how a lost, restored or emptied copy is noticed.
        """
        with self._lock:
            state = self._current_state()
            # Check for uncommitted changes after taking the state, and not before. Otherwise the
            # state could count an event that arrived in between, whose row isn't committed yet.
            if not self._changes and self._failure is None:
                self._bookkeeping.commit(state, {})
                self.state = state

    # The poller calls these, on its own thread.

    def _collect(self, event: DynamoDbEvent) -> None:
        """Notes an event's change, for the next save to commit."""
        is_gone = event.action in {"remove", "expire"}
        key = event.partition_key, event.sort_key
        # A table that is deleted and created again keeps its ARN, but may have other keys. That
        # always begins a new generation, so only each generation's first event needs checking.
        if event.generation != self._generation:
            if not self._original.is_keyed_like(key, event.data):
                self._failure = SourceError(
                    "The DynamoDB table has been made again with other keys, which the copy "
                    f"{self._bookkeeping.place} can't hold. Choose another name with --into, or "
                    "drop that SQL table to start over.",
                    code="OtherKeys",
                )
                self.stop()
            self._generation = event.generation
        self._changes[key] = None if is_gone else (event.data, event.generation)

    def _finish_backfill(self, generation: int) -> None:
        self._finished = generation

    def load(self) -> str | None:
        """Returns the checkpoint that was last committed, or ``None`` if there is none."""
        return self.state.checkpoint

    def save(self, text: str) -> None:
        """Commits the collected changes together with the checkpoint ``text``.

        If a backfill has just finished, the same transaction removes the rows of deleted items.
        """
        if self._is_stopped:
            return
        try:
            with self._lock, self._database.explaining_errors():
                state = attrs.evolve(self._current_state(), checkpoint=text)
                if self._finished is not None:
                    state = attrs.evolve(state, is_backfilling=False)
                self._bookkeeping.commit(state, self._changes, self._finished)
                self.backfills += self._finished is not None
                self.state, self._changes, self._finished = state, {}, None
        except DynapollError as error:
            self._failure = error
            raise

    def _current_state(self) -> State:
        """Returns the committed state, updated with the poller's progress."""
        now, stats = self._database.now(), self.poller.stats
        # Until a read has worked, the poller may not have loaded its position.
        if stats.last_success is None or stats.behind is None:
            return self.state
        is_backfilling = self.state.is_backfilling or stats.backfilled is not None
        return State(self.state.checkpoint, is_backfilling, now - stats.behind)
