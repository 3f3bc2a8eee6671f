"""The small HTTP server that both the viewer and the metrics are built on.

It has a thread for each client, and shares none with the delivery of events, so it still answers
while a handler is stuck.
"""

import contextlib
import logging
import socket
import socketserver
import sys
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any, ClassVar

from dynapoll._util.fork import in_child
from dynapoll._util.text import printable
from dynapoll.errors import ConfigError

logger = logging.getLogger("dynapoll")


class Request(BaseHTTPRequestHandler):
    """Answers one request. A subclass defines ``do_GET``."""

    disable_nagle_algorithm = True
    always_sent: ClassVar[Mapping[str, str]] = {}

    def answer(self, status: int, body: bytes, content_type: str = "text/plain") -> None:
        self.begin(status, {"Content-Type": content_type, "Content-Length": str(len(body))})
        if self.command != "HEAD":
            self.wfile.write(body)

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.send_response(status)
        for name, value in {**self.always_sent, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing. The default would print every scrape, and the viewer's token."""


class Server(socketserver.ThreadingTCPServer):
    """Listens from construction, or raises ``ConfigError``. An IPv6 ``host`` is in brackets."""

    daemon_threads = True
    # For messages: what is served, and what the user can change if its address is taken.
    serves: ClassVar[str]
    chosen_by: ClassVar[str]
    # Beyond this many connections, the oldest is dropped.
    most_clients = sys.maxsize

    def __init__(self, host: str, port: int, request: type[Request]) -> None:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        try:
            self.socket = socket.create_server((host.strip("[]"), port), family=family)
        except OSError as error:
            raise ConfigError(
                f"Can't serve {self.serves} on {host}:{port}: {printable(str(error))}. "
                f"Choose another {self.chosen_by}."
            ) from error
        # A client that leaves just before it is accepted must not leave the server waiting.
        self.socket.setblocking(False)
        socketserver.BaseServer.__init__(self, self.socket.getsockname(), request)
        self.port: int = self.socket.getsockname()[1]
        # The open connections, oldest first. There is no lock: the accepting thread adds to it,
        # each client's thread removes its own entry, and it is copied before it is looped over.
        self._clients: dict[socket.socket, None] = {}
        _open.add(self)

    @property
    def is_open(self) -> bool:
        return self in _open

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients[request] = None
        _drop(list(self._clients)[: -self.most_clients])
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # An OSError only means that a client left.
            logger.exception("Couldn't answer a request for %s.", self.serves)

    def server_close(self) -> None:
        _open.discard(self)
        super().server_close()
        _drop(list(self._clients))


def _drop(clients: list[socket.socket]) -> None:
    """Shuts these connections down. Each one's own thread then wakes, and closes its socket."""
    for client in clients:
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


_open: set[Server] = set()


def _release_ports() -> None:
    """A forked child has no thread to answer with, and must not keep its parent's ports taken."""
    while _open:
        _open.pop().socket.close()


in_child(_release_ports)
