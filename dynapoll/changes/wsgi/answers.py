"""Represents the feed's responses and errors in a form that WSGI and Django can both send."""

import json
import tempfile
from collections.abc import Iterable
from typing import IO

import attrs

Headers = list[tuple[str, str]]

_CODES = {
    400: "bad_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    410: "gone",
    413: "too_large",
    429: "rate_limited",
    503: "unavailable",
}
_MAX_BYTES_IN_MEMORY = 1_000_000
# How much of a file to read at a time while sending it.
BLOCK_BYTES = 65536


@attrs.define
class Answer:
    """An HTTP response: its status, its headers, and a body of ``size`` bytes."""

    status: int
    headers: Headers
    # A file is positioned at its start, and whoever sends the answer must close it.
    body: bytes | IO[bytes] = b""
    size: int = attrs.field()

    @size.default
    def _size_of_bytes(self) -> int:
        return len(self.body) if isinstance(self.body, bytes) else 0

    @classmethod
    def of_any_size(cls, headers: Headers, parts: Iterable[str]) -> "Answer":
        """Returns a 200 whose body is ``parts`` joined, in a temporary file if it is over 1 MB.

        The whole body is made before the first byte is sent. So a failure of the log's store can
        still be answered with 503, and a slow client doesn't keep the store busy.
        """
        file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        try:
            for part in parts:
                file.write(part.encode())
            size = file.tell()
            file.seek(0)
        except BaseException:
            file.close()
            raise
        if size > _MAX_BYTES_IN_MEMORY:
            return cls(200, headers, file, size)
        with file:
            return cls(200, headers, file.read())


class RequestRefused(Exception):
    """Raised while handling a request, to send the error response in ``answer`` instead."""

    def __init__(self, status: int, message: str, *headers: tuple[str, str]) -> None:
        self.answer = Answer(status, list(headers), error_body(status, message))


def error_body(status: int, message: str) -> bytes:
    error = {"code": _CODES.get(status, "error"), "message": message}
    return json.dumps({"error": error}).encode() + b"\n"
