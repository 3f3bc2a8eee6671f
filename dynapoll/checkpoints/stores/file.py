"""Keeps a checkpoint in a file that one process has to itself.

Its lease is a lock on ``FILE.lock``, which the operating system drops if the process dies. A whole
write replaces the file atomically. So a crash at any moment leaves a file that can be opened: at
worst its last appended line is cut short, and is then ignored.
"""

import os
from pathlib import Path

from dynapoll._util.files import FileLock, append_text, is_locked, replace_text
from dynapoll._util.text import printable, without_password
from dynapoll.checkpoints.lease import Claim
from dynapoll.checkpoints.store import Store
from dynapoll.errors import CheckpointError


class FileStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = printable(without_password(os.fspath(path)))
        # This is absolute because the program may change its directory while it polls.
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._lock: FileLock | None = None

    def read(self) -> str | None:
        try:
            return self.path.read_text("utf-8-sig", errors="surrogateescape")
        except FileNotFoundError:
            return None

    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        (replace_text if is_whole else append_text)(self.path, text)
        return True

    def can_append(self) -> bool:
        return self.path.exists()  # Someone may delete the file during a run.

    def delete(self, holder: str) -> bool:
        self.path.unlink()
        return True

    def look(self) -> Claim:
        """The claim has no term, so only the lock itself can refuse a ``take``."""
        return Claim("a running process" if is_locked(self.path) else None)

    def take(self, seen: Claim, holder: str, term: float) -> bool:
        try:
            self._lock = FileLock(self.path, wait=False)
        except BlockingIOError as error:
            raise CheckpointError(
                f"The checkpoint {self.name} is in use by a poller. "
                "Stop that one first, or use another checkpoint."
            ) from error
        except OSError as error:  # Its own text has the path, which may hold a password.
            raise CheckpointError(
                f"Can't open the checkpoint {self.name}: {error.strerror}."
            ) from None
        return True

    def release(self, holder: str) -> bool:
        if self._lock is not None:
            self._lock.close()
        return True
