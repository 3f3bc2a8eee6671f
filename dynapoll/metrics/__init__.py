"""Exposes a running poller, loop or Django command to Prometheus, and to a liveness probe.

Both functions need the ``metrics`` extra, but importing this module doesn't.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dynapoll.config.extras import require
from dynapoll.metrics.watch import Watch, Watchable

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

    from dynapoll.metrics.server import MetricsServer


def serve_metrics(poller: Watchable, address: str | int) -> "MetricsServer":
    """Serves ``/metrics`` and ``/healthz`` on a background thread, and returns the server.

    ``poller`` is a poller, a loop such as ``follow_table`` returns, or a Django command's
    ``self.dynapoll``. ``address`` is ``"HOST:PORT"``, with an IPv6 host in brackets. A port alone
    means loopback, and port 0 means any free port. There is no password, so whoever can reach the
    port may read the metrics.

    Close the server, or use it in a ``with`` block. Raises ``ConfigError`` if the address is
    malformed or the port is taken.
    """
    return serve_watches({None: Watch.of(poller)}, address)


def serve_watches(watches: Mapping[str | None, Watch], address: str | int) -> "MetricsServer":
    """Serves several runs' metrics. Each key but ``None`` becomes the label ``table``."""
    require("metrics", "Serving metrics")
    from dynapoll.metrics.server import MetricsServer

    return MetricsServer(watches, address)


def collector(poller: Watchable) -> "Collector":
    """Returns a collector of metrics, for you to register with a ``prometheus_client`` registry.

    ``poller`` is a poller, a loop, or a Django command's ``self.dynapoll``. No server is started.
    """
    require("metrics", "Collecting metrics")
    from dynapoll.metrics.families import RunCollector

    return RunCollector(Watch.of(poller))
