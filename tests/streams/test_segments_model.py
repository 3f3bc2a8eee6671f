"""Backfills of 1 to 16 segments, through writes, rollovers, gaps, throttles, stops and crashes.

The copy must end exact, and each backfill must give an item that nobody wrote to exactly once.
"""

import collections
import os

import pytest

from tests.streams.test_copy_model import CopyStory
from tests.streams.test_delivery_model import ITEMS
from tests.support.sizes import IS_FULL

QUIET = range(ITEMS, ITEMS + 30)
THROTTLE = "ProvisionedThroughputExceededException"


class SegmentsStory(CopyStory):
    def __init__(self, seed):
        self.segments = seed % 16 + 1
        self.deliveries, self.quiet = collections.Counter(), {}
        super().__init__(seed)

    def new_run(self):
        if not self.quiet:
            self.server.skew_of_segments = self.chance.choice([1, 4])
            self.server.size_factor = self.chance.choice([1, 2000])  # The second is paced.
            self.server.skew = -600
            for key in QUIET:
                self.quiet[key] = {"workflow_id": f"wf-{key % 20}", "timestamp": key}
                self.server.put(self.quiet[key])
            self.server.skew = 0
            for shard in self.server.open_shards:  # They are older than the stream.
                shard.records = [r for r in shard.records if r.time > self.time - 300]
        # A later run may have another rate, and must keep to the segments that were begun.
        is_changed = self.server.scans and self.chance.random() < 0.3
        segments = self.chance.randint(1, 16) if is_changed else self.segments
        return super().new_run(scan_rate=375 * segments)

    def throttle(self):
        self.server.failures["Scan"] = [THROTTLE] * self.chance.randint(1, 3)

    def apply(self, done):
        if isinstance(done, int):
            assert [self.deliveries[done, key] for key in QUIET] == [1] * len(QUIET)
        elif done.timestamp in QUIET:
            self.deliveries[done.generation, done.timestamp] += 1
        super().apply(done)

    def check(self):
        self.table |= self.quiet
        super().check()
        assert set(self.deliveries.values()) == {1}


STORIES = int(os.environ.get("SEGMENT_STORIES", 16 * IS_FULL))


@pytest.mark.parametrize("seed", range(STORIES) or [0, 4, 15])
def test_the_copy_ends_exact_and_an_unwritten_item_comes_once(seed, monkeypatch):
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 20)
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: 0)
    monkeypatch.setattr("dynapoll.streams.reader.can_open_at_a_time", lambda table: False)
    story = SegmentsStory(seed)
    story.server.scan_size = story.chance.choice([2, 5])
    while not story.server.scans:
        story.work(steps=20)
    assert story.server.scans[0][2] == story.segments
    turns = [story.write, story.throttle, story.stop, story.crash] * 2 + [story.work] * 14
    turns += [story.change_the_handler, story.roll_over, story.retry_parked, story.be_taken_over]
    turns += [story.be_down, story.pause, story.replace_the_stream]
    for _ in range(40):
        story.chance.choice(turns)()
    story.finish()
    story.check()
