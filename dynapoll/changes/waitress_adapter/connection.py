"""Manages one client's connection: dropping a slow client, and parking a held request.

Only time spent waiting for the client counts against it, never time spent waiting for the app.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from waitress import wasyncore
from waitress.channel import HTTPChannel

from dynapoll.changes.waitress_adapter.responses import AppResponse, ErrorResponse, ParsedRequest

# After connecting, or after the last response, a client must begin a request within IDLE_SECONDS
# and finish it within REQUEST_SECONDS. Watchers keep their connections open between polls, so idle
# ones must soon make room for others.
IDLE_SECONDS = 10.0
REQUEST_SECONDS = 20.0
# A client is dropped once it is this far behind one that reads at the slowest rate. So a large
# response may take hours and survive a pause, but reading a trickle doesn't keep a connection.
READ_LAG_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 8_000
# How much is read from a response's file for each send. waitress would read megabytes.
_SEND_BYTES = 256 * 1024


class ClientConnection(HTTPChannel):
    """One connection, which answers one request at a time.

    Its methods run on the loop's thread, unless they say otherwise.
    """

    task_class = AppResponse
    error_task_class = ErrorResponse
    parser_class = ParsedRequest

    server: Any
    requests: list[Any]
    requests_lock: Any  # waitress's. It guards ``requests``, and here ``_pipelined`` too.
    _map: dict[int, Any]  # What the loop visits on each turn.
    _fileno: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.sendbuf_len = _SEND_BYTES
        self._pipelined: deque[Any] = deque()
        self._is_parked = False
        self._seconds_awaiting_request = 0.0
        self._read_lag = 0.0
        self._bytes_sent = self._bytes_credited = 0

    @property
    def busy(self) -> bool:
        """Whether a response is being made or sent."""
        return bool(self.requests or self.total_outbufs_len)

    def check(self, seconds: float) -> None:
        """Notes that ``seconds`` have passed, and drops the client if it has been too slow."""
        if self.total_outbufs_len:
            # The system reports a socket as writable only once a third of its buffer, which may be
            # megabytes, is free. Trying to write anyway shows the progress of a slow reader.
            wasyncore.write(self)
        sent = self._bytes_sent - self._bytes_credited
        self._bytes_credited += sent
        waited = seconds if self.total_outbufs_len else 0
        self._read_lag = max(0, self._read_lag + waited - sent / SLOWEST_BYTES_A_SECOND)
        if not self.busy:
            self._seconds_awaiting_request += seconds
        allowed = IDLE_SECONDS if self.request is None else REQUEST_SECONDS
        if self._read_lag > READ_LAG_SECONDS or self._seconds_awaiting_request > allowed:
            self.handle_close()
        self._join_or_leave_loop()

    def send(self, data: bytes, do_close: bool = True) -> int:
        """Sends bytes and counts them. Runs on whichever thread is flushing, one at a time."""
        sent = super().send(data, do_close)
        self._bytes_sent += sent
        return sent

    def service(self) -> None:
        """Runs the app for the first request that is waiting. Runs on the request's thread."""
        self._seconds_awaiting_request = 0
        # Pipelined requests wait until this response is sent. waitress would answer them all at
        # once, so a client that never reads could tie up a file for each, and then this thread.
        with self.requests_lock:
            self._pipelined.extend(self.requests[1:])
            del self.requests[1:]
        super().service()

    def readable(self) -> bool:
        """Starts the next pipelined request when it may, and reads no more while any waits."""
        if not self._pipelined:
            return super().readable()
        with self.requests_lock:
            if super().readable():
                self.requests.append(self._pipelined.popleft())
                self.server.add_task(self)
        return False

    @contextlib.contextmanager
    def parked(self) -> Iterator[Callable[[], bool]]:
        """Parks the request for the block, and gives ``hung_up``. Runs on the request's thread."""
        self._is_parked = True
        try:
            with self.server.replacing_thread(self):
                self.server.trigger.pull_trigger(self._join_or_leave_loop)
                yield self.hung_up
        finally:
            self._is_parked = False
            self.server.trigger.pull_trigger(self._join_or_leave_loop)

    def hung_up(self) -> bool:
        """Returns at once whether the client has closed its side. Runs on the request's thread."""
        client = self.socket
        try:
            return client is None or not client.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def _join_or_leave_loop(self) -> None:
        """Keeps the connection in the loop, unless it is parked and has nothing to send."""
        if self.socket is None:
            return
        if self._is_parked and not self.writable():
            self._map.pop(self._fileno, None)
        else:
            self._map[self._fileno] = self
