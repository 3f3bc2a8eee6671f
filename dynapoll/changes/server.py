"""waitress, set up for the feed."""

import socket
from typing import Any
from wsgiref.types import WSGIApplication

from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask, WSGITask

from dynapoll._text import printable
from dynapoll.changes.answers import error_body
from dynapoll.changes.app import TOO_LARGE
from dynapoll.changes.model import MAX_CHANGE_BYTES
from dynapoll.errors import ConfigError

# waitress's own words may quote a header, and so a key.
_MESSAGES = {
    400: "Malformed request. Percent-encode the URL, and keep carriage returns out of headers.",
    413: TOO_LARGE,
}


class _Task(WSGITask):
    def set_close_on_finish(self) -> None:
        # waitress hangs up after any response that has no Content-Length, and a 304 has none.
        request: Any = self.request
        closing = self.version != "1.1" or request.headers.get("CONNECTION", "").lower() == "close"
        if closing or self.has_body:
            super().set_close_on_finish()


class _ErrorTask(ErrorTask):
    """waitress's own refusals, in the feed's shape."""

    def execute(self) -> None:
        request: Any = self.request
        error = request.error
        body = error_body(error.code, _MESSAGES.get(error.code, f"{error.reason}."))
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/json")]
        self.set_close_on_finish()
        self.content_length = len(body)
        self.write(body)


class _Channel(HTTPChannel):
    task_class = _Task
    error_task_class = _ErrorTask


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise ConfigError(
            f"Can't listen on {printable(host)}:{port}: {printable(str(error))}. "
            "Choose another --host or --port."
        ) from error


def make_server(app: WSGIApplication, listener: socket.socket) -> Any:
    """The result has ``effective_port``, ``run()`` and ``close()``."""
    server: Any = create_server(
        app,
        sockets=[listener],
        # waitress buffers a whole body before the app can refuse it. The margin is for chunking.
        max_request_body_size=2 * MAX_CHANGE_BYTES,
        # Writers that wait for the store shouldn't hold up every reader.
        threads=16,
        # Watchers keep their connections, so idle ones must soon make room for others.
        connection_limit=900,
        channel_timeout=10,
        cleanup_interval=5,
        asyncore_use_poll=True,
    )
    server.channel_class = _Channel
    return server
