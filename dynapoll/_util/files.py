"""Reads, writes and locks the small files that dynapoll keeps: checkpoints and a feed's API keys.

These files must survive a crash, so writes are flushed to disk, and a file is replaced atomically.
They must survive a second process, so a writer holds a ``FileLock``. And they must survive another
release of dynapoll, so each starts with a JSON object that has a ``format`` and a ``version``, and
a newer version is refused. They hold users' items, so only its owner may read a new one.
"""

import contextlib
import json
import os
import stat
import struct
import sys
import weakref
from pathlib import Path
from typing import Any

from dynapoll._util.fork import in_child

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def create_private(path: str | os.PathLike[str]) -> None:
    """Makes an empty file that only its owner may read or write, unless the file exists.

    Call it before SQLite opens a database, whose mode SQLite gives to the files beside it.
    """
    # An existing file isn't opened, since closing it would drop this process's SQLite locks on it.
    with contextlib.suppress(FileExistsError):
        open(os.path.realpath(path), "xb", opener=_open_private).close()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def replace_text(path: Path, text: str) -> None:
    """Replaces a file's contents atomically, so a crash leaves either the old text or the new.

    The caller must hold the file's ``FileLock``, because the temporary file always has the same
    name. An existing file keeps its mode and, where the system allows, its group and owner.
    """
    temporary = path.with_name(path.name + ".tmp")
    try:
        temporary.unlink(missing_ok=True)  # One that a crash left may have any mode.
        with open(temporary, "xb", opener=_open_private) as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(path.stat(), file.fileno())
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    if sys.platform != "win32":
        # Otherwise an edit under sudo would lock a service out of its own private file.
        with contextlib.suppress(OSError):
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def append_text(path: Path, text: str) -> None:
    """Appends to an existing file, and flushes it to disk.

    If the write fails, the file is cut back to its old size where possible. A crash can still leave
    the first part of ``text``, so whatever reads the file must allow for that.
    """
    size = path.stat().st_size
    try:
        with open(path, "ab", opener=_open_private) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise


def parse_versioned(text: bytes, kind: str, version: int) -> dict[str, Any]:
    """Returns the JSON object in ``text``, or raises as ``check_versioned`` does."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is damaged: it isn't JSON ({error})") from error
    return check_versioned(document, kind, version)


def check_versioned(document: Any, kind: str, version: int) -> dict[str, Any]:
    """Returns ``document`` if its ``format`` is ``kind`` and its version is at most ``version``.

    Otherwise raises a ``ValueError`` whose message completes the sentence "The file …".
    """
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f"is damaged, or isn't in the {kind} format")
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise ValueError("is damaged: it has no version")
    if found > version:
        raise ValueError(f"has version {found}, which needs a newer dynapoll")
    return document


class FileLock:
    """An exclusive lock between processes, on the file ``<path>.lock``.

    Making one takes the lock. If another holder has it, that blocks with ``wait``, and raises
    ``BlockingIOError`` without. The lock is held until ``close``, or until the process dies,
    however it dies. A forked child doesn't hold its parent's locks.

    The lock file is never deleted, since two processes could then lock two different files that had
    the same name. The package ``filelock`` isn't used, because it makes missing folders, and
    imports ``ssl``, which gevent must patch first.
    """

    def __init__(self, path: Path, *, wait: bool) -> None:
        self._file = open(f"{path}.lock", "ab", buffering=0, opener=_open_private)  # noqa: SIM115
        _held.add(self)
        try:
            if sys.platform == "win32":
                try:
                    msvcrt.locking(
                        self._file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1
                    )
                except PermissionError as error:
                    raise BlockingIOError from error
            else:
                fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                self._advertise(fcntl.F_WRLCK)
        except BaseException:
            self._file.close()
            raise

    @property
    def held(self) -> bool:
        """Returns True until the lock is closed. In a forked child it is False."""
        return not self._file.closed

    def close(self) -> None:
        """Releases the lock. Calling this again does nothing."""
        # Unlock first. A child that is between fork and exec has a copy of the descriptor, which
        # would keep the lock held if the file were only closed.
        if self.held and sys.platform != "win32":
            self._advertise(fcntl.F_UNLCK)
            fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _advertise(self, kind: int) -> None:
        """Sets or clears a record lock, since on Linux ``is_locked`` can't see a ``flock``."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The flock alone keeps other holders out.
                # A ``struct flock`` that is zero after its first member covers the whole file.
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("h62x", kind))


def is_locked(path: Path) -> bool:
    """Returns whether a ``FileLock`` on ``path`` is held, or False if its file can't be opened.

    This takes no lock, so it never keeps anyone else from taking one.
    """
    with contextlib.suppress(OSError), open(f"{path}.lock", "rb", buffering=0) as file:
        try:
            if sys.platform == "win32":
                file.read(1)  # Windows refuses to read a locked byte.
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


# The locks that this process has made, so that a forked child can close its copies.
_held: weakref.WeakSet[FileLock] = weakref.WeakSet()


def _leave_locks_to_parent() -> None:
    for lock in list(_held):
        # Parent and child share one lock, so unlocking it here would take it from the parent.
        lock._file.close()


in_child(_leave_locks_to_parent)
