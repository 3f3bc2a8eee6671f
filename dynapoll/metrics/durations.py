"""Keeps the Prometheus histogram of how long the user's handlers take.

``prometheus_client.Histogram`` isn't used, because it keeps its values in files when
``PROMETHEUS_MULTIPROC_DIR`` is set, and a consumer often inherits that variable from a web server.
"""

from bisect import bisect_left
from itertools import accumulate
from math import inf

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from dynapoll._util.fork import ForkSafeLock

# The buckets' upper bounds, in seconds. They run from a handler that only computes up to the
# default of ``stuck_after``.
_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, inf)


class Durations:
    """Counts the handlers' calls by how long they took. Any thread may use it."""

    def __init__(self) -> None:
        # Guards the counts and their sum.
        self._lock = ForkSafeLock()
        self._counts = [0] * len(_BOUNDS)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        with self._lock:
            self._counts[bisect_left(_BOUNDS, seconds)] += 1
            self._sum += seconds

    def metric(self) -> Metric:
        with self._lock:
            counts, total = list(accumulate(self._counts)), self._sum
        return HistogramMetricFamily(
            "dynapoll_handler_duration_seconds",
            "How long each call of the handlers took, whether or not it raised.",
            buckets=list(zip(map(floatToGoString, _BOUNDS), counts, strict=True)),
            sum_value=total,
        )
