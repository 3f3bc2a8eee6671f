"""Keeping a long-running command's database connections fresh."""

import attrs
from django.db import connections

from dynapoll.checkpoints.local import CheckpointStore


def close_stale_connections() -> None:
    """As Django does between requests, but sparing a transaction, such as a TestCase's."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def release_connections() -> None:
    """Before a long wait that needs none. Django opens one again when it is next used."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


@attrs.frozen(repr=False)
class OnFreshConnections:
    store: CheckpointStore

    def __repr__(self) -> str:
        return repr(self.store)

    def load(self) -> str | None:
        return self.store.load()

    def save(self, text: str) -> None:
        # The last save may come hours after the last event.
        close_stale_connections()
        self.store.save(text)
