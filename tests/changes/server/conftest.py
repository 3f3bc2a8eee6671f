import contextlib
import http.client
import socket
import tempfile
import threading
import time

import pytest

from dynapoll.changes.waitress_adapter import connection, loop
from dynapoll.changes.waitress_adapter.capacity import Capacity

PATIENCE = 10
# More than the system's buffers take from the server on a client's behalf.
LARGE = 32_000_000


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class App:
    """Each path is one way of answering."""

    def __init__(self):
        self.release = threading.Event()
        self.held = []
        self.files = []

    def __call__(self, environ, start_response):
        return getattr(self, environ["PATH_INFO"].strip("/"))(environ, start_response)

    def hello(self, environ, start_response):
        start_response("200 OK", [("Content-Length", "5")])
        return [b"hello"]

    def unsized(self, environ, start_response):
        start_response("200 OK", [])
        return []

    def written(self, environ, start_response):
        start_response("200 OK", [])(b"hello")
        return []

    def unchanged(self, environ, start_response):
        start_response("304 Not Modified", [])
        return []

    def broken(self, environ, start_response):
        raise ValueError("broken")

    def file(self, environ, start_response):
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the server is to close it.
        file.truncate(LARGE)
        self.files.append(file)
        start_response("200 OK", [("Content-Length", str(LARGE))])
        return environ["wsgi.file_wrapper"](file)

    def stuck(self, environ, start_response):
        self.held.append(environ)
        self.release.wait(3 * PATIENCE)
        return self.hello(environ, start_response)

    def hold(self, environ, start_response):
        with environ["dynapoll.parked"]() as hung_up:
            self.held.append(hung_up)
            self.release.wait(3 * PATIENCE)
        return getattr(self, environ["QUERY_STRING"] or "hello")(environ, start_response)

    def let_go(self):
        self.release.set()


class Client:
    def __init__(self, port):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(("127.0.0.1", port))

    def close(self):
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def ask(self, *paths, method="GET"):
        return self.send("".join(f"{method} {path} HTTP/1.1\r\n\r\n" for path in paths).encode())

    def response(self):
        response = http.client.HTTPResponse(self.socket)
        response.begin()
        return response

    def body(self):
        return self.response().read()

    def rest(self):
        """Everything up to the server's hanging up."""
        parts = []
        with contextlib.suppress(ConnectionError):
            while part := self.socket.recv(1 << 20):
                parts.append(part)
        return b"".join(parts)


class Site:
    def __init__(self, stack, app, connections=100, **options):
        self._stack = stack
        self.server = loop.Server(
            app,
            socket.create_server(("127.0.0.1", 0)),
            Capacity(connections, parked=connections // 3),
            **{"on_stop": app.let_go} | options,
        )
        running = stack.enter_context(contextlib.ExitStack())
        running.enter_context(self.server.running())
        self.stop = running.close
        stack.callback(app.let_go)

    def connect(self):
        client = Client(int(self.server.effective_port))
        self._stack.callback(client.close)
        return client


@pytest.fixture
def app():
    return App()


@pytest.fixture
def make_site(stack, app):
    return lambda **options: Site(stack, app, **options)


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def shorten(monkeypatch):
    """Set the named times of a connection. The others are out of any test's reach."""
    monkeypatch.setattr(loop, "CHECK_SECONDS", 0.02)
    for name in ("IDLE_SECONDS", "REQUEST_SECONDS", "READ_LAG_SECONDS"):
        monkeypatch.setattr(connection, name, 1000)

    def shorten(**constants):
        for name, value in constants.items():
            monkeypatch.setattr(connection, name, value)

    return shorten
