"""Defines what the engine needs from a checkpoint. The implementations are in ``checkpoints/``.

A *checkpoint* stores how far a run (one stretch of polling) has got in its *source* (the workflow,
table or feed being polled), so that a later run can resume there. Several processes may share one
checkpoint. Only the process that holds its lease may deliver events, and the others *stand by*.
"""

import enum
from typing import Protocol

from dynapoll.errors import DynapollError, SourceError


class Standing(enum.Enum):
    """Whether this run may use the checkpoint at the moment."""

    # The run may deliver. Its source is at or ahead of what is stored, and nobody else saves.
    CURRENT = enum.auto()
    # The run has gained the lease, but must restore its source from the store before delivering. It
    # lets any running handler calls return, and then calls ``load``.
    TO_LOAD = enum.auto()
    # Another process may hold the lease, so the run must neither read nor deliver.
    STANDING_BY = enum.auto()


class Listener(Protocol):
    """The methods through which a checkpoint calls back to its run. Any thread may call them."""

    def wake(self) -> None:
        """Wakes the run, so that it sees that the checkpoint's ``standing`` has changed."""

    def tell(self, error: DynapollError) -> None:
        """Has the run report ``error`` to the user. A ``CheckpointError`` also ends the run."""

    def store_failed(self, error: SourceError) -> None:
        """Has the run report a temporary failure of the store, back off, and load or save again."""


class RunCheckpoint:
    """The base class of one run's checkpoint. Used as it is, it stores nothing.

    A run that was given no checkpoint gets a plain instance. A subclass may rely on these rules
    about threads:

    - ``open``, ``load``, ``save``, ``tend`` and ``close`` are called by one thread at a time,
      though not always by the same thread.
    - ``standing`` and ``finish`` may be used by any thread at any time.
    - ``admit`` is called by the thread that hands out events. With several *workers* (threads that
      call handlers), each worker calls it again just before its handler, so those calls can overlap
      each other and a save.
    """

    # Whether there is a store behind this checkpoint.
    is_kept = False
    # Whether to save regularly, even with no events, so that an operator can read the progress.
    saves_progress = False

    @property
    def standing(self) -> Standing:
        """Whether the run may deliver, must load first, or must stand by."""
        return Standing.CURRENT

    def open(self, listener: Listener) -> None:
        """Restores the source to the stored position, unless another process holds the lease.

        Called once, before the run reads anything. Later changes and failures go to ``listener``.
        Raises ``CheckpointError`` if the checkpoint can't be used, as when it is damaged.
        """

    def load(self) -> bool:
        """After gaining the lease, restores the source from the store.

        Does nothing unless ``standing`` is ``TO_LOAD``. Returns True if the source was restored, in
        which case the run must discard its unfinished events and its reads in flight.
        """
        return False

    def admit(self) -> bool:
        """Returns whether the next event may be given to a handler.

        A checkpoint refuses when it has lost its lease. One that handles events in batches, each in
        a database transaction, also refuses when the batch is full. After a refusal, the run saves
        before it delivers again.
        """
        return True

    def save(self) -> None:
        """Stores the source's present position.

        Raises ``CheckpointError`` if trying again won't help, which ends the run. A temporary
        failure is passed to ``Listener.store_failed`` instead, and the run pauses until a later
        save works.
        """

    def tend(self) -> None:
        """Does periodic work, such as renewing a lease, for a checkpoint with no thread to do it.

        While a ``for`` loop over ``follow`` or the like, or a Django command, waits for events,
        this is called often on the user's thread. A poller with callbacks never calls it.
        """

    def finish(self) -> None:
        """Notes that the run was asked to catch up and end, and so mustn't stand by for ever.

        Any thread may call this.
        """

    def close(self) -> None:
        """Saves one last time, and releases the checkpoint for other runs to use."""
