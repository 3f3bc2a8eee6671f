"""Pools the connections to a change log's SQLite file, and notices if the file is replaced.

An open connection goes on using a file that has been deleted or replaced, so a server would serve
the old log and lose what it writes. To prevent that, the path's inode is checked before each use.
Once another file has been seen there, every use fails until the log is opened again.

SQLite keeps recent changes in a second file, the write-ahead log (WAL). The old file's WAL is
emptied too, because SQLite would otherwise apply it to the new file and corrupt that.
"""

import contextlib
import os
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path

from dynapoll._util.files import create_private
from dynapoll._util.fork import before_fork
from dynapoll._util.text import printable, without_password
from dynapoll.errors import SourceError

BUSY_SECONDS = 30
_NO_FILE = -1


class SqliteFile:
    """A pool of connections to the file that was at ``path`` when this object was made.

    Threads share the pool without a lock: a connection is taken from it by an atomic ``pop``, and
    belongs to one user until it is put back.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._name = printable(without_password(os.fspath(path)))
        self._idle: list[sqlite3.Connection] = []
        self._is_replaced = False
        if not create and not os.path.exists(self.path):
            raise self.failure(f"there is none at {printable(str(self.path))}")
        with self._as_source_errors():
            create_private(self.path)
            self._inode = self.path.stat().st_ino
            real_path = self.path.resolve()  # SQLite puts its other files here, not beside a link.
        self._wal, self._wal_index = Path(f"{real_path}-wal"), Path(f"{real_path}-shm")
        self._wal_inode: int | None = None
        _files.add(self)

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """Lends a connection for the block, and turns SQLite's errors into ``SourceError``."""
        with self._as_source_errors():
            self.check()
            try:
                db = self._idle.pop()
            except IndexError:
                db = self._new_connection()
            try:
                yield db
            except sqlite3.Error:
                db.close()
                raise
            except BaseException:
                self._idle.append(db)
                raise
            self._idle.append(db)

    def check(self) -> None:
        """Raises ``SourceError`` if the file has been moved, deleted or replaced."""
        with self._as_source_errors():
            if (inode := _inode(self.path)) == self._inode and not self._is_replaced:
                return
            self._is_replaced |= inode != _NO_FILE
            self._empty_the_wal()
            raise self.failure(
                "it was replaced while in use. Restart to use the new file"
                if self._is_replaced
                else "it was moved or deleted while in use"
            )

    def close(self) -> None:
        """Closes the connections that aren't in use. A later use opens a new one."""
        with contextlib.suppress(SourceError):
            self.check()
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def failure(self, why: str) -> SourceError:
        message = f"Can't use the change log {self._name}: {without_password(why)}."
        return SourceError(message, code="StoreError")

    def _new_connection(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self.check()  # Connecting reads nothing, so a new file is still untouched.
            # A watcher may read past a change at once, so each commit must survive a power cut.
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the disk's cache.
            db.execute("SELECT 1 FROM sqlite_master").fetchall()
            self._wal_inode = _inode(self._wal)
        except BaseException:
            db.close()
            raise
        return db

    def _empty_the_wal(self) -> None:
        """Empties the old file's WAL, so that SQLite can't apply it to a new file of that name."""
        try:
            db = self._idle.pop()
        except IndexError:
            return  # A connection that is in use will be put back, and the next check uses it.
        try:
            # The old file may live on under another name, so it gets the last changes.
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            # While we have them open, a process that opens the new file would share them.
            if self._is_replaced and _inode(self._wal) == self._wal_inode:
                self._wal_index.unlink(missing_ok=True)
                self._wal.unlink(missing_ok=True)
        finally:
            self._idle.append(db)

    @contextlib.contextmanager
    def _as_source_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self.failure(printable(str(error))) from error


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return _NO_FILE


_files: weakref.WeakSet[SqliteFile] = weakref.WeakSet()


def _close_all() -> None:
    """Closes idle connections before a fork, because a child must not use its parent's."""
    for file in list(_files):
        file.close()


before_fork(_close_all)
