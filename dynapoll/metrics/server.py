"""Serves ``/metrics`` for Prometheus, and ``/healthz`` for a liveness probe."""

import logging
import re
import threading
from collections.abc import Mapping
from typing import Self

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from dynapoll._util.text import quoted
from dynapoll.errors import ConfigError
from dynapoll.metrics.families import LabelledCollector
from dynapoll.metrics.watch import Watch
from dynapoll.web.server import Request, Server

logger = logging.getLogger("dynapoll")

_ADDRESS = re.compile(r"(?:(\[[\w:.%-]+\]|[\w.-]+):)?(\d{1,5})", re.ASCII)
# The seconds between the server's checks for being closed, and so the longest that closing takes.
_CLOSE_CHECK = 0.1


class MetricsServer:
    """A running server of ``/metrics`` and ``/healthz``, as ``serve_metrics`` returns it.

    It serves until you call ``close()`` or leave its ``with`` block, even after the run has ended.
    ``port`` is the port in use, which you need if you asked for port 0.
    """

    def __init__(self, watches: Mapping[str | None, Watch], address: str | int) -> None:
        self._http = _Http(*_host_and_port(address), watches)
        self.port = self._http.port
        threading.Thread(
            target=self._http.serve_forever,
            args=[_CLOSE_CHECK],
            name="dynapoll-metrics",
            daemon=True,
        ).start()
        logger.info("Serving /metrics and /healthz on port %d.", self.port)

    def close(self) -> None:
        """Frees the port and drops every client, without waiting for any. It is safe to repeat."""
        if self._http.is_open:
            self._http.shutdown()
            self._http.server_close()
            self._http.collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _host_and_port(address: str | int) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(str(address))
    if match is None or int(match[2]) > 65535:
        raise ConfigError(
            "The address for metrics must be a port or HOST:PORT, such as 9464, 0.0.0.0:9464 or "
            f"[::1]:9464, not {quoted(address)}."
        )
    return match[1] or "127.0.0.1", int(match[2])


class _Http(Server):
    serves, chosen_by = "metrics", "address"
    # Silent clients can neither use up the process's threads and files, nor keep a probe out.
    most_clients = 32

    def __init__(self, host: str, port: int, watches: Mapping[str | None, Watch]) -> None:
        super().__init__(host, port, _MetricsRequest)
        self.watches = watches.values()
        self.collector = LabelledCollector(watches)
        self.registry = CollectorRegistry()
        self.registry.register(self.collector)


class _MetricsRequest(Request):
    server: _Http
    # The seconds for which a client may be silent.
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            self.answer(200, encode(self.server.registry), content_type)
        elif path != "/healthz":
            self.answer(404, b"Ask for /metrics or /healthz.\n")
        elif reason := next(filter(None, map(Watch.reason_to_restart, self.server.watches)), None):
            self.answer(503, f"{reason}\n".encode())
        else:
            self.answer(200, b"OK\n")

    do_HEAD = do_GET
