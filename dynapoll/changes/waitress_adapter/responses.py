"""Subclasses waitress's parser and responses, to change three things about its HTTP.

The answer to a HEAD never has a body, even if it is an error. A response with no body, such as a
304, leaves the connection open. And the errors that waitress answers itself are JSON, like the
feed's own.
"""

from typing import Any
from wsgiref.types import WSGIEnvironment

from waitress.parser import HTTPRequestParser
from waitress.task import ErrorTask, WSGITask

from dynapoll.changes.wsgi.answers import error_body
from dynapoll.changes.wsgi.app import TOO_LARGE

_MESSAGES = {
    400: "Malformed request. Percent-encode the URL, and keep carriage returns out of headers.",
    413: TOO_LARGE,
}


class ParsedRequest(HTTPRequestParser):
    """A request that knows whether it is a HEAD, even if it can't be parsed."""

    _opening = b""

    def received(self, data: bytes) -> int:
        if len(self._opening) < len(b"HEAD "):
            self._opening = (self._opening + data).lstrip()[: len(b"HEAD ")]
        return super().received(data)

    @property
    def is_head(self) -> bool:
        return self._opening == b"HEAD "


class AppResponse(WSGITask):
    """Runs the app for one request, and sends its response."""

    channel: Any
    request: Any
    response_headers: list[tuple[str, str]]

    def get_environment(self) -> WSGIEnvironment:
        environ = super().get_environment()
        environ["dynapoll.parked"] = self.channel.parked
        return environ

    def write(self, data: bytes) -> None:
        if self.request.is_head:
            super().write(b"")
            self.chunked_response = False  # Or waitress would send the chunk that ends a body.
        else:
            super().write(data)

    def set_close_on_finish(self) -> None:
        # waitress hangs up after any response without a Content-Length, even one with no body.
        asked = self.request.headers.get("CONNECTION", "").lower()
        keep_alive = asked != "close" if self.version == "1.1" else asked == "keep-alive"
        if not keep_alive or (self.has_body and not self.request.is_head):
            super().set_close_on_finish()
        elif self.version == "1.0":
            self.response_headers.append(("Connection", "Keep-Alive"))


class ErrorResponse(ErrorTask):
    """The server's own answer to a request that it can't parse, or for which the app raised."""

    channel: Any
    request: Any

    def execute(self) -> None:
        error = self.request.error
        # ``error.body`` isn't used, because it may quote a header, and so an API key.
        body = error_body(error.code, _MESSAGES.get(error.code, f"{error.reason}."))
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/json")]
        if error.code != 500:  # Nobody can tell where the next request would begin.
            self.set_close_on_finish()
        self.content_length = len(body)
        # For a 500, ``self.request`` is a stand-in that has no method.
        self.write(b"" if self.channel.requests[0].is_head else body)
