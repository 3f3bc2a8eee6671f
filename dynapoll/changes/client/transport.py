"""Sends a GET to a feed, and turns each kind of failure into a ``SourceError``.

Nothing is retried here, because the run does that. The API key is never sent to another host,
and is removed from any of the server's text that goes into an error.

urllib3 is imported only when it is used, because it imports ssl, which gevent must patch first.
"""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

import attrs

from dynapoll._util import deadline
from dynapoll._util.monotonic import real_monotonic
from dynapoll._util.text import printable
from dynapoll.changes.model import DEFAULT_PATH, HELD_HEADER, RATE_HEADER
from dynapoll.config import values
from dynapoll.errors import ConfigError, SourceError

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

UNREACHABLE = "Unreachable"
_CONNECT_TIMEOUT, _READ_TIMEOUT = 5, 30
_MAX_RETRY_AFTER = 3600.0
_HEADER_VALUE = re.compile(r"[\x20-\x7e]{1,1024}")
_ADVICE = {
    401: "Check the API key.",
    403: "Ask for a key with more rights.",
    404: "Check the URL.",
}


@attrs.frozen
class HttpReply:
    """A 200 or a 304. ``body`` is the parsed JSON, or ``None`` for a 304. ``tag`` is the ETag."""

    body: Any
    tag: str | None
    # For a long poll: whether the server held the request, and the key's quota for a minute.
    was_held: bool = False
    rate: int | None = None


def feed_url(url: str, path: str | None) -> str:
    """Returns ``url`` with the feed's ``path`` at its end, or raises ``ConfigError``."""
    import urllib3

    try:
        parts = urlsplit(values.url(url))
        urllib3.util.parse_url(parts.geturl())
    except ValueError:
        raise ConfigError(
            "The feed's address must be a URL, such as http://localhost:3001."
        ) from None
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError(
            "The feed's URL can't have a password, a query or a fragment. "
            "Give the key, filters and since on their own."
        )
    path = ("/" + (DEFAULT_PATH if path is None else path).strip("/")).rstrip("/")
    prefix = parts.path.rstrip("/").removesuffix(path)
    return f"{parts.scheme}://{parts.netloc.lower()}{prefix}{path}"


class Transport:
    """One run's HTTP connection to a feed.

    It shares no socket with an earlier run's hung request, or with the parent of a forked process.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        import urllib3

        self.url = url
        self._key = api_key
        self._target = urlsplit(url).path or "/"
        self._pool = deadline.enforce_on(urllib3.connection_from_url(url, retries=False))

    def get(
        self,
        query: Mapping[str, str | None],
        tag: str | None = None,
        wait: float | None = None,
        cancel: deadline.Cancel | None = None,
    ) -> HttpReply:
        """Sends one GET, which the server may hold for ``wait`` seconds, or until ``cancel``.

        Raises ``SourceError`` unless the reply is a 200 with a JSON object, or a 304 for ``tag``.
        The error's code is the HTTP status, ``Unreachable``, ``BadReply``, or the name of the
        exception that broke the request off.
        """
        import urllib3

        query = {**query, "wait": f"{wait:.3f}".rstrip("0").rstrip(".") if wait else None}
        wait, started = wait or 0, real_monotonic()
        headers = {"Accept": "application/json", "X-API-Key": self._key, "If-None-Match": tag}
        fields = urlencode({name: value for name, value in query.items() if value is not None})
        try:
            with deadline.within(deadline.SECONDS + wait, cancel):
                response = self._pool.urlopen(
                    "GET",
                    self._target + (fields and f"?{fields}"),
                    headers={name: value for name, value in headers.items() if value},
                    timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT, read=_READ_TIMEOUT + wait),
                    redirect=False,  # A redirect could send the key to another host.
                    assert_same_host=False,
                )
        except (urllib3.exceptions.HTTPError, deadline.RequestTimeoutError) as cause:
            failed = urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.SSLError
            if isinstance(cause, failed):
                why = self._redacted(cause.__cause__ or cause)
                message = (
                    f"Can't reach {self.url}: {why}. Check the URL, and that its server is up."
                )
                raise SourceError(message, code=UNREACHABLE) from cause
            message = f"The request to {self.url} broke off: {self._redacted(cause)}."
            raise SourceError(message, code=type(cause).__name__) from cause
        # A proxy may drop the header, so a request that took most of its wait also counts as held.
        was_held = HELD_HEADER in response.headers or real_monotonic() - started > 0.9 * wait
        quota = re.fullmatch("[0-9]{1,9}", response.headers.get(RATE_HEADER, ""))
        rate = int(quota[0]) if quota else None
        if response.status == 304 and tag:
            return HttpReply(None, tag, was_held, rate)
        if response.status != 200:
            raise self._error_for_status(response)
        try:
            body = json.loads(response.data)
        except (ValueError, RecursionError) as cause:
            raise self.bad_reply("it isn't whole JSON") from cause
        if not isinstance(body, dict):
            raise self.bad_reply("it isn't a JSON object")
        new_tag = response.headers.get("ETag", "").strip()
        return HttpReply(
            body, new_tag if _HEADER_VALUE.fullmatch(new_tag) else None, was_held, rate
        )

    def bad_reply(self, why: str) -> SourceError:
        return SourceError(
            f"The reply of {self.url} isn't a changes feed's: {why}. "
            "If it lasts, check the URL, the dialect and any proxy.",
            code="BadReply",
        )

    def _error_for_status(self, response: "BaseHTTPResponse") -> SourceError:
        status, detail = response.status, ""
        if location := response.get_redirect_location():
            detail = f": it redirects to {self._redacted(location)}. Use that URL, if you trust it"
        elif message := _message(response.data):
            detail = f": {self._redacted(message)}"
        # A feed's errors are JSON. A 403 in HTML comes from a proxy, and may be temporary.
        from_proxy = status == 403 and response.data.lstrip().startswith(b"<")
        advice = "If it lasts, check any proxy." if from_proxy else _ADVICE.get(status, "")
        return SourceError(
            f"{self.url} answered {status}{detail}. {advice}".rstrip(),
            code=str(status),
            permanent=status in {401, 403} and not from_proxy,
            retry_after=_retry_after(response.headers.get("Retry-After", "")),
        )

    def _redacted(self, words: object) -> str:
        text = str(words).replace(self._key, "[key]") if self._key else str(words)
        return printable(text, 300).rstrip(".")


def check_key(api_key: object) -> str | None:
    if api_key is None:
        return None
    if not isinstance(api_key, str) or not _HEADER_VALUE.fullmatch(api_key.strip()):
        raise ConfigError("The API key must be one line of ASCII text that isn't blank.")
    return api_key.strip()


def _message(body: bytes) -> object:
    try:
        document = json.loads(body)
        return document.get("error", document).get("message")
    except (ValueError, RecursionError, AttributeError):
        return None


def _retry_after(header: str) -> float | None:
    import urllib3

    try:
        seconds = urllib3.Retry().parse_retry_after(header)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return None
    return float(min(seconds, _MAX_RETRY_AFTER)) or None
