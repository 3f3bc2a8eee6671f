"""No server can hold a request past its deadline, however it spaces its bytes."""

import socket
import threading

import pytest
import urllib3

import dynapoll
from dynapoll._util import deadline
from dynapoll.changes import ChangesPoller
from dynapoll.testing import EventRecorder

OK = b"HTTP/1.1 200 OK\r\n"
# What is sent at once, and what is then sent again and again.
SLOW_PARTS = {
    "status line": (b"HTTP/1.1 200 ", b"x"),
    "headers": (OK + b"Server: ", b"x"),
    "body": (OK + b"Content-Length: 99999\r\n\r\n", b" "),
    "chunks": (OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n"),
    "body of no stated length": (OK + b"Connection: close\r\n\r\n", b" "),
    "interim replies": (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    "silence": (b"", b""),
}


@pytest.fixture(autouse=True)
def short_deadline(monkeypatch):
    monkeypatch.setattr(deadline, "SECONDS", 0.3)


def drip(exchange, opening, drop, times=400):
    """True if the client hung up first."""
    exchange.connection.settimeout(0.02)
    try:
        exchange.wfile.write(opening)
        for _ in range(times):
            exchange.wfile.write(drop)
            try:
                return exchange.connection.recv(1) == b""
            except TimeoutError:
                continue
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("part", SLOW_PARTS)
@pytest.mark.parametrize("client", ["dynamodb", "feed"])
def test_a_slow_reply_is_a_passing_error_and_frees_its_socket(
    serve, stack, make_service, clock, client, part
):
    hung_up = threading.Event()
    server = serve(lambda exchange: drip(exchange, *SLOW_PARTS[part]) and hung_up.set())
    if client == "feed":
        recorder = EventRecorder(
            poller := stack.enter_context(ChangesPoller(server.url, clock=clock))
        )
        poller.start_polling()
    else:
        recorder = EventRecorder(service := make_service(endpoint_url=server.url, clock=clock))
        service.start_polling("wf")
    [error] = recorder.wait_for_errors(timeout=20)
    assert (error.code, error.permanent) == ("RequestTimeoutError", False)
    assert hung_up.wait(20)


def test_a_server_that_does_not_read_the_request_cannot_hold_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pool = urllib3.HTTPConnectionPool(*listener.getsockname(), timeout=20, retries=False)
        timeouts = []

        def more_than_the_buffers_hold():
            for _ in range(1000):
                yield b"x" * 100_000
                timeouts.append(connection.sock.gettimeout())

        connection = deadline.enforce_on(pool).ConnectionCls(pool.host, pool.port, timeout=20)
        with pytest.raises(deadline.RequestTimeoutError), deadline.within(0.3):
            connection.request("POST", "/", more_than_the_buffers_hold())
        connection.close()
    assert max(timeouts) <= 0.3


def test_time_spent_getting_credentials_does_not_count(serve):
    server = serve(lambda exchange: exchange.reply(200, {"Items": []}))
    config = dynapoll.load_config(endpoint_url=server.url)

    def type_a_code(**_):
        threading.Event().wait(0.4)

    client = dynapoll.get_dynamodb_resource(config).meta.client
    client.meta.events.register("before-sign", type_a_code)
    assert dynapoll.emit("wf", "note", config=config).event_type == "note"


def test_the_users_own_calls_have_no_deadline(serve):
    def answer(exchange):
        if exchange.operation == "ListTables":
            body = b'{"TableNames": []}'
            drip(exchange, OK + b"Content-Length: %d\r\n\r\n" % (len(body) + 30) + body, b" ", 30)
        else:
            exchange.reply(200, {"Items": []})

    config = dynapoll.load_config(endpoint_url=serve(answer).url)
    dynapoll.emit("wf", "note", config=config)
    assert dynapoll.get_dynamodb_resource(config).meta.client.list_tables()["TableNames"] == []
