"""The saver, which loads a run's state from a checkpoint and writes it back as the run goes on.

A *checkpoint* is the saved position of a run, kept as one text. The saver decides nothing about
that text: a ``Journal`` remembers what is stored, and says whether the next write is a whole
snapshot or one appended line. The run's scheduler decides when to save.

Each place that can keep a checkpoint has a subclass of ``Saver``, which does the reading and
writing: a file (``stores/file.py``), the user's own object (``stores/custom.py``), or a store that
several processes share under a lease (``shared.py``).
"""

import abc
import os

from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.journal import Journal, Write
from dynapoll.checkpoints.kinds import check_identity
from dynapoll.checkpoints.run_state import RunState
from dynapoll.errors import CheckpointError, CheckpointSaveError
from dynapoll.run.checkpoint import Listener, RunCheckpoint


class Saver(RunCheckpoint, abc.ABC):
    """Keeps one run's state in one checkpoint. ``name`` is what error messages call it.

    ``source`` is the run's state: the position in the workflow, table or feed that is polled,
    together with any parked events.

    Only one thread at a time may open, save or close. Nothing is written until the stored text has
    been loaded, so a damaged checkpoint is never overwritten. Only the process that opened the
    checkpoint writes to it, so a forked child can't spoil its parent's position.

    Here any failure to read or write is fatal to the run. So a write can follow an unfinished one
    only after Ctrl-C, or in ``SharedSaver``, which overrides ``save`` to retry temporary failures.
    """

    # There is a real store, and the run saves to it regularly, even with no events, so that an
    # operator can read its progress.
    is_kept = saves_progress = True
    # Whether the store can append. If it can't, every write is a whole snapshot.
    _takes_deltas = True
    # A write that fails or is interrupted is "in doubt": it may or may not have been stored. If the
    # store's writes are idempotent, that same write is sent again before any other. Otherwise the
    # next write is a whole snapshot, which is right in either case.
    _has_idempotent_writes = False

    def __init__(self, name: str, source: RunState) -> None:
        self._name = name
        self._source = source
        # None while there is nothing to save to.
        self._journal: Journal | None = None
        self._in_doubt: Write | None = None
        self._owner_pid: int | None = None

    def open(self, listener: Listener) -> None:
        """Restores the run's state from the checkpoint, if anything has been saved there.

        Raises ``CheckpointError`` if the checkpoint is unreadable, in use, damaged, or belongs to
        another workflow, table or feed. Whatever was locked is then released.
        """
        self._listener, self._owner_pid = listener, os.getpid()
        try:
            self._open()
        except BaseException:
            self._release()
            raise

    def save(self) -> None:
        """Brings the checkpoint up to date with the run. Writes nothing if nothing has changed.

        If that fails, releases the checkpoint and raises ``CheckpointSaveError``. Later calls then
        do nothing, so the last good save is kept.
        """
        try:
            self._save()
        except Exception as error:
            self._release()
            raise CheckpointSaveError(
                f"Can't save the checkpoint {self._name}: {printable(str(error)).rstrip('.')}. "
                "The last good one is kept; once that is fixed, start again to resume from it."
            ) from error

    def close(self) -> None:
        """Saves once more, and then releases the checkpoint even if that save failed."""
        try:
            self.save()
        finally:
            self._release()

    @abc.abstractmethod
    def _read(self) -> str | bytes | None:
        """Returns the stored text, or ``None`` if nothing has been saved."""

    @abc.abstractmethod
    def _write(self, write: Write) -> None:
        """Replaces the stored text or appends to it, as ``write`` says. Raises if it can't."""

    def _release(self) -> None:
        """Ends the saving. A subclass also gives up its lock here. It may be called repeatedly."""
        self._journal = None

    def _open(self) -> None:
        try:
            stored = self._read()
        except BlockingIOError as error:
            raise CheckpointError(
                f"The checkpoint {self._name} is in use by another poller. "
                "Stop that one, or give this one a file of its own."
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"Can't open the checkpoint {self._name}: {printable(str(error))}."
            ) from error
        self._restore(stored)

    def _restore(self, stored: str | bytes | None) -> None:
        """Moves the run to the position in ``stored``, if any, and starts a journal from there."""
        identity = self._source.identity
        try:
            contents = None if stored is None else journal.parse(stored)
            if contents is not None:
                check_identity(contents.of, identity)
        except ValueError as error:
            raise refusal(self._name, str(error)) from error
        try:
            kept = Journal(identity, contents, takes_deltas=self._takes_deltas)
            if contents is not None:
                self._source.restore(contents.state)
        except Exception as error:
            raise refusal(self._name, f"is damaged: {quoted(error)}") from error
        self._journal, self._in_doubt = kept, None

    def _save(self) -> None:
        """Repeats the write that is in doubt, if there is one, and then writes what has changed."""
        if (kept := self._journal) is None or os.getpid() != self._owner_pid:
            return
        if self._in_doubt is not None:
            self._send(self._in_doubt, kept)
        if (write := kept.next_write(self._source)) is not None:
            self._send(write, kept)

    def _send(self, write: Write, kept: Journal) -> None:
        # The doubt is recorded before the write, because Ctrl-C can interrupt it anywhere.
        if self._has_idempotent_writes:
            self._in_doubt = write
        else:
            kept.forget_stored()
        self._write(write)
        kept.wrote(write)
        self._in_doubt = None


def refusal(name: str, why: str) -> CheckpointError:
    """Returns the error for a checkpoint whose contents can't be used.

    ``why`` completes the sentence "The checkpoint NAME …", as in "is damaged".
    """
    return CheckpointError(
        f"The checkpoint {name} {why}. It is left as it is: "
        "use another one, or delete it to start over."
    )
