"""Defines the Prometheus metrics: their names, their help texts and where their values come from.

The values are read from the current run at each scrape, so they add no work to delivery, and the
counters restart with each run. The exception is the histogram of the handlers' durations, which is
added to after each call.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from dynapoll.metrics.durations import Durations
from dynapoll.metrics.watch import Watch
from dynapoll.run.ledger import ENDINGS
from dynapoll.run.stats import Stats


class RunCollector(Collector):
    """A Prometheus collector for one poller, loop or command. Any thread may scrape it.

    It times every call of a handler from when it is made until it is closed.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._durations = Durations()
        watch.time_calls(self._durations.observe)

    def close(self) -> None:
        """Stops timing the handlers' calls. The other metrics can still be collected."""
        self._watch.stop_timing_calls(self._durations.observe)

    def collect(self) -> Iterator[Metric]:
        """Yields every metric. Before a poller's first run, they are 0 or have no sample."""
        run = self._watch.run()
        stats = Stats() if run is None else run.stats
        is_running = run is not None and run.ending is None
        yield _gauge("running", "1 from the run's start until it ends.", is_running)
        yield _gauge("standing_by", "1 while waiting for the checkpoint.", stats.standing_by)
        yield _gauge(
            "behind_seconds",
            "Time since the moment up to which every write has been handled or parked.",
            stats.behind,
        )
        yield _gauge(
            "handling_seconds",
            "How long the oldest running handler has taken, or 0.",
            stats.handling_for or 0,
        )
        # While another process holds the checkpoint, it may have delivered the parked events, so
        # this process's count would be out of date.
        parked = None if stats.standing_by else stats.parked
        yield _gauge("parked_events", "Events that are parked in the checkpoint.", parked)
        yield _gauge("unfinished_events", "Events read and not yet done.", stats.unfinished)
        yield _gauge(
            "backfilled_items", "Items delivered so far by a running backfill.", stats.backfilled
        )
        share = stats.backfill.share if stats.backfill else None
        yield _gauge("backfill_ratio", "About how much of a running backfill is done.", share)
        yield _counter("scan_read_units_total", "Read units used by backfills.", stats.scan_units)
        yield _gauge(
            "last_success_timestamp_seconds",
            "When a read last worked, as Unix time.",
            None if stats.last_success is None else stats.last_success.timestamp(),
        )
        events = CounterMetricFamily(
            "dynapoll_events_total", "Events, by how they ended.", labels=["outcome"]
        )
        for outcome, count in () if run is None else zip(ENDINGS, run.ledger.endings, strict=True):
            events.add_metric([outcome], count)
        yield events
        retries = 0 if run is None else run.ledger.retries
        yield _counter("retries_total", "Failed calls that were to be tried again.", retries)
        yield _counter("errors_total", "Errors that were reported.", stats.errors)
        yield _counter("polls_total", "Reads that worked.", stats.polls)
        yield _counter("late_events_total", "Events that arrived out of order.", stats.late_events)
        yield self._durations.metric()


class LabelledCollector(Collector):
    """Joins the metrics of several runs, each with its key as the label ``table`` if it has one."""

    def __init__(self, watches: Mapping[str | None, Watch]) -> None:
        self._collectors = {table: RunCollector(watch) for table, watch in watches.items()}

    def close(self) -> None:
        for collector in self._collectors.values():
            collector.close()

    def collect(self) -> Iterator[Metric]:
        joined: dict[str, Metric] = {}
        for table, collector in self._collectors.items():
            label = {} if table is None else {"table": table}
            for metric in collector.collect():
                samples = [s._replace(labels=s.labels | label) for s in metric.samples]
                metric.samples = []
                joined.setdefault(metric.name, metric).samples += samples
        return iter(joined.values())


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    """Returns a gauge. ``None`` gives it no sample, because a 0 would read as good news."""
    return GaugeMetricFamily(f"dynapoll_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"dynapoll_{name}", meaning, value)
