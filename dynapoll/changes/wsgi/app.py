"""The feed's WSGI app, which routes each request, checks its API key and handles errors.

The health check needs no key. Every exception becomes a JSON error. An unexpected one is logged and
answered with 503, and its text isn't sent to the caller.
"""

import logging
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIEnvironment

import limits
from werkzeug.exceptions import ClientDisconnected
from werkzeug.wsgi import get_content_length, get_input_stream, wrap_file

from dynapoll._util.text import quoted
from dynapoll.changes.board import Place
from dynapoll.changes.history.head import HeadCache
from dynapoll.changes.history.log import record
from dynapoll.changes.history.stores import GoneError, Store
from dynapoll.changes.model import HEALTH, MAX_CHANGE_BYTES, RATE_HEADER
from dynapoll.changes.wsgi import params
from dynapoll.changes.wsgi.answers import BLOCK_BYTES, Answer, RequestRefused
from dynapoll.changes.wsgi.get_changes import GetRequest
from dynapoll.changes.wsgi.keys import Grant, KeyLookup, KeysFileUnusable, digest
from dynapoll.changes.wsgi.quota import WRITES, Quota
from dynapoll.changes.wsgi.waiters import Waiters
from dynapoll.errors import ConflictError, InputError, SourceError, TooLargeError

logger = logging.getLogger("dynapoll")

TOO_LARGE = "The body is too large: a change may have 64 KB."
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
_REFUSED_INPUT = {ConflictError: 409, TooLargeError: 413}


class ChangesApp:
    """Serves one change log over HTTP. Any number of threads may call it at once.

    A server that is stopping should call ``waiters.close()``, to answer the long polls at once.
    """

    def __init__(
        self, store: Store, keys: KeyLookup, path: str, quota: Quota, max_waiters: int
    ) -> None:
        self._store = store
        self._keys = keys
        self._path = f"/{path.strip('/')}".rstrip("/")
        self._quota = quota
        self._head = HeadCache(store)
        self.waiters = Waiters(store, self._head, max_waiters)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        answer = self.answer(environ)
        start_response(_STATUS_LINES[answer.status], answer.headers)
        if not isinstance(body := answer.body, bytes):
            return wrap_file(environ, body, BLOCK_BYTES)
        return [body] if body else []

    def answer(self, environ: WSGIEnvironment) -> Answer:
        """Returns the whole response to a request, even for an error. Django's view calls this."""
        try:
            answer = self._route(environ)
        except Exception as error:
            answer = self._refusal_for(error).answer
        answer.headers.append(("Cache-Control", "private, no-cache"))
        # The body of a HEAD of the feed is never made, so its length isn't known.
        if answer.size:
            answer.headers += (
                ("Content-Type", "application/json"),
                ("Content-Length", str(answer.size)),
            )
        if environ["REQUEST_METHOD"] == "HEAD":
            answer.body = b""
        return answer

    def _refusal_for(self, error: Exception) -> RequestRefused:
        if isinstance(error, RequestRefused):
            return error
        if isinstance(error, InputError):
            return RequestRefused(_REFUSED_INPUT.get(type(error), 400), str(error))
        if isinstance(error, GoneError):
            return RequestRefused(410, f"{error}. Load the board again, by leaving out since.")
        self._head.forget()
        logger.error("%s", error, exc_info=not isinstance(error, SourceError))
        return RequestRefused(
            503, "The change log can't be used just now. The server's log says why."
        )

    def _route(self, environ: WSGIEnvironment) -> Answer:
        mount = environ.get("SCRIPT_NAME", "").rstrip("/")
        path = f"/{environ.get('PATH_INFO', '').strip('/')}".rstrip("/")
        method = environ["REQUEST_METHOD"]
        if not self._is_feed(mount, path):
            if not self._is_feed(mount, path.removesuffix(HEALTH)):
                rests = (self._path[start:] for start in range(len(self._path), -1, -1))
                feed = mount + next(rest for rest in rests if self._is_feed(mount, rest))
                raise RequestRefused(404, f"There is nothing here. The feed is at {feed or '/'}.")
            if method not in {"GET", "HEAD"}:
                raise RequestRefused(405, "Use GET or HEAD.", ("Allow", "GET, HEAD"))
            if self._head.recent() is None:
                self._head.read()
            return Answer(200, [], b'{"status":"ok"}\n')
        if method not in {"GET", "HEAD", "POST"}:
            raise RequestRefused(405, "Use GET, HEAD or POST.", ("Allow", "GET, HEAD, POST"))
        key = environ.get("HTTP_X_API_KEY", "").strip()
        grant = self._authenticate(key)
        if method == "POST":
            return self._write(environ, key, grant)
        return self._read(environ, key, grant)

    def _is_feed(self, mount: str, path: str) -> bool:
        """Returns whether ``path`` is the feed. Some or all of its path may be in ``mount``."""
        return self._path.endswith(path) and (mount + path).endswith(self._path)

    def _authenticate(self, key: str) -> Grant:
        try:
            grant = self._keys(key) if key else None
            if grant is not None and not isinstance(grant, Grant):
                raise TypeError
        except Exception as error:
            if not isinstance(error, KeysFileUnusable):
                # Only the error's type is logged, because its text and traceback may hold the key.
                kind = type(error).__name__
                logger.error("The keys function must give a Grant or None: %s.", kind)
            raise RequestRefused(503, "Keys can't be checked just now.") from None
        if grant is None:
            problem = "isn't one of this server's keys" if key else "header is missing"
            raise RequestRefused(
                401, f"The X-API-Key {problem}.", ("WWW-Authenticate", "X-API-Key")
            )
        return grant

    def _read(self, environ: WSGIEnvironment, key: str, grant: Grant) -> Answer:
        reads = self._quota.reads
        request = GetRequest(
            self._store, self._head, environ, grant, partial(self._spend, reads, key)
        )
        if not request.asked.wait:
            return request.answer()
        answer = request.answer_or_wait(self.waiters, partial(self._authenticate, key))
        answer.headers.append((RATE_HEADER, str(reads.amount)))
        return answer

    def _write(self, environ: WSGIEnvironment, key: str, grant: Grant) -> Answer:
        def permit(place: Place | None) -> None:
            projects = grant.projects
            if projects is not None and (place is None or place.project not in projects):
                names = ", ".join(map(quoted, sorted(projects)))
                raise RequestRefused(
                    403, f"This key may write only to tasks that it can see, in: {names}."
                )

        if not grant.write:
            raise RequestRefused(403, "This key may read, but not write.")
        self._spend(WRITES, key)
        change = record(self._store, *params.parse_body(_body(environ)), permit)
        return Answer(201, [], change.to_json().encode() + b"\n")

    def _spend(self, limit: limits.RateLimitItem, key: str) -> None:
        if (wait := self._quota.spend(limit, digest(key)[:32])) is not None:
            advice = "" if limit is WRITES else " Send If-None-Match: a 304 is free."
            message = f"This key is over its {limit.amount} a minute. Wait {wait} s.{advice}"
            raise RequestRefused(429, message, ("Retry-After", str(wait)))


def _body(environ: WSGIEnvironment) -> bytes:
    """Reads a POST's body, and raises ``TooLargeError`` as soon as it is known to be over 64 KB."""
    body = b""
    if (size := get_content_length(environ) or 0) <= MAX_CHANGE_BYTES:
        stream = get_input_stream(environ)
        try:
            while len(body) <= MAX_CHANGE_BYTES and (part := stream.read(MAX_CHANGE_BYTES + 1)):
                body += part
        except (ClientDisconnected, OSError):
            raise InputError("The body is shorter than its Content-Length.") from None
    if max(size, len(body)) > MAX_CHANGE_BYTES:
        raise TooLargeError(TOO_LARGE)
    return body
