"""Whole backfills against a table's capacity, on a simulated clock."""

import collections
import logging
import random

import pytest

import dynapoll
from dynapoll import StopReason
from dynapoll.streams import backfill
from tests.metrics.scraping import scrape
from tests.streams.conftest import read
from tests.support.memory import MemoryStore
from tests.support.stream import DAY, HOUR, Simulator
from tests.support.stream_driver import Driver
from tests.support.stream_hosts import hook

THROTTLE = "ProvisionedThroughputExceededException"


class World:
    def __init__(self, monkeypatch):
        self.time, self._monkeypatch, self.store = 1_800_000_000.5, monkeypatch, MemoryStore()
        self.server = hook(Simulator(lambda: self.time, view=None))
        monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: 0)

    def fill(self, count, units=None):
        """Stores items that count as ``units`` each, though they take only some 64 bytes here."""
        for key in range(count):
            self.server.put({"workflow_id": f"{key:05}", "timestamp": 10_000 + key})
        self.server.turn_on()
        self.time += HOUR
        if units:
            self.server.size_factor = factor = units * 64
            self._monkeypatch.setattr(backfill, "_BUFFER", backfill._BUFFER / factor)

    def start(self, latency=0.02, **settings):
        config = dynapoll.load_config(**{"stream_delay": 2} | settings)
        driver = Driver(config, self.store, self, random.Random(0), backfill=True)
        driver.request_seconds, driver.store.is_checked = latency, False
        return driver

    def finish(self, driver):
        driver.run(0, steps=1)
        driver.machine.finish()
        driver.run(3000, steps=500_000)
        assert driver.machine.ending.reason is StopReason.FINISHED
        return driver.saved

    def rate(self, start, end, segment=None):
        """The units a second between these many seconds after the first Scan."""
        first = self.server.scans[0][0]
        scans = (s for s in self.server.scans if start <= s[0] - first < end)
        return sum(s[3] for s in scans if segment in {None, s[1]}) / (end - start)


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@pytest.mark.parametrize(("units", "item_units"), [(10, 1), (100, 4), (1000, 32), (10_000, 64)])
def test_an_application_that_uses_40_percent_is_never_throttled(world, units, item_units):
    world.fill((units * 20 + 800) // item_units, item_units)
    table = world.server.provision(units)
    # The usual 300 s of burst would hide a scan that was too fast.
    table.used, table.most_banked = 0.4 * units, 600 + units
    world.server.partitions, world.server.partition_rate = units // 3000 + 1, 3000
    (driver := world.start()).run(35, steps=500_000)
    share = world.rate(2, 32) / (units / 2)
    print(f"At {units} units, the scan got {share:.3f} of its allowance.")
    assert (table.overdrafts, world.server.throttled, driver.errors) == (0, 0, [])
    assert 0.9 <= share <= 1.05


def test_an_on_demand_tables_maximum_sets_the_rate(world):
    world.fill(300, 8)
    world.server.provision(200, on_demand=True)
    world.start().run(15)
    assert world.rate(2, 12) == pytest.approx(100, rel=0.1)


def test_the_segments_take_turns_so_that_no_partition_takes_the_load(world):
    world.fill(400, 64)
    world.start().run(3)
    assert sorted(scan[1] for scan in world.server.scans[:32]) == sorted([*range(16)] * 2)


def test_no_segment_takes_over_1500_units_a_second(world):
    world.fill(400, 64)
    world.server.skew_of_segments, world.server.partition_rate = 1000, 3000
    driver = world.start(latency=0.001, scan_rate=1e6)
    driver.run(9)
    assert world.rate(1, 7, segment=0) == pytest.approx(1500, rel=0.05)
    assert (world.server.throttled, driver.machine.stats.backfill.held_back_by) == (0, None)


def test_a_rate_beyond_the_tables_capacity_is_slowed_quietly(world):
    world.fill(300, 8)
    world.server.provision(100).most_banked = 100
    events = world.finish(driver := world.start(scan_rate=750))
    assert (len(events), driver.errors) == (300, [])
    assert 0 < world.server.throttled < 15


def test_long_throttling_is_reported_and_outlasted(world):
    world.fill(5)
    world.server.failures["Scan"] = [THROTTLE] * 9
    events = world.finish(driver := world.start(scan_rate=100))
    assert (len(events), [error.code for error in driver.errors]) == (5, [THROTTLE] * 2)


def test_a_handler_that_is_stuck_stops_the_scan(world):
    world.fill(1500, 64)
    driver = world.start(workers=2)
    driver.handler = lambda event: False
    driver.run(30)
    # The buffer, and a page in delivery and another on its way for each segment.
    assert sum(scan[3] for scan in world.server.scans) * 4096 <= (56 + 2 * 16) * 2**20


def test_the_progress_is_in_the_stats_and_the_log_and_survives_a_restart(world, caplog):
    caplog.set_level(logging.INFO, "dynapoll")
    world.fill(1000, 4)
    (driver := world.start(scan_rate=50)).run(33)
    progress = driver.machine.stats.backfill
    assert (progress.share, progress.held_back_by) == (progress.items / 1000, "scan_rate")
    assert progress.seconds_left == pytest.approx((1 - progress.share) * 80, rel=0.25)
    assert driver.machine.stats.scan_units == sum(scan[3] for scan in world.server.scans)
    assert " left, held back by scan_rate, " in caplog.messages[-1]
    (driver := world.start()).run(0.5)
    assert driver.machine.stats.backfill == dynapoll.BackfillProgress(0, progress.share)


def test_a_segment_that_is_done_is_not_scanned_after_a_restart(world):
    world.fill(100)
    world.server.skew_of_segments, world.server.scan_size = 4, 2
    driver = world.start()
    while len(driver.saved) < 95:
        driver.run(60, steps=1)
    world.server.scans.clear()
    assert len(driver.saved + world.finish(world.start())) == 100
    assert {scan[1] for scan in world.server.scans} == {0}


def test_after_a_gap_only_so_many_keys_of_the_backlog_are_remembered(world, monkeypatch):
    monkeypatch.setattr("dynapoll.streams.position._MOST_OLD_KEYS", 10)
    world.fill(0)
    world.finish(world.start())
    world.time += 2 * DAY
    for key in range(40):
        world.server.put({"workflow_id": "old", "timestamp": key})
    world.time += HOUR
    driver = world.start(on_gap="backfill")
    driver.run(0.5)
    # A write during the backfill must be remembered, however many keys there are.
    world.server.put({"workflow_id": "new", "timestamp": 0})
    counts = collections.Counter((e.workflow_id, e.action) for e in world.finish(driver))
    assert counts == {("old", "insert"): 40, ("old", "backfill"): 30, ("new", "insert"): 1}


def test_the_metrics_have_the_progress_and_the_units(simulator):
    simulator.skew = -HOUR
    for key in range(4):
        simulator.put({"workflow_id": "wf", "timestamp": key})
    simulator.skew = 0
    with (
        dynapoll.follow_table(backfill=True, scan_rate=10, interval=0.01) as loop,
        dynapoll.serve_metrics(loop, 0) as server,
    ):
        next(loop), next(loop)
        samples = scrape(server.port)
    assert (samples["backfill_ratio"], samples["scan_read_units_total"]) == (0.25, 1)


def test_the_suggested_commands_name_the_table():
    hook(Simulator(view=None)).name = "orders"
    with pytest.raises(dynapoll.SourceError, match="init --stream --table orders --") as caught:
        read(table_name="orders")
    assert "create_table(table_name='orders', stream=True)" in str(caught.value)
    with pytest.raises(dynapoll.SourceError, match="dynapoll init --table absent --region eu-w"):
        list(dynapoll.list_workflows(table_name="absent", region="eu-west-1"))
