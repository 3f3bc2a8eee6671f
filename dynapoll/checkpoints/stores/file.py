"""Keeps a checkpoint (a run's saved position) in a file that one process has to itself.

The run locks ``FILE.lock`` from when it opens the checkpoint until it closes it, so a second run is
refused with a ``CheckpointError``. The operating system drops the lock if the process dies. The
empty lock file stays behind, which does no harm.

Most saves append one line. The first save replaces the whole file atomically, as does a later one
when the appended lines have grown too long (``journal.py`` decides). So a crash at any moment
leaves a file that can be opened: at worst its last line is cut short, and is then ignored.
"""

import os
from pathlib import Path

from dynapoll._util.files import FileLock, append_text, replace_text
from dynapoll._util.text import printable, without_password
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.journal import Write
from dynapoll.checkpoints.run_state import RunState
from dynapoll.checkpoints.saver import Saver


class InFile(Saver):
    """Saves a run's state to the file at ``path``, and only while it holds that file's lock.

    A missing file means that nothing has been saved yet. The first save creates it. ``source`` is
    the run's state, and its ``identity`` says which workflow, table or feed is polled.
    """

    def __init__(self, path: str | os.PathLike[str], source: RunState) -> None:
        super().__init__(printable(without_password(os.fspath(path))), source)
        self._path = real_path(path)
        self._lock: FileLock | None = None

    def _read(self) -> bytes | None:
        """Takes the lock, and reads the file.

        Raises ``BlockingIOError`` if another run holds the lock. ``Saver`` turns that into a
        ``CheckpointError``.
        """
        try:
            self._lock = FileLock(self._path, wait=False)
        except FileNotFoundError as error:  # Its text has the path, which may hold a password.
            raise FileNotFoundError(error.strerror) from None
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def _write(self, write: Write) -> None:
        if write.is_whole:
            replace_text(self._path, write.text)
            return
        try:
            append_text(self._path, write.text)
        except FileNotFoundError:  # Someone deleted the file during the run, so write it anew.
            whole = journal.whole(self._source.identity, write.state, version=write.version)
            replace_text(self._path, whole.text)

    def _release(self) -> None:
        super()._release()
        if self._lock is not None:
            self._lock.close()


def real_path(path: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, with ``~`` expanded and symbolic links followed.

    It must be absolute because the program may change its directory while it polls.
    """
    return Path(os.path.realpath(os.path.expanduser(path)))
