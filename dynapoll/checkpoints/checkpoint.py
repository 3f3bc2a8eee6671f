"""Loads a state from a store and saves it back, while this process has the store's lease.

A state is saved only under the lease that it was loaded under. So a damaged checkpoint is never
overwritten, and a process that regains the lease first learns how far other holders have got.
"""

import enum
from collections.abc import Callable
from typing import TypeAlias

from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.journal import Journal, State, Write
from dynapoll.checkpoints.keeper import Keeper, closing_tries
from dynapoll.checkpoints.kinds import check_identity
from dynapoll.checkpoints.lease import Lease
from dynapoll.checkpoints.store import Store
from dynapoll.errors import CheckpointError, CheckpointSaveError, DynapollError, SourceError

# Stores the state, as ``Checkpoint.save`` does.
Save: TypeAlias = Callable[[], bool]


class Standing(enum.Enum):
    """Whether this process may use the checkpoint at the moment."""

    # Another process may hold the lease.
    STANDING_BY = enum.auto()
    # The lease is ours, but the state may be out of date.
    TO_LOAD = enum.auto()
    # The state is at or ahead of what is stored, and nobody else saves.
    CURRENT = enum.auto()


class Checkpoint:
    """One state in one store. One thread at a time uses it, but any may read ``standing``.

    A temporary failure of a shared store raises ``SourceError``, and the call may be repeated. Any
    other failure raises ``CheckpointError``.
    """

    def __init__(self, store: Store, state: State, keeper: Keeper) -> None:
        self.store, self.keeper, self._state = store, keeper, state
        self._journal = Journal(None)
        self._loaded_under: Lease | None = None
        # A write to a shared store that failed, and so may or may not have been stored. It could
        # even arrive late, so it is sent again before any other.
        self._in_doubt: Write | None = None

    @property
    def standing(self) -> Standing:
        if (lease := self.keeper.valid_lease()) is None:
            return Standing.STANDING_BY
        return Standing.CURRENT if lease is self._loaded_under else Standing.TO_LOAD

    def load(self) -> bool:
        """Restores the state if the standing is ``TO_LOAD``, and returns whether it did."""
        if (lease := self.keeper.valid_lease()) in (None, self._loaded_under):
            return False
        name = self.store.name
        try:
            text = self.store.read()
        except Exception as error:
            if self._is_explained(error):
                raise
            raise CheckpointError(f"Can't open the checkpoint {name}: {_why(error)}.") from error
        try:
            contents = None if text is None else journal.parse(text)
            if contents is not None and contents.is_only_a_start:
                # It may be of a mistyped table, and correcting the name mustn't need a deletion.
                contents = contents if contents.of == self._state.identity else None
            if contents is not None:
                check_identity(contents.of, self._state.identity)
        except ValueError as error:
            raise refusal(name, str(error)) from error
        try:
            self._journal, self._in_doubt = Journal(contents), None
            self._state.restore(None if contents is None else contents.state)
        except Exception as error:
            raise refusal(name, f"is damaged: {quoted(error)}") from error
        self._loaded_under = lease
        return True

    def unload(self) -> None:
        """Prevents saving until the next load, because the state counts work that was undone."""
        self._loaded_under = None

    def renew(self) -> bool:
        """Renews the lease on the caller's thread, and returns whether the state may be saved."""
        if (lease := self._loaded_under) is not None and not self.store.renew(lease.me):
            self._lose(lease)
        return self._loaded_under is not None

    def save(self) -> bool:
        """Stores what has changed. Returns False if it may not, as when the lease is lost."""
        if (lease := self._loaded_under) is None:
            return False
        try:
            if self._in_doubt is not None and not self._send(self._in_doubt, lease):
                return False
            write = self._journal.next_write(self._state, can_append=self.store.can_append())
            return write is None or self._send(write, lease)
        except Exception as error:
            if self.store.is_shared and isinstance(error, SourceError):
                raise
            self.unload()
            raise self.failed_save(error) from error

    def close(self, commit: Callable[[Save], object]) -> None:
        """Has ``commit`` make a last save, and then releases the lease even if that failed."""
        try:
            for is_last in closing_tries():
                try:
                    commit(self.save)
                    return
                except SourceError as error:
                    if is_last or self._loaded_under is None:
                        raise self.failed_save(error) from error
        finally:
            self.unload()
            self.keeper.close()

    def failed_save(self, error: Exception) -> CheckpointSaveError:
        what = f"the checkpoint {self.store.name}: {_why(error)}."
        return CheckpointSaveError(
            f"Can't save {f'the position. {error}' if self._is_explained(error) else what} "
            "The last good one is kept; once that is fixed, start again to resume from it."
        )

    def _send(self, write: Write, lease: Lease) -> bool:
        if self.store.is_shared:
            self._in_doubt = write
        if not self.store.write(lease.me, write.text, is_whole=write.is_whole):
            self._lose(lease)
            return False
        self._journal.wrote(write)
        self._in_doubt = None
        return True

    def _lose(self, lease: Lease) -> None:
        self.unload()
        self.keeper.was_refused(lease)

    def _is_explained(self, error: Exception) -> bool:
        return self.store.is_shared and isinstance(error, DynapollError)


def refusal(name: str, why: str) -> CheckpointError:
    """Returns the error for unusable contents. ``why`` is such as "is damaged"."""
    return CheckpointError(
        f"The checkpoint {name} {why}. It is left as it is: "
        "use another one, or delete it to start over."
    )


def _why(error: Exception) -> str:
    return printable(str(error)).rstrip(".")
