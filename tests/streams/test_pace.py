"""How many requests a table's poller makes, how soon, and how much it keeps."""

import json
import random
import sys
import threading
import types
from pathlib import Path

import pytest

import dynapoll
from dynapoll import StopReason
from tests.streams.conftest import LISTED, numbers, read
from tests.support.stream import HOUR, Simulator
from tests.support.stream_driver import Driver
from tests.support.stream_hosts import botocore_has_at_timestamp, hook


def fill(simulator, write, count):
    """With items that are older than any start."""
    for key in range(count):
        write(key, key=key)
    simulator.skew += 60


@pytest.fixture
def driven(store, monkeypatch):
    """Gives a simulator and a function that starts a run on it, both in simulated time."""
    clock = types.SimpleNamespace(time=1_800_000_000.0)
    simulator = hook(Simulator(lambda: clock.time))

    def start(settings, **where):
        config = dynapoll.load_config(**settings)
        return Driver(config, store, clock, random.Random(1), **where)

    monkeypatch.setattr("dynapoll.streams.reader.real_monotonic", lambda: clock.time)
    return simulator, start


# Each shard has its own pace


def test_idle_shards_stay_slow_beside_a_busy_one(simulator, start, write, clock):
    simulator.turn_on(shards=8)
    _, recorder = start(max_interval=60)
    for second in range(240):
        if second == 120:
            simulator.calls.clear()
        write(second)
        clock.advance(1)
    assert len(recorder.events) == 240
    assert simulator.calls["GetRecords"] <= 2 * 120 + 7 * 3


def test_a_closed_shard_that_never_ends_is_read_once_an_interval(simulator, start, clock):
    simulator.ends_shards = False
    simulator.roll_over()
    start(interval=2, max_interval=60)
    simulator.calls.clear()
    clock.advance(60)
    assert simulator.calls["GetRecords"] == 30


@pytest.mark.parametrize("empty_pages", [0, 6])
def test_a_quiet_shard_has_its_turn_though_its_iterator_expires_in_every_round(driven, empty_pages):
    simulator, start = driven
    simulator.turn_on(shards=5)
    quiet, *busy = simulator.open_shards
    simulator.page_size = 10
    for key in range(1500):
        simulator.put({"workflow_id": "wf", "timestamp": key})
    key = json.loads(quiet.records[0].text)["dynamodb"]["Keys"]["timestamp"]["N"]
    quiet.records.clear()
    answer = simulator.answer

    def give_only_the_quiet_shard_empty_pages(operation, body):
        simulator.empty_pages = empty_pages if quiet.id.encode() in body else 0
        return answer(operation, body)

    def deliver(count):
        while len(driver.saved) < count:
            assert not driver.closed
            driver.run(1, steps=1)

    simulator.answer = give_only_the_quiet_shard_empty_pages
    driver = start({}, since="5m")
    # Each page takes longer than an iterator lives.
    driver.handler_seconds, driver.request_seconds = 100, 0.01
    deliver(80)
    simulator.put({"workflow_id": "wf", "timestamp": int(key), "number": 1})
    deliver(80 + 3 * 10 * len(busy))
    assert [event.data.get("number") for event in driver.saved].count(1) == 1


def test_a_stop_ends_the_reads_that_follow_an_expired_iterator(simulator, start, clock):
    poller, _ = start(interval=1)
    answer, readers = simulator.answer, []

    def stop_on_opening(operation, body):
        if operation == "GetShardIterator":
            readers.append(threading.current_thread())
            poller.stop_polling()
            simulator.calls.clear()
        return answer(operation, body)

    simulator.answer, simulator.skew = stop_on_opening, 16 * 60
    clock.advance(1)
    readers[0].join(5)
    assert simulator.calls["GetRecords"] <= 1


def test_small_pages_of_records_that_were_kept_waiting_are_read_without_a_rest(
    simulator, start, write, clock
):
    simulator.page_size = 1
    _, recorder = start(interval=10)
    write(1, 2, 3, 4, 5)
    clock.advance(20)
    assert numbers(recorder.events) == [1, 2, 3, 4, 5]


def test_a_page_that_keeps_coming_is_delivered_once_and_then_read_once_an_interval(
    simulator, start, write, clock
):
    write(1)
    simulator.ends_shards = False
    simulator.roll_over()
    answer, pages = simulator.answer, []

    def repeat_the_first_page(operation, body):
        reply = answer(operation, body)
        if operation != "GetRecords" or len(pages) == 100:
            return reply
        pages.append(reply)
        return pages[0]

    simulator.answer = repeat_the_first_page
    _, recorder = start(interval=2)
    clock.advance(10)
    assert (numbers(recorder.events), simulator.calls["GetRecords"]) == ([1], 1 + 30 + 5)


def test_a_finish_does_not_read_a_busy_shard_without_end(simulator, start, write, clock):
    poller, _ = start(interval=1)
    answer = simulator.answer

    def write_before_each_read(operation, body):
        if operation == "GetRecords" and simulator.calls[operation] < 100:
            write(simulator.calls[operation])
        return answer(operation, body)

    simulator.calls.clear()
    simulator.answer = write_before_each_read
    poller.finish(0)
    clock.advance(0)
    assert 10 < simulator.calls["GetRecords"] < 30
    clock.advance(1)
    assert poller.wait(5) is StopReason.FINISHED


def test_a_backfill_slows_down_quietly_for_a_shard_that_allows_five_reads_a_second(
    simulator, start, write, clock
):
    fill(simulator, write, 40)
    simulator.scan_size, simulator.reads_a_second = 1, 5
    _, recorder = start(backfill=True)
    clock.advance(30)
    assert (len(recorder.events), recorder.errors) == (40, [])
    assert simulator.throttled <= 3


def test_a_long_listing_stays_under_the_limit_on_requests(simulator, start, write, clock):
    simulator.turn_on(shards=14)
    simulator.listing_size, simulator.listings_a_second = 1, 5
    _, recorder = start()
    write(1)
    clock.advance(LISTED)
    assert (numbers(recorder.events), recorder.errors, simulator.throttled) == ([1], [], 0)


# Backfills


def test_a_backfill_beside_a_stream_of_keys_never_waits(simulator, start, write):
    simulator.turn_on("KEYS_ONLY")
    fill(simulator, write, 40)
    simulator.scan_size = 1
    _, recorder = start(backfill=True)
    assert len(recorder.events) == 40


def test_the_scan_goes_on_while_earlier_pages_wait_for_the_stream(driven):
    simulator, start = driven
    for key in range(200):
        simulator.put({"workflow_id": "wf", "timestamp": key})
    simulator.skew, simulator.scan_size = 60, 1
    driver = start({"stream_delay": 2}, backfill=True)
    driver.request_seconds = 0.05
    driver.run(200 * 0.05 + 6)
    assert len(driver.saved) == 200


def test_a_scan_that_is_waiting_for_the_stream_holds_only_so_much(driven, monkeypatch):
    monkeypatch.setattr("dynapoll.streams.backfill._BUFFER", 10_000)
    simulator, start = driven
    for key in range(50):
        simulator.put({"workflow_id": "wf", "timestamp": key, "text": "x" * 1000})
    simulator.skew, simulator.scan_size = 60, 1
    driver = start({"stream_delay": 2, "scan_rate": 375}, backfill=True)  # One segment
    driver.run(1)
    assert simulator.calls["Scan"] == 10
    driver.run(60)
    assert len(driver.saved) == 50


# Starting from now


@pytest.fixture(params=[False, True], ids=["from the oldest record", "at a time"])
def generations(request, simulator, write, monkeypatch):
    """Four open shards, each with six generations of ancestors."""
    simulator.at_timestamp = request.param and botocore_has_at_timestamp()
    can_open = "dynapoll.streams.reader.can_open_at_a_time"
    monkeypatch.setattr(can_open, lambda table: simulator.at_timestamp)
    simulator.turn_on(shards=4)
    for generation in range(6):
        fill(simulator, write, 3 * generation)
        for shard in simulator.open_shards:
            simulator.roll_over(shard)
        simulator.skew += 3 * HOUR


def test_a_start_from_now_opens_two_shards_for_each_open_one(
    generations, simulator, start, write, store
):
    write(100)
    poller, recorder = start()
    assert (numbers(recorder.events), simulator.calls["GetShardIterator"]) == ([100], 8)
    poller.stop_polling()
    assert (read(checkpoint=store), simulator.calls["GetShardIterator"]) == ([], 8 + 4)


@pytest.mark.parametrize("rollovers", [1, 3])
def test_shards_that_roll_over_between_the_call_and_the_first_listing_lose_nothing(
    generations, simulator, write, rollovers
):
    events = dynapoll.follow_table(30, lambda: True)
    for number in range(100, 100 + rollovers):
        write(number)
        for shard in simulator.open_shards:
            simulator.roll_over(shard)
    assert numbers(events) == list(range(100, 100 + rollovers))


def test_a_start_from_a_while_ago_skips_no_generation(simulator, write):
    write(1)
    for _ in range(3):
        simulator.roll_over()
    simulator.skew += 120
    assert numbers(read(since="5m")) == [1]


# Growth


def lines_run(function):
    """How many lines of dynapoll it runs on this thread, which unlike a time is repeatable."""
    count, package = 0, str(Path(dynapoll.__file__).parent)

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(package) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def work_to_deliver(driver, count):
    """The lines that are run until this many more events have been delivered and saved."""
    driver.store.is_checked = False
    count += len(driver.saved)

    def deliver():
        while len(driver.saved) < count:
            driver.run(1, steps=1)

    return lines_run(deliver)


def test_the_work_for_a_page_does_not_grow_with_the_keys_written_during_a_backfill(driven):
    simulator, start = driven
    simulator.failures["Scan"] = ["InternalServerError"] * 100
    driver, costs = start({}, backfill=True), []
    for count in (10, 2000):
        for key in range(count):
            simulator.put({"workflow_id": str(count), "timestamp": key})
        driver.run(1)
        for key in range(5):
            simulator.put({"workflow_id": "last", "timestamp": count + key})
            costs.append(work_to_deliver(driver, 1))
    assert min(costs[5:]) < 1.3 * min(costs[:5])


def test_the_work_for_a_page_does_not_grow_with_the_shards(driven, store):
    simulator, start = driven
    costs = []
    for count in (20, 200):
        store.saves.clear()
        simulator.turn_on(shards=count)
        for key in range(6 * count):
            simulator.put({"workflow_id": str(count), "timestamp": key})
        costs.append(work_to_deliver(start({}, since="oldest"), 6 * count) / count)
    assert costs[1] < 1.3 * costs[0]


def test_a_checkpoint_file_is_rewritten_before_its_changes_pile_up(simulator, write):
    simulator.page_size = 1
    write(*range(100))
    assert len(read(checkpoint="place")) == 100
    assert Path("place").stat().st_size < 6000


def test_short_runs_forget_the_shards_that_have_expired(simulator, start, write, store):
    for number in range(20):
        write(number)
        poller, recorder = start()
        assert (poller.finish(10), numbers(recorder.events)) == (StopReason.FINISHED, [number])
        simulator.roll_over()
        simulator.skew += 4 * HOUR
    assert len(json.loads(store.load())["state"]["shards"]) <= 8
