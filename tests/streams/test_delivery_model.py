"""The ledger against a plain list of writes, with events finishing in any order.

Handlers are slow and fail, among stops, crashes, takeovers, rollovers and backfills. A crash or a
takeover takes back what was handled since the last save. What is left must then have every write
once, and each item's writes in order.
"""

import collections
import os
import random

import pytest

import dynapoll
from dynapoll import StopReason
from dynapoll.checkpoints import journal
from dynapoll.checkpoints.checkpoint import Standing
from tests.support.memory import MemoryStore
from tests.support.sizes import cases
from tests.support.stream import Simulator
from tests.support.stream_driver import Driver
from tests.support.stream_hosts import hook

ITEMS = 15


class Story:
    def __init__(self, seed):
        self.time, self.chance = 1_800_000_000.5, (chance := random.Random(seed))
        self.server = hook(Simulator(lambda: self.time, shards=chance.choice([1, 2])))
        self.server.page_size, self.server.scan_size = (
            chance.choice([3, 1000]),
            chance.choice([2, 9]),
        )
        self.store, self.backfill = MemoryStore(), chance.random() < 0.5
        self.table, self.numbers, self.events = {}, {}, []
        self.writes, self.written = 0, []
        self.change_the_handler()
        self.write(30)
        self.time += 60
        self.first_owed, self.server.lag = self.writes, 1
        self.driver = self.new_run()
        self.driver.run(0.1)  # This fixes where the checkpoint starts.

    def new_run(self):
        settings = self.chance.choice(
            [
                {"on_failure": "park"},
                {"on_failure": "park", "retries": 1},
                {"retries": "forever"},
                {},
            ]
        )
        workers = self.chance.choice([1, 2, 4, 16])
        config = dynapoll.load_config(
            actions="all", stream_delay=1, max_backoff=1, workers=workers, **settings
        )
        driver = Driver(config, self.store, self, self.chance, backfill=self.backfill)
        driver.handler, driver.handler_seconds = self.handle, 0.01
        return driver

    def handle(self, event):
        if event.timestamp in self.slow and self.chance.random() < 0.9:
            return False
        if event.timestamp in self.failing:
            raise ValueError
        return True

    def write(self, count=None):
        for _ in range(count or self.chance.randint(1, 12)):
            key = self.chance.randrange(ITEMS)
            item = {"workflow_id": f"wf-{key % 5}", "timestamp": key, "number": self.writes}
            if key in self.table and self.chance.random() < 0.2:
                sequence = self.server.remove(self.table.pop(key))
            else:
                sequence, self.table[key] = self.server.put(item), item
            self.numbers[f"{sequence:032x}"] = self.writes
            self.writes += 1
            self.written.append(key)

    def roll_over(self):
        shard = self.chance.choice(self.server.open_shards)
        if shard.records:
            self.server.roll_over(shard, children=1 + (len(self.server.open_shards) < 3))

    def change_the_handler(self):
        self.failing, self.slow = (set(self.chance.sample(range(ITEMS), n)) for n in (2, 4))

    def retry_parked(self):
        self.driver.machine.retry_parked()

    def work(self, seconds=2, steps=None):
        driver, end = self.driver, self.time + seconds
        for _ in range(steps or self.chance.randint(1, 150)):
            driver.run(end - self.time, steps=1)
            keys = [event.workflow_id for event in driver.running]
            assert len(set(keys)) == len(keys) <= driver.machine.sink.width
            if driver.closed or self.time >= end:
                break
        self.events += driver.saved
        driver.saved = []
        assert all(isinstance(error, dynapoll.ReceiverError) for error in driver.errors)

    def stop(self):
        self.driver.machine.stop(StopReason.STOPPED)
        self.work(600, 20_000)
        assert (self.driver.closed, self.driver.running) == (True, [])
        self.crash()

    def crash(self):
        self.driver = self.new_run()

    def be_taken_over(self):
        """Another process has the checkpoint for a while. Then this one gets it back."""
        if (first := self.driver).machine.ending or not first.machine.stats.events:
            return
        first.checkpoint.keeper.lose()
        self.driver = self.new_run()
        self.work()
        self.driver = first
        first.checkpoint.keeper.gain()
        self.work(600, steps=1)
        while first.checkpoint.standing is not Standing.CURRENT and not first.machine.ending:
            self.work(600, steps=1)
        if first.checkpoint.standing is not Standing.CURRENT:
            self.crash()

    def finish(self):
        self.stop()
        self.failing = set()
        self.driver.run(0, steps=1)
        self.driver.machine.finish()
        self.work(3000, 200_000)
        assert self.driver.machine.ending.reason is StopReason.FINISHED
        state = journal.parse(self.store.load()).state
        assert (state.get("parked"), state["ahead"]) == (None, {})

    def check(self):
        streamed, copy = collections.defaultdict(list), {}
        scanned = [event.timestamp for event in self.events if event.action == "backfill"]
        assert len(scanned) == len(set(scanned))
        for event in self.events:
            writes = streamed[key := event.timestamp]
            if event.action == "backfill":
                assert event.data["number"] >= max(writes, default=0), "it is older than a write"
            else:
                writes.append(self.numbers[event.record_id])
                assert writes == sorted(set(writes)), "a write is repeated, or out of order"
            copy[key] = None if event.action == "remove" else event.data
        came = sorted(number for writes in streamed.values() for number in writes)
        assert came == list(range(self.first_owed, self.writes))
        if self.backfill:
            assert {key: item for key, item in copy.items() if item} == self.table


@pytest.mark.parametrize("seed", range(int(os.environ.get("DELIVERY_STORIES", cases(25)))))
def test_each_write_is_handled_once_and_each_item_in_order(seed, monkeypatch):
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 20)
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: 0)
    monkeypatch.setattr("dynapoll.streams.reader.can_open_at_a_time", lambda table: False)
    story = Story(seed)
    turns = [story.write] * 3 + [story.work] * 6 + [story.change_the_handler] * 2
    turns += [story.roll_over, story.retry_parked, story.stop, story.crash, story.be_taken_over]
    for _ in range(40):
        story.chance.choice(turns)()
    story.finish()
    story.check()
