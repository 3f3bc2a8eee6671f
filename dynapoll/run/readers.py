"""Makes a run's requests on reader threads, so that one which hangs can't delay a stop."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from dynapoll._util.text import quoted
from dynapoll.errors import SourceError
from dynapoll.run.lanes import Send
from dynapoll.run.pool import Pool
from dynapoll.run.reading import Reply, Success


class Readers:
    """Calls ``answer`` once for each read, unless it is dismissed before the request begins."""

    def __init__(self, pool: Pool, answer: Callable[[Send, Reply], None]) -> None:
        self._pool, self._answer = pool, answer
        self._unanswered: set[Send] = set()
        self._dismissed = threading.Event()

    def send(self, send: Send, threads_needed: int) -> None:
        self._unanswered.add(send)
        try:
            self._pool.submit(partial(self._read, send), threads_needed)
        except RuntimeError as cause:  # No thread could be started. The read counts as failed.
            self._unanswered.remove(send)
            self._answer(send, unexpected(cause))

    def dismiss(self) -> None:
        """Doesn't wait. A thread whose request can't be cancelled ends when that request does."""
        self._dismissed.set()
        for send in self._unanswered.copy():
            send.read.cancel()
        self._pool.dismiss(wait=False)

    def _read(self, send: Send) -> None:
        if self._dismissed.wait(send.read.delay):
            return
        reply: Reply
        try:
            reply = Success(send.read.request(), datetime.now(UTC))
        except BaseException as cause:
            reply = cause if isinstance(cause, SourceError) else unexpected(cause)
        self._unanswered.remove(send)
        self._answer(send, reply)


def unexpected(cause: BaseException) -> SourceError:
    error = SourceError(f"Polling failed on {quoted(cause)}.", code=type(cause).__name__)
    error.__cause__ = cause
    return error
