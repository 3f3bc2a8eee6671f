"""Each way of falling behind shows in ``stats``, in the metrics and in the checkpoint."""

import json
import logging
import re
import threading
from datetime import UTC, datetime
from pathlib import Path

import freezegun
import pytest
from click.testing import CliRunner

import dynapoll
from dynapoll.checkpoints.checkpoint import Standing
from dynapoll.checkpoints.keeper import new_lease
from dynapoll.checkpoints.store import Store, StoreMaker
from dynapoll.cli import main
from tests.streams.conftest import read
from tests.support import stream_hosts
from tests.support.leases import HandKeeper
from tests.support.memory import Gate
from tests.support.servers import eventually
from tests.support.stream import DAY, HOUR, Simulator


@pytest.fixture
def start(simulator, stack, clock, monkeypatch):
    """``behind`` goes on in real time between replies, so here real time follows the clock."""
    monkeypatch.setattr("dynapoll.streams.source.real_monotonic", clock.now)
    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", clock.now)

    def start(handler=id, since=None, backfill=False, checkpoint="place", **settings):
        poller = stack.enter_context(dynapoll.TablePoller(clock=clock, **settings))
        poller.subscribe(handler, id)
        poller.start_polling(since, checkpoint, backfill)
        clock.advance(0)
        return poller

    return start


@pytest.fixture
def behind(simulator):
    """By ``stats``, the metrics and ``checkpoint show``, after checking that they agree."""

    def from_the_checkpoint():
        with freezegun.freeze_time(datetime.fromtimestamp(simulator.now(), UTC)):
            shown = CliRunner().invoke(main, ["checkpoint", "show", "place", "--json"])
        return json.loads(shown.stdout)["behind"]

    def behind(poller=None):
        if poller is None:
            return from_the_checkpoint()
        seconds = poller.stats.behind
        samples = [s for metric in dynapoll.collector(poller).collect() for s in metric.samples]
        assert [s.value for s in samples if s.name == "dynapoll_behind_seconds"] == [seconds]
        assert seconds - 1 <= from_the_checkpoint() <= seconds + 15
        return seconds

    return behind


class Handover(Store, StoreMaker):
    """A shared store, and its keeper, whose lease is won and lost when the test says so."""

    name, is_shared = "by hand", True

    def __init__(self, clock, monkeypatch):
        self.can_load, self._clock = True, clock
        self.text = self._last_lease = None
        monkeypatch.setattr("dynapoll.run.loop.Keeper", self._make_keeper)

    def _make_keeper(self, store, term, on_change, on_error):
        self._keeper = HandKeeper(store, term, on_change, on_error)
        self._keeper.lease = None
        return self._keeper

    def become(self, standing):
        if standing is Standing.TO_LOAD:
            self._last_lease = new_lease(1)
        self._keeper.change_to(None if standing is Standing.STANDING_BY else self._last_lease)
        self._clock.advance(0)

    def _store(self):
        return self

    def read(self):
        if not self.can_load:
            raise dynapoll.SourceError("The store is down.")
        return self.text

    def write(self, holder, text, *, is_whole):
        self.text = text if is_whole else self.text + text
        return True


@pytest.fixture
def shared(clock, monkeypatch):
    return Handover(clock, monkeypatch)


def test_a_healthy_idle_run_stays_under_fifteen_seconds(simulator, start, clock, behind):
    simulator.turn_on(shards=2)
    poller, seen = start(stream_delay=0), []
    for second in range(70):
        if second == 40:
            simulator.roll_over()
        clock.advance(1)
        seen.append(poller.stats.behind)
    assert max(seen) + 2 < 15  # The default stream_delay adds its own length.
    assert behind(poller) < 15


def test_a_hung_handler(start, write, clock, behind, monkeypatch):
    monkeypatch.setattr("dynapoll.testing.clock._PATIENCE", 0.2)
    poller = start((gate := Gate()).block)
    write(1)
    clock.advance(1)
    gate.wait_until_reached()
    clock.advance(100)
    assert (behind(poller), poller.stats.handling_for > 0) == (pytest.approx(101, abs=2), True)
    gate.open()
    eventually(lambda: poller.stats.handling_for is None)


@pytest.mark.parametrize("stalled", ["every shard", "one shard"])
def test_reads_that_fail(simulator, start, write, clock, behind, stalled):
    simulator.turn_on(shards=2)
    poller = start(interval=1)
    clock.advance(20)
    if stalled == "every shard":
        simulator.failures["GetRecords"] = ["InternalServerError"] * 1000
    else:
        simulator.denials[simulator.open_shards[0].id] = 1000
    for second in range(10):
        write(second, key=second)
        clock.advance(10)
    assert 100 <= behind(poller) <= 115
    simulator.failures.clear(), simulator.denials.clear()
    clock.advance(60)
    assert behind(poller) < 15


@pytest.mark.parametrize("workers", [1, 2])
def test_a_key_that_is_being_retried(simulator, start, write, clock, behind, workers):
    poller = start(lambda e: 1 / e.data["number"], retries="forever", workers=workers, interval=2)
    write(0)
    clock.advance(100)
    simulator.put({"workflow_id": "other", "timestamp": 1, "number": 1})
    clock.advance(2)
    assert behind(poller) == pytest.approx(102, abs=2)


def test_a_parked_event_is_not_behind(start, write, clock, behind):
    poller = start(lambda event: 1 / 0, on_failure="park", interval=1)
    write(1)
    clock.advance(60)
    assert (behind(poller) < 15, poller.stats.parked) == (True, 1)


def test_a_backlog_shows_its_progress_within_one_page(simulator, start, write, clock, behind):
    for minute in range(5):
        write(minute)
        simulator.skew += 60
    seen = []

    def slowly(event):
        seen.append((round(pollers[0].stats.behind, -1), round(behind(), -1)))
        clock.advance(20)

    simulator.failures["GetRecords"] = ["InternalServerError"]
    pollers = [start(slowly, since="oldest")]
    clock.advance(1)
    eventually(lambda: len(seen) == 5)
    assert seen == [(300, 310), (260, 260), (220, 220), (180, 180), (140, 140)]


def test_a_dead_process(simulator, start, clock, behind):
    poller = start(interval=1)
    clock.advance(50)
    left_behind = Path("place").read_text()
    poller.stop_polling()
    Path("place").write_text(left_behind)
    simulator.skew += 100
    assert 100 < behind() < 130


def test_the_checkpoint_shows_a_cleared_backlog_at_once(simulator, start, write, behind):
    start().stop_polling()
    write(1)
    simulator.skew += HOUR
    write(2)
    poller = start()
    assert (poller.stats.events, behind() < 15) == (2, True)


@pytest.mark.parametrize("late", [0, 1])
def test_a_quiet_shards_rollover_is_never_behind(simulator, start, clock, stack, late):
    """It asks at every call and return of the run's thread, where another thread could ask."""
    seen, asked = [], []

    def ask(frame, event, argument):
        if asked and frame.f_code.co_filename.endswith("lineage.py"):
            seen.append(poller.stats.behind)

    threading.setprofile(ask)
    stack.callback(threading.setprofile, None)
    poller = start(interval=2)
    simulator.skew += 40 * 60
    clock.advance(20)
    asked.append(True)
    simulator.roll_over(late=late)
    clock.advance(10)
    simulator.settle()
    clock.advance(40)
    assert (max(seen) < 60, poller.stats.behind < 20) == (True, True)


def test_a_standby_claims_nothing_until_it_has_loaded_the_checkpoint(start, write, clock, shared):
    poller = start(lambda event: 1 / 0, checkpoint=shared, retries="forever")

    def claims():
        return poller.stats.standing_by, poller.stats.behind, poller.stats.unfinished

    write(1)
    clock.advance(HOUR)
    shared.can_load = False
    shared.become(Standing.TO_LOAD)
    assert claims() == (True, None, 0)
    shared.can_load = True
    clock.advance(10)
    assert claims() == (False, pytest.approx(HOUR + 10, abs=2), 1)
    shared.become(Standing.STANDING_BY)
    assert claims() == (True, None, 0)
    poller.stop_polling()
    assert claims() == (False, None, 0)


def test_a_backfill_counts_from_its_start(simulator, start, write, clock, behind):
    write(1), write(2, key=2)
    simulator.skew += HOUR
    calls = []

    def fail_after_one(event):
        calls.append(event)
        assert len(calls) == 1

    poller = start(fail_after_one, backfill=True, retries="forever")
    clock.advance(60)
    assert (behind(poller), poller.stats.backfilled) == (pytest.approx(65, abs=2), 1)


def test_a_run_that_has_never_had_a_reply_counts_from_its_start(simulator, start, clock):
    simulator.failures["DescribeTable"] = ["InternalServerError"] * 100
    poller = start()
    clock.advance(60)
    assert poller.stats.behind == 60


def test_the_saved_moment_spares_a_quiet_shard_from_a_false_gap(simulator, start, clock):
    poller = start(interval=30)
    for _ in range(5):
        simulator.skew += 570
        clock.advance(30)
    clock.advance(180)
    poller.stop_polling()
    simulator.skew += DAY - 300
    assert read(checkpoint="place") == []


def test_a_users_own_store_is_not_saved_to_for_progress_alone(start, clock, store):
    start(checkpoint=store, interval=5)
    clock.advance(10)
    saves = len(store.saves)
    clock.advance(100)
    assert len(store.saves) == saves


def test_a_loop_has_stats_and_only_a_table_is_behind(simulator, write):
    write(1)
    with dynapoll.follow_table(10, checkpoint="place") as events:
        next(events)
        stats = events.stats
    assert (stats.events, stats.unfinished, stats.backfilled) == (1, 1, None)
    assert (stats.behind >= 0, stats.handling_for >= 0) == (True, True)
    assert (events.stats.handling_for, dynapoll.follow("wf").stats.behind) == (None, None)


# Logs


def test_the_log_says_where_a_run_starts_and_why_and_how_a_backfill_goes(simulator, write, caplog):
    caplog.set_level(logging.INFO, "dynapoll")
    write(1)
    simulator.skew += 60
    for start in ({"backfill": True}, {"since": "5m"}, {}):
        read(checkpoint="place", **start)
    lines = [message.removeprefix("Polling workflow-events. ") for message in caplog.messages]
    assert lines == [
        "Starting from backfill=True.",
        "Backfilling: 0 items in this run.",
        "The backfill is complete.",
        "Stopped, because it had caught up and was asked to finish.",
        "Resuming from the checkpoint, so since='5m' is not used. To start elsewhere, use "
        "another checkpoint or 'dynapoll checkpoint rewind'.",
        "Stopped, because it had caught up and was asked to finish.",
        "Resuming from the checkpoint.",
        "Stopped, because it had caught up and was asked to finish.",
    ]


def said(caplog):
    """What has been logged at INFO since the last call."""
    lines = [r.getMessage().partition(". ")[2] for r in caplog.records if r.levelname == "INFO"]
    caplog.clear()
    return lines


def test_the_log_tells_of_a_regained_lease_while_an_event_is_retried(
    start, write, clock, caplog, shared
):
    caplog.set_level(logging.INFO, "dynapoll")
    start(lambda event: 1 / 0, checkpoint=shared, retries="forever")
    write(1)
    shared.become(Standing.TO_LOAD)
    clock.advance(2)
    handover = [
        "Standing by until the checkpoint is free…",
        "Took over the checkpoint, and is delivering.",
    ]
    assert said(caplog) == [*handover, "Starting from now."]
    for standing in (Standing.STANDING_BY, Standing.STANDING_BY, Standing.CURRENT):
        shared.become(standing)
    assert said(caplog) == handover


def test_a_backfill_is_told_of_every_thirty_seconds_but_not_by_a_standby(
    simulator, start, write, clock, caplog, shared
):
    caplog.set_level(logging.INFO, "dynapoll")
    write(1), write(2, key=2)
    simulator.skew += 60
    calls = []
    start(
        lambda event: calls.append(event) or 1 / (len(calls) == 1),
        None,
        True,
        shared,
        retries="forever",
        max_backoff=1,
    )
    clock.advance(20)
    shared.become(Standing.TO_LOAD)
    clock.advance(70)
    counts = [re.search(r"(\d+) item", line)[1] for line in said(caplog) if "this run" in line]
    assert counts == ["0", "1", "1"]
    shared.become(Standing.STANDING_BY)
    assert said(caplog) == ["Standing by until the checkpoint is free…"]


def test_the_log_says_what_ended_a_run_and_where_the_next_starts(start, write, clock, caplog):
    caplog.set_level(logging.INFO, "dynapoll")
    poller = start(lambda event: 1 / 0, checkpoint=None, on_failure="stop")
    write(1)
    clock.advance(2)
    assert re.match(r"Stopped, because a handler failed. .*ZeroDivisionError", said(caplog)[1])
    poller.start_polling(since="5m")
    clock.advance(0)
    assert said(caplog)[0] == "Resuming from where the last run stopped."


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stuck_handler_is_logged_once_with_its_event_and_its_stack(stack, caplog, workers):
    server, gates = stream_hosts.hook(Simulator()), {1: Gate(), 2: Gate()}

    def wait_for_the_printer(event):
        gates[event.timestamp].block()

    poller = stack.enter_context(dynapoll.TablePoller(stuck_after=0.05, workers=workers))
    poller.subscribe(wait_for_the_printer)
    for key in gates:
        server.put({"workflow_id": "wf", "timestamp": key})
    poller.start_polling()
    for gate in gates.values():
        gate.wait_until_reached()
        eventually(lambda: poller.stats.handling_for > 0.3)
        gate.open()
    poller.finish(10)
    pattern = r"running for .* on the event 'wf:(\d)'.*in wait_for_the_printer"
    assert [re.search(pattern, text, re.DOTALL)[1] for text in caplog.messages] == ["1", "2"]
