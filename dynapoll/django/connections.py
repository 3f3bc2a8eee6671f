"""Keeps database connections healthy in code that runs far longer than a request.

Django closes old and broken connections at the start and end of each request. A management command
has no requests, and a streaming response is one very long one, so they call these functions
instead. Each acts only on the calling thread's connections, and none closes a connection that is in
a transaction.
"""

import contextlib
from collections.abc import Iterator

from django import db
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper


def close_stale_connections() -> None:
    """Closes the connections that are broken or older than ``CONN_MAX_AGE``.

    Unlike Django's ``close_old_connections``, it spares one that is in a transaction, such as a
    ``TestCase``'s.
    """
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def reset_as_between_requests() -> None:
    """Closes stale connections, and clears the queries that Django logs under ``DEBUG``.

    The log is kept if a test is counting queries.
    """
    close_stale_connections()
    for connection in connections.all(initialized_only=True):
        if not connection.force_debug_cursor:
            connection.queries_log.clear()


@contextlib.contextmanager
def kept_open(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Makes ``close_old_connections()`` leave this connection alone while the block lasts.

    Handlers often call that function out of habit. Inside a transaction it would always close the
    connection, and so undo the transaction.
    """
    vars(connection)["close_if_unusable_or_obsolete"] = lambda: None
    try:
        yield
    finally:
        del vars(connection)["close_if_unusable_or_obsolete"]


def give_back(*used: BaseDatabaseWrapper) -> None:
    """Returns to their pools those of these connections, or of all, that came from one.

    Closing a pooled connection is what returns it, and Django borrows another when it needs one.
    """
    for connection in used or connections.all(initialized_only=True):
        if connection.settings_dict["OPTIONS"].get("pool") and not connection.in_atomic_block:
            with contextlib.suppress(db.Error):
                connection.close()


def release_connections() -> None:
    """Closes the connections before a long wait. Django reopens each when it is next used."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
