"""Keeps a checkpoint, which several processes can share, in one of a Django project's databases.

The lease is a row of the model ``Checkpoint``, and the text is in rows of ``Part``. An appending
save adds one part, and a whole one replaces them all.
"""

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import attrs
from django import db
from django.apps import apps
from django.db import connections, transaction
from django.db.models import F, QuerySet

from dynapoll._util.text import printable, quoted
from dynapoll.checkpoints.lease import Claim
from dynapoll.checkpoints.store import Store, StoreMaker
from dynapoll.checkpoints.targets import check_name
from dynapoll.django.connections import give_back
from dynapoll.errors import CheckpointError, SourceError

_APP, _LABEL = "dynapoll.django.checkpoints", "dynapoll_checkpoints"
_VERSION = 1
# The errors that are worth a retry.
# InternalError is how PostgreSQL refuses a write to a server that a failover has made a replica.
_TEMPORARY = (db.OperationalError, db.InterfaceError, db.InternalError)


@attrs.frozen
class DatabaseCheckpoint(StoreMaker):
    """A ``checkpoint=`` that is kept under ``name`` in the Django database ``using``.

    It needs ``"dynapoll.django.checkpoints"`` in ``INSTALLED_APPS``, and ``manage.py migrate``. If
    several processes use it, one delivers events while the others stand by to take over.

    A ``PollingCommand`` or ``TableCommand`` commits each save together with what ``handle_event``
    wrote to that database, so those writes happen exactly once. With ``atomic=False`` the saves are
    separate: a crash can then repeat events, but the command can have several workers. Loops and
    pollers always save separately.

    Raises ``InputError`` unless ``name`` is 1 to 255 printable characters.
    """

    name: str
    using: str = "default"
    atomic: bool = True

    def __attrs_post_init__(self) -> None:
        check_name(self.name)

    def _store(self) -> "DatabaseStore":
        return DatabaseStore(self.name, self.using)


class DatabaseStore(Store):
    """Each method uses the calling thread's connection, and so joins any transaction open on it."""

    is_shared = True

    def __init__(self, name: str, using: str) -> None:
        self.name = f"db:{name}"
        self.using = using
        self._check_project()
        self._bare_name = name
        self._key = hashlib.sha256(name.encode()).hexdigest()
        # How many parts the text had when it was last read or written.
        self._part_count = 0
        self._first_thread = threading.current_thread()

    def look(self) -> Claim:
        with self.translating_errors():
            row = self._row().values_list("version", "holder", "beat", "term").first()
        if row is None:
            return Claim()
        version, holder, beat, term = row
        if version > _VERSION:
            raise CheckpointError(
                f"The checkpoint {self.name} was written by a newer dynapoll (version {version}). "
                "It is left as it is: upgrade dynapoll, or use another checkpoint."
            )
        return Claim(holder or None, beat, term)

    def take(self, seen: Claim, holder: str, term: float) -> bool:
        unchanged = self._row().filter(holder=seen.holder or "", beat=seen.beat)
        with self.translating_errors():
            if seen == Claim():
                new = {"name": self._bare_name, "version": _VERSION}
                self._all("Checkpoint").get_or_create(key=self._key, defaults=new)
            with transaction.atomic(self.using, savepoint=False):
                # A holder's open transaction locks the row for as long as its handler runs. Where
                # the database allows it, give up at once instead of waiting for that lock.
                can_skip = connections[self.using].features.has_select_for_update_skip_locked
                if can_skip and not unchanged.select_for_update(skip_locked=True):
                    return False
                return bool(unchanged.update(holder=holder, beat=F("beat") + 1, term=term))

    def renew(self, holder: str) -> bool:
        return self._update(holder)

    def release(self, holder: str) -> bool:
        return self._update(holder, {"holder": ""})

    def read(self) -> str | None:
        with self.translating_errors():
            texts = list(self._parts().order_by("number").values_list("text", flat=True))
        self._part_count = len(texts)
        return "".join(texts) or None

    def write(self, holder: str, text: str, *, is_whole: bool) -> bool:
        number = 0 if is_whole else self._part_count
        with self.translating_errors(), transaction.atomic(self.using, savepoint=False):
            if not self.renew(holder):
                return False
            # A whole write removes every part here. An append removes an earlier try of itself, if
            # that was committed although it raised.
            self._parts().filter(number__gte=number).delete()
            self._all("Part").create(checkpoint_id=self._key, number=number, text=text)
        self._part_count = number + 1
        return True

    def delete(self, holder: str) -> bool:
        with self.translating_errors(), transaction.atomic(self.using, savepoint=False):
            return self.renew(holder) and bool(self._row().delete()[0])

    def leave_thread(self) -> None:
        """Closes the calling thread's connection, unless this thread made the store.

        That thread's connection belongs to the application. Nobody else would close another's.
        """
        if threading.current_thread() is not self._first_thread:
            self.drop_connection()

    def drop_connection(self) -> None:
        """Closes this thread's connection, unless it is in a transaction. Django reopens it."""
        if not (connection := connections[self.using]).in_atomic_block:
            with contextlib.suppress(db.Error):
                connection.close()

    @contextlib.contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns the database's errors into dynapoll's.

        A temporary one becomes a ``SourceError``, and the connection is dropped so that the retry
        has a new one. Any other becomes a ``CheckpointError``. If the block borrows a connection
        from a pool, that is given back.
        """
        connection = connections[self.using]
        was_open = connection.connection is not None
        try:
            yield
        except SourceError:
            # A nested use raised this inside a transaction, and so couldn't drop the connection.
            self.drop_connection()
            raise
        except db.Error as error:
            why = printable(" ".join(str(error).split()), 300).rstrip(".")
            message = f"The database {quoted(self.using)} failed the checkpoint {self.name}: {why}."
            if isinstance(error, db.ProgrammingError) or "no such table" in why:
                raise CheckpointError(
                    f"{message} Run 'manage.py migrate --database {self.using}', and let its user "
                    f"read and write the tables {_LABEL}_*."
                ) from error
            if not isinstance(error, _TEMPORARY):
                raise CheckpointError(message) from error
            self.drop_connection()
            raise SourceError(message, code=type(error).__name__) from error
        finally:
            if not was_open:
                give_back(connection)

    def _update(self, holder: str, changes: dict[str, str] | None = None) -> bool:
        """Raises the heartbeat counter and makes ``changes``, if ``holder`` has the lease."""
        with self.translating_errors():
            held = self._row().filter(holder=holder)
            return bool(held.update(beat=F("beat") + 1, **changes or {}))

    def _all(self, model: str) -> QuerySet[Any]:
        return QuerySet(apps.get_model(_LABEL, model), using=self.using)

    def _row(self) -> QuerySet[Any]:
        return self._all("Checkpoint").filter(key=self._key)

    def _parts(self) -> QuerySet[Any]:
        return self._all("Part").filter(checkpoint_id=self._key)

    def _check_project(self) -> None:
        if not apps.models_ready:
            fault = "Django to be set up. Set DJANGO_SETTINGS_MODULE, and call django.setup()"
        elif not apps.is_installed(_APP):
            fault = f"its app. Add {_APP!r} to INSTALLED_APPS, and run 'manage.py migrate'"
        elif self.using not in connections:
            fault = f"the database {quoted(self.using)}. Add it to DATABASES, or change 'using'"
        elif not connections[self.using].settings_dict["AUTOCOMMIT"]:
            fault = f"to commit. Turn AUTOCOMMIT on for the database {quoted(self.using)}"
        else:
            return
        raise CheckpointError(f"The checkpoint {self.name} needs {fault}.")
