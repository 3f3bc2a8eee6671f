"""The connection limit, and a server in a process that may open few files."""

import errno
import select
import signal
import socket
import subprocess
import sys

import pytest

from dynapoll.changes.waitress_adapter import loop
from dynapoll.changes.waitress_adapter.capacity import Capacity, find_capacity
from dynapoll.errors import ConfigError
from tests.changes.server.conftest import PATIENCE, Client, until

resource = pytest.importorskip("resource")

SERVE = """
import resource, tempfile, threading
from dynapoll.changes.waitress_adapter.capacity import find_capacity
from dynapoll.changes.waitress_adapter.loop import Server, listen
from dynapoll.cli.foreground import serve_until_signalled

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 256))
stopping = threading.Event()

def app(environ, start_response):
    if environ["PATH_INFO"] == "/hold":
        with environ["dynapoll.parked"]():
            print("held", flush=True)
            stopping.wait()
    with tempfile.TemporaryFile():
        start_response("200 OK", [])
    return [b"hello"]

capacity = find_capacity()
server = Server(app, listen("127.0.0.1", 0), capacity, on_stop=stopping.set)
print(server.effective_port, capacity.parked, flush=True)
raise SystemExit(serve_until_signalled(server.run))
"""


@pytest.fixture
def limit_files(monkeypatch):
    def limit_files(*initial):
        limits = list(initial)
        monkeypatch.setattr(resource, "getrlimit", lambda _: tuple(limits))
        monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.__setitem__(0, new[0]))
        return limits

    return limit_files


@pytest.mark.parametrize(
    ("soft", "hard", "raised", "capacity"),
    [
        (256, 256, 256, Capacity(72, 24)),
        (256, 1024, 1024, Capacity(360, 120)),
        (256, resource.RLIM_INFINITY, 2264, Capacity(900, 200)),
        (9999, 99999, 9999, Capacity(900, 200)),
        (resource.RLIM_INFINITY,) * 3 + (Capacity(900, 200),),
    ],
)
def test_capacity_fits_the_files_that_can_be_had(limit_files, soft, hard, raised, capacity):
    limits = limit_files(soft, hard)
    assert find_capacity(200) == capacity
    assert limits == [raised, hard]


def test_a_limit_that_cannot_be_raised_is_kept(limit_files, monkeypatch):
    def refuse(*_):
        raise ValueError

    limit_files(256, 9999)
    monkeypatch.setattr(resource, "setrlimit", refuse)
    assert find_capacity(200) == Capacity(72, 24)


def test_too_few_files_are_refused_with_the_remedy(limit_files):
    limit_files(64, 64)
    with pytest.raises(ConfigError, match="ulimit -n 2264"):
        find_capacity(200)


def test_parked_connections_count_towards_the_limit(shorten, make_site, app, caplog):
    site = make_site(connections=2)
    parked = [site.connect().ask("/hold") for _ in range(2)]
    until(lambda: len(app.held) == 2)
    waiting = site.connect().ask("/hello")
    assert not select.select([waiting.socket], [], [], 0.1)[0]
    app.let_go()
    parked[0].close()
    assert waiting.body() == b"hello"
    assert caplog.messages == ["All 2 connections are in use, so new clients have to wait."]


def test_running_out_of_files_is_tried_again_only_at_the_next_check(make_site, monkeypatch, caplog):
    monkeypatch.setattr(loop, "CHECK_SECONDS", 0.5)
    site, tries = make_site(), []
    served = site.connect()
    served.ask("/hello").body()

    def accept(_):
        tries.append(1)
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", accept)
        waiting = site.connect().ask("/hello")
        for _ in range(20):  # Each takes a turn of the loop.
            assert served.ask("/hello").body() == b"hello"
    assert waiting.body() == b"hello"
    assert 0 < len(tries) < 10
    assert len(caplog.messages) == 1


def test_300_clients_share_256_files_and_sigterm_answers_the_held(stack):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    child = stack.enter_context(subprocess.Popen([sys.executable, "-c", SERVE], **pipes))
    stack.callback(child.kill)
    port, waiters = map(int, child.stdout.readline().split())
    assert waiters == 24
    find_capacity(0)  # This process needs the files for its clients.
    clients = [Client(port) for _ in range(300)]
    for client in clients:
        stack.callback(client.close)
    for client in clients[:waiters]:
        client.ask("/hold")
        assert child.stdout.readline() == "held\n"
    for client in clients[waiters:]:
        assert client.ask("/").body() == b"hello"
        client.close()
    child.send_signal(signal.SIGTERM)
    assert {client.body() for client in clients[:waiters]} == {b"hello"}
    assert child.wait(PATIENCE) == 0
    assert child.stderr.read() == "All 72 connections are in use, so new clients have to wait.\n"
