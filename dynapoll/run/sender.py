"""Makes a run's read requests on reader threads, and passes back each reply or error.

The thread of a run (one stretch of polling) never makes such a request itself, so a request that
hangs can't delay a stop. Nothing is retried here: the scheduler decides what follows a failure.

A ``Send`` is the scheduler's instruction to make one read. If that read has a ``delay``, its reader
thread first waits that many real seconds, whatever clock the run has.
"""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from dynapoll._util.text import quoted
from dynapoll.errors import SourceError
from dynapoll.run.lanes import Send
from dynapoll.run.pool import Pool
from dynapoll.run.scheduler import ReadResult


class Sender:
    """Carries out reads on a pool's threads. Only the run's thread calls its public methods.

    Each read gets one call of ``answer``, usually on a reader thread, with a ``ReadResult`` or a
    ``SourceError``. Any other exception is turned into a ``SourceError``. After ``dismiss``, a read
    whose request hasn't begun is dropped without an answer.
    """

    def __init__(
        self, pool: Pool, answer: Callable[[Send, ReadResult | SourceError], None]
    ) -> None:
        self._pool = pool
        self._answer = answer
        self._unanswered: set[Send] = set()
        self._dismissed = threading.Event()

    def send(self, send: Send, threads_needed: int) -> None:
        """Starts a read and returns at once.

        ``threads_needed`` is how many reads are out, including this one.
        """
        self._unanswered.add(send)
        try:
            self._pool.submit(partial(self._read, send), threads_needed)
        except RuntimeError as cause:  # No thread could be started. The read counts as failed.
            self._unanswered.remove(send)
            self._answer(send, unexpected(cause))

    def dismiss(self) -> None:
        """Cancels the unanswered reads, and tells the reader threads to end, without waiting.

        A thread that is in a request that can't be cancelled ends when that request does.
        """
        self._dismissed.set()
        for send in self._unanswered.copy():
            send.read.cancel()
        self._pool.dismiss(wait=False)

    def _read(self, send: Send) -> None:
        if not self._dismissed.wait(send.read.delay):
            outcome = _outcome(send)
            self._unanswered.remove(send)
            self._answer(send, outcome)


def _outcome(send: Send) -> ReadResult | SourceError:
    try:
        return ReadResult(send.read.request(), datetime.now(UTC))
    except SourceError as error:
        return error
    except BaseException as cause:
        return unexpected(cause)


def unexpected(cause: BaseException) -> SourceError:
    """Returns a ``SourceError`` that wraps an exception which the engine didn't expect."""
    error = SourceError(f"Polling failed on {quoted(cause)}.", code=type(cause).__name__)
    error.__cause__ = cause
    return error
