"""Commits a command's database writes and the save of its position in one transaction.

That is what makes each event take effect exactly once with a ``DatabaseCheckpoint``. The events of
one transaction are a *batch*, which goes like this, all on the command's own thread:

- ``admit`` opens the transaction before the first event. It renews the checkpoint's *lease* (this
  process's right to use it), which locks the lease's row, so no other process can take over until
  the batch ends.
- ``handle`` calls the handler for each event, and then makes a savepoint. If the handler raises,
  only that event's writes are undone.
- ``save`` writes the position, commits, and runs the handlers' ``on_commit`` hooks. The run calls
  it when it has no more events in hand, or when ``admit`` says that the batch is full.

The run's position in memory is ahead of the committed one only while a batch is open. If a batch is
rolled back, that position can't be saved until it has been loaded again from the database, so the
batch's events are delivered again.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any, Self

from django import db
from django.db import connections, transaction

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.shared import SharedSaver, SharedTarget, failed_save
from dynapoll.django.connections import kept_open, reset_as_between_requests
from dynapoll.django.hooks import Hooks
from dynapoll.django.store import DatabaseCheckpoint
from dynapoll.errors import CheckpointError, CheckpointSaveError, SourceError, name_of
from dynapoll.run.checkpoint import Listener, RunCheckpoint, Standing

# No further event joins a batch that has this many, or is this many seconds old.
_MOST_EVENTS, _MOST_SECONDS = 100, 1.0
# PostgreSQL caches this many subtransactions for a connection. More slow down every other one.
_MOST_SAVEPOINTS = {"postgresql": 64}


class _Batch:
    """One open transaction, with a savepoint after each event so that one can be undone alone."""

    def __init__(self, using: str) -> None:
        self.connection = connections[using]
        self.block = transaction.atomic(using)
        self.first_savepoint: Any = None
        # Earlier savepoints aren't released, because that would cost a round trip for each event.
        self.last_savepoint: Any = None
        self._events = 0
        self._began_at = real_monotonic()
        # Django's count of savepoints when the batch began and when the last event was admitted,
        # and the most savepoints that one event has made.
        self._count_before = self._count = self.connection.savepoint_state
        self._most_by_an_event = 0

    def admit(self) -> bool:
        """Counts one more event, and returns whether it may join. The first always may.

        The next event is assumed to make as many savepoints as the most that any has made so far.
        """
        count = self.connection.savepoint_state
        if self._events:
            self._most_by_an_event = max(self._most_by_an_event, count - self._count)
        self._count, self._events = count, self._events + 1
        savepoints = count - self._count_before + self._most_by_an_event
        return self._events == 1 or (
            self._events <= _MOST_EVENTS
            and savepoints <= _MOST_SAVEPOINTS.get(self.connection.vendor, savepoints)
            and real_monotonic() - self._began_at < _MOST_SECONDS
        )


class Batches(SharedTarget, RunCheckpoint):
    """Calls a handler inside transactions, and is also the run's checkpoint, which commits them.

    It serves one run of one command, and at most one batch is open at a time. The lease and the
    stored text are left to a ``SharedSaver``, whose queries join the open transaction.
    """

    is_kept = saves_progress = True

    def __init__(
        self, target: DatabaseCheckpoint, handler: Callable[[Any], object], hooks: Hooks
    ) -> None:
        self._store = target._store()
        self._handler = handler
        self._hooks = hooks
        self._batch: _Batch | None = None
        self._is_abandoned = False
        self._owner_pid = os.getpid()

    def _checkpoint(self, state: RunState, term: float) -> Self:
        # A lease thread would have its own connection, and would block on the row that a batch
        # locks. So the lease is renewed on this thread, by ``tend`` and by each commit.
        self._shared = SharedSaver(self._store, state, term, has_thread=False)
        return self

    # Called by the command.

    def handle(self, event: object) -> bool:
        """Calls the handler within the open batch, and returns True if it succeeded.

        If the handler raises, its writes and hooks for this event are undone, and the exception is
        raised again. But if the whole transaction turns out to be lost, this reports that and
        returns False. The failure then isn't counted against the event.
        """
        assert self._batch is not None
        batch, connection = self._batch, self._batch.connection
        hooks_before = len(connection.run_on_commit)
        try:
            with kept_open(connection):
                self._handler(event)
            self._keep_event(batch)
        except BaseException as error:
            # An abandoned batch is about to be rolled back whole, and a child that the handler
            # forked must not use its parent's connection.
            if self._is_abandoned or os.getpid() != self._owner_pid:
                raise
            del connection.run_on_commit[hooks_before:]
            if self._undo_event(batch, event, error) or not isinstance(error, Exception):
                raise
            return False
        self._hooks.take_over(connection, hooks_before, event)
        return True

    def abandon(self) -> None:
        """Makes ``close`` roll the open batch back instead of committing it.

        Call this before interrupting the thread, as a second Ctrl-C does. The interrupt can land
        after a handler's writes and before its event is counted as delivered, so the position may
        not match the writes.
        """
        self._is_abandoned = True

    # Called by the run, as on any checkpoint.

    @property
    def standing(self) -> Standing:
        """Whether the run must stand by, must load, or may deliver."""
        # An open batch has the lease's row locked, so the lease is safe however long it lasts.
        return Standing.CURRENT if self._batch else self._shared.standing

    def open(self, listener: Listener) -> None:
        """Takes the lease and loads the position, if no other process holds the checkpoint."""
        self._listener = listener
        self._shared.open(listener)

    def load(self) -> bool:
        """Loads the position after a takeover or a rollback. Returns True if it did."""
        return self._shared.load()

    def finish(self) -> None:
        """Notes that the run has been asked to finish, and so can't stand by for ever."""
        self._shared.finish()

    def tend(self) -> None:
        """Takes or renews the lease if that is due. An open batch renews it when it commits."""
        if not self._batch:
            self._shared.maintain_lease()

    def admit(self) -> bool:
        """Opens a batch if none is open, and returns whether the next event may join it."""
        if not self._batch and self._shared.admit():
            try:
                self._begin()
            except SourceError as error:
                self._listener.store_failed(error)
        return self._batch is not None and self._batch.admit()

    def save(self) -> None:
        """Commits the open batch and runs its hooks. With no batch, saves only the position."""
        if not self._batch:
            self._shared.save()
            return
        try:
            self._commit(self._batch)
        except SourceError as error:
            self._listener.store_failed(error)
        self._run_hooks()

    def close(self) -> None:
        """Commits the open batch, unless it was abandoned, and then releases the lease."""
        if os.getpid() != self._owner_pid:
            return
        try:
            try:
                if self._is_abandoned:
                    self._roll_back()
                elif self._batch:
                    self._commit(self._batch)
            except SourceError as error:
                raise failed_save(error) from error
            self._run_hooks()
        finally:
            self._shared.close()

    # The transaction.

    def _begin(self) -> None:
        """Opens a batch, unless the lease turns out to be lost."""
        batch = _Batch(self._store.using)
        try:
            with self._store.translating_errors():
                batch.block.__enter__()
                self._batch = batch
                if not self._shared.renew_in_transaction():
                    self._roll_back()
                    return
                batch.first_savepoint = batch.last_savepoint = batch.connection.savepoint()
            reset_as_between_requests()
        except BaseException:
            self._roll_back()
            raise

    def _keep_event(self, batch: _Batch) -> None:
        """Makes the savepoint that protects this event's writes from a later event's failure."""
        try:
            batch.last_savepoint = batch.connection.savepoint()
        except db.Error as error:
            raise transaction.TransactionManagementError(
                "handle_event left its transaction broken. To catch a database error there, put "
                "'with transaction.atomic():' inside the 'try'."
            ) from error

    def _undo_event(self, batch: _Batch, event: object, cause: BaseException) -> bool:
        """Rolls back the writes of an event whose handler raised ``cause``.

        Returns False if the whole transaction is gone, which is most likely why the handler raised.
        """
        if batch.connection.closed_in_transaction:
            self._roll_back()
            message = (
                f"handle_event closed the connection to the database {quoted(self._store.using)} "
                f"on {name_of(event)}, which undid the transaction of the checkpoint "
                f"{self._store.name}. Remove that call, since the command keeps its connections "
                "fresh, or use DatabaseCheckpoint(..., atomic=False)."
            )
            self._listener.tell(CheckpointError(message))
            return False
        batch.connection.needs_rollback = False
        try:
            batch.connection.savepoint_rollback(batch.last_savepoint)
        except db.Error as error:
            self._roll_back()
            self._listener.store_failed(self._lost(f"on {name_of(event)} ({quoted(cause)})", error))
            return False
        return True

    def _commit(self, batch: _Batch) -> None:
        """Writes the position and commits. On any failure, rolls the whole batch back."""
        try:
            try:
                # MySQL answers a deadlock by rolling back and starting another transaction, and a
                # handler may have caught that error. The missing savepoint is the only sign.
                batch.connection.savepoint_commit(batch.first_savepoint)
            except db.Error as error:
                raise self._lost("before it could commit", error) from error
            if not self._shared.write():
                self._roll_back()
                return
            sent_at = real_monotonic()
            self._batch = None
            with self._store.translating_errors():
                batch.block.__exit__(None, None, None)
            self._shared.renewal_committed(sent_at)
        except BaseException as error:
            self._roll_back()
            if isinstance(error, CheckpointError) and not isinstance(error, CheckpointSaveError):
                raise failed_save(error) from error
            raise

    def _run_hooks(self) -> None:
        """Runs the committed hooks. They may be slow, so a thread renews the lease meanwhile."""
        if self._hooks:
            with self._shared.with_lease_thread():
                self._hooks.run()

    def _lost(self, when: str, cause: Exception) -> SourceError:
        return SourceError(
            f"The transaction of the checkpoint {self._store.name} was lost {when}, so its events "
            "will be handled again.",
            code=type(cause).__name__,
        )

    def _roll_back(self) -> None:
        """Undoes the open batch, drops its hooks, and has the run load its position again."""
        self._shared.unload()
        self._hooks.clear()
        batch, self._batch = self._batch, None
        if batch:
            batch.connection.needs_rollback = True
            with contextlib.suppress(db.Error):
                batch.block.__exit__(None, None, None)
        self._store.drop_connection()
