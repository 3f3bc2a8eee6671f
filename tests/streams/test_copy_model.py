"""A copy that is kept by generations, against the table itself.

The stream loses writes in every way that it can, among slow and failing handlers, crashes and
takeovers. ``on_backfilled`` must never remove the row of a live item, and the copy must end exact.
"""

import math
import os

import pytest

import dynapoll
from tests.streams.test_delivery_model import Story
from tests.support.sizes import cases
from tests.support.stream import DAY, HOUR
from tests.support.stream_driver import Driver


class CopyStory(Story):
    def __init__(self, seed):
        # When each item of the table was last made, and the copy's rows with their generations.
        self.born, self.copy, self.generations = {}, {}, []
        self.was_told_early = False
        super().__init__(seed)
        self.server.scan_size = 2

    def new_run(self, **settings):
        policies = [{"on_failure": "park"}, {"retries": "forever"}, {}]
        config = dynapoll.load_config(
            actions="all",
            on_gap="backfill",
            stream_delay=1,
            max_backoff=1,
            workers=self.chance.choice([1, 2, 16]),
            **self.chance.choice(policies),
            **settings,
        )
        driver = Driver(
            config, self.store, self, self.chance, backfill=True, has_on_backfilled=True
        )
        driver.handler, driver.handler_seconds = self.handle, 0.01
        driver.on_backfilled = self.on_backfilled
        return driver

    def on_backfilled(self):
        self.was_told_early |= bool(self.driver.running or self.driver.machine.lot.stored)
        if self.failing & {0, 1}:
            raise ValueError

    def write(self, count=None):
        for _ in range(count or self.chance.randint(1, 6)):
            super().write(1)
            self.born = {key: self.born.get(key, self.time) for key in self.table}

    def work(self, seconds=6, steps=None):
        driver, end = self.driver, self.time + seconds
        driver.run(seconds, steps or self.chance.randint(1, 400))
        for done in driver.saved:
            self.apply(done)
        driver.saved = []
        assert self.time < end + 1
        assert all(getattr(error, "code", "Gap") == "Gap" for error in driver.errors)

    def apply(self, done):
        if isinstance(done, int):
            self.generations.append(done)
            self.copy = {key: row for key, row in self.copy.items() if row[1] >= done}
            older = {key for key, at in self.born.items() if at < done - 60}
            assert older <= self.copy.keys(), "the row of a live item is gone"
        elif done.action == "remove":
            self.copy.pop(done.timestamp, None)
        else:
            self.copy[done.timestamp] = done.data, done.generation

    def be_down(self):
        """For so long that some of the writes meanwhile are gone, and others are about to be."""
        for seconds in (HOUR, 300, 300, DAY - 700):
            self.time += seconds
            self.write()
        self.time += self.chance.choice([0, 300, HOUR])
        self.crash()

    def pause(self):
        self.time += 400

    def replace_the_stream(self):
        self.server.turn_off()
        for key in self.chance.sample(sorted(self.table), 2):
            self.server.remove(self.table.pop(key))
        self.time += 1
        self.server.turn_on()
        self.write()

    def check(self):
        assert not self.was_told_early
        assert {key: item for key, (item, _) in self.copy.items()} == self.table
        assert self.generations == sorted(set(self.generations))
        assert 0 < self.generations[-1] <= math.floor(self.time)


@pytest.mark.parametrize("seed", range(int(os.environ.get("COPY_STORIES", cases(8)))))
def test_the_copy_ends_exact_and_never_loses_a_live_row(seed, monkeypatch):
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 20)
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: 0)
    monkeypatch.setattr("dynapoll.streams.reader.can_open_at_a_time", lambda table: False)
    story = CopyStory(seed)
    turns = [story.write] * 2 + [story.work] * 9 + [story.change_the_handler] * 2
    turns += [story.roll_over, story.retry_parked, story.stop, story.crash, story.be_taken_over]
    turns += [story.be_down, story.pause, story.pause, story.replace_the_stream]
    for _ in range(40):
        story.chance.choice(turns)()
    story.finish()
    story.check()
