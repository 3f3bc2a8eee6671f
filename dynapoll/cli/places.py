"""Gives the ``checkpoint`` commands one way to read and change a checkpoint, wherever it is kept.

A checkpoint is a poller's saved position, and a place is where one is kept: a file, a DynamoDB
table or a Django database. A command must not change a checkpoint that a poller is using. A file is
guarded by a file lock. The other two are guarded by a lease, which is a claim that its holder must
keep renewing, and which another process may take once it has lapsed.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import click

from dynapoll._util.files import FileLock, replace_text
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.lease import Claim, LeaseVerdict
from dynapoll.checkpoints.shared import SharedStore, in_use, new_lease
from dynapoll.checkpoints.stores.dynamodb import DynamoDbCheckpointStore
from dynapoll.checkpoints.stores.file import real_path
from dynapoll.checkpoints.targets import dynamodb_place
from dynapoll.config.loader import load_connection
from dynapoll.errors import CheckpointError, ConfigError, SourceError

# A command doesn't renew its lease, so this must be long enough to rewrite a large checkpoint.
_TERM = 30.0


class FilePlace:
    """A checkpoint in a file. Its methods raise ``CheckpointError`` if the file can't be used."""

    def __init__(self, target: str) -> None:
        self.name = printable(target)
        self._path = real_path(target)

    def look(self) -> Claim:
        """Returns whether a process holds the checkpoint, as a ``Claim``.

        A file's lock doesn't expire, and doesn't say whose it is, so the claim has no such details.
        """
        with self._explaining():
            try:
                if os.path.exists(f"{self._path}.lock"):
                    FileLock(self._path, wait=False).close()
            except BlockingIOError:
                return Claim("a running process")
        return Claim()

    def read(self) -> bytes | None:
        """Returns the file's bytes, or ``None`` if there is no file."""
        with self._explaining():
            return self._path.read_bytes() if self._path.exists() else None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps pollers out for as long as the block lasts. Raises if one is running."""
        with self._explaining(), contextlib.closing(FileLock(self._path, wait=False)):
            yield

    def replace(self, text: str) -> None:
        """Replaces the whole checkpoint. Call it inside ``held``."""
        replace_text(self._path, text)

    def delete(self) -> None:
        """Deletes the file. Call it inside ``held``."""
        self._path.unlink()

    def check_is_checkpoint(self) -> None:
        """Raises if the file is missing, or isn't even a damaged checkpoint."""
        if (stored := self.read()) is None:
            raise none_at(self.name)
        if stored.strip() and journal.FORMAT.encode() not in stored[:200].replace(b"\0", b""):
            raise CheckpointError(f"{self.name} isn't a checkpoint, so it is left as it is.")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turns an ``OSError`` into a ``CheckpointError`` that names the file."""
        try:
            yield
        except BlockingIOError:
            raise CheckpointError(
                f"The checkpoint {self.name} is in use by a poller. Stop that one first."
            ) from None
        except OSError as error:
            raise CheckpointError(f"Can't use {self.name}: {error.strerror}.") from error


class SharedPlace:
    """A checkpoint in a store that several processes share, with the methods of ``FilePlace``.

    Each change is conditional on still holding the lease, and raises ``CheckpointError`` if another
    process has taken it.
    """

    def __init__(self, store: SharedStore) -> None:
        self.name = store.name
        self.look, self.read = store.look, store.read
        self._store = store
        self._me = ""

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lease for a short block, which keeps pollers out.

        Raises ``CheckpointError`` if a poller is running. If the last holder died, waits for its
        lease to lapse.
        """
        self._take()
        try:
            yield
        finally:
            # If this fails, the next holder waits out the lease.
            with contextlib.suppress(SourceError, CheckpointError):
                self._store.release(self._me)

    def replace(self, text: str) -> None:
        """Replaces the whole checkpoint. Call it inside ``held``, after ``read``."""
        if not self._store.write(self._me, text, is_whole=True):
            raise self._taken_over()

    def delete(self) -> None:
        """Deletes the checkpoint. Call it inside ``held``."""
        if not self._store.delete(self._me):
            raise self._taken_over()

    def _take(self) -> None:
        """Takes the lease. If it has a holder, watches to see whether the holder renews it."""
        lease, has_spoken = new_lease(_TERM), False
        self._me = lease.me
        while (claim := self.look()).beat:
            verdict = lease.saw(claim, real_monotonic())
            if verdict is LeaseVerdict.ALIVE:
                raise in_use(self.name, claim)
            if verdict is LeaseVerdict.TAKE and self._store.take(claim, lease.me, _TERM):
                return
            if not has_spoken:
                has_spoken = True
                waiting = f"Waiting up to {claim.term:g} s to see if its holder is alive…"
                click.echo(waiting, err=True)
            threading.Event().wait(lease.due - real_monotonic())
        raise none_at(self.name)

    def _taken_over(self) -> CheckpointError:
        return CheckpointError(
            f"Another process took over the checkpoint {self.name}, so it is left as it is. "
            "Stop that one, and try again."
        )


Place: TypeAlias = FilePlace | SharedPlace


def place_of(target: str, settings: Mapping[str, Any]) -> Place:
    """Returns the place that a target names: ``dynamodb://TABLE/NAME``, ``db:NAME`` or a path.

    ``settings`` say how to reach DynamoDB. ``db:NAME`` sets up the Django project in the current
    folder.
    """
    if target.startswith("db:"):
        from dynapoll.django import DatabaseCheckpoint  # First, since it names a missing extra.

        _set_up_django()
        return SharedPlace(DatabaseCheckpoint(target.removeprefix("db:"))._store())
    if table_and_name := dynamodb_place(target):
        connection = load_connection(**settings)
        return SharedPlace(DynamoDbCheckpointStore(connection, *table_and_name, may_create=False))
    return FilePlace(target)


def none_at(name: str) -> CheckpointError:
    """Returns the error to raise when there is no checkpoint at the named place."""
    return CheckpointError(f"There is no checkpoint at {name}. Check its name.")


def _set_up_django() -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured

    sys.path.insert(0, os.getcwd())  # As manage.py has it.
    try:
        django.setup()
    except (ImportError, ImproperlyConfigured) as error:
        raise ConfigError(
            "db:NAME needs a Django project: run this in its folder, with DJANGO_SETTINGS_MODULE "
            f"set. Django says: {printable(str(error), 200)}"
        ) from error
