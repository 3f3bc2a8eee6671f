"""Two ways to reach a ``Simulator``: through a boto3 session's hook, and on loopback."""

import contextlib
import functools
import socket
import threading
import time

import botocore.session

from tests.support import http, in_memory

# Guards every simulator. Hold it to change one while a poller may be reading.
lock = threading.RLock()


def hook(simulator):
    """Have dynapoll's requests answered by this simulator, with no socket. Returns it."""
    in_memory.answer_everything(functools.partial(_answer, simulator))
    return simulator


def _answer(simulator, operation, body):
    with lock:
        return simulator.answer(operation, body)


@functools.cache
def botocore_has_at_timestamp():
    """Older ones refuse to send that type of iterator."""
    model = botocore.session.get_session().get_service_model("dynamodbstreams")
    return "AT_TIMESTAMP" in model.shape_for("ShardIteratorType").enum


class _KeptAlive(http.Exchange):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    send_response = http.Exchange.send_response_only  # The other adds this machine's Date.

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


@contextlib.contextmanager
def on_loopback(simulator, before_reply=lambda: None):
    """Serve it with keep-alive, and give the URL. ``in_memory.session()`` reaches it directly."""

    def answer(exchange):
        server.requests.clear()
        connections.add(exchange.connection)
        status, headers, body = _answer(simulator, exchange.operation, exchange.body)
        if simulator.latency:
            time.sleep(simulator.latency)
        before_reply()
        exchange.reply(status, body, headers)

    connections = set()
    with http.serving(answer) as server:
        server.RequestHandlerClass = _KeptAlive
        in_memory.answers[server.url] = functools.partial(_answer, simulator)
        try:
            yield server.url
        finally:
            in_memory.answers.pop(server.url, None)
            # A connection that a client keeps open would keep its thread here alive.
            for connection in connections.copy():
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
