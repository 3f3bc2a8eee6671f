"""Serves the viewer of ``dynapoll ui`` over HTTP. It only ever reads the table.

The server listens on loopback. Every path starts with a random token, so that other users of the
machine and other sites in the browser can't read the table through it. After the token come:

- ``workflows``: the list of workflows, as JSON.
- ``events?workflow=ID``: one workflow, as server-sent events.
- The name of a file in ``static/``, or nothing for ``index.html``.

These routes are not a public API.
"""

import contextlib
import json
import secrets
import threading
from importlib import resources
from pathlib import PurePath
from urllib.parse import parse_qsl, quote

import attrs

from dynapoll.config import Config
from dynapoll.errors import InputError, SourceError
from dynapoll.web.directory import Directory
from dynapoll.web.feed import Feed
from dynapoll.web.server import Request, Server
from dynapoll.web.stream import with_heartbeats

# A browser makes six connections to one server, and needs one to spare for pages and the list.
MOST_STREAMS = 5
# A closed page is noticed only when a heartbeat can't be written. This is short, so that going
# from one workflow to the next doesn't use the streams up.
_HEARTBEAT = 0.5
_OUR_NAMES = {"127.0.0.1", "localhost"}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",  # The address has the token in it.
    "X-Content-Type-Options": "nosniff",
}


class Viewer(Server):
    """A ``port`` of 0 picks a free one. ``stream`` keeps the list live from the table's stream."""

    serves, chosen_by = "the viewer", "--port"

    def __init__(self, config: Config, port: int = 0, *, stream: bool = False) -> None:
        super().__init__("127.0.0.1", port, _Request)
        # The page shows every error, and carries on once its cause is mended.
        self.config = attrs.evolve(config, stop_on_permanent_error=False)
        self.token = secrets.token_urlsafe(16)
        self.directory = Directory(self.config, stream=stream)
        self.streams = threading.BoundedSemaphore(MOST_STREAMS)
        static = resources.files("dynapoll.web").joinpath("static")
        self.files = {file.name: file for file in static.iterdir()}

    def url(self, workflow_id: str | None = None) -> str:
        place = "" if workflow_id is None else f"#workflow={quote(workflow_id, safe='')}"
        return f"http://127.0.0.1:{self.port}/{self.token}/{place}"

    def server_close(self) -> None:
        super().server_close()
        self.directory.close()


class _Request(Request):
    """Answers one request, if it has the token and names this machine as its host."""

    server: Viewer
    # The seconds after which a client that has stopped sending or reading is dropped.
    timeout = 30
    always_sent = _HEADERS

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        token, slash, name = path.removeprefix("/").partition("/")
        asked = dict(parse_qsl(query))
        # The host is checked because another site can point a name of its own at 127.0.0.1. The
        # port isn't, because it may be an SSH tunnel's.
        is_ours = self.headers.get("Host", "").partition(":")[0].lower() in _OUR_NAMES
        if not (is_ours and secrets.compare_digest(token.encode(), self.server.token.encode())):
            self._say(403, "Open the address that 'dynapoll ui' printed. It is new at each start.")
        elif not slash:
            self.begin(307, {"Location": f"/{token}/"})
        elif name == "workflows":
            found = self.server.directory.snapshot(asked.get("version"), rescan="rescan" in asked)
            self._say(200, json.dumps(found), "application/json")
        elif name == "events":
            self._stream(asked.get("workflow", ""))
        elif file := self.server.files.get(name or "index.html"):
            self._say(200, file.read_text("utf-8"), _TYPES[PurePath(file.name).suffix])
        else:
            self._say(404, "There is nothing here.")

    def _stream(self, workflow_id: str) -> None:
        try:
            feed = Feed(workflow_id, self.server.directory)
        except InputError as error:
            return self._say(400, str(error))
        except SourceError as error:
            return self._say(400 if error.permanent else 503, str(error))
        # A page that has just been left holds its place for two more heartbeats.
        if not self.server.streams.acquire(timeout=3 * _HEARTBEAT):
            return self._say(
                503, f"The viewer follows {MOST_STREAMS} workflows at a time. Close another tab."
            )
        try:
            self.begin(200, {"Content-Type": "text/event-stream; charset=utf-8"})
            with contextlib.closing(with_heartbeats(feed.texts(), _HEARTBEAT)) as chunks:
                for chunk in chunks:
                    if not self.server.is_open:
                        break
                    if chunk:
                        self.wfile.write(chunk)
        finally:
            self.server.streams.release()

    def _say(self, status: int, text: str, kind: str = "text/plain") -> None:
        self.answer(status, text.encode(), f"{kind}; charset=utf-8")
