"""Follows the table's stream for ``ui --stream``, and knows whether the stream is working."""

from collections.abc import Callable
from datetime import datetime

from dynapoll.config import Config
from dynapoll.errors import DynapollError
from dynapoll.events import DynamoDbEvent
from dynapoll.streams.poller import TablePoller


class WriteWatcher:
    """Reports every write to the table, from construction until ``close``.

    ``on_write`` is given each write. ``on_error`` is called whenever a read of the stream fails or
    writes were missed. Both are called on the poller's thread.
    """

    def __init__(
        self,
        config: Config,
        on_write: Callable[[DynamoDbEvent], None],
        on_error: Callable[[], None],
    ) -> None:
        self._on_error = on_error
        # The last error, and the time of the last read that had worked before it.
        self._failure: tuple[str, datetime | None] | None = None
        # These override the user's settings, which may be meant for a consumer of their own.
        self._poller = TablePoller(
            config, actions="all", on_gap="skip", on_failure="skip", workers=1, idle_timeout=None
        )
        self._poller.subscribe(on_write, self._failed)
        self._poller.start_polling()

    @property
    def error(self) -> str | None:
        """Returns the text of the last error, or ``None`` if a read has worked since."""
        text, last_success = self._failure or (None, None)
        return text if self._poller.stats.last_success == last_success else None

    def close(self) -> None:
        self._poller.dispose()

    def _failed(self, error: DynapollError) -> None:
        self._failure = str(error), self._poller.stats.last_success
        self._on_error()
