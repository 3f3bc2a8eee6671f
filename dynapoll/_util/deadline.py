"""A deadline for a whole HTTP request, on any urllib3 pool.

A socket's timeout starts afresh at each byte, so a slow enough server can hold a request for ever.
Here each send and receive may wait only for the time that is left. The request's own thread then
raises, and urllib3 closes the socket.
"""

import contextlib
import functools
import io
import socket
from collections.abc import Iterator
from contextvars import ContextVar
from math import inf
from typing import TYPE_CHECKING, Any

import attrs

from dynapoll._util.monotonic import real_monotonic

if TYPE_CHECKING:
    from urllib3 import HTTPConnectionPool

# Enough for DynamoDB's largest page, of 1 MB, on a poor link.
SECONDS = 60.0
# A TLS socket gives each record of this size a timeout of its own.
_BYTES_A_SEND = 16384


class RequestTimeoutError(TimeoutError):
    """Raised when a request is still unfinished at its deadline."""


class Cancel:
    """Cancels a request. Pass one to ``within``, and call it from any thread to end the request."""

    def __init__(self) -> None:
        self.is_called = False
        self.sock: Any = None

    def __call__(self) -> None:
        self.is_called = True
        if (sock := self.sock) is not None:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


@attrs.define
class _Deadline:
    """The time limit of one request. Only the thread that makes the request uses it."""

    seconds: float
    cancel: Cancel
    # Set at the first use of a connection. Before that, a person may be typing an MFA code.
    ends: float | None = None

    def left(self) -> float:
        if self.ends is None:
            self.ends = real_monotonic() + self.seconds
        return self.ends - real_monotonic()

    def shorten_timeout(self, sock: Any) -> None:
        """Limit the socket's next wait to the time left. urllib3 resets it for the next request."""
        # The socket may be inside one of urllib3's TLS wrappers. It is recorded before the check
        # below, so that a cancel from another thread is never missed.
        sock = self.cancel.sock = getattr(sock, "socket", sock)
        if (left := self.left()) <= 0 or self.cancel.is_called:
            raise TimeoutError
        if (timeout := sock.gettimeout()) is None or left < timeout:
            sock.settimeout(left)


_current: ContextVar[_Deadline | None] = ContextVar("dynapoll_deadline", default=None)
_most_seconds: ContextVar[float] = ContextVar("dynapoll_most_seconds", default=inf)


@contextlib.contextmanager
def each_at_most(seconds: float) -> Iterator[None]:
    """Shorten the deadline of each request that this thread makes in the block."""
    token = _most_seconds.set(seconds)
    try:
        yield
    finally:
        _most_seconds.reset(token)


@contextlib.contextmanager
def within(seconds: float, cancel: Cancel | None = None) -> Iterator[None]:
    """Limit the request that this thread makes in the block. Raises ``RequestTimeoutError``."""
    seconds = min(seconds, _most_seconds.get())
    token = _current.set(deadline := _Deadline(seconds, cancel or Cancel()))
    try:
        yield
    except Exception as cause:
        if deadline.left() <= 0:
            raise RequestTimeoutError(f"it wasn't done after {seconds:.3g} s") from cause
        raise
    finally:
        deadline.cancel.sock = None  # It may serve another request now.
        _current.reset(token)


def enforce_on(pool: "HTTPConnectionPool") -> "HTTPConnectionPool":
    """Make a new pool obey ``within``. Requests outside such a block are not affected."""
    pool.ConnectionCls = _with_deadlines(pool.ConnectionCls)
    return pool


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: Any, deadline: _Deadline) -> None:
        self._raw, self._sock, self._deadline = raw, sock, deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._deadline.shorten_timeout(self._sock)
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


@functools.cache
def _with_deadlines(base: Any) -> Any:
    # This is imported late because it imports ssl, which gevent must patch first.
    import http.client

    class Response(http.client.HTTPResponse):
        def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(sock, *args, **kwargs)
            if deadline := _current.get():
                self.fp = io.BufferedReader(_Reader(self.fp.detach(), sock, deadline))

    class Connection(base):  # type: ignore[misc]
        response_class = Response

        def connect(self) -> None:
            if deadline := _current.get():
                if (left := deadline.left()) <= 0:
                    raise TimeoutError
                # urllib3 sets it again for each request. It also limits a TLS handshake.
                timeout: object = self.timeout  # type: ignore[has-type]
                self.timeout = min(timeout, left) if isinstance(timeout, int | float) else left
            super().connect()

        def send(self, data: Any) -> None:
            if (deadline := _current.get()) is None or not isinstance(data, bytes):
                super().send(data)
                return
            if self.sock is None:
                self.connect()
            for start in range(0, len(data), _BYTES_A_SEND):
                deadline.shorten_timeout(self.sock)
                super().send(data[start : start + _BYTES_A_SEND])

    Connection.__name__ = base.__name__  # urllib3 puts it in its messages.
    return Connection
