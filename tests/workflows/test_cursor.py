"""The cursor against a plain model of a partition: no threads, no I/O."""

import json
import math
import random
import uuid

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dynapoll import Config, StopReason
from dynapoll.events import make_event
from dynapoll.run.source import CaughtUp, Drain, End, Page, Wait
from dynapoll.workflows import snapshot
from dynapoll.workflows.cursor import LOOK_BACK, POLL, Cursor
from dynapoll.workflows.queries import Query, QueryReply
from tests.support.sizes import cases

HOUR = 3_600_000
EPOCH = 1_790_000_000.7  # The server's time at the start
ENDINGS = {"workflow_complete": StopReason.COMPLETED, "workflow_error": StopReason.FAILED}
LANES = [LOOK_BACK, POLL]
# What becomes of a query. One that is answered is read at once, and its reply waits for its lane.
FATES = st.sampled_from(["answered"] * 6 + ["failed", "throttled"])


class Simulation:
    def __init__(self, page_size=100, read_ahead=0, **settings):
        # How many events may be unfinished while reading goes on, as they are for a batch.
        self.config, self.read_ahead = Config(**settings), read_ahead
        self.start()
        self.page_size = page_size
        self.items, self.delivered, self.page, self.queries = {}, [], [], []
        self.delivered_at, self.items_read, self.units = {}, 0, 0
        # The keys that a read which may be stale doesn't see yet, and an item's size.
        self.unreplicated, self.item_bytes = set(), 400
        self.now, self.reason = 0.0, None

    def write(self, *keys, kind="note"):
        for key in keys:
            self.items.setdefault(key, kind)

    def start(self, position=None):
        self.cursor = Cursor(self.config, position)
        self.due, self.waiting, self.replies, self.turn = dict.fromkeys(LANES, 0), set(), {}, None
        self.is_draining, self.end = False, None

    def finish(self):
        self.cursor.finish(StopReason.FINISHED, self.now)
        self.due, self.end = dict.fromkeys(LANES, 0), None

    def step(self, fate="answered", rather=LOOK_BACK):
        """Deliver one event, or carry out one step of a lane that is due, or let time pass."""
        is_hurried = self.is_draining or self.end or min(self.due.values()) == math.inf
        if len(self.page) > (0 if is_hurried else self.read_ahead):
            self.deliver()
            return
        self.is_draining, self.reason = False, self.end
        if self.reason:
            return
        if not (due := [lane for lane in LANES if self.due[lane] <= self.now]):
            self.now = min(self.due.values())
            assert self.now < math.inf, "each lane waits for the other"
            return
        lane, self.turn = self.turn or (rather if rather in due else due[0]), None
        if had_reply := lane in self.replies:
            self.cursor.lanes[lane].answer(self.replies.pop(lane))
        step = self.cursor.next_step(lane, self.now)
        self.waiting.discard(lane)
        if had_reply or isinstance(step, Page):
            self.due |= dict.fromkeys(self.waiting, 0)
        match step:
            case Query() if fate == "answered":
                self.replies[lane] = self.answer(step)
            case Query():
                self.cursor.lanes[lane].failed(throttled=fate == "throttled")
                self.due |= dict.fromkeys(self.waiting, 0)
            case Page(events, done, receipts):
                self.page += [
                    (*pair, done) for pair in zip(events, receipts or events, strict=True)
                ]
                self.turn = lane
            case Drain():
                self.turn, self.is_draining = lane, True
            case CaughtUp():
                self.due[lane] = self.now + self.config.interval
            case Wait(until):
                self.due[lane] = math.inf if until is None else until
                self.waiting.add(lane)
            case End(reason):
                self.end, self.reason = reason, None if self.page else reason

    def deliver(self):
        event, receipt, done = self.page.pop(0)
        self.delivered.append(event)
        self.delivered_at[event.timestamp] = self.now
        done(receipt)

    def answer(self, query):
        self.queries.append(query)
        after, through = query.after, query.through
        assert None in {after, through} or after < through, "DynamoDB refuses an empty range"
        keys = sorted(
            key
            for key in self.items.keys() - (self.unreplicated if query.may_be_stale else set())
            if (after is None or after < key) and (through is None or key <= through)
        )
        size = min(self.page_size, query.limit or self.page_size)
        keys = (keys[::-1] if query.descending else keys)[:size]
        self.items_read += len(keys)
        units = max(math.ceil(len(keys) * self.item_bytes / 4096), 1) / (1 + query.may_be_stale)
        self.units += units
        items = [{"timestamp": key, "event_type": self.items[key]} for key in keys]
        events = [make_event(self.config, "wf", item, query.late) for item in items]
        more, date = keys[-1] if len(keys) == size else None, int(EPOCH + self.now)
        return QueryReply(keys, () if query.keys_only else events, more, date, units)

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until and self.reason is None:
            self.step()

    def restart(self):
        stored = json.loads(json.dumps(snapshot.dump(self.cursor.position)))
        self.start(snapshot.load(stored, self.config, "wf"))
        self.page, self.reason = [], None

    @property
    def keys(self):
        return [event.timestamp for event in self.delivered]


class Promises(RuleBasedStateMachine):
    """An item is owed from when it is stored until it expires, unless the floor had passed it."""

    @initialize(
        page_size=st.integers(1, 5),
        read_ahead=st.sampled_from([0, 3, 100]),
        remembered=st.sampled_from([1, 4, 1000]),
        recheck_after=st.sampled_from([(), (2,), (2, 60)]),
        sweep_every=st.sampled_from([None, 5]),
        linger=st.sampled_from([0, 3]),
    )
    def begin(self, **settings):
        # Keys that tell the time never end the run, however late they are.
        self.sim = Simulation(sort_key_format="milliseconds", **settings)
        self.written = {}
        self.owed, self.owed_at_finish, self.owed_before = set(), set(), {}
        self.ended_as = self.decided_by = None

    @rule(
        key=st.integers(0, 60),
        skew=st.sampled_from([0, 0, 0, -HOUR, HOUR]),
        kind=st.sampled_from(["note"] * 10 + list(ENDINGS)),
    )
    def write(self, key, skew, kind):
        if (key := key + skew) in self.written:
            return
        self.written[key] = kind
        self.sim.write(key, kind=kind)
        if key % 3:
            self.sim.unreplicated.add(key)
        if kind in ENDINGS:
            self.owed_before[key] = set(self.owed)
        # The read that comes right before the floor passes a key may be over already.
        floor = self.sim.cursor.position.floor
        if all(bound is None or key > bound for bound in (floor, self.passing)):
            self.owed.add(key)

    @property
    def passing(self):
        position, remembered = self.sim.cursor.position, self.sim.config.remembered
        checks = (q for q in reversed(self.sim.queries) if q.keys_only and q.through is not None)
        last_check = next(checks, None)
        return last_check.through if last_check and len(position.seen) > remembered else None

    @rule(keys=st.lists(st.integers(0, 60), max_size=8))
    def write_several(self, keys):
        for key in keys:
            self.write(key, 0, "note")

    @rule(key=st.integers(0, 60))
    def expire(self, key):
        self.sim.items.pop(key, None)
        self.owed.discard(key)

    @precondition(lambda self: self.sim.reason is None)
    @rule(steps=st.lists(st.tuples(FATES, st.sampled_from(LANES)), min_size=1, max_size=20))
    def poll(self, steps):
        for fate, lane in steps:
            if self.sim.reason is None:
                self.sim.step(fate, lane)
        self.check_ending()

    @precondition(lambda self: self.sim.page)
    @rule()
    def acknowledge(self):
        self.sim.deliver()

    @rule(seconds=st.sampled_from([1, 60]))
    def stall(self, seconds):
        self.sim.now += seconds

    @precondition(lambda self: self.sim.reason is None)
    @rule()
    def finish(self):
        in_hand = [event for event, *_ in self.sim.page]
        if not any(event.is_terminal for event in in_hand + self.sim.delivered):
            self.owed_at_finish = set(self.owed)
        self.sim.finish()

    @rule()
    def stop_and_resume(self):
        # Once the terminal event is out, the workflow has ended, and what follows is a straggler.
        decided_by = self.sim.cursor.position.decided_by
        if decided_by != (self.decided_by and self.decided_by.timestamp):
            self.sim.step()
            self.check_ending()
        self.sim.restart()
        self.owed_at_finish = set()

    @precondition(lambda self: self.sim.reason is None and self.sim.config.sweep_every)
    @rule()
    def a_sweep_finds_all_that_is_owed(self):
        self.sim.unreplicated.clear()
        self.sim.run(12)
        self.check_ending()
        if self.sim.reason is None:
            assert self.owed <= {*self.sim.keys, *(event.timestamp for event, *_ in self.sim.page)}

    def check_ending(self):
        sim = self.sim
        if sim.reason is None:
            return
        assert self.owed_at_finish & self.owed <= set(sim.keys)
        terminals = [event for event in sim.delivered if event.is_terminal]
        last = max(terminals, key=lambda event: event.timestamp, default=None)
        if last is not self.decided_by:
            assert last is sim.delivered[-1]
            self.decided_by = last
            assert self.owed_before[last.timestamp] & self.owed <= set(sim.keys)
            self.ended_as = ENDINGS[last.event_type]
        assert sim.reason is (self.ended_as or StopReason.FINISHED)

    @invariant()
    def none_twice(self):
        assert len(self.sim.keys) == len(set(self.sim.keys))

    @invariant()
    def only_a_late_event_comes_out_of_order(self):
        keys = [e.timestamp for e in self.sim.delivered if not e.late and not e.is_terminal]
        assert keys == sorted(keys)

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        self.stop_and_resume()
        self.sim.finish()
        self.sim.run(1000)
        assert self.sim.reason is not None
        assert self.owed <= set(self.sim.keys), "lost"
        assert len(self.sim.cursor.position.seen) <= self.sim.config.remembered
        self.none_twice()


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=cases(250), stateful_step_count=40)


def test_late_events_show_at_each_recheck_and_then_at_the_sweep():
    sim = Simulation()
    sim.write(99, 100)
    for key, written_at in ((50, 1), (40, 10), (30, 70)):
        sim.run(written_at - sim.now)
        sim.write(key)
    sim.run(300)
    assert sim.delivered_at == {99: 0, 100: 0, 50: 2, 40: 60, 30: 300}
    assert [event.late for event in sim.delivered] == [False, False, True, True, True]


def test_each_setting_turns_off_its_own_reads():
    sim = Simulation(recheck_after=(), sweep_every=None)
    sim.write(100)
    sim.run(1000)
    assert len(sim.queries) == 2000
    assert not any(query.keys_only for query in sim.queries)


def test_a_key_far_ahead_neither_blinds_the_poller_nor_multiplies_its_reads():
    sim = Simulation()
    sim.write(10**15)
    for second in range(200):
        sim.write(second)
        sim.run(1)
    sim.run(3)
    assert all(sim.delivered_at[second] - second <= 2 for second in range(200))
    assert sim.items_read < 5 * 200


def test_a_sweeps_find_sets_off_rechecks_above_it():
    sim = Simulation()
    sim.write(10**15, 10**15 + 1)
    sim.run(299)
    sim.write(1)
    sim.run(2)
    sim.write(2)
    sim.run(2)
    assert sim.delivered_at == {10**15: 0, 10**15 + 1: 0, 1: 300, 2: 302}


def test_rechecks_go_on_after_a_restart():
    sim = Simulation()
    sim.write(100)
    sim.run(1)
    sim.restart()
    sim.run(1)
    sim.write(50)
    sim.run(2)
    assert sim.keys == [100, 50]


def test_a_stop_with_events_that_have_outwaited_their_rechecks():
    sim = Simulation(read_ahead=100)
    for key in 10, 20, 30:
        sim.write(key)
        sim.run(100 if key < 30 else 1)
    sim.deliver()
    sim.restart()
    sim.run(100)
    sim.finish()
    sim.run(1)
    assert sim.keys == [10, 20, 30]


def test_neither_a_terminal_event_nor_the_floor_passes_an_unfinished_event():
    for kind, remembered in ("workflow_complete", 1000), ("note", 1):
        for steps in range(20):
            sim = Simulation(read_ahead=100, remembered=remembered)
            sim.write(10, 20), sim.write(30, kind=kind)
            for _ in range(steps):
                sim.step()
            sim.restart(), sim.run(1), sim.finish(), sim.run(1)
            assert (sim.keys, any(event.late for event in sim.delivered)) == ([10, 20, 30], False)


def test_sweeps_run_while_a_backlog_never_ends():
    sim = Simulation(page_size=2, recheck_after=(), sweep_every=5)
    sim.write(*range(10, 1000))
    while sim.now < 10:
        sim.step()
        sim.now += 0.1
        if len(sim.keys) == 2:
            sim.write(1)
    assert 1 in sim.keys
    assert len(sim.keys) < 100


def test_the_closing_sweep_ends_though_a_writer_outpaces_it():
    sim = Simulation(page_size=2)
    sim.write(*range(10))
    sim.finish()
    for key in range(10, 100):
        if sim.reason is None:
            sim.step(rather=POLL)
            sim.write(key)
    assert (sim.reason, sim.keys) == (StopReason.FINISHED, list(range(10)))


def test_a_terminal_event_found_by_the_closing_sweep_repeats_it():
    sim = Simulation(page_size=1)
    sim.write(10, 20)
    sim.write(70, kind="workflow_complete")
    sim.write(90)
    while not any(query.keys_only and query.after == 10 for query in sim.queries):
        sim.step()
    sim.write(5)
    sim.write(80, kind="workflow_error")
    sim.run(1)
    assert (sim.keys, sim.reason) == ([10, 20, 90, 5, 70, 80], StopReason.FAILED)


def test_a_stretch_is_read_once_more_before_the_floor_passes_and_never_after():
    sim = Simulation(remembered=3, recheck_after=())
    sim.write(10, 20, 30)
    sim.run(1)
    sim.write(5, 40, 50)
    sim.run(1)
    sim.write(6)
    sim.queries.clear()
    sim.run(400)
    assert sim.keys == [10, 20, 30, 40, 50, 5]
    assert (sim.cursor.position.floor, sim.cursor.position.seen) == (20, [30, 40, 50])
    assert min(query.after for query in sim.queries) == 20


def test_what_a_server_repeats_is_delivered_once():
    sim = Simulation()
    sim.write(1, 2)
    sim.run(1)
    sim.write(3)
    whole = sim.answer(Query())
    sim.cursor.next_step(POLL, sim.now)
    sim.cursor.lanes[POLL].answer(QueryReply([*whole.keys] * 2, [*whole.events] * 2))
    sim.run(1)
    assert sim.keys == [1, 2, 3]


def test_a_backlog_waits_for_the_floor_but_not_for_a_look_back_that_fails():
    for fate, most in (("answered", 20), ("failed", 200)):
        sim, remembered = Simulation(page_size=10, remembered=10), []
        sim.write(*range(200))
        while len(sim.keys) < 200:
            asks_look_back = sim.due[POLL] > sim.now or sim.turn == LOOK_BACK
            sim.step(fate if asks_look_back else "answered", POLL)
            remembered.append(len(sim.cursor.position.seen))
        assert (max(remembered), sim.now) == (most, 0)
        assert (sim.cursor.position.floor is None) == (fate == "failed")


def test_a_look_back_that_hangs_holds_up_a_resumed_poll_only_briefly():
    sim = Simulation()
    sim.write(10)
    sim.run(1)
    sim.restart()
    sim.write(20)
    while 20 not in sim.keys:
        sim.step(rather=POLL)
        if LOOK_BACK in sim.replies:
            sim.due[LOOK_BACK] = math.inf
    assert sim.delivered_at[20] == 1 + 2


def longest_delay(sim, keys, every):
    written_at = {}
    for key in keys:
        written_at[key := key(sim) if callable(key) else key] = sim.now
        sim.write(key)
        sim.run(every)
    sim.run(10)
    return max(sim.delivered_at[key] - at for key, at in written_at.items())


def test_one_key_far_ahead_delays_no_event_however_long_the_quiet():
    sim = Simulation()
    sim.write(10**6)
    sim.run(100)
    assert longest_delay(sim, range(20), every=90.5) <= 3


def test_an_idle_poll_is_one_query_and_one_unit_even_after_a_large_event():
    for size, most in ((400, 2), (400_000, 2.5)):
        sim = Simulation(sweep_every=None)
        sim.item_bytes = size
        sim.write(int(EPOCH - 9), int(EPOCH - 5))
        sim.run(100)
        queries, units = len(sim.queries), sim.units
        sim.run(2000)
        assert (len(sim.queries) - queries, (sim.units - units) / 2000 <= most) == (4000, True)


def test_a_writer_that_runs_ahead_delays_no_event_of_the_present():
    def present(sim):
        sim.write(*(round((EPOCH + sim.now + 600) * 1000) + n for n in range(3)))
        return round((EPOCH + sim.now - 1.9) * 1000)

    sim = Simulation()
    present(sim)
    sim.run(20)
    assert longest_delay(sim, [present] * 100, every=7.5) <= 3


def test_random_keys_come_within_five_seconds_for_five_times_an_idle_pollers_units():
    chance, sim = random.Random(1), Simulation(page_size=1000)
    keys = [f"STEP#{uuid.UUID(int=chance.getrandbits(128), version=4)}" for _ in range(250)]
    sim.write(*keys[:200])
    sim.run(70)
    start, units = sim.now, sim.units
    assert longest_delay(sim, keys[200:], every=3) <= 5
    assert (sim.units - units) / (sim.now - start) <= 5 * 2


def test_only_look_backs_that_shorten_a_delay_are_eventually_consistent():
    sim = Simulation(remembered=2)
    sim.write(10, 20, 30)
    sim.run(1)
    sim.restart()
    sim.run(1)
    assert not any(query.may_be_stale for query in sim.queries)
    sim.queries.clear()
    sim.run(400)
    assert [query.may_be_stale for query in sim.queries if query.through] == [True] * 3
    sim.queries.clear()
    sim.finish()
    sim.run(1)
    assert [query.may_be_stale for query in sim.queries] == [False, False]


def test_a_stored_outcome_with_no_deciding_key_gives_way_only_to_a_later_ending():
    sim = Simulation()
    sim.write(5, kind="workflow_error")
    sim.run(1)
    stored = snapshot.dump(sim.cursor.position)
    del stored["decided_by"], stored["strays"]
    for key, reason in (3, StopReason.FAILED), (7, StopReason.COMPLETED):
        sim.write(key, kind="workflow_complete")
        sim.start(snapshot.load(stored, sim.config, "wf"))
        sim.reason = None
        sim.run(1)
        assert sim.reason is reason
