"""Lets the ``checkpoint`` commands read a checkpoint, and change one that no poller is using."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import click

from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.keeper import in_use, new_lease
from dynapoll.checkpoints.lease import LeaseVerdict
from dynapoll.checkpoints.store import Store
from dynapoll.checkpoints.stores.dynamodb import DynamoDbCheckpointStore
from dynapoll.checkpoints.stores.file import FileStore
from dynapoll.checkpoints.targets import dynamodb_place
from dynapoll.config.loader import load_connection, load_tables_connection
from dynapoll.errors import CheckpointError, ConfigError, SourceError

# A command doesn't renew its lease, so this must be long enough to rewrite a large checkpoint.
_TERM = 30.0


class Place:
    """A checkpoint's store, as a command uses it. Each change must be made inside ``held``."""

    def __init__(self, store: Store) -> None:
        self.name, self.look, self._store = store.name, store.look, store
        self._me = ""

    def read(self) -> str | None:
        with self._explaining():
            return self._store.read()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises if a poller is running. If the last holder died, waits for its lease to lapse."""
        self._take()
        try:
            with self._explaining():
                yield
        finally:
            # If this fails, the next holder waits out the lease.
            with contextlib.suppress(SourceError, CheckpointError):
                self._store.release(self._me)

    def replace(self, text: str) -> None:
        if not self._store.write(self._me, text, is_whole=True):
            raise self._taken_over()

    def delete(self) -> None:
        if not self._store.delete(self._me):
            raise self._taken_over()

    def check_is_checkpoint(self) -> None:
        """Keeps a slip of the hand from deleting a file that isn't even a damaged checkpoint."""
        if self._store.is_shared:
            return
        if (text := self.read()) is None:
            raise self.missing()
        if text.strip() and journal.FORMAT not in text[:200]:
            raise CheckpointError(f"{self.name} isn't a checkpoint, so it is left as it is.")

    def missing(self) -> CheckpointError:
        return CheckpointError(f"There is no checkpoint at {self.name}. Check its name.")

    def _take(self) -> None:
        lease, has_spoken = new_lease(_TERM), False
        self._me = lease.me
        while (claim := self.look()).beat or not self._store.is_shared:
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
        raise self.missing()

    def _taken_over(self) -> CheckpointError:
        return CheckpointError(
            f"Another process took over the checkpoint {self.name}, so it is left as it is. "
            "Stop that one, and try again."
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Can't use {self.name}: {error.strerror}.") from error


def place_of(target: str, settings: Mapping[str, Any]) -> Place:
    """Returns the place that a target names. ``settings`` say how to reach DynamoDB."""
    if target.startswith("db:"):
        from dynapoll.django import DatabaseCheckpoint  # First, since it names a missing extra.

        _set_up_django()
        return Place(DatabaseCheckpoint(target.removeprefix("db:"))._store())
    if table_and_name := dynamodb_place(target):
        # A consumer keeps its checkpoint in its table's region. A feed's has no table, so --region
        # must still be able to say otherwise.
        load = load_connection if settings.get("region") else load_tables_connection
        connection = load(**settings)
        return Place(DynamoDbCheckpointStore(connection, *table_and_name, may_create=False))
    return Place(FileStore(target))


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
