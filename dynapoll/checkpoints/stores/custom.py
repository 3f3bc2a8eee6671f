"""Keeps a checkpoint in an object that the user supplies."""

from typing import Protocol, runtime_checkable

from dynapoll._util.calling import call
from dynapoll._util.text import quoted
from dynapoll.checkpoints.store import Store


@runtime_checkable
class CheckpointStore(Protocol):
    """Your own place to keep one checkpoint. Pass any object with these methods as ``checkpoint=``.

    dynapoll takes no lock, so make sure that only one process uses it.

    ``load`` is called once, as a run starts, normally on the thread that starts it. ``save`` is
    called on the thread that delivers events, and only when the position has changed. That can
    happen without any event: a quiet table's position is still saved about every half hour.
    """

    def load(self) -> str | None:
        """Returns the text that was last saved, or ``None`` if there is none.

        Empty text is refused, since it may be a checkpoint that was wiped by mistake.
        """

    def save(self, text: str, /) -> object:
        """Replaces the saved text, either completely or not at all. The result is ignored.

        If this raises, the run ends, and the next one resumes from the last text that was saved.
        """


class UsersStore(Store):
    saves_progress = False  # ``dynapoll checkpoint show`` couldn't read it.

    def __init__(self, store: CheckpointStore) -> None:
        self.name = f"in {quoted(store)}"
        self._store = store

    def read(self) -> str | None:
        text: object = call(self._store.load)
        if not isinstance(text, str | bytes | None):
            raise TypeError(f"load() must return text or None, not {quoted(text)}")
        if text is not None and not text:
            raise ValueError(
                "load() gave empty text, so the position may have been wiped. "
                "If nothing has been saved yet, have it return None"
            )
        return text.decode() if isinstance(text, bytes) else text

    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        call(self._store.save, text)
        return True

    def can_append(self) -> bool:
        return False
