"""Keeps a checkpoint (a run's saved position) in an object that the user supplies.

The object needs only ``load()`` and ``save(text)``. It is given the whole text at every save.
dynapoll takes no lock on it, so two processes that use the same one both deliver every event. If
either method raises, the run ends with a ``CheckpointError``, and the call isn't retried.
"""

from typing import Protocol, runtime_checkable

from dynapoll._util.calling import call
from dynapoll._util.text import quoted
from dynapoll.checkpoints.journal import Write
from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.saver import Saver


@runtime_checkable
class CheckpointStore(Protocol):
    """Your own place to keep one checkpoint. Pass any object with these methods as ``checkpoint=``.

    dynapoll takes no lock, so make sure that only one process uses it.

    ``load`` is called once, as a run starts. A poller calls it on the thread that calls
    ``start_polling``, or on its polling thread if an earlier run is still closing. It calls
    ``save`` on its polling thread. A ``for`` loop, such as one over ``follow_table``, calls both on
    your thread.

    ``save`` is called only when the position has changed. That can happen without any event: a
    quiet table's position is still saved about every half hour.
    """

    def load(self) -> str | None:
        """Returns the text that was last saved, or ``None`` if there is none.

        Empty text is refused, since it may be a checkpoint that was wiped by mistake.
        """

    def save(self, text: str, /) -> object:
        """Replaces the saved text, either completely or not at all. The result is ignored.

        If this raises, the run ends, and the next one resumes from the last text that was saved.
        """


class InUsersStore(Saver):
    """Saves a run's state to a ``CheckpointStore``."""

    # The user's object can't append. Other stores also get a save every few seconds to record how
    # far behind the run is. This one doesn't, as ``dynapoll checkpoint show`` can't read it.
    _takes_deltas = saves_progress = False

    def __init__(self, store: CheckpointStore, source: RunState) -> None:
        super().__init__(f"in {quoted(store)}", source)
        self._store = store

    def _read(self) -> str | None:
        text = call(self._store.load)
        if not isinstance(text, str | bytes | None):
            raise TypeError(f"load() must return text or None, not {quoted(text)}")
        if text is not None and not text:
            raise ValueError(
                "load() gave empty text, so the position may have been wiped. "
                "If nothing has been saved yet, have it return None"
            )
        return text

    def _write(self, write: Write) -> None:
        call(self._store.save, write.text)
