"""The scheduler, driven by hand through any order of events: no threads, no I/O."""

from datetime import UTC, datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from dynapoll import Config, SourceError, StopReason
from dynapoll.config.parts import Pace
from dynapoll.run.checkpoint import RunCheckpoint, Standing
from dynapoll.run.lanes import MOST_READS, Send
from dynapoll.run.ledger import Call, Ledger
from dynapoll.run.scheduler import Do, Phase, ReadResult, Report, Scheduler, Sleep
from dynapoll.run.source import CaughtUp, End, Page, Read, Wait
from dynapoll.sinks.policy import Action, Policy
from tests.support.sizes import cases

AT = datetime(2026, 1, 1, tzinfo=UTC)
# Which phases may follow each. The scheduler sometimes passes through READING without a step.
MAY_FOLLOW = {
    Phase.NEW: {Phase.LOADING},
    Phase.LOADING: {Phase.READING, Phase.CLOSED},
    Phase.DELIVERING: {Phase.SAVING, Phase.CLOSED},
}


class Queues:
    """A source with a queue of events for each lane. A reply is the length of the queue."""

    mark_progress = owed_call = None

    def __init__(self, lanes):
        self.lanes = [f"lane {number}" for number in range(lanes)]
        self.stored = {lane: [] for lane in self.lanes}
        self.heard_of, self.reason, self.last_reads = [], None, set()
        self._next = dict.fromkeys(self.lanes, 0)
        self._steps = {lane: self._plan(lane) for lane in self.lanes}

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


class Leased(RunCheckpoint):
    """A shared checkpoint, whose standing and failures the test sets."""

    is_kept, standing = True, Standing.CURRENT

    def __init__(self, batch):
        self.batch, self.stored, self.is_down = batch, {}, False
        self.admitted = 0

    def admit(self):
        self.admitted += 1
        return self.standing is Standing.CURRENT and self.admitted <= (self.batch or self.admitted)


class Driver:
    may_follow, may_rest_in = MAY_FOLLOW, (Phase.HOLDING,)

    def __init__(self, lanes=1, checkpoint=None, **settings):
        self.source, self.heard, self.now = Queues(lanes), True, 0.0
        self.machine = Scheduler(
            self.source,
            Ledger(Policy.of(Config(), Action.STOP)),
            Pace.of(Config(**settings)),
            lambda: self.heard,
            checkpoint or RunCheckpoint(),
        )
        self.in_flight, self.delivered, self.reports, self.sent_at = [], [], [], []
        self.unsaved = False

    def write(self, lane):
        name = self.source.lanes[lane % len(self.source.lanes)]
        self.source.stored[name].append((name, len(self.source.stored[name])))

    def step(self, most_events=None):
        machine = self.machine
        before, ended = machine.phase, machine.ending is not None
        step = machine.next_step(self.now)
        assert machine.phase in self.may_follow.get(before, set(Phase) - {Phase.NEW, Phase.LOADING})
        assert not ended or step in {Do.LOAD, Do.CLOSE}
        match step:
            case Send(lane, read):
                assert not self.unsaved
                assert lane not in [send.lane for send, _ in self.in_flight]
                self.in_flight.append((step, read.request()))
                self.sent_at.append((lane.name, self.now))
                assert len(self.in_flight) <= MOST_READS
            case Do.DELIVER:
                assert self.heard
                for count, entry in enumerate(machine.hand_out(lambda: self.now)):
                    if count == most_events:
                        machine.settle(entry, Call.NOT_MADE, self.now)
                        break
                    self.delivered.append(entry.event)
                    machine.settle(entry, Call.HANDLED, self.now)
                    self.unsaved = True
            case Do.SAVE:
                self.unsaved = False
            case Report(error):
                self.reports.append(error)
            case Sleep(until):
                assert until is None or until > self.now
                assert until or self.in_flight or machine.phase in self.may_rest_in, "it would hang"
        return step

    def answer(self, index=0, error=None):
        send, value = self.in_flight.pop(index % len(self.in_flight))
        self.machine.answer(send, error or ReadResult(value, AT))

    def run(self, seconds, fails=lambda lane: None):
        """Answer each read at once, until the time is up or the run closes."""
        end = self.now + seconds
        while (step := self.step()) is not Do.CLOSE:
            if isinstance(step, Sleep) and self.in_flight:
                self.answer(0, fails(self.in_flight[0][0].lane.name))
            elif isinstance(step, Sleep):
                if step.until is None or step.until > end:
                    return
                self.now = step.until

    def times(self, lane="lane 0"):
        return [now for name, now in self.sent_at if name == lane]


class SharedDriver(Driver):
    """A reload undoes what was delivered and not saved, as a transaction would."""

    may_follow = dict.fromkeys(Phase, frozenset(Phase) - {Phase.NEW})
    may_rest_in = (Phase.HOLDING, Phase.STANDING_BY)

    def __init__(self, batch=None, **settings):
        self.kept, self.retry_at = Leased(batch), 0
        super().__init__(checkpoint=self.kept, **settings)

    def step(self, most_events=None):
        kept, count, was_unsaved = self.kept, len(self.delivered), self.unsaved
        is_first, step = self.machine.phase is Phase.NEW, super().step(most_events)
        if isinstance(step, Send) or step in (Do.DELIVER, Do.SAVE):
            assert kept.standing is Standing.CURRENT
            assert self.now >= self.retry_at
        if step is Do.DELIVER:
            assert not was_unsaved
            assert len(self.delivered) - count <= (kept.batch or len(self.delivered))
        elif isinstance(step, Report) and step.error.code == "Store":
            self.retry_at = self.now + self.reports.pop().retry_in
        elif step in (Do.LOAD, Do.SAVE) and kept.is_down and not is_first:
            self.unsaved = was_unsaved
            self.machine.tell(SourceError("down", code="Store"), pause=True)
        elif step is Do.SAVE:
            kept.stored, kept.admitted = self.source._next.copy(), 0
        elif step is Do.LOAD and kept.standing is Standing.TO_LOAD:
            self._reload()
        return step

    def _reload(self):
        source, stored = self.source, self.kept.stored
        source._next = {lane: stored.get(lane, 0) for lane in source.lanes}
        source._steps = {lane: source._plan(lane) for lane in source.lanes}
        source.reason, source.last_reads = None, set()
        self.delivered = [event for event in self.delivered if event[1] < source._next[event[0]]]
        self.kept.standing, self.unsaved = Standing.CURRENT, False
        self.machine.start_over()


class Life(RuleBasedStateMachine):
    new_driver = Driver

    @initialize(
        lanes=st.sampled_from([1, 2, MOST_READS + 3]),
        idle_timeout=st.sampled_from([None, 5]),
        stop_on_permanent_error=st.booleans(),
    )
    def begin(self, **settings):
        self.driver = self.new_driver(**settings)
        self.machine = self.driver.machine
        self.owed, self.first_ending, self.crashed, self.failures = [], None, False, []

    @rule(lanes=st.lists(st.integers(0, 20), min_size=1, max_size=4))
    def write(self, lanes):
        for lane in lanes:
            self.driver.write(lane)

    @rule(steps=st.integers(1, 25), most_events=st.sampled_from([None, None, 0, 1]))
    def work(self, steps, most_events):
        for _ in range(steps):
            self.driver.step(most_events)
        self.first_ending = self.first_ending or self.machine.ending

    @precondition(lambda self: self.driver.in_flight)
    @rule(index=st.integers(0, 20), kind=st.sampled_from([None] * 3 + ["passing", "permanent"]))
    def answer(self, index, kind):
        error = kind and SourceError(kind, permanent=kind == "permanent")
        self.failures += [error] if error else []
        self.driver.answer(index, error)

    @rule(seconds=st.sampled_from([0.5, 4, 60]))
    def pass_time(self, seconds):
        self.driver.now += seconds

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
        driver.heard = True
        if not self.machine.ending:
            self.finish()
        driver.run(1000)
        ending = self.machine.ending
        assert self.machine.phase is Phase.CLOSED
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
    new_driver = SharedDriver

    @rule(batch=st.sampled_from([None, 1, 2]))
    def set_batch(self, batch):
        self.driver.kept.batch = batch

    @rule(standing=st.sampled_from([Standing.STANDING_BY, Standing.TO_LOAD]))
    def lose_or_retake(self, standing):
        self.driver.kept.standing = standing

    @rule(is_down=st.booleans())
    def break_or_mend_the_store(self, is_down):
        self.driver.kept.is_down = is_down

    def teardown(self):
        if hasattr(self, "driver"):
            kept = self.driver.kept
            kept.is_down = False
            if kept.standing is Standing.STANDING_BY:
                kept.standing = Standing.TO_LOAD
            self.failures = (
                self.driver.source.heard_of
            )  # A reload voids those that were on the way.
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
    while not isinstance(driver.step(), Sleep):
        pass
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
    while not isinstance(driver.step(), Sleep):
        pass
    driver.machine.finish()
    driver.step()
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
            yield CaughtUp((due := next(dues)) and driver.now + due)

    driver.source._steps["lane 0"] = plan()
    driver.run(600)
    assert driver.times() == [0, 30, 90, 210, 255, 285, 585]


def test_a_slow_save_is_not_idleness():
    driver = Driver(idle_timeout=5)
    driver.write(0)
    while (step := driver.step()) is not Do.SAVE:
        if isinstance(step, Sleep):
            driver.answer()
    driver.now += 60
    driver.run(4.9)
    assert driver.source.reason is None
