"""Several subscriptions, of lists and of single events, against a plain list of writes.

Each fails on items of its own, among workers, stops, rollovers and backfills. Whatever a handler
returns from has taken effect, even if a crash follows.
"""

import collections
import itertools

import pytest

import dynapoll
from tests.streams.test_delivery_model import ITEMS, Story
from tests.support.sizes import cases
from tests.support.stream_driver import Driver

NAMES = "index", "warehouse", "mailer", "audit", "nameless"


class OddKeys:
    """A filter, as ``event_types`` makes."""

    def matches(self, event):
        return event.timestamp % 2


class BatchStory(Story):
    def __init__(self, seed):
        self.got = {name: [] for name in NAMES}
        self.has_crashed, self.faults, self.in_calls = False, [], collections.defaultdict(list)
        super().__init__(seed)

    def new_run(self):
        chance = self.chance
        policies = [{"on_failure": "park"}, {"on_failure": "park", "retries": 1}, {}]
        config = dynapoll.load_config(
            stream_delay=1,
            max_backoff=1,
            workers=chance.choice([1, 1, 3]),
            **chance.choice(policies),
        )
        driver = Driver(config, self.store, self, chance, backfill=self.backfill)
        driver.subscription.dispose()
        driver.handler_seconds = 0.01
        self.in_calls.clear()
        for name in NAMES:
            limits = chance.choice([1, 3, 500]), chance.choice([0, 0, 1.5, 1000])
            limits = limits if name in NAMES[:2] else None
            wanted = OddKeys() if name in {"warehouse", "audit"} else None
            handler = self.handler_for(name, limits)
            driver.subscribe(handler, None if name == "nameless" else name, limits, wanted)
        return driver

    def handler_for(self, name, limits):
        def handle(given):
            events, calls = given if limits else [given], self.in_calls[name]
            keys = {event.workflow_id for event in events}
            if not any(call is given for call, _ in calls):
                if any(keys & others for _, others in calls):
                    self.faults.append("two running calls share a partition key")
                calls.append((given, keys))
            if limits and not 1 <= len(events) <= limits[0]:
                self.faults.append(f"a list has {len(events)} events")
            items = {event.timestamp for event in events}
            if items & self.slow and self.chance.random() < 0.7:
                return False
            calls[:] = [call for call in calls if call[0] is not given]
            if items & self.failing_for[name] and self.failing:
                raise ValueError
            self.got[name] += events
            return True

        return handle

    def change_the_handler(self):
        super().change_the_handler()
        self.failing_for = {
            name: set(self.chance.sample(range(ITEMS), self.chance.choice([0, 0, 1, 2])))
            for name in NAMES
        }

    def work(self, seconds=2, steps=None):
        self.driver.run(seconds, steps or self.chance.randint(1, 150))
        assert all(isinstance(error.cause, ValueError) for error in self.driver.errors)
        assert self.faults == []

    def wait_for_a_retry(self):
        self.work(70, 3000)

    def stop(self):
        self.driver.machine.stop()
        self.work(600, 20_000)
        assert (self.driver.closed, self.driver.running) == (True, [])
        self.driver = self.new_run()

    def crash(self):
        self.has_crashed = True
        self.driver = self.new_run()

    def check(self):
        for name, events in self.got.items():
            may_repeat = self.has_crashed or name == "nameless"
            self.check_one(events, may_repeat, is_choosy=name in {"warehouse", "audit"})

    def check_one(self, events, may_repeat, is_choosy):
        streamed, copy = collections.defaultdict(list), {}
        for event in events:
            if event.action != "backfill":
                streamed[event.timestamp].append(self.numbers[event.record_id])
            copy[event.timestamp] = None if event.action == "remove" else event.data
        for key in range(is_choosy, ITEMS, 1 + is_choosy):
            owed = [
                n for n, item in enumerate(self.written) if item == key and n >= self.first_owed
            ]
            got = streamed.pop(key, [])
            assert (list(dict.fromkeys(got)) if may_repeat else got) == owed
            for earlier, later in itertools.pairwise(got):
                assert owed.index(later) <= owed.index(earlier) + 1, "a repeat skipped a write"
            if owed or self.backfill:
                assert copy.get(key) == self.table.get(key), "its last value is stale"
        assert not streamed
        scanned = [event.timestamp for event in events if event.action == "backfill"]
        assert may_repeat or len(scanned) == len(set(scanned))


@pytest.mark.parametrize("seed", range(cases(60)))
def test_each_subscription_gets_each_write_in_order_and_only_a_crash_repeats(seed, monkeypatch):
    monkeypatch.setattr("dynapoll.run.ledger.MOST_EVENTS", 20)
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: 0)
    monkeypatch.setattr("dynapoll.streams.reader.can_open_at_a_time", lambda table: False)
    story = BatchStory(seed)
    turns = [story.write] * 3 + [story.work] * 6 + [story.change_the_handler, story.stop] * 2
    turns += [story.roll_over, story.retry_parked, story.wait_for_a_retry]
    for _ in range(40):
        story.chance.choice(turns + [story.crash] * (seed % 2))()
    story.finish()
    story.check()
