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
from collections.abc import Callable, Iterator
from pathlib import Path

from dynapoll._util.files import create_private
from dynapoll._util.fork import before_fork
from dynapoll._util.text import printable, without_password
from dynapoll.errors import SourceError

BUSY_SECONDS = 30
_NO_FILE = -1


class SqliteFile:
    """A pool of connections to the file that was at ``path`` when this object was made.

    ``prepare`` is called once, to set the file up. Unless ``create`` is true, a missing file is an
    error. Threads share the pool without a lock: a connection is taken from it by an atomic
    ``pop``, and belongs to one user until it is put back.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        prepare: Callable[["SqliteFile", sqlite3.Connection], None],
        *,
        create: bool,
    ) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._name = printable(without_password(os.fspath(path)))
        self._idle: list[sqlite3.Connection] = []
        self._is_replaced = False
        if not create and not os.path.exists(self.path):
            raise self.failure(f"there is none at {printable(str(self.path))}")
        with self._as_source_errors():
            create_private(self.path)
        with self._as_source_errors(), contextlib.closing(self._open()) as db:
            self._inode = self.path.stat().st_ino
            # SQLite puts these beside the file itself, not beside a link to it.
            self._wal, self._wal_index = (
                Path(f"{self.path.resolve()}-{s}") for s in ("wal", "shm")
            )
            self._wal_inode: int | None = None
            prepare(self, _durable(db))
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
        """Returns the error that says this log can't be used, for the reason ``why``."""
        message = f"Can't use the change log {self._name}: {without_password(why)}."
        return SourceError(message, code="StoreError")

    def _open(self) -> sqlite3.Connection:
        """Opens a connection without reading from the file, so the caller can check it first."""
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw",
            uri=True,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )

    def _new_connection(self) -> sqlite3.Connection:
        db = self._open()
        try:
            self.check()
            _durable(db).execute("SELECT 1 FROM sqlite_master").fetchall()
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


def _durable(db: sqlite3.Connection) -> sqlite3.Connection:
    """Makes a connection's commits survive a power cut, and returns the connection.

    Watchers may have read past a change as soon as it is committed, so it must not be lost.
    """
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.
    return db


def _inode(path: Path) -> int:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return _NO_FILE


_files: weakref.WeakSet[SqliteFile] = weakref.WeakSet()


def _close_all() -> None:
    """Closes idle connections before a fork, because a child must not use its parent's.

    A server that loads its app before starting its workers makes such a fork.
    """
    for file in list(_files):
        file.close()


before_fork(_close_all)
