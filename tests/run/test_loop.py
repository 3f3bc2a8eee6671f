"""A run's loop, turned by hand through any order of events: no threads, no I/O."""

from datetime import UTC, datetime
from math import inf
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from dynapoll import Config, SourceError, StopReason
from dynapoll.checkpoints.checkpoint import Standing
from dynapoll.checkpoints.store import Store
from dynapoll.run.lanes import MOST_READS
from dynapoll.run.loop import Run
from dynapoll.run.reading import Success
from dynapoll.run.sink import Call, Sink
from dynapoll.run.source import CaughtUp, End, Page, Read, Source, Wait
from tests.support.leases import kept_by_hand
from tests.support.sizes import cases

AT = datetime(2026, 1, 1, tzinfo=UTC)


class Queues(Source):
    """A source with a queue of events for each lane. A reply is the length of the queue."""

    name = default_start = "queues"
    lanes, identity = (), {"workflow": name}

    def __init__(self, lanes):
        self.lanes = [f"lane {number}" for number in range(lanes)]
        self.stored = {lane: [] for lane in self.lanes}
        self.heard_of = []
        self.start_over()

    def start_over(self):
        self.restore({})

    def restore(self, state):
        self.reason, self.last_reads = None, set()
        self._next = dict.fromkeys(self.lanes, 0) | state
        self._steps = {lane: self._plan(lane) for lane in self.lanes}

    def snapshot(self):
        return self._next.copy()

    def id_of(self, event):
        return str(event)

    def carry_on(self, previous):
        raise NotImplementedError

    def _plan(self, lane):
        while True:
            replies, finishes = [], self.last_reads
            if self.reason and lane in finishes:
                yield End(self.reason) if len(finishes) == len(self.lanes) else Wait()
                continue
            is_last = self.reason is not None
            yield Read(lambda: len(self.stored[lane]), replies.append, self._failed)
            if replies:
                yield Page(self.stored[lane][self._next[lane] : replies[0]], self.delivered)
                if is_last:
                    finishes.add(lane)
                elif not self.reason:
                    yield CaughtUp()

    def _failed(self, error):
        self.heard_of.append(error)
        return error

    def next_step(self, lane, now):
        return next(self._steps[lane])

    def delivered(self, event):
        self._next[event[0]] += 1

    def finish(self, reason, now):
        self.reason, self.last_reads = self.reason or reason, set()


class Driver(Sink, Store):
    """Is a run's clock, readers, sink and store, and checks what the loop asks of each.

    A reload undoes what was delivered and not saved, as a transaction would.
    """

    name, is_shared, is_watched = "by hand", True, False

    def __init__(self, lanes=1, **settings):
        self.source, self.heard, self.time = Queues(lanes), True, 0.0
        self.in_flight, self.delivered, self.reports, self.sent_at = [], [], [], []
        self.text, self.committed, self.is_down, self.retry_at = None, 0, False, 0
        # The most events that may be taken between two commits, and how many have been.
        self.most_events, self.taken = None, 0
        self.save_seconds, self.asleep_until, self.faults = 0, None, []
        with kept_by_hand(), mock.patch("dynapoll.run.loop.Readers", return_value=self):
            self.machine = Run(self.source, Config(**settings), self, self)
        self.machine.report = self._report
        self.machine.attach(self)
        self.machine.open()

    def check(self, condition, what):
        if not condition:
            self.faults.append(what)  # The loop would catch an AssertionError.

    def check_may_work(self):
        self.check(not self.machine.ending, "it worked after the end")
        self.check(self.machine.checkpoint.standing is Standing.CURRENT, "it had no lease")
        self.check(self.time >= self.retry_at, "it didn't pause")

    def now(self):
        return self.time

    def watch(self, waker):
        pass

    def sleep(self, waker, until, patience):
        is_stuck = not self.heard or not self.machine.checkpoint.keeper.lease
        self.check(until < inf or self.in_flight or is_stuck, "it would hang")
        self.asleep_until = until

    def send(self, send, threads_needed):
        self.check_may_work()
        self.check(len(self.delivered) == self.committed, "it read before it had committed")
        self.check(send.lane not in [s.lane for s, _ in self.in_flight], "a lane had two reads")
        self.in_flight.append((send, send.read.request()))
        self.sent_at.append((send.lane.name, self.time))
        self.check(len(self.in_flight) <= MOST_READS, "too many reads")

    def dismiss(self):
        pass

    def has_listeners(self):
        return self.heard

    def take(self, batch):
        self.check_may_work()
        self.check(self.heard, "nobody was listening")
        if self.taken == self.most_events:
            return Call.NOT_MADE
        self.taken += 1
        self.delivered += [entry.event for entry in batch.entries]
        return Call.HANDLED

    def commit(self, save):
        self.taken = 0
        save()

    def read(self):
        if self.is_down:
            raise SourceError("down", code="Store")
        del self.delivered[self.committed :]
        return self.text

    def write(self, holder, text, *, is_whole):
        if self.is_down and not self.machine.ending:
            raise SourceError("down", code="Store")
        self.text, self.committed = text if is_whole else self.text + text, len(self.delivered)
        self.time += self.save_seconds
        return True

    def _report(self, error):
        if error.code == "Store":
            self.retry_at = self.time + error.retry_in
        else:
            self.reports.append(error)

    def store(self, lane):
        name = self.source.lanes[lane % len(self.source.lanes)]
        self.source.stored[name].append((name, len(self.source.stored[name])))

    def turn(self):
        """Returns the time until which the run would then sleep, or ``None`` if it is awake."""
        self.asleep_until = None
        if not (self.machine.closed.is_set or self.machine.turn()):
            self.machine.close()
        assert self.faults == []
        return self.asleep_until

    def settle_down(self):
        while self.turn() is None:
            pass

    def answer(self, index=0, error=None):
        send, value = self.in_flight.pop(index % len(self.in_flight))
        self.machine._answer(send, error or Success(value, AT))

    def run(self, seconds, fails=lambda lane: None):
        """Answers each read at once, until the time is up or the run closes."""
        end = self.time + seconds
        while not self.machine.closed.is_set:
            if (until := self.turn()) is not None and self.in_flight:
                self.answer(0, fails(self.in_flight[0][0].lane.name))
            elif until is not None:
                if until > end:
                    return
                self.time = until

    def times(self, lane="lane 0"):
        return [now for name, now in self.sent_at if name == lane]


class Life(RuleBasedStateMachine):
    @initialize(
        lanes=st.sampled_from([1, 2, MOST_READS + 3]),
        idle_timeout=st.sampled_from([None, 5]),
        stop_on_permanent_error=st.booleans(),
    )
    def begin(self, **settings):
        self.driver = Driver(**settings)
        self.machine = self.driver.machine
        self.owed, self.first_ending, self.crashed, self.failures = [], None, False, []

    @rule(lanes=st.lists(st.integers(0, 20), min_size=1, max_size=4))
    def write(self, lanes):
        for lane in lanes:
            self.driver.store(lane)

    @rule(steps=st.integers(1, 25), most_events=st.sampled_from([None, None, 0, 1, 2]))
    def work(self, steps, most_events):
        self.driver.most_events = most_events
        for _ in range(steps):
            self.driver.turn()
        self.first_ending = self.first_ending or self.machine.ending

    @precondition(lambda self: self.driver.in_flight)
    @rule(index=st.integers(0, 20), kind=st.sampled_from([None] * 3 + ["passing", "permanent"]))
    def answer(self, index, kind):
        error = kind and SourceError(kind, permanent=kind == "permanent")
        self.failures += [error] if error else []
        self.driver.answer(index, error)

    @rule(seconds=st.sampled_from([0.5, 4, 60]))
    def pass_time(self, seconds):
        self.driver.time += seconds

    @rule(heard=st.sampled_from([True, True, False]))
    def listen(self, heard):
        self.driver.heard = heard

    @precondition(lambda self: not self.machine.ending)
    @rule()
    def finish(self):
        self.owed = [event for events in self.driver.source.stored.values() for event in events]
        self.machine.finish()

    @precondition(lambda self: len(self.driver.sent_at) > 2)
    @rule(reason=st.sampled_from([StopReason.STOPPED, StopReason.DISPOSED, None]))
    def stop_or_crash(self, reason):
        self.crashed |= reason is None
        self.machine.stop(reason) if reason else self.machine.crash(SourceError("crash"))
        self.first_ending = self.first_ending or self.machine.ending

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        driver = self.driver
        driver.heard, driver.most_events = True, None
        if not self.machine.ending:
            self.finish()
        driver.run(1000)
        ending = self.machine.ending
        assert self.machine.closed.is_set
        if self.crashed:
            assert str(ending.error) == "crash"
        elif self.first_ending:
            assert ending == self.first_ending
        if ending.reason in {StopReason.FINISHED, StopReason.IDLE}:
            assert set(self.owed) <= set(driver.delivered)
            assert driver.source.heard_of == self.failures
            assert list(map(str, driver.reports)) == list(map(str, self.failures))
        for lane, stored in driver.source.stored.items():
            got = [event for event in driver.delivered if event[0] == lane]
            assert got == stored[: len(got)], "each once, in order, with no gap"


class SharedLife(Life):
    @rule(is_lost=st.booleans())
    def lose_or_retake(self, is_lost):
        keeper = self.machine.checkpoint.keeper
        keeper.lose() if is_lost else keeper.gain()

    @rule(is_down=st.booleans())
    def break_or_mend_the_store(self, is_down):
        self.driver.is_down = is_down

    def teardown(self):
        if hasattr(self, "driver"):
            self.driver.is_down = False
            if not self.machine.checkpoint.keeper.lease:
                self.machine.checkpoint.keeper.gain()
            # A reload voids the failures that were on their way.
            self.failures = self.driver.source.heard_of
        super().teardown()


TestLife, TestSharedLife = Life.TestCase, SharedLife.TestCase
TestLife.settings = TestSharedLife.settings = settings(
    max_examples=cases(200), stateful_step_count=40
)


def test_each_lane_fails_and_backs_off_alone():
    driver = Driver(lanes=2, interval=2)
    driver.run(8, lambda lane: SourceError("down") if lane == "lane 1" else None)
    assert (driver.times("lane 0"), driver.times("lane 1")) == ([0, 2, 4, 6, 8], [0, 1, 3, 7])


def test_backoff_survives_weeks_of_failures_and_leaves_the_sources_error_alone():
    driver, error = Driver(), SourceError("down")
    driver.run(40_000, lambda lane: error)
    assert [report.retry_in for report in driver.reports[:7]] == [1, 2, 4, 8, 16, 30, 30]
    assert (driver.reports[-1].retry_in, driver.reports[-1].attempt) == (30, len(driver.reports))
    assert (len(driver.reports) > 1100, error.attempt, error.retry_in) == (True, 1, None)


def test_replies_that_wait_their_turn_count_against_the_limit_and_no_lane_starves():
    driver = Driver(lanes=3 * MOST_READS)
    driver.settle_down()
    driver.heard = False
    while driver.in_flight:
        driver.answer()
    driver.run(1)
    assert len(driver.sent_at) == MOST_READS
    driver.heard = True
    driver.run(0)
    assert [name for name, _ in driver.sent_at] == driver.source.lanes


def test_a_finish_during_a_read_that_then_fails_still_earns_a_try_at_once():
    driver = Driver()
    driver.settle_down()
    driver.machine.finish()
    driver.turn()
    driver.answer(error=SourceError("down"))
    driver.run(0)
    assert driver.machine.ending.reason is StopReason.FINISHED


def test_one_lane_in_an_outage_keeps_a_run_from_being_idle():
    driver = Driver(lanes=2, idle_timeout=5)
    driver.run(20, lambda lane: SourceError("down") if lane == "lane 1" else None)
    assert driver.source.reason is None
    driver.run(20)
    assert driver.machine.ending.reason is StopReason.IDLE


def test_a_quiet_interval_doubles_but_wakes_for_work_that_is_due():
    driver = Driver(interval=30, max_interval=300)
    dues = iter([None, None, None, 45, 1, 999, 999])

    def plan():
        while True:
            yield Read(int, id)
            yield CaughtUp((due := next(dues)) and driver.time + due)

    driver.source._steps["lane 0"] = plan()
    driver.run(600)
    assert driver.times() == [0, 30, 90, 210, 255, 285, 585]


def test_a_slow_save_is_not_idleness():
    driver = Driver(idle_timeout=5)
    driver.settle_down()
    driver.store(0)
    driver.run(0)
    driver.save_seconds = 60
    driver.run(1)
    assert (len(driver.delivered), driver.time > 60) == (1, True)
    driver.save_seconds = 0
    driver.run(4.4)
    assert driver.source.reason is None
