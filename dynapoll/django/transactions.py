"""The sink that commits a command's database writes and its position in one transaction.

That is what makes each event take effect exactly once with a ``DatabaseCheckpoint``:

- A transaction begins by renewing the lease. That locks the lease's row, so no other process can
  take over until the transaction ends.
- Each call of the handler is followed by a savepoint. If it raises, only its own writes are undone.
  A call of ``handle_batch`` has many events, and still just the one savepoint.
- ``commit`` writes the position, commits, and runs the handlers' ``on_commit`` hooks.

If a transaction is rolled back, the position in memory counts events whose writes are gone. So it
is loaded again from the database, and those events come again.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from django import db
from django.db import connections, transaction

from dynapoll._util.calling import call
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import quoted
from dynapoll.checkpoints.checkpoint import Save
from dynapoll.django.connections import kept_open, reset_as_between_requests
from dynapoll.django.handling import Handling
from dynapoll.django.store import DatabaseStore
from dynapoll.errors import CheckpointError, CheckpointSaveError, HookError, SourceError, name_of
from dynapoll.run.loop import Run
from dynapoll.run.sink import Action, Batch, Call, Outcome

# No further call joins a transaction that has this many, or is this many seconds old.
_MOST_CALLS, _MOST_SECONDS = 100, 1.0
# PostgreSQL caches this many subtransactions for a connection. More slow down every other one.
_MOST_SAVEPOINTS = {"postgresql": 64}


class _Undone(Exception):
    """Makes Django roll a transaction back."""


class _Transaction:
    def __init__(self, using: str) -> None:
        self.connection = connections[using]
        # What to leave, in order to end the transaction.
        self.block = contextlib.ExitStack()
        self.first_savepoint: Any = None
        # Earlier savepoints aren't released, because that would cost a round trip for each call.
        self.last_savepoint: Any = None
        # The hooks that wait for the commit: each with its events, and whether it is robust.
        self.hooks: list[tuple[list[Any], Callable[[], object], bool]] = []
        # Whether it has turned a call away.
        self.is_full = False
        self._calls = 0
        self._began_at = real_monotonic()
        # Django's count of savepoints at the beginning and at the last call, and the most that one
        # call has made.
        self._count_before = self._count = self.connection.savepoint_state
        self._most_by_a_call = 0

    def admit(self) -> bool:
        """Returns whether one more call may join, which may make as many savepoints as any did."""
        count = self.connection.savepoint_state
        if self._calls:
            self._most_by_a_call = max(self._most_by_a_call, count - self._count)
        self._count, self._calls = count, self._calls + 1
        savepoints = count - self._count_before + self._most_by_a_call
        self.is_full = self._calls > 1 and not (
            self._calls <= _MOST_CALLS
            and savepoints <= _MOST_SAVEPOINTS.get(self.connection.vendor, savepoints)
            and real_monotonic() - self._began_at < _MOST_SECONDS
        )
        return not self.is_full

    def take_hooks(self, first: int, events: list[Any]) -> None:
        """Takes a call's hooks from Django, which would cancel all those after one that raises.

        Inside another transaction, such as a test's, this one commits nothing, so they stay.
        """
        if len(self.connection.atomic_blocks) == 1:
            added: list[Any] = self.connection.run_on_commit[first:]
            self.hooks += [(events, hook, is_robust) for _, hook, is_robust in added]
            del self.connection.run_on_commit[first:]


class Transactions(Handling):
    def __init__(self, run: Run[Any], *handlers: Any) -> None:
        super().__init__(run, *handlers)
        assert run.checkpoint is not None
        assert isinstance(run.checkpoint.store, DatabaseStore)
        self._checkpoint, self._store = run.checkpoint, run.checkpoint.store
        self._open: _Transaction | None = None
        self._until_closed = contextlib.ExitStack()
        if connections[self._store.using].in_atomic_block:  # As in a test, which holds the row.
            self._until_closed.enter_context(run.checkpoint.keeper.pinned())

    def take(self, batch: Batch) -> Outcome:
        return super().take(batch) if self._admit() else Call.NOT_MADE

    def backfilled(self, generation: int) -> Outcome:
        return super().backfilled(generation) if self._admit() else Call.NOT_MADE

    def commit(self, save: Save) -> None:
        if self._run.life.is_abandoned:
            # A second Ctrl-C can land after a handler's writes and before its event is finished.
            self._roll_back()
        elif (opened := self._open) is None:
            save()
        elif not self._has_more_for(opened) and self._commit(opened, save):
            self._give_back()
            self._run_hooks(opened)

    def close(self) -> None:
        self._until_closed.close()

    def _has_more_for(self, opened: _Transaction) -> bool:
        """Returns whether another batch is ready to join, after which the run commits again.

        A commit for each batch of a backlog would cost about a tenth of the rate.
        """
        run = self._run
        may_join = self.reads_ahead and not opened.is_full and run.may_start()
        return may_join and run.ledger.due <= run.clock.now()

    def _admit(self) -> bool:
        try:
            if self._open is None:
                self._begin()
        except SourceError as error:
            self._run.store_failed(error)
        return self._open is not None and self._open.admit()

    def _begin(self) -> None:
        keeper = self._checkpoint.keeper
        self._open = opened = _Transaction(self._store.using)
        try:
            opened.block.enter_context(keeper.pinned())
            with self._store.translating_errors():
                opened.block.enter_context(transaction.atomic(self._store.using))
                if not self._checkpoint.renew():
                    self._roll_back()
                    return
                opened.first_savepoint = opened.last_savepoint = opened.connection.savepoint()
            reset_as_between_requests()
        except BaseException:
            self._roll_back()
            raise

    def _call(self, handler: Callable[[Any], object], subject: object) -> Call:
        assert self._open is not None
        opened, connection = self._open, self._open.connection
        hooks_before = len(connection.run_on_commit)
        method = "on_backfilled" if handler is self._on_backfilled else self._method
        # A copy, since the handler may change its list.
        events = subject.copy() if isinstance(subject, list) else [subject]
        try:
            with kept_open(connection):
                handler(subject)
            self._keep_writes(opened, method)
        except BaseException as error:
            # That includes a child that the handler forked, whose connection is its parent's.
            if self._run.life.is_abandoned:
                raise
            del connection.run_on_commit[hooks_before:]
            if self._undo_writes(opened, method, events, error) or not isinstance(error, Exception):
                raise
            return Call.NOT_MADE
        opened.take_hooks(hooks_before, events)
        return Call.HANDLED

    def _keep_writes(self, opened: _Transaction, method: str) -> None:
        try:
            opened.last_savepoint = opened.connection.savepoint()
        except db.Error as error:
            raise transaction.TransactionManagementError(
                f"{method} left its transaction broken. To catch a database error there, put "
                "'with transaction.atomic():' inside the 'try'."
            ) from error

    def _undo_writes(
        self, opened: _Transaction, method: str, events: list[Any], cause: BaseException
    ) -> bool:
        """Returns False if the whole transaction is gone, most likely why the handler raised."""
        which = name_of(events[0])
        if len(events) > 1:
            which = f"a batch of {len(events):,} events, from {which}"
        if opened.connection.closed_in_transaction:
            self._roll_back()
            message = (
                f"{method} closed the connection to the database {quoted(self._store.using)} "
                f"on {which}, which undid the transaction of the checkpoint "
                f"{self._store.name}. Remove that call, since the command keeps its connections "
                "fresh, or use DatabaseCheckpoint(..., atomic=False)."
            )
            self._run.crash(CheckpointError(message))
            return False
        opened.connection.needs_rollback = False
        try:
            opened.connection.savepoint_rollback(opened.last_savepoint)
        except db.Error as error:
            self._roll_back()
            self._run.store_failed(self._lost(f"on {which} ({quoted(cause)})", error))
            return False
        return True

    def _commit(self, opened: _Transaction, save: Save) -> bool:
        keeper = self._checkpoint.keeper
        try:
            try:
                # MySQL answers a deadlock by rolling back and starting another transaction, and a
                # handler may have caught that error. The missing savepoint is the only sign.
                opened.connection.savepoint_commit(opened.first_savepoint)
            except db.Error as error:
                raise self._lost("before it could commit", error) from error
            if not save():
                self._roll_back()
                return False
            sent_at, self._open = real_monotonic(), None
            with keeper.pinned(), self._store.translating_errors():
                opened.block.close()
                keeper.lease.granted(sent_at)  # Standbys see the renewal only now.
        except BaseException as error:
            self._roll_back()
            if isinstance(error, CheckpointError) and not isinstance(error, CheckpointSaveError):
                raise self._checkpoint.failed_save(error) from error
            raise
        return True

    def _run_hooks(self, committed: _Transaction) -> None:
        """Runs each hook whatever the others do, since its event won't come again."""
        life = self._run.life
        for events, hook, is_robust in committed.hooks:
            try:
                with self._run.calls.during(events[0], is_timed=True):
                    call(hook)
            except Exception as cause:
                life.errors.append(error := HookError(events[0], cause, events=events))
                if self._policy.on_failure is Action.STOP and not (is_robust or life.failure):
                    life.fail(error)
                else:
                    what = "event" if len(events) == 1 else "batch"
                    error.sequel = f"The {what}'s own writes are committed."
            self._give_back()

    def _lost(self, when: str, cause: Exception) -> SourceError:
        return SourceError(
            f"The transaction of the checkpoint {self._store.name} was lost {when}, so its events "
            "will be handled again.",
            code=type(cause).__name__,
        )

    def _roll_back(self) -> None:
        self._checkpoint.unload()
        opened, self._open = self._open, None
        if opened:
            with contextlib.suppress(db.Error, _Undone), opened.block:
                raise _Undone
        self._store.drop_connection()
