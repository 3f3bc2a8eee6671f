"""Defines the interface of every place that keeps a checkpoint."""

import abc

from dynapoll.checkpoints.lease import Claim


class Store(abc.ABC):
    """Keeps the text of one checkpoint, and its lease, on behalf of one run or command.

    The default methods on the lease suit a store that only one process uses. A shared store
    overrides them, and must then keep these rules:

    - The methods on the lease may be called while another thread reads or writes the text.
    - A method that is given a ``holder`` who doesn't have the lease changes nothing, and returns
      False. So a former holder that wakes from a freeze can't overwrite its successor's position.
    - A temporary failure raises ``SourceError``, and any other raises ``CheckpointError``. Both
      name the checkpoint. The call is then safe to repeat, even if it took effect.
    """

    # What messages call the checkpoint, such as "dynamodb://TABLE/NAME".
    name: str
    is_shared = False
    # Whether to save regularly even with no events, so that an operator can read the progress.
    saves_progress = True

    @abc.abstractmethod
    def read(self) -> str | None:
        """Returns the text, or ``None`` if nothing has been saved."""

    @abc.abstractmethod
    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        """Replaces the text if ``is_whole``, or else appends to it. A new holder reads first."""

    def can_append(self) -> bool:
        return True

    def delete(self, holder: str) -> bool:
        """Deletes both the text and the lease, for ``dynapoll checkpoint delete``."""
        raise NotImplementedError

    def look(self) -> Claim:
        """Returns the lease as it is stored, or ``Claim()`` if the checkpoint doesn't exist."""
        return Claim()

    def take(self, seen: Claim, holder: str, term: float) -> bool:
        """Makes ``holder`` the holder for ``term`` seconds, if the lease is still as ``seen``."""
        return True

    def renew(self, holder: str) -> bool:
        """Raises the heartbeat counter, which tells the standbys that the holder is alive."""
        return True

    def release(self, holder: str) -> bool:
        """Frees the lease, so that a standby needn't wait for it to run out."""
        return True

    def leave_thread(self) -> None:  # noqa: B027
        """Frees what the calling thread had for using the store, such as a database connection."""


class StoreMaker(abc.ABC):
    """A ``checkpoint=`` argument that names a store. Any number of runs may be given it."""

    @abc.abstractmethod
    def _store(self) -> Store: ...
